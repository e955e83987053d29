"""Answers a message with SmolLM2, a small Llama. The whole decoding loop is one compiled program.

    python examples/chat.py "What is the capital of France?"
    python examples/chat.py "Write a line about the sea." --temperature 0.8 --seed 1

The first run downloads the model (270 MB) from Hugging Face.
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the bfloat16 that the file has)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import graphdsl as gd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
PARTS = [
    "input_layernorm",
    *(f"self_attn.{each}_proj" for each in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{each}_proj" for each in ("gate", "up", "down")),
]

Cache = tuple[gd.Output, gd.Output]
"""The keys and the values so far. Each layer has [key heads, prompt + new, depth] of both."""


@dataclass
class Chat:
    graph: gd.Graph
    prompt: gd.Output  # int32[length]
    temperature: gd.Output  # float32[], and 0 for the likeliest token each time
    tokens: gd.Output  # int32[most_tokens]
    count: gd.Output  # int32[], how many of those were made before the answer ended


def download() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    return config, load_file(hf_hub_download(MODEL, "model.safetensors"))


def conversation(message: str) -> str:
    """The text that the model was trained to answer."""
    turns = [("system", SYSTEM), ("user", message)]
    so_far = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return f"{so_far}<|im_start|>assistant\n"


def choose(logits: gd.Output, temperature: gd.Output) -> gd.Output:
    # With the largest logit at 0, no temperature is so low that the quotient overflows to +inf.
    return gd.cond(
        temperature > 0,
        lambda: gd.random.categorical((logits - gd.max(logits)) / temperature),
        lambda: gd.argmax(logits),
    )


def layer(
    config: dict[str, Any], own: dict[str, gd.Output], x: gd.Output, start: Any, cache: Cache
) -> tuple[gd.Output, Cache]:
    """One layer with the weights `own`, on tokens that stand in the text from position `start`."""
    length, depth = x.shape[0], cache[0].shape[2]
    places = start + gd.arange(length)

    def by_head(z: gd.Output) -> gd.Output:
        return gd.transpose(gd.reshape(z, (length, z.shape[1] // depth, depth)), (1, 0, 2))

    y = gd.nn.rms_norm(x, own["input_layernorm"], epsilon=config["rms_norm_eps"])
    query, key, value = (by_head(y @ own[f"self_attn.{each}_proj"].T) for each in "qkv")
    query = gd.nn.rotary_embedding(query, places, base=config["rope_theta"])
    key = gd.nn.rotary_embedding(key, places, base=config["rope_theta"])
    keys = gd.dynamic_update_slice(cache[0], key, [0, start, 0])
    values = gd.dynamic_update_slice(cache[1], value, [0, start, 0])
    visible = gd.arange(keys.shape[1]) <= places[:, None]
    seen = gd.nn.attention(query, keys, values, visible, grouped=True)
    x += gd.reshape(gd.transpose(seen, (1, 0, 2)), x.shape) @ own["self_attn.o_proj"].T

    y = gd.nn.rms_norm(x, own["post_attention_layernorm"], epsilon=config["rms_norm_eps"])
    gated = gd.nn.silu(y @ own["mlp.gate_proj"].T) * (y @ own["mlp.up_proj"].T)
    return x + gated @ own["mlp.down_proj"].T, (keys, values)


def build(config: dict[str, Any], weights: dict[str, np.ndarray], most_tokens: int) -> Chat:
    layers, heads = config["num_hidden_layers"], config["num_key_value_heads"]
    depth = config["hidden_size"] // config["num_attention_heads"]

    def constant(value: np.ndarray, name: str) -> gd.Output:
        return gd.constant(value.astype(np.float32), name=name)  # bfloat16 is slow on most CPUs

    with gd.Graph() as graph:
        table = constant(weights["model.embed_tokens.weight"], "embed_tokens")
        last_scale = constant(weights["model.norm.weight"], "norm")
        # The layers' weights are stacked for a scan, so that XLA compiles one layer and not 30.
        stacked = {
            part: constant(
                np.stack([weights[f"model.layers.{i}.{part}.weight"] for i in range(layers)]), part
            )
            for part in PARTS
        }

        def next_logits(ids: gd.Output, start: Any, cache: Cache) -> tuple[gd.Output, Cache]:
            x, cache = gd.scan(
                lambda x, own: layer(config, own[0], x, start, own[1]), table[ids], (stacked, cache)
            )
            return table @ gd.nn.rms_norm(x[-1], last_scale, epsilon=config["rms_norm_eps"]), cache

        prompt = gd.placeholder(gd.int32, ("length",), name="prompt")
        temperature = gd.placeholder(gd.float32, (), name="temperature")
        (length,) = prompt.shape
        empty = gd.zeros((layers, heads, length + most_tokens, depth))
        logits, cache = next_logits(prompt, 0, (empty, empty))

        def keep_going(count: gd.Output, tokens: gd.Output, cache: Cache) -> gd.Output:
            return (count < most_tokens) & (tokens[count - 1] != config["eos_token_id"])

        def add_token(count: gd.Output, tokens: gd.Output, cache: Cache) -> tuple[Any, ...]:
            logits, cache = next_logits(tokens[count - 1][None], count - 1 + length, cache)
            token = choose(logits, temperature)
            return count + 1, gd.dynamic_update_slice(tokens, token[None], [count]), cache

        start = (1, gd.full((most_tokens,), choose(logits, temperature)), cache)
        count, tokens, _ = gd.while_loop(keep_going, add_token, start)
    return Chat(graph, prompt, temperature, tokens, count)


def generate(session: gd.Session, chat: Chat, ids: list[int], temperature: float = 0) -> list[int]:
    feeds = {chat.prompt: ids, chat.temperature: temperature}
    tokens, count = session.run([chat.tokens, chat.count], feeds)
    return tokens[:count].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("message")
    parser.add_argument("--tokens", type=int, default=100, help="the most in the answer")
    parser.add_argument("--temperature", type=float, default=0, help="above 0, tokens are sampled")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    options = parser.parse_args()
    if not 0 <= options.temperature < math.inf:
        parser.error("give a finite temperature of at least 0")
    tokenizer, (config, weights) = Tokenizer.from_pretrained(MODEL), download()
    ids = tokenizer.encode(conversation(options.message)).ids
    if not 0 < options.tokens <= (room := config["max_position_embeddings"] - len(ids)):
        parser.error(f"ask for at least 1 token; the message leaves room for {max(room, 0)}")

    chat = build(config, weights, options.tokens)
    with gd.Session(chat.graph, seed=options.seed) as session:
        print(tokenizer.decode(generate(session, chat, ids, options.temperature)))


if __name__ == "__main__":
    main()

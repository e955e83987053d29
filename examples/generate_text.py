"""Continues a text with distilgpt2. The whole greedy decoding loop is one compiled program.

    python examples/generate_text.py "The compiler checks"

The first run downloads the model (350 MB) from Hugging Face.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import graphdsl as gd

MODEL = "distilbert/distilgpt2"

Cache = list[tuple[gd.Output, gd.Output]]
"""For each layer, the keys and the values so far, each [heads, prompt + new, depth]."""


@dataclass
class Generator:
    graph: gd.Graph
    prompt: gd.Output  # int32[length]
    tokens: gd.Output  # int32[most_tokens]
    count: gd.Output  # int32[], how many of those were made before the text ended


def download() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    return config, load_file(hf_hub_download(MODEL, "model.safetensors"))


def build(config: dict[str, Any], weights: dict[str, np.ndarray], most_tokens: int) -> Generator:
    heads, width = config["n_head"], config["n_embd"]
    graph, made = gd.Graph(), {}

    def weight(key: str) -> gd.Output:
        """Made once, outside the loop, and so shared by the prompt's pass and the loop's."""
        if key not in made:
            with graph.scope:
                made[key] = gd.constant(weights[f"transformer.{key}"], name=key)
        return made[key]

    def dense(x: gd.Output, key: str) -> gd.Output:
        return x @ weight(f"{key}.weight") + weight(f"{key}.bias")

    def norm(x: gd.Output, key: str) -> gd.Output:
        scale, offset = weight(f"{key}.weight"), weight(f"{key}.bias")
        return gd.nn.layer_norm(x, scale, offset, epsilon=config["layer_norm_epsilon"])

    def next_token(ids: gd.Output, start: Any, cache: Cache) -> tuple[gd.Output, Cache]:
        """The likeliest token after `ids`, which stand in the text from position `start`."""
        places = start + gd.arange(ids.shape[0])
        x = weight("wte.weight")[ids] + weight("wpe.weight")[places]
        visible, updated = gd.arange(cache[0][0].shape[1]) <= places[:, None], []
        for layer, (old_keys, old_values) in enumerate(cache):
            with gd.name_scope(f"layer{layer}"):
                mixed = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
                by_head = gd.reshape(mixed, (ids.shape[0], 3, heads, width // heads))
                query, key, value = gd.unstack(gd.transpose(by_head, (1, 2, 0, 3)))
                keys = gd.dynamic_update_slice(old_keys, key, [0, start, 0])
                values = gd.dynamic_update_slice(old_values, value, [0, start, 0])
                updated.append((keys, values))
                seen = gd.transpose(gd.nn.attention(query, keys, values, visible), (1, 0, 2))
                x += dense(gd.reshape(seen, x.shape), f"h.{layer}.attn.c_proj")
                inner = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
                x += dense(gd.nn.gelu(inner, approximate=True), f"h.{layer}.mlp.c_proj")
        return gd.argmax(weight("wte.weight") @ norm(x[-1], "ln_f")), updated

    with graph:
        prompt = gd.placeholder(gd.int32, ("length",), name="prompt")
        (length,) = prompt.shape
        empty = gd.zeros((heads, length + most_tokens, width // heads))
        with gd.name_scope("prompt_pass"):
            first, cache = next_token(prompt, 0, [(empty, empty)] * config["n_layer"])

        def keep_going(count: gd.Output, tokens: gd.Output, cache: Cache) -> gd.Output:
            return (count < most_tokens) & (tokens[count - 1] != config["eos_token_id"])

        def add_token(count: gd.Output, tokens: gd.Output, cache: Cache) -> tuple[Any, ...]:
            token, cache = next_token(tokens[count - 1][None], count - 1 + length, cache)
            return count + 1, gd.dynamic_update_slice(tokens, token[None], [count]), cache

        start = (1, gd.full((most_tokens,), first), cache)
        count, tokens, _ = gd.while_loop(keep_going, add_token, start)
    return Generator(graph, prompt, tokens, count)


def generate(session: gd.Session, generator: Generator, ids: list[int]) -> list[int]:
    tokens, count = session.run([generator.tokens, generator.count], {generator.prompt: ids})
    return tokens[:count].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30, help="the most to add")
    options = parser.parse_args()
    tokenizer, (config, weights) = Tokenizer.from_pretrained(MODEL), download()
    ids = tokenizer.encode(options.prompt).ids
    if not ids or not 0 < options.tokens <= config["n_positions"] - len(ids):
        parser.error(f"give a prompt, and from 1 to {config['n_positions'] - len(ids)} tokens")

    generator = build(config, weights, options.tokens)
    with gd.Session(generator.graph) as session:
        text = tokenizer.decode(ids + generate(session, generator, ids))
    print(text.rstrip())  # the model often fills the rest with line breaks


if __name__ == "__main__":
    main()

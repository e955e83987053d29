"""Scores how alike sentences are, with all-MiniLM-L6-v2 built as one graph.

    python examples/sentence_similarity.py "A cat sleeps." "A kitten naps." "Stocks fell."

The first run downloads the model (90 MB) from Hugging Face.
"""

import argparse
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import graphdsl as gd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # as the model was trained


@dataclass
class Encoder:
    graph: gd.Graph
    ids: gd.Output  # int32[batch, seq]
    mask: gd.Output  # bool[batch, seq], false on padding
    hidden: gd.Output  # float32[batch, seq, width]
    embeddings: gd.Output  # float32[batch, width], of unit length


def download() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    return config, load_file(hf_hub_download(MODEL, "model.safetensors"))


def build(config: dict[str, Any], weights: dict[str, np.ndarray]) -> Encoder:
    heads, width = config["num_attention_heads"], config["hidden_size"]

    def dense(x: gd.Output, key: str) -> gd.Output:
        with gd.name_scope(key.rpartition(".")[2]):
            kernel = gd.constant(weights[f"{key}.weight"].T, name="kernel")
            return x @ kernel + gd.constant(weights[f"{key}.bias"], name="bias")

    def norm(x: gd.Output, key: str) -> gd.Output:
        scale, offset = (weights[f"{key}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return gd.nn.layer_norm(x, scale, offset, epsilon=config["layer_norm_eps"])

    def attend(x: gd.Output, bias: gd.Output, key: str) -> gd.Output:
        def by_head(part: str) -> gd.Output:
            split = gd.reshape(dense(x, f"{key}.{part}"), (*x.shape[:2], heads, width // heads))
            return gd.transpose(split, (0, 2, 1, 3))

        scores = by_head("query") @ by_head("key").mT / math.sqrt(width // heads)
        mixed = gd.nn.softmax(scores + bias) @ by_head("value")
        return gd.reshape(gd.transpose(mixed, (0, 2, 1, 3)), x.shape)

    with gd.Graph() as graph:
        ids = gd.placeholder(gd.int32, ("batch", "seq"), name="ids")
        mask = gd.placeholder(gd.bool, ("batch", "seq"), name="mask")
        with gd.name_scope("embeddings"):
            words, positions, kinds = (
                gd.constant(weights[f"embeddings.{table}_embeddings.weight"], name=table)
                for table in ("word", "position", "token_type")
            )
            x = gd.take(words, ids, axis=0) + positions[: ids.shape[1]] + kinds[0]
            x = norm(x, "embeddings")
        bias = gd.where(mask[:, None, None, :], 0.0, np.finfo(np.float32).min)
        for layer in range(config["num_hidden_layers"]):
            key = f"encoder.layer.{layer}"
            with gd.name_scope(f"layer{layer}"):
                with gd.name_scope("attention"):
                    mixed = attend(x, bias, f"{key}.attention.self")
                    x = x + dense(mixed, f"{key}.attention.output.dense")
                    x = norm(x, f"{key}.attention.output")
                with gd.name_scope("feed_forward"):
                    inner = gd.nn.gelu(dense(x, f"{key}.intermediate.dense"))
                    x = norm(x + dense(inner, f"{key}.output.dense"), f"{key}.output")
        hidden = gd.identity(x, name="hidden")
        with gd.name_scope("pooling"):
            total = gd.sum(gd.where(mask[..., None], hidden, 0.0), axis=1)
            unit = total / gd.sqrt(gd.sum(total * total, axis=-1, keepdims=True))
        return Encoder(graph, ids, mask, hidden, gd.identity(unit, name="sentences"))


def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    encoded = tokenizer.encode_batch(sentences)
    ids = np.array([each.ids for each in encoded], np.int32)
    return ids, np.array([each.attention_mask for each in encoded], bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+", help="two or more sentences")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the graph here")
    options = parser.parse_args()
    sentences = options.sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences to compare")

    encoder = build(*download())
    if options.save:
        try:
            gd.save(encoder.graph, options.save)
        except gd.GraphError as error:
            parser.exit(1, f"{error}\n")
    ids, mask = tokenize(sentences)
    with gd.Session(encoder.graph) as session:
        vectors = session.run(encoder.embeddings, {encoder.ids: ids, encoder.mask: mask})

    scores = vectors @ vectors.T
    pairs = itertools.combinations(range(len(sentences)), 2)
    for a, b in sorted(pairs, key=lambda pair: -scores[pair]):
        print(f"{scores[a, b]:6.3f}  {sentences[a]} | {sentences[b]}")


if __name__ == "__main__":
    main()

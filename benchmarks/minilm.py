"""MiniLM per run, against the same model in `jax.jit` with its weights on the device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import graphdsl as gd
from benchmarks.timing import compare
from examples.sentence_similarity import build, download

config, weights = download()
HEADS, WIDTH = config["num_attention_heads"], config["hidden_size"]


@jax.jit
def with_jax(params: dict[str, Any], ids: jax.Array, mask: jax.Array) -> jax.Array:
    def dense(x: jax.Array, key: str) -> jax.Array:
        return x @ params[f"{key}.weight"] + params[f"{key}.bias"]

    def norm(x: jax.Array, key: str) -> jax.Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        unit = centred * jax.lax.rsqrt(variance + config["layer_norm_eps"])
        return unit * params[f"{key}.LayerNorm.weight"] + params[f"{key}.LayerNorm.bias"]

    words, positions, kinds = (
        params[f"embeddings.{table}_embeddings.weight"]
        for table in ("word", "position", "token_type")
    )
    x = norm(words[ids] + positions[: ids.shape[1]] + kinds[0], "embeddings")
    bias = jnp.where(mask[:, None, None, :], 0.0, jnp.finfo(jnp.float32).min)
    for layer in range(config["num_hidden_layers"]):
        key = f"encoder.layer.{layer}"
        q, k, v = (
            dense(x, f"{key}.attention.self.{part}")
            .reshape(*ids.shape, HEADS, -1)
            .transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.softmax(q @ k.mT / math.sqrt(WIDTH // HEADS) + bias) @ v
        mixed = mixed.transpose(0, 2, 1, 3).reshape(x.shape)
        x = norm(x + dense(mixed, f"{key}.attention.output.dense"), f"{key}.attention.output")
        inner = dense(x, f"{key}.intermediate.dense")
        inner = 0.5 * inner * (1 + jax.lax.erf(inner * math.sqrt(0.5)))
        x = norm(x + dense(inner, f"{key}.output.dense"), f"{key}.output")
    return x


params = jax.device_put(
    {
        key: np.ascontiguousarray(value.T) if key.startswith("encoder") else value
        for key, value in weights.items()
        if value.dtype == np.float32 and not key.startswith("pooler")
    }
)
encoder = build(config, weights)
compiled = gd.Session(encoder.graph).compile([encoder.ids, encoder.mask], [encoder.hidden])

for shape, calls in {(1, 16): 50, (8, 128): 3}.items():
    feeds = np.random.default_rng(0).integers(1000, 20000, shape, np.int32), np.ones(shape, bool)
    np.testing.assert_allclose(compiled(*feeds)[0], with_jax(params, *feeds), atol=1e-4)
    compare(
        f"MiniLM at {shape[0]} x {shape[1]} tokens / jax.jit",
        lambda feeds=feeds: compiled(*feeds)[0].block_until_ready(),
        lambda feeds=feeds: with_jax(params, *feeds).block_until_ready(),
        rounds=31,
        calls=calls,
    )

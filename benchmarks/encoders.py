"""Encoders like MiniLM, each as a graph and as the same model in JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download

import graphdsl as gd
from examples.sentence_similarity import build

Model = tuple[dict[str, Any], dict[str, np.ndarray]]
Function = Callable[[np.ndarray, np.ndarray], jax.Array]


def deep_transformer(layers: int = 48, width: int = 128) -> Model:
    """Random weights, under MiniLM's names."""
    rng = np.random.default_rng(0)
    sizes = {f"attention.self.{part}": (width, width) for part in ("query", "key", "value")}
    sizes |= {"attention.output.dense": (width, width), "intermediate.dense": (4 * width, width)}
    sizes |= {"output.dense": (width, 4 * width)}
    sizes |= {f"{part}.LayerNorm": (width,) for part in ("attention.output", "output")}
    parts = {f"encoder.layer.{i}.{key}": size for i in range(layers) for key, size in sizes.items()}
    parts |= {
        f"embeddings.{t}_embeddings": (1000, width) for t in ("word", "position", "token_type")
    }
    weights = {}
    for key, size in {**parts, "embeddings.LayerNorm": (width,)}.items():
        weights[f"{key}.weight"] = rng.normal(len(size) == 1, 0.02, size).astype(np.float32)
        weights[f"{key}.bias"] = rng.normal(0, 0.02, size[0]).astype(np.float32)
    config = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 4}
    return {**config, "layer_norm_eps": 1e-12}, weights


def tokens(batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(0, 1000, (batch, length), np.int32)
    return ids, np.ones(ids.shape, bool)


def in_graphdsl(model: Model, **options: Any) -> Function:
    encoder = build(*model)
    session = gd.Session(encoder.graph, **options)
    compiled = session.compile([encoder.ids, encoder.mask], [encoder.hidden])
    return lambda *feeds: compiled(*feeds)[0].block_until_ready()


def in_onnxruntime() -> Function:
    """MiniLM, from another export of the same weights."""
    import onnxruntime  # so that the other peers start without its threads

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file)

    def encode(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return session.run(None, {name: x.astype(np.int64) for name, x in feeds.items()})[0]

    return encode


def in_jax(model: Model) -> Function:
    """Its weights stay on the device."""
    config, weights = model
    params = jax.device_put(
        {
            key: np.ascontiguousarray(value.T) if key.startswith("encoder") else value
            for key, value in weights.items()
            if value.dtype == np.float32 and not key.startswith("pooler")
        }
    )
    jitted = jax.jit(functools.partial(_encoded, config))
    return lambda *feeds: jitted(params, *feeds).block_until_ready()


def _encoded(
    config: dict[str, Any], params: dict[str, Any], ids: jax.Array, mask: jax.Array
) -> jax.Array:
    heads, width = config["num_attention_heads"], config["hidden_size"]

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
            .reshape(*ids.shape, heads, -1)
            .transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        mixed = jax.nn.softmax(q @ k.mT / math.sqrt(width // heads) + bias) @ v
        mixed = mixed.transpose(0, 2, 1, 3).reshape(x.shape)
        x = norm(x + dense(mixed, f"{key}.attention.output.dense"), f"{key}.attention.output")
        inner = dense(x, f"{key}.intermediate.dense")
        inner = 0.5 * inner * (1 + jax.lax.erf(inner * math.sqrt(0.5)))
        x = norm(x + dense(inner, f"{key}.output.dense"), f"{key}.output")
    return x

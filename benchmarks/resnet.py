"""ResNet-18 per run, against the same model in `jax.jit` with its weights on the device."""

from typing import Any

import jax
import numpy as np

import graphdsl as gd
from benchmarks.timing import compare
from examples.classify_image import build, download

weights = download()


@jax.jit
def with_jax(params: dict[str, Any], x: jax.Array) -> jax.Array:
    def conv_and_norm(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = params[f"{conv}.weight"]
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, padding, dimension_numbers=layout
        )
        factor = jax.lax.rsqrt(params[f"{norm}.running_var"] + 1e-5) * params[f"{norm}.weight"]
        return (y - params[f"{norm}.running_mean"]) * factor + params[f"{norm}.bias"]

    x = jax.nn.relu(conv_and_norm(x, "conv1", "bn1", 2))
    padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for key in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{key}.downsample.0.weight" in params
        y = jax.nn.relu(conv_and_norm(x, f"{key}.conv1", f"{key}.bn1", 2 if shrinks else 1))
        y = conv_and_norm(y, f"{key}.conv2", f"{key}.bn2")
        if shrinks:
            x = conv_and_norm(x, f"{key}.downsample.0", f"{key}.downsample.1", 2)
        x = jax.nn.relu(x + y)
    return x.mean((1, 2)) @ params["fc.weight"] + params["fc.bias"]


params = jax.device_put(
    {
        key: np.ascontiguousarray(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)
        for key, value in weights.items()
        if value.dtype == np.float32
    }
)
model = build(weights)
compiled = gd.Session(model.graph).compile([model.images], [model.logits])

for batch, calls in {1: 5, 8: 1}.items():
    images = np.random.default_rng(0).normal(size=(batch, 224, 224, 3)).astype(np.float32)
    np.testing.assert_allclose(compiled(images)[0], with_jax(params, images), atol=1e-3)
    compare(
        f"ResNet-18 at {batch} x 224 x 224 / jax.jit",
        lambda images=images: compiled(images)[0].block_until_ready(),
        lambda images=images: with_jax(params, images).block_until_ready(),
        rounds=31,
        calls=calls,
    )

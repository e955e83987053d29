"""Per-example gradients against JAX's, and what `checkpoint` saves and costs on 48 layers.

Each peak is measured in a process of its own.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import graphdsl as gd
from benchmarks.timing import compare

rng = np.random.default_rng(0)


def per_example_gradients() -> None:
    shapes = [(784, 256), (256,), (256, 10), (10,)]
    weights = jax.device_put([rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes])
    batch = jax.device_put(
        (rng.normal(size=(64, 784)).astype(np.float32), rng.integers(0, 10, 64, np.int32))
    )
    with gd.Graph() as graph:
        ws = [gd.placeholder(gd.float32, shape) for shape in shapes]
        inputs = gd.placeholder(gd.float32, ("b", 784)), gd.placeholder(gd.int32, ("b",))

        def slopes(x: gd.Output, label: gd.Output) -> list[gd.Output]:
            logits = gd.tanh(x @ ws[0] + ws[1]) @ ws[2] + ws[3]
            return gd.gradients(gd.nn.cross_entropy(logits, label), ws)

        ours = gd.Session(graph).compile([*ws, *inputs], gd.vmap(slopes)(*inputs))

    def loss(ws: list[jax.Array], x: jax.Array, label: jax.Array) -> jax.Array:
        return -jax.nn.log_softmax(jnp.tanh(x @ ws[0] + ws[1]) @ ws[2] + ws[3])[label]

    theirs = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))
    for found, wanted in zip(ours(*weights, *batch), theirs(weights, *batch), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    compare(
        "Gradients of a 784-256-10 MLP for each of 64 examples / jax.jit",
        lambda: jax.block_until_ready(ours(*weights, *batch)),
        lambda: jax.block_until_ready(theirs(weights, *batch)),
        rounds=31,
        calls=5,
    )


def deep_gradient(saves_memory: bool, width: int = 128) -> Callable[[], object]:
    """A run of the gradients of the 48-layer model's weights, at 32 x 128 tokens."""

    def dense(x: gd.Output, weight: gd.Output) -> gd.Output:
        return x @ weight[0] + weight[1]

    def layer(x: gd.Output, *weights: gd.Output) -> gd.Output:
        q, k, v = (
            gd.transpose(gd.reshape(dense(x, w), (32, 128, 4, -1)), (0, 2, 1, 3))
            for w in weights[:3]
        )
        mixed = gd.reshape(gd.transpose(gd.nn.attention(q, k, v), (0, 2, 1, 3)), x.shape)
        x = gd.nn.layer_norm(x + dense(mixed, weights[3]))
        return gd.nn.layer_norm(x + dense(gd.nn.gelu(dense(x, weights[4])), weights[5]))

    shapes = [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)]
    with gd.Graph() as graph:
        y = x = gd.placeholder(gd.float32, (32, 128, width))
        for _ in range(48):
            starts = [(rng.normal(0, 0.02, shape), np.zeros(shape[1])) for shape in shapes]
            weights = [[gd.variable(np.float32(each)) for each in pair] for pair in starts]
            y = (gd.checkpoint(layer) if saves_memory else layer)(y, *weights)
        variables = [op.outputs[0] for op in graph.operations if op.type == "Variable"]
        compiled = gd.Session(graph).compile([x], gd.gradients(y * x, variables))
    tokens = jax.device_put(rng.normal(size=x.shape).astype(np.float32))
    return lambda: jax.block_until_ready(compiled(tokens))


def megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1000


def peaks(saves_memory: bool) -> list[float]:
    """What a run adds to the memory of a process that has compiled it, and the whole of that."""
    command = [sys.executable, "-m", "benchmarks.transforming", str(int(saves_memory))]
    returning = os.environ | {
        "MALLOC_MMAP_THRESHOLD_": "65536"
    }  # so that glibc keeps no freed array
    return list(map(float, subprocess.check_output(command, env=returning).split()))


if sys.argv[1:]:
    run = deep_gradient(sys.argv[1] == "1")
    run()  # which compiles
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = megabytes("VmRSS")
    run()
    print(megabytes("VmHWM") - before, megabytes("VmHWM"))
else:
    per_example_gradients()
    title = "The 48-layer model's gradient with checkpoint / without"
    for what, lean, plain in zip(
        ("the run's", "the process's"), *map(peaks, (True, False)), strict=True
    ):
        print(
            f"{title}, {what} peak: {lean / plain:.3f}x  {lean:.0f} MB vs {plain:.0f} MB",
            flush=True,
        )
    compare(f"{title}, time", deep_gradient(True), deep_gradient(False), rounds=5)

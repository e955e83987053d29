"""Trains a small transformer with its batch split over "data" and its weights over "model".

It takes every device that JAX has: four virtual ones on a CPU, or the chips of a TPU slice.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

import graphdsl as gd

WORDS, LENGTH = 32, 16


@dataclass
class Model:
    graph: gd.Graph
    tokens: gd.Output
    loss: gd.Output
    step: gd.Operation


def build(width: int = 32, heads: int = 4, layers: int = 2, length: int = LENGTH) -> Model:
    def weights(name: str, shape: tuple[int, int], sharding: tuple[str | None, ...]) -> gd.Variable:
        return gd.variable(gd.random.normal(shape) / shape[0] ** 0.5, name, sharding=sharding)

    def widened(x: gd.Output, name: str, size: int) -> gd.Output:
        return x @ weights(name, (width, size), (None, "model"))

    def narrowed(x: gd.Output, name: str, size: int) -> gd.Output:
        return gd.shard(x @ weights(name, (size, width), ("model", None)), ("data",))

    def attend(x: gd.Output) -> gd.Output:
        q, k, v = (
            gd.transpose(
                gd.reshape(widened(x, name, width), (-1, length, heads, width // heads)),
                (0, 2, 1, 3),
            )
            for name in "qkv"
        )
        mixed = gd.transpose(gd.nn.attention(q, k, v, causal=True), (0, 2, 1, 3))
        return narrowed(gd.reshape(mixed, x.shape), "out", width)

    with gd.Graph() as graph:
        tokens = gd.placeholder(gd.int32, ("batch", length + 1), name="tokens")
        split = gd.shard(tokens, ("data", None))
        x = gd.take(weights("words", (WORDS, width), (None, "model")), split[:, :-1], axis=0)
        x = gd.shard(x, ("data",)) + weights("positions", (length, width), ())
        for layer in range(layers):
            with gd.name_scope(f"layer{layer}"):
                x = x + attend(gd.nn.layer_norm(x))
                inner = gd.nn.gelu(widened(gd.nn.layer_norm(x), "up", 4 * width))
                x = x + narrowed(inner, "down", 4 * width)
        logits = x @ weights("logits", (width, WORDS), ())
        loss = gd.mean(gd.nn.cross_entropy(logits, split[:, 1:]))
        return Model(graph, tokens, loss, gd.optimizers.Adam(0.003).minimize(loss))


def batches(size: int) -> Iterator[np.ndarray]:
    """Sequences that count up in steps of 1, 2 or 3."""
    random = np.random.default_rng(0)
    while True:
        start, stride = random.integers(WORDS, size=(size, 1)), random.integers(1, 4, (size, 1))
        yield (start + stride * np.arange(LENGTH + 1)) % WORDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="over all processes")
    parser.add_argument("--model", type=int, default=2, help="the devices that share a weight")
    parser.add_argument("--no-mesh", action="store_true", help="use one device")
    parser.add_argument("--processes", type=int, default=1, help="how many run on this machine")
    parser.add_argument("--process", type=int, default=0, help="which of them this is")
    parser.add_argument("--port", type=int, default=8476, help="where they meet")
    options = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", max(4 // options.processes, 1))
    if options.processes > 1:
        address = f"127.0.0.1:{options.port}"
        jax.distributed.initialize(
            address,
            options.processes,
            options.process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10,
        )
    sharing = min(options.model, jax.local_device_count())
    mesh = None if options.no_mesh else gd.Mesh(data=jax.device_count() // sharing, model=sharing)

    model = build()
    with gd.Session(model.graph, mesh=mesh, precision="highest", seed=0) as session:
        print(session)
        for number, batch in zip(range(1, options.steps + 1), batches(options.batch), strict=False):
            own = np.split(batch, jax.process_count())[jax.process_index()]
            loss, _ = session.run([model.loss, model.step], {model.tokens: own})
            if number % 10 == 0 or number == 1:
                print(f"step {number}: loss {loss:.7f}", flush=True)


if __name__ == "__main__":
    main()

"""Trains in one compiled loop, and watches its losses through the outfeed.

python examples/stream_training.py --epochs 30
"""

import argparse
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from rich.progress import Progress

import graphdsl as gd
from graphdsl import ops

POINTS, BATCH, WIDTH = 4096, 64, 64


def spirals(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Points on three interleaved arms, as radius and angle, and the arm of each."""
    rng = np.random.default_rng(seed)
    arms, radii = rng.integers(0, 3, POINTS), rng.uniform(0.1, 1, POINTS)
    angles = arms * 2 * np.pi / 3 + 6 * radii + rng.normal(0, 0.2, POINTS)
    return np.stack([radii, angles], axis=1).astype(np.float32), arms


def on_the_plane(polar: gd.Output, arm: gd.Output) -> tuple[gd.Output, gd.Output]:
    return 3 * polar[0] * gd.stack([gd.cos(polar[1]), gd.sin(polar[1])]), arm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("give at least one epoch")

    with gd.Graph() as graph:
        # The map runs for the first epoch only. The others come from the cache.
        data = gd.data.from_tensor_slices(spirals(0)).map(on_the_plane).cache()
        batches = data.shuffle(POINTS).batch(BATCH).repeat(epochs).prefetch(2).make_iterator()
        unseen = gd.data.from_tensor_slices(spirals(1)).take(500).map(on_the_plane).batch(500)
        test = unseen.make_iterator()
        layers = [
            (gd.variable(gd.random.normal((a, b), stddev=a**-0.5)), gd.variable(gd.zeros(b)))
            for a, b in [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)]
        ]

        def logits(x: gd.Output) -> gd.Output:
            for kernel, bias in layers[:-1]:
                x = gd.nn.relu(x @ kernel + bias)
            return x @ layers[-1][0] + layers[-1][1]

        optimizer = gd.optimizers.Adam(0.003)

        def step() -> None:
            points, arms = batches.get_next()
            loss = gd.mean(gd.nn.cross_entropy(logits(points), arms))
            optimizer.minimize(loss)
            ops.OutfeedEnqueue.create(gd.current_scope(), loss)

        with gd.name_scope("training"):
            gd.while_loop(lambda: True, step, ())  # until the data ends
        loss = ops.OutfeedDequeueV2.create(graph.scope, 0, dtype=gd.float32, shape=())
        points, arms = test.get_next()
        accuracy = gd.mean(gd.astype(gd.argmax(logits(points), axis=1) == arms, gd.float32))

    # The session closes first, which ends the loop if Ctrl-C stops this thread.
    with ThreadPoolExecutor(1) as pool, gd.Session(graph, seed=0) as session, Progress() as bar:
        session.run([batches.initializer, test.initializer])
        training = pool.submit(session.run, "training/While")
        steps = epochs * POINTS // BATCH
        task = bar.add_task("Training", total=steps)
        while not bar.finished:
            with contextlib.suppress(gd.DeadlineExceededError):
                bar.update(task, advance=1, description=f"Loss {session.run(loss, timeout=1):.3f}")
            if training.done() and not isinstance(training.exception(), gd.OutOfRangeError):
                training.result()
        with contextlib.suppress(gd.OutOfRangeError):
            training.result()
        result = session.run(accuracy)
    print(f"Held-out accuracy after {steps} steps: {result:.1%}")


if __name__ == "__main__":
    main()

"""Trains a small convolutional network on scikit-learn's 8 x 8 handwritten digits.

    python examples/train_digits.py --checkpoint digits.safetensors

If the checkpoint exists, training goes on from it, exactly as if it had never stopped.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graphdsl as gd

BATCH = 32


@dataclass
class Classifier:
    graph: gd.Graph
    images: gd.Output  # float32[batch, 8, 8, 1], from 0 to 1
    labels: gd.Output  # int32[batch]
    dropout_rate: gd.Output  # float32[], 0 outside training
    accuracy: gd.Output
    loss: gd.Output
    step: gd.Operation
    steps: gd.Variable  # how many have been taken


def weights(*shape: int) -> tuple[gd.Variable, gd.Variable]:
    spread = math.sqrt(2 / math.prod(shape[:-1]))
    kernel = gd.variable(gd.random.normal(shape, stddev=spread), name="kernel")
    return kernel, gd.variable(np.zeros(shape[-1], np.float32), name="bias")


def build() -> Classifier:
    with gd.Graph() as graph:
        x = images = gd.placeholder(gd.float32, ("batch", 8, 8, 1), name="images")
        labels = gd.placeholder(gd.int32, ("batch",), name="labels")
        rate = gd.placeholder(gd.float32, (), name="dropout_rate")
        for channels in (16, 32):
            with gd.name_scope("conv"):
                kernel, bias = weights(3, 3, x.shape[-1], channels)
                x = gd.nn.relu(gd.nn.conv(x, kernel, padding="SAME") + bias)
        with gd.name_scope("dense"):
            x = gd.reshape(gd.nn.max_pool(x, 2), ("batch", 4 * 4 * 32))
            kernel, bias = weights(x.shape[-1], 10)
            logits = gd.nn.dropout(x, rate) @ kernel + bias
        loss = gd.mean(gd.nn.cross_entropy(logits, labels))
        accuracy = gd.mean(gd.astype(gd.argmax(logits, axis=1) == labels, gd.float32))
        steps = gd.variable(0, name="steps", trainable=False)
        with graph.scope.with_control_dependencies([gd.optimizers.Adam(0.003).minimize(loss)]):
            step = steps.assign_add(1).op
    return Classifier(graph, images, labels, rate, accuracy, loss, step, steps)


def train(epochs: int, checkpoint: Path | None, seed: int = 0) -> float:
    """Trains until `epochs` are done, and gives the accuracy on images that it never saw."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    seen, held_out, labels, answers = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    model, batches = build(), len(seen) // BATCH
    with gd.Session(model.graph, seed=seed) as session, Progress() as progress:
        if checkpoint and checkpoint.exists():
            session.restore(checkpoint)
        done = int(session.run(model.steps))
        bar = progress.add_task("Training", total=epochs * batches, completed=done)
        for epoch in range(done // batches, epochs):
            # The order depends only on the epoch, so a resumed run sees the same batches.
            order = np.random.default_rng(epoch).permutation(len(seen))[: batches * BATCH]
            for rows in order.reshape(batches, BATCH):
                feeds = {
                    model.images: seen[rows],
                    model.labels: labels[rows],
                    model.dropout_rate: 0.3,
                }
                loss, _ = session.run([model.loss, model.step], feeds)
                progress.update(bar, advance=1, description=f"Epoch {epoch + 1}, loss {loss:.3f}")
            if checkpoint:
                session.save(checkpoint)
        feeds = {model.images: held_out, model.labels: answers, model.dropout_rate: 0}
        return float(session.run(model.accuracy, feeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20, help="in all, with those already done")
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        accuracy = train(options.epochs, options.checkpoint, options.seed)
    except gd.GraphError as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")
    print(f"Held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()

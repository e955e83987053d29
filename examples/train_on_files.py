"""Trains a classifier on a folder of images, and goes on where it stopped if it is started again.

python examples/train_on_files.py digits --write-digits
python examples/train_on_files.py photos --checkpoint photos.safetensors

The folder has a subfolder of images for each class.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import MofNCompleteColumn, Progress

import graphdsl as gd

SIDE, WIDTH, BATCH = 8, 64, 32


def write_digits(folder: Path) -> None:
    """Writes scikit-learn's copy of the UCI digits (Alpaydin and Kaynak) as PNG files."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / str(label) / f"{number}.png")


def read_image(path: np.ndarray) -> np.ndarray:
    with Image.open(os.fsdecode(path.item())) as image:
        return np.asarray(image.convert("L").resize((SIDE, SIDE)), np.float32).ravel() / 255


def batches_of(files: list[tuple[Path, int]], epochs: int) -> gd.data.Dataset:
    def decoded(path: gd.Output, label: gd.Output) -> tuple[gd.Output, gd.Output]:
        return gd.py_func(read_image, [path], gd.float32, [SIDE * SIDE]), label

    # The paths are shuffled, not the images, so memory and checkpoints hold few of those.
    paths = gd.data.from_sequence(files, (gd.string, gd.int32), ((), ()))
    images = paths.shuffle(len(files)).repeat(epochs).map(decoded, num_parallel_calls=2)
    return images.batch(BATCH, drop_remainder=True).prefetch()


def dense(x: gd.Output, width: int, name: str) -> gd.Output:
    with gd.name_scope(name):
        start = gd.random.normal((x.shape[1], width), stddev=x.shape[1] ** -0.5)
        return x @ gd.variable(start, name="kernel") + gd.variable(gd.zeros(width), name="bias")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write-digits", action="store_true", help="first fill it with digits")
    parser.add_argument("--checkpoint", type=Path, help="by default FOLDER.safetensors")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    folder = options.folder.resolve()
    checkpoint = options.checkpoint or Path(f"{folder}.safetensors")
    if options.write_digits:
        write_digits(folder)
    classes = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
    files = [(path, n) for n, each in enumerate(classes) for path in sorted(each.glob("[!.]*"))]
    if min(options.epochs, options.save_every) < 1:
        parser.error("--epochs and --save-every must be at least 1")
    if len(files) < BATCH:
        parser.error(f"{folder} needs a subfolder for each class, with {BATCH} images in all")

    with gd.Graph() as graph:
        batches = batches_of(files, options.epochs).make_iterator("batches")
        images, labels = batches.get_next()
        hidden = gd.nn.BatchNormLayer(WIDTH)(dense(images, WIDTH, "hidden"), training=True)
        logits = dense(gd.nn.dropout(gd.nn.relu(hidden), 0.1), len(classes), "output")
        loss = gd.mean(gd.nn.cross_entropy(logits, labels))
        steps = gd.variable(0, name="steps", trainable=False)
        step = loss, steps.assign_add(1), gd.optimizers.Adam(0.01).minimize(loss)

    with gd.Session(graph, seed=0) as session:
        session.run(batches.initializer)
        if checkpoint.exists():
            session.restore(checkpoint)
        try:
            train(
                session, step, len(files) * options.epochs // BATCH, checkpoint, options.save_every
            )
        except KeyboardInterrupt:
            print("Stopped. The same command goes on from here.")
        session.save(checkpoint)
        print(f"Saved {checkpoint} after {session.run(steps)} steps")


def train(session: gd.Session, step: tuple, total: int, checkpoint: Path, save_every: int) -> None:
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar:
        task = bar.add_task("Training", total=total, completed=int(session.run("steps")))
        while True:
            try:
                loss, done, _ = session.run(step)
            except gd.OutOfRangeError:
                return
            except gd.InvalidArgumentError as error:  # a file that is no image
                print(error.diagnostics[0].headline, file=sys.stderr)
                continue
            bar.update(task, completed=int(done), description=f"Loss {loss:.3f}")
            if done % save_every == 0:
                session.save(checkpoint)


if __name__ == "__main__":
    main()

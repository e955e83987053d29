"""Frozen TensorFlow models per run, against TensorFlow's `Session.run`."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import graphdsl as gd
from benchmarks.timing import paired, report, seconds
from tests.support import graphdefs, keras_models

ROUNDS = 21


def runs(graph: gd.Graph, path: Path, fetches: list[str], feeds: Any) -> list[Callable[[], Any]]:
    graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    ours, theirs = gd.Session(graph), keras_models.tensorflow_session(graph_def)
    for pair in zip(ours.run(fetches, feeds), theirs.run(fetches, feeds), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-3)
    return [lambda: ours.run(fetches, feeds), lambda: theirs.run(fetches, feeds)]


def timed(title: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> list[list[float]]:
    times = paired(ours, peer, ROUNDS, calls=max(1, round(0.05 / seconds(peer, 3))))
    report(f"{title} / TensorFlow", *times)
    return times


with tempfile.TemporaryDirectory() as temporary:
    for name in ("ResNet50", "MobileNetV2"):
        keras_models.frozen(keras_models.image_model(name, 224), path := Path(temporary, "m.pb"))
        graph = gd.load(path)
        for batch in (1, 8):
            images = np.random.default_rng(0).normal(size=(batch, 224, 224, 3)).astype(np.float32)
            timed(
                f"Keras {name} at batch {batch}",
                *runs(graph, path, ["Identity:0"], {"x:0": images}),
            )

measured = []
for folder in sorted(graphdefs.PUBLISHED.glob("models/*/")):
    graph, feeds, fetches, _ = graphdefs.load_case(folder)
    measured.append(timed(folder.name, *runs(graph, folder / "graph.pb", fetches, feeds)))
if measured:
    means = [
        list(map(statistics.geometric_mean, zip(*side, strict=True)))
        for side in zip(*measured, strict=True)
    ]
    report(f"The geometric mean of those {len(measured)} models", *means)
else:
    print(f"The published models are skipped: there are none in {graphdefs.PUBLISHED}")

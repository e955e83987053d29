"""MiniLM with a closed gate on every layer's output, against the same session with no watch."""

import numpy as np

import graphdsl as gd
from benchmarks.timing import compare
from examples.sentence_similarity import build, download
from graphdsl.debug.tfdbg.listener import Listener

config, weights = download()
encoder = build(config, weights)
ends = {op.name.partition("/")[0]: op for op in encoder.graph.operations}
layers = [ends[f"layer{n}"] for n in range(config["num_hidden_layers"])]
session = gd.Session(encoder.graph)
ids = np.random.default_rng(0).integers(1000, 20000, (8, 128), np.int32)
feeds = {encoder.ids: ids, encoder.mask: np.ones(ids.shape, bool)}
arrived: list[object] = []

with Listener([], lambda note: None, lambda key, value: arrived.append(key)).serving(0) as url:

    def watched() -> np.ndarray:
        with gd.debug.watch(session, layers, url, gated=True):
            return session.run(encoder.hidden, feeds)

    np.testing.assert_allclose(watched(), session.run(encoder.hidden, feeds), atol=1e-5)
    compare(
        "MiniLM at 8 x 128 tokens, 6 closed gates / no watch",
        watched,
        lambda: session.run(encoder.hidden, feeds),
        rounds=31,
        calls=3,
    )
assert not arrived

"""An Adagrad step on 4,096 samples of 8 ids, against TensorFlow's sparse CPU ops."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphdsl as gd
from benchmarks.timing import compare

SAMPLES, IDS, WIDTH, RATE = 4096, 8, 64, 0.1


def batches_of(rows: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return itertools.cycle([random.integers(0, rows, (SAMPLES, IDS), np.int32) for _ in range(50)])


def ours(rows: int) -> Callable[[], object]:
    layer = gd.embedding.Layer(
        {"x": gd.embedding.Table("t", rows, WIDTH, gd.embedding.Adagrad(RATE))}
    )
    with gd.Graph() as graph:
        ids = gd.placeholder(gd.int32, (SAMPLES, IDS))
        loss = gd.sum(gd.square(layer.lookup({"x": gd.embedding.Bags(ids)})["x"]))
        step = layer.minimize(loss)
        after = layer.lookup({"x": [0]})["x"]  # which makes the run wait for the update
        session, batches = gd.Session(graph), batches_of(rows)
        session.run(layer.assign("t", gd.ones((rows, WIDTH))))
    return lambda: session.run([loss, step, after], {ids: next(batches)})[0]


def theirs(rows: int) -> Callable[[], object]:
    table, sums = (tf.Variable(tf.fill((rows, WIDTH), fill)) for fill in (1.0, 0.1))
    samples, batches = tf.repeat(tf.range(SAMPLES), IDS), batches_of(rows)

    @tf.function
    def step(ids: tf.Tensor) -> tf.Tensor:
        """What embedding_lookup_sparse does, without the cost of a SparseTensor."""
        distinct, places = tf.unique(tf.reshape(ids, [-1]))
        found = tf.gather(table, distinct)
        with tf.GradientTape() as tape:
            tape.watch(found)
            loss = tf.reduce_sum(tf.square(tf.sparse.segment_mean(found, places, samples)))
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=table.handle,
            accum=sums.handle,
            lr=RATE,
            grad=tape.gradient(loss, found),
            indices=distinct,
        )
        return loss

    return lambda: step(next(batches)).numpy()


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


large, small, peer = ours(1_000_000), ours(100_000), theirs(1_000_000)
np.testing.assert_allclose([large() for _ in range(5)], [peer() for _ in range(5)], 1e-3)
title = "Adagrad on 4,096 x 8 ids of 1,000,000 x 64"
compare(f"{title} / TensorFlow", large, peer, rounds=21, calls=10)
compare(f"{title} / our own on 100,000", large, small, rounds=21, calls=10)
Path("/proc/self/clear_refs").write_text("5")  # Linux then measures the peak afresh
before = peak_megabytes()
for _ in range(50):
    large()
print(f"50 steps raise the peak memory by {peak_megabytes() - before:.0f} MB; the table has 256 MB")

"""Save and load a chain of elementwise ops as text. Times are per op."""

import tempfile
from pathlib import Path

import tensorflow as tf
from google.protobuf import text_format

import graphdsl as gd
from benchmarks.chain import SHAPE, chain
from benchmarks.timing import compare, report, seconds

OPS = 100_000


def built(ops: int) -> gd.Graph:
    with gd.Graph() as graph:
        inputs = [gd.placeholder(gd.float32, ("batch", SHAPE[1])) for _ in range(3)]
        chain(gd.tanh, *inputs, ops)
    return graph


def ours(graph: gd.Graph) -> gd.Graph:
    gd.save(graph, folder / "chain.gdsl")
    return gd.load(folder / "chain.gdsl")


def with_tensorflow() -> tf.Graph:
    path = tf.io.write_graph(theirs, str(folder), "chain.pbtxt")
    with tf.Graph().as_default() as graph:
        parsed = text_format.Parse(Path(path).read_text(), tf.compat.v1.GraphDef())
        tf.import_graph_def(parsed, name="")
    return graph


with tempfile.TemporaryDirectory() as name:
    folder, small, large = Path(name), built(OPS // 10), built(OPS)
    long = [seconds(lambda: ours(large)) / OPS for _ in range(3)]
    short = [seconds(lambda: ours(small), 10) / (OPS // 10) for _ in range(3)]
    report("Save and load 100,000 ops, per op / our own 10,000", long, short)
    with tf.Graph().as_default() as theirs:
        inputs = [tf.compat.v1.placeholder(tf.float32, (None, SHAPE[1])) for _ in range(3)]
        chain(tf.tanh, *inputs, OPS)
    title = "Save and load 100,000 ops as text / TensorFlow's .pbtxt"
    compare(title, lambda: ours(large), with_tensorflow, rounds=3, units=OPS)

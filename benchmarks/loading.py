"""Loading frozen ResNet50, against TensorFlow's parse and `import_graph_def`."""

import tempfile
from pathlib import Path

import tensorflow as tf

import graphdsl as gd
from benchmarks.timing import compare
from tests.support import keras_models


def with_tensorflow(path: Path) -> None:
    graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")


with tempfile.TemporaryDirectory() as folder:
    keras_models.frozen(keras_models.image_model("ResNet50", 224), path := Path(folder, "m.pb"))
    compare(
        "Load and validate frozen ResNet50 / TensorFlow's import",
        lambda: gd.validate(gd.load(path)),
        lambda: with_tensorflow(path),
        rounds=11,
    )

"""Embeddings against TensorFlow's CPU ops, and configurations against its messages."""

import numpy as np
import pytest
from embedding_model import BATCH, OPTIMIZERS, batches, start, train

import graphdsl as gd
from graphdsl import embedding, ops

pytestmark = pytest.mark.oracle


def apply(optimizer, variables, rows, gradient):
    import tensorflow as tf

    raw, rate, handles = tf.raw_ops, optimizer.learning_rate, [v.handle for v in variables]
    if isinstance(optimizer, embedding.SGD):
        variables[0].scatter_sub(tf.IndexedSlices(rate * gradient, rows))
    elif isinstance(optimizer, embedding.Adagrad):
        raw.ResourceSparseApplyAdagrad(
            var=handles[0], accum=handles[1], lr=rate, grad=gradient, indices=rows
        )
    elif isinstance(optimizer, embedding.Adam):
        w, m, v = parts = [tf.Variable(tf.gather(each, rows)) for each in variables]
        raw.ResourceApplyAdam(
            var=w.handle, m=m.handle, v=v.handle, beta1_power=0.0, beta2_power=0.0, lr=rate,
            beta1=optimizer.beta1, beta2=optimizer.beta2, epsilon=optimizer.epsilon, grad=gradient,
        )  # fmt: skip
        for each, part in zip(variables, parts, strict=True):
            each.scatter_update(tf.IndexedSlices(part.value(), rows))
    else:
        raw.ResourceSparseApplyFtrl(
            var=handles[0], accum=handles[1], linear=handles[2], grad=gradient, indices=rows,
            lr=rate, l1=optimizer.l1, l2=optimizer.l2 + optimizer.beta / (2 * rate),
            lr_power=optimizer.lr_power, multiply_linear_by_lr=optimizer.multiply_linear_by_lr,
        )  # fmt: skip


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: each.OP_NAME)
def test_twenty_steps(optimizer, combiner):
    import tensorflow as tf

    variables, expected = list(map(tf.Variable, start(optimizer))), []
    for samples, ids, weights, target in batches(20):
        places = np.stack([samples, np.arange(len(ids))], axis=1)
        sparse = (tf.SparseTensor(places, values, [BATCH, len(ids)]) for values in (ids, weights))
        with tf.GradientTape() as tape:
            found = tf.nn.safe_embedding_lookup_sparse(variables[0], *sparse, combiner)
            loss = tf.reduce_sum(tf.square(found - target)) / 2
        rows = np.unique(ids)
        dense = tf.convert_to_tensor(tape.gradient(loss, variables[0]))
        apply(optimizer, variables, rows, tf.gather(dense, rows))
        expected.append(found.numpy())
    activations, slots = train(optimizer, combiner)
    np.testing.assert_allclose(activations, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(slots, [v.numpy() for v in variables], rtol=1e-4, atol=1e-5)


TEXT = """
table_descriptor {
  name: "a" vocabulary_size: 5000000000 dimension: 8
  optimization_parameters {
    adam { beta1: 0.5 beta2: 0.75 epsilon: 0.25 use_sum_inside_sqrt: true }
    learning_rate { dynamic { tag: 0 } }
    clipping_limits { upper { value: 2 } }
    gradient_clipping_limits { lower { value: -1 } upper { value: 0 } }
  }
}
table_descriptor {
  name: "b" vocabulary_size: 7 dimension: 2
  optimization_parameters {
    ftrl { l1: 1 l2: 2 lr_power: -0.5 beta: 3 multiply_linear_by_lr: true }
    learning_rate { constant: 0 }
  }
}
feature_descriptor { name: "x" table_id: 1 input_shape: [4, 3] }
feature_descriptor { name: "y" input_shape: 2 }
mode: INFERENCE num_hosts: 2 num_tensor_cores: 4 sharding_strategy: MOD
"""


def parsed(text):
    from google.protobuf import text_format
    from tensorflow.core.protobuf.tpu import tpu_embedding_configuration_pb2 as messages

    return text_format.Parse(text, messages.TPUEmbeddingConfiguration())


def test_our_classes_are_tensorflows_message(graph):
    import tensorflow as tf

    adam = embedding.Adam(
        embedding.Dynamic(0), 0.5, 0.75, 0.25, limits=(None, 2), gradient_limits=(-1, 0)
    )
    a = embedding.Table("a", 5_000_000_000, 8, adam)
    b = embedding.Table("b", 7, 2, embedding.FTRL(0, 1, 2, -0.5, 3, True))
    config = embedding.Config(
        [a, b],
        [embedding.Feature("x", b, [4, 3]), embedding.Feature("y", a, [2])],
        mode="inference",
        sharding_strategy="mod",
        num_hosts=2,
        num_tensor_cores=4,
    )
    theirs = parsed(TEXT)
    assert type(theirs).FromString(bytes(config)) == theirs
    content = theirs.SerializeToString()
    assert embedding.describe(content).config == config
    with tf.Graph().as_default():
        expected = tf.raw_ops.RecvTPUEmbeddingActivations(num_outputs=2, config=content)
    ours = ops.RecvTPUEmbeddingActivations.create(graph.scope, 2, content).outputs
    assert [list(x.shape) for x in ours] == [x.shape.as_list() for x in expected]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("mode: INFERENCE", "", "UNSPECIFIED"),
        ("mode:", "pipeline_execution_with_tensor_core: true mode:", "sets pipeline_execution"),
        ("mode:", 'profile_data_directory: "a" mode:', "sets profile_data_directory"),
        ("mode:", "spmd_sharding { enabled: true } mode:", "sets spmd_sharding"),
        ("mode:", "batch_size_per_tensor_core: 2 mode:", "with features"),
        ("beta1:", "use_non_lazy_adam: true beta1:", "'a' sets use_non_lazy_adam"),
        ("adam {", "weight_decay_factor: 0.1 adam {", "sets weight_decay_factor"),
        ("adam {", "gradient_accumulation_status: DISABLED adam {", "sets gradient_accumulation"),
        ("adam {", "simulated_quantization { enabled: true } adam {", "sets simulated"),
        ("adam {", "low_dimensional_packing_status: ENABLED adam {", "sets low_dimensional"),
        ("adam {", "hot_id_replication_configuration { status: ENABLED } adam {", "sets hot_id"),
        (
            TEXT[TEXT.index("ftrl") : TEXT.index("learning_rate { con")],
            "momentum {}",
            "'b' needs one of",
        ),
        ("tag: 0", "tag: 1", "count up from 0"),
        ("table_id: 1", "table_id: 2", "of no table"),
        ("table_id: 1", "", "'b' has no feature"),
    ],
)
def test_what_we_would_not_honour_is_refused(graph, old, new, reason):
    content = parsed(TEXT.replace(old, new)).SerializeToString()
    with pytest.raises(gd.ValidationError, match=reason):
        ops.ExecuteTPUEmbeddingPartitioner.create(graph.scope, content)


def test_each_op_has_tensorflows_names():
    from tensorflow.python.framework import op_def_registry

    for name in (name for name in ops.__all__ if "TPUEmbedding" in name):
        theirs, ours = op_def_registry.get(name), getattr(ops, name).schema
        assert [f.name for f in ours.inputs] == [arg.name for arg in theirs.input_arg]
        assert [f.name for f in ours.outputs] == [arg.name for arg in theirs.output_arg]
        implied = {"N", "NN", "T1", "T2", "T3"}
        assert {f.name for f in ours.attrs} == {attr.name for attr in theirs.attr} - implied

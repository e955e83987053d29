"""The profiler and the first difference, on MiniLM."""

import numpy as np
import pytest

import graphdsl as gd

pytestmark = pytest.mark.oracle

FEEDS = {"ids": np.arange(1000, 1128).reshape(2, 64), "mask": np.ones((2, 64), bool)}


def session(backend="jax", **changes):
    import sentence_similarity as example

    config, weights = example.download()
    for key, change in changes.items():
        weights[key] = change(weights[key].copy())
    return gd.Session(example.build(config, weights).graph, backend)


def test_a_product_ten_times_larger_comes_first():
    changes = {
        "encoder.layer.2.intermediate.dense.weight": lambda w: np.tile(w, (10, 1)),
        "encoder.layer.2.intermediate.dense.bias": lambda b: np.tile(b, 10),
        "encoder.layer.2.output.dense.weight": lambda w: np.tile(w, (1, 10)),
    }
    found = gd.profile(session(**changes), "sentences", FEEDS)
    products = {f"layer2/feed_forward/{each}/MatMul" for each in ("dense", "dense_1")}
    assert set(list(found.ops)[:2]) == products and next(iter(found.scopes)) == "layer2"
    assert {found.flops[name] for name in products} == {2 * 128 * 384 * 15360}


def test_the_op_that_reads_a_changed_weight_is_the_first_to_differ():
    def nudged(weight):
        weight[5, 7] += 0.01
        return weight

    other = session(**{"encoder.layer.3.attention.self.key.weight": nudged})
    found = gd.debug.compare(session(), other, "sentences", FEEDS)
    assert found.op.name == "layer3/attention/key/MatMul" and "x @ kernel" in str(found)
    assert set(np.argwhere(found.differs)[:, 2]) == {5}


def test_two_right_backends_agree():
    assert gd.debug.first_difference(session(), session("numpy"), "sentences", FEEDS) is None

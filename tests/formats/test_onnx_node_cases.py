"""ONNX's own node tests: all of them on NumPy, and every twelfth on JAX."""

import collections

import pytest
from onnx_cases import node_cases, verdict


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "step"), [("numpy", 1), ("jax", 12)])
def test_none_is_wrong_and_nearly_all_pass(backend, step):
    verdicts = {case[0]: verdict(case, backend) for case in node_cases()[::step]}
    assert {name: reason for name, (word, reason) in verdicts.items() if word == "WRONG"} == {}
    counts = collections.Counter(word for word, _ in verdicts.values())
    assert counts["pass"] > 0.93 * counts.total() > 100, counts

import inspect

import numpy as np
from hypothesis import given

import graphdsl as gd
from graphdsl.linalg.matrices import Factoring
from graphdsl.lower.registry import RULES, is_beyond_stablehlo
from graphdsl.testing import op_cases


def run(backend, function, *arrays):
    """`function` of fed arrays, each declared with a named size on every axis."""
    arrays = [np.asarray(a, np.float32) if is_plain_float(a) else np.asarray(a) for a in arrays]
    with gd.Graph() as graph:
        inputs = [
            gd.placeholder(a.dtype, [f"size{i}_{axis}" for axis in range(a.ndim)])
            for i, a in enumerate(arrays)
        ]
        fetches = function(*inputs)
    with gd.Session(graph, backend) as session:
        return session.run(fetches, dict(zip(inputs, arrays, strict=True)))


def is_plain_float(value):
    return not hasattr(value, "dtype") and np.asarray(value).dtype.kind == "f"


def assert_same(actual, expected, dtype=None):
    """Exactly the same shape and values, and the same dtype if one is given."""
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype or actual.dtype), strict=True)


def floats(*shape, name=None):
    return gd.placeholder(gd.float32, shape, name=name)


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


SAMPLED = [op for name in gd.ops.__all__ if (op := getattr(gd.ops, name)).defines("sample")]
STORABLE = [op for op in SAMPLED if op is not gd.ops.PyFunc]
ON_DEVICE = {
    op for name in gd.ops.__all__ if (op := getattr(gd.ops, name)) in RULES or op.defines("expand")
}
LOWERED = [op for op in SAMPLED if op in ON_DEVICE]
FACTORING = [op for op in LOWERED if issubclass(op, Factoring)]
EXPORTABLE = [
    op
    for op in LOWERED
    if op not in FACTORING
    or op.OP_NAME in {"Cholesky", "CholeskySolve", "TriangularSolve", "MatrixNorm", "MatrixPower"}
]
"""The ops of which some uses, or all, need nothing that StableHLO lacks."""


def pure_module(case):
    """The text of the case's module, or None if it needs what StableHLO lacks."""
    try:
        return gd.to_stablehlo(list(case.feeds), case.fetches, case.dims, status=True)
    except gd.UnimplementedError as error:
        assert is_beyond_stablehlo(error) and any(
            op.is_a(Factoring) for op in case.graph.operations
        )
        return None


def exported_cases(op_class):
    """Drawn uses of an op, each with the text of its module."""
    found = []

    @given(op_cases(op_class))
    def collect(case):
        has_strings = any(x.dtype == gd.string for op in case.graph.operations for x in op.outputs)
        if not has_strings and (text := pure_module(case)):
            found.append((case, text))

    collect()
    assert found
    return found


def text(*lines):
    """A graph's text form, around some statements."""
    return "\n".join(["graphdsl 1", *lines, "end graph", ""])


def results_by_name(graph, case):
    """What a drawn case's fetches are in another graph with the same names."""
    feeds = {x.name: value for x, value in case.feeds.items()}
    return gd.Session(graph, "numpy").run([x.name for x in case.fetches], feeds)

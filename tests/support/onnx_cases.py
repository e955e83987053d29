"""Scores the importer on ONNX's node tests.

    python tests/support/onnx_cases.py [--backend numpy] [--cache FILE] [PATTERN ...]

A case counts if all its inputs and outputs are tensors of graphdsl's dtypes. It passes if it gives
the expected dtypes, shapes and values at the case's own tolerance, with only the ops that are sized
by data on the host. Where the importer asks for an input as a constant, it is given as one.
"""

import argparse
import ast
import collections
import fnmatch
import functools
import pickle
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

import graphdsl as gd
from graphdsl.formats.onnx.messages import nested_nodes
from graphdsl.formats.onnx.tensors import NUMBERS
from graphdsl.ir.traversal import needed, nested
from graphdsl.lower.registry import runs_on_device
from graphdsl.random.keys import Draw

BELOW_ROUNDING = {
    "test_logsoftmax_small_log_probability_*_expanded*": "its graph takes log(1 + a tiny number)",
    "test_dft_inverse*": "it expects the noise of NumPy's FFT, where the true value is 0",
    "test_attention_4d_causal_fp16*": "it expects the rounding of NumPy's float16 softmax",
}
"""Cases whose tolerance is finer than their arithmetic. They do not pass. They are called inexact,
and not wrong, if no error is above two units in the last place of their largest value, or of 1."""


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    data_sets: list
    rtol: float
    atol: float


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    cases = [(t.name, t.model, t.data_sets, t.rtol, t.atol) for t in tests]
    return sorted((each for each in cases if _is_of_tensors(each[1].graph)), key=lambda c: c[0])


def _is_of_tensors(graph):
    numbers = {number for dtype, number in NUMBERS.items() if dtype is not gd.string}
    return all(each.type.tensor_type.elem_type in numbers for each in (*graph.input, *graph.output))


def _array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def loaded(model, feeds):
    """The graph, with the inputs that it asks for as constants, and the feeds that are left."""
    constants = {}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, file := Path(folder, "model.onnx"))
        while True:
            try:
                graph = gd.load(file, constants)
            except gd.LoadError as error:
                asked = map(ast.literal_eval, re.findall(r"('[^']*'): VALUE", str(error)))
                if not (more := {name: feeds[name] for name in asked if name not in constants}):
                    raise
                constants |= more
            else:
                return graph, {name: x for name, x in feeds.items() if name not in constants}


def verdict(case, backend="jax"):
    """One of pass, refused, random, inexact and WRONG, and the reason."""
    case = Case(*case)
    names = [each.name for each in case.model.graph.output]
    for inputs, outputs in case.data_sets:
        feeds = {
            each.name: _array(x) for each, x in zip(case.model.graph.input, inputs, strict=False)
        }
        try:
            graph, feeds = loaded(case.model, feeds)
        except gd.LoadError as error:
            return "refused", error.diagnostics[0].headline
        except gd.GraphError as error:
            return "WRONG", f"it is not refused by name: {error}"
        operations = list(nested(needed(list(map(graph.output, names)), ())))
        try:
            with gd.Session(graph, backend, optimize=False, seed=0) as session:
                results = session.run(names, feeds)
        except gd.GraphError as error:
            return "WRONG", f"it loads, and fails: {error}"
        is_random = any(op.is_a(Draw) for op in operations)
        for name, found, wanted in zip(names, results, map(_array, outputs), strict=True):
            if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                return (
                    "WRONG",
                    f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}",
                )
            if not _agree(found, wanted, case):
                reason = f"{name} is {found.ravel()[:6]}, not {wanted.ravel()[:6]}"
                if _is_within_rounding(found, wanted, case):
                    return "inexact", reason
                return "random" if is_random else "WRONG", reason
        if hosted := [op for op in operations if not _may_run_where_it_does(op)]:
            return "WRONG", f"{hosted[0]} runs on the host"
    return "pass", ""


def _may_run_where_it_does(op):
    return runs_on_device(op) or op.signature.unnamed or op.spec.regions or not op.inputs


def _agree(found, wanted, case):
    if found.dtype.kind in "biu":
        return np.array_equal(found, wanted)
    is_bfloat16 = found.dtype == gd.bfloat16.dtype
    rtol = max(case.rtol, 2.0**-6) if is_bfloat16 else case.rtol  # as in ONNX's runner
    return np.allclose(found.astype("f8"), wanted.astype("f8"), rtol, case.atol, equal_nan=True)


def _is_within_rounding(found, wanted, case):
    if not any(fnmatch.fnmatch(case.name, pattern) for pattern in BELOW_ROUNDING):
        return False
    found, exact = found.astype("f8"), wanted.astype("f8")
    unit = ml_dtypes.finfo(wanted.dtype).eps * max(np.abs(exact).max(), 1)
    return np.abs(found - exact).max() <= 2 * unit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", help="of the cases' names, or of the ops in them")
    parser.add_argument("--backend", default="jax")
    parser.add_argument(
        "--cache", type=Path, help="keep the cases here, since they are slow to make"
    )
    args = parser.parse_args()
    if args.cache and not args.cache.exists():
        args.cache.write_bytes(pickle.dumps(node_cases()))
    counts = collections.Counter()
    for case in pickle.loads(args.cache.read_bytes()) if args.cache else node_cases():
        words = {case[0], *(node.op_type for node in nested_nodes(case[1].graph))}
        if any(fnmatch.filter(words, each) for each in args.patterns or ["*"]):
            word, reason = verdict(case, args.backend)
            counts[word] += 1
            if word != "pass":
                print(f"{word:8}{case[0]}: {' '.join(reason.split())[:300]}", flush=True)
    print(
        f"Of {counts.total():,} cases on {args.backend}:",
        ", ".join(f"{n:,} {w}" for w, n in counts.most_common()),
    )
    return bool(counts["WRONG"])


if __name__ == "__main__":
    sys.exit(main())

"""Holds `vmap` to a loop, and `jvp` to `gradients`."""

from collections.abc import Sequence, Set
from typing import Literal

import numpy as np

from graphdsl.array import reductions
from graphdsl.array.complex_numbers import conj, real
from graphdsl.array.sources import placeholder
from graphdsl.autodiff.gradients import gradients
from graphdsl.autodiff.tangents import jvp
from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Output
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import as_parts, from_parts
from graphdsl.ir.types.dtypes import Array
from graphdsl.passes.inliner import inline
from graphdsl.runtime.session import Session
from graphdsl.testing.arrays import disagreement
from graphdsl.testing.case import Case
from graphdsl.transforms.mapping import vmap

_Backend = Literal["jax", "numpy"]


def check_vmap(case: Case, mapped: Set[Output], backend: _Backend = "numpy") -> bool:
    """Asserts that the case under `vmap` over the `mapped` feeds equals a loop over examples.

    Returns False if `vmap` refused it for an effect, an unknown rank or a size that data decides.
    """
    examples = [case.feeds | {x: _another(case.feeds[x]) for x in mapped}, case.feeds]
    with Graph() as graph:
        inputs = {
            x: placeholder(x.dtype, ["examples", *x.shape] if x in mapped else x.shape)
            for x in case.feeds
        }

        def one(*given: Output) -> list[Output]:
            return inline(case.graph, dict(zip(inputs, given, strict=True)), case.fetches)

        try:
            results = vmap(one, [0 if x in mapped else None for x in inputs])(*inputs.values())
        except UnimplementedError:
            assert _may_be_refused(case), "vmap refuses it"
            return False
    with Session(case.graph, "numpy") as session:
        try:
            looped = [session.run(case.fetches, feeds) for feeds in examples]
        except InvalidArgumentError:  # the other example is not valid
            examples, looped = [case.feeds], [session.run(case.fetches, case.feeds)]
    feeds = {
        new: np.stack([each[x] for each in examples]) if x in mapped else case.feeds[x]
        for x, new in inputs.items()
    }
    with Session(graph, backend, precision="highest", optimize=False) as session:
        found = session.run(results, feeds)
    for y, actual, column in zip(case.fetches, found, zip(*looped, strict=True), strict=True):
        expected = np.stack([np.array(each, y.dtype.dtype) for each in column])
        difference = disagreement(actual, expected)
        assert not difference, (
            f"wrong under vmap of {sorted(x.name for x in mapped)}: {y.name} has {difference}"
        )
    return True


def _another(value: Array) -> Array:
    """Other values that are in the same order and range, and were not rounded."""
    if value.dtype.hasobject:
        return value
    kind = value.dtype.kind
    if kind == "c":  # part by part, since a complex division makes NaN of an infinity
        return from_parts(as_parts(value) / 2, dtypes.as_dtype(value.dtype))
    return np.asarray(
        ~value if kind == "b" else value // 2 if kind in "iu" else value / 2, value.dtype
    )


def _may_be_refused(case: Case) -> bool:
    return any(
        op.signature.unnamed
        or op.spec.effects == "writes"
        or any(y.rank is None for y in op.outputs)
        for op in nested(needed(case.fetches, ()))
    )


def check_jvp(case: Case, backend: _Backend = "numpy") -> bool:
    """Asserts that `jvp` is the transpose of `gradients`: `u . jvp(v)` equals `gradients(u) . v`.

    Draw the case with `smooth=True`. Returns False if it has nothing finite to compare.
    """
    wide = dtypes.float64, dtypes.complex128
    xs, ys = ([x for x in some if x.dtype in wide] for some in (case.feeds, case.fetches))
    if not xs or not ys:
        return False
    feeds, rng = dict(case.feeds), np.random.default_rng(0)

    def drawn(x: Output, shape: Sequence[int]) -> Output:
        new = placeholder(x.dtype, None if x.rank is None else x.shape)
        parts = rng.normal(size=(2, *shape))
        feeds[new] = parts[0] if x.dtype is dtypes.float64 else parts[0] + 1j * parts[1]
        return new

    with case.graph, Session(case.graph, "numpy") as exact:
        us = [drawn(y, value.shape) for y, value in zip(ys, exact.run(ys, feeds), strict=True)]
        vs = [drawn(x, feeds[x].shape) for x in xs]
        tangents = jvp(ys, xs, vs)
        assert all(t.dtype is y.dtype for t, y in zip(tangents, ys, strict=True))
        terms = [reductions.sum(real(conj(u) * y)) for u, y in zip(us, ys, strict=True)]
        slopes = gradients(sum(terms[1:], terms[0]), xs)
        with Session(case.graph, backend) as session:
            found = session.run([tangents, slopes], feeds)
    products = [
        np.concatenate([(feeds[w].conj() * x).real.ravel() for w, x in zip(*pair, strict=True)])
        for pair in zip((us, vs), found, strict=True)
    ]
    if not all(np.isfinite(each).all() for each in products):
        return False
    forwards, backwards = (each.sum() for each in products)
    allowed = 1e-6 * (1e-3 + sum(np.abs(each).sum() for each in products))
    assert abs(forwards - backwards) <= allowed, f"wrong jvp: {forwards}, not {backwards}"
    return True

"""Each op gives the numpy backend's results inside a padded loop, whatever the padding holds."""

from unittest import mock

import numpy as np
import pytest
from helpers import LOWERED
from hypothesis import assume, given, settings, strategies as st
from padding import Poison, assert_documented, difference

import graphdsl as gd
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.types.sizes.dims import substituted
from graphdsl.lower.padded.lowering import PaddedLowering
from graphdsl.lower.registry import RULES
from graphdsl.passes.copies import Copier
from graphdsl.testing import graphs, op_cases

MOST_ELEMENTS = 2**14
MOVING = [op for op in LOWERED if op in RULES and not op.IS_ELEMENTWISE and op is not Const]
"""The primitives that may move elements. Random graphs have the other ops too."""


class Poisoning(Poison, PaddedLowering):
    pass


class InLoop:
    """A case as the one turn of a loop, in which a scalar feed gives each name its size."""

    def __init__(self, case, bounds):
        self.case, self.bounds = case, bounds
        with gd.Graph() as self.graph:
            self.wanted = {name: gd.placeholder(gd.int32, ()) for name in bounds}
            self.wholes = {
                x: gd.placeholder(x.dtype, [max(n, 0) for n in x.shape.evaluate(bounds)])
                for x in case.feeds
            }
            start = [[gd.zeros([0], dtype=x.dtype), np.zeros(x.rank, "i4")] for x in case.fetches]
            # The last item grows, so that the loop is padded whatever the case gives.
            *self.results, _ = gd.scan(
                self.turn, [*start, gd.zeros([0])], length=1, max_size=MOST_ELEMENTS
            )[0]

    def turn(self, carry, _):
        rulers = {name: gd.zeros([n])[: self.wanted[name]] for name, n in self.bounds.items()}
        sizes = {name: ruler.shape[0] for name, ruler in rulers.items()}
        return [*self.copied(sizes), gd.zeros([1])], None

    def copied(self, sizes):
        copier = Copier(gd.current_scope(), fresh_names=True)
        copier.sizes.update(sizes)
        for x, whole in self.wholes.items():
            shape = [substituted(size, sizes) for size in x.shape]
            copier.values[x] = gd.ensure_shape(whole[tuple(map(slice, shape))], shape)
        copier.copy_all([op for op in self.case.graph.operations if op.type != "Placeholder"])
        made = map(copier.value, self.case.fetches)
        return [[gd.reshape(y, [y.size]), gd.astype(gd.shape(y), gd.int32)] for y in made]

    def outcome(self, session, sizes):
        feeds = {self.wanted[name]: size for name, size in sizes.items()}
        for x, whole in self.wholes.items():
            value = self.case.feeds[x]
            feeds[whole] = np.resize(value, whole.shape)
            corner = tuple(map(slice, map(min, value.shape, whole.shape)))
            feeds[whole][corner] = value[corner]
        try:
            return [x for pair in session.run(self.results, feeds) for x in pair]
        except InvalidArgumentError as error:
            return error


def check(case, data):
    tensors = [*case.feeds, *case.fetches]
    assume(case.dims and case.fetches)
    assume(all(x.rank is not None and x.dtype.fits_device for x in tensors))
    bounds = {name: max(n + data.draw(st.integers(0, 2)), 2) for name, n in case.dims.items()}
    loop, name = InLoop(case, bounds), data.draw(st.sampled_from(sorted(bounds)))
    choices = [case.dims, bounds, *(case.dims | {name: size} for size in (0, 1, bounds[name]))]
    Poisoning.outcomes = []
    padded, reference = gd.Session(loop.graph, optimize=False), gd.Session(loop.graph, "numpy")
    for sizes in choices:
        with mock.patch("graphdsl.runtime.xla.backend.PaddedLowering", Poisoning):
            found = loop.outcome(padded, sizes)
        (obstacle,) = Poisoning.outcomes
        if obstacle:
            assert_documented(obstacle, case)
            return
        if difference(found, loop.outcome(reference, sizes)):
            # Other sizes may make feeds on which backends are free to differ, such as an unsorted
            # vector to search. So the loop that the host drives has the last word.
            with mock.patch("graphdsl.runtime.placement.is_bounded_loop", lambda op: False):
                expected = loop.outcome(gd.Session(loop.graph, optimize=False), sizes)
            assert not difference(found, expected), f"at {sizes} within {bounds}"


@pytest.mark.slow
@pytest.mark.parametrize("op_class", MOVING, ids=lambda op: op.OP_NAME)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_every_op(op_class, data):
    check(data.draw(op_cases(op_class)), data)


@pytest.mark.slow
@given(graphs(ops=LOWERED), st.data())
def test_random_graphs(case, data):
    check(case, data)

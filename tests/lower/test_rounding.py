"""Chains of exactly rounded ops, against NumPy bit for bit."""

import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from helpers import run
from hypothesis import given, settings, strategies as st
from plain_client import on_plain_client

import graphdsl as gd
from graphdsl.ir.types.dtypes import FLOAT

SHAPES = [(3, 37), (1, 1)]  # XLA has other code for a single element
LITERALS = [41.0, 49.0, 0.1, 3.0, 1.0, -1.0, 0.0, -0.0, 2.0, 1e4, 12582912.0, 1e30, 1e-30, np.inf]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]
FORMS = ["literal", "scalar", "row", "constant row", "tensor", "earlier", "mask", "count", "full"]
MOVES = [lambda xp, x: x[::-1], lambda xp, x: -x, lambda xp, x: abs(x), lambda xp, x: x.T.T]
MOVES += [
    lambda xp, x: x if xp is np else gd.function(gd.identity)(x),
    lambda xp, x: x if xp is np else gd.scan(lambda c, _: (c, None), x, length=1)[0],
    lambda xp, x: xp.where(np.True_, x, x[::-1]),
    lambda xp, x: xp.concat([x, x])[: x.shape[0]],
]

STEPS = st.lists(
    st.one_of(
        st.tuples(st.sampled_from(BINARY), st.sampled_from(FORMS), st.booleans()),
        st.tuples(st.sampled_from(BINARY), st.sampled_from(["literal", "earlier"]), st.booleans()),
        st.tuples(st.sampled_from(["sqrt", *MOVES, *FLOAT.members])),
    ),
    min_size=2,
    max_size=8,
)


class Chain:
    """Builds each step as a tensor, and computes it with NumPy."""

    def __init__(self, dtype, shape, seed):
        self.rows, self.columns = shape
        self.rng, self.feeds = np.random.default_rng(seed), {}
        self.x, self.value = self.fed(dtype.dtype, (self.rows, self.columns))
        self.history, self.products = [(self.x, self.value)], set()
        self.has_subnormal = np.zeros(self.columns, bool)

    def numbers(self, dtype, shape):
        usual = self.rng.normal(size=shape) * 10.0 ** self.rng.integers(-2, 4, shape)
        special = self.rng.choice([*LITERALS, np.nan], shape)
        return np.where(self.rng.random(shape) < 0.3, special, usual).astype(dtype)

    def fed(self, dtype, shape):
        self.feeds[x := gd.placeholder(dtype, shape)] = value = self.numbers(dtype, shape)
        return x, value

    def operand(self, form):
        dtype, literal = self.value.dtype, float(self.rng.choice(LITERALS))
        shapes = {"scalar": (), "row": (self.rows, 1), "tensor": (self.rows, self.columns)}
        if form in shapes:
            return self.fed(dtype, shapes[form])
        if form == "constant row":
            return gd.constant(value := self.numbers(dtype, (self.columns,))), value
        if form == "mask":
            return gd.astype(self.x < 5, dtype), (self.value < 5).astype(dtype)
        if form == "count":
            return gd.arange(self.columns, dtype=dtype), np.arange(self.columns).astype(dtype)
        if form == "earlier":
            alike = [each for each in self.history if each[1].dtype == dtype]
            return alike[self.rng.integers(len(alike))]
        value = np.array(literal).astype(dtype)
        return (gd.full(self.x.shape, literal, dtype=dtype) if form == "full" else literal), value

    def step(self, what, form=None, swapped=False):
        x, value = self.x, self.value
        if what in BINARY:
            y, other = self.operand(form)
            if what in BINARY[:2] and {x, y} & self.products:
                return  # a multiply-add may be fused
            order = -1 if swapped else 1
            new = what(*(x, y)[::order]), what(*(value, other)[::order])
        elif what == "sqrt":
            new = gd.sqrt(x), np.sqrt(value)
        elif isinstance(what, gd.DType):
            new = gd.astype(x, what), value.astype(what.dtype)
        else:
            new = what(gd, x), what(np, value)
        # LLVM turns a division by a power of two into a product, and sees through the other steps.
        if what in BINARY[2:] or (x in self.products and what != "sqrt"):
            self.products.add(new[0])
        self.x, self.value = new
        self.history.append(new)
        size = np.abs(self.value.astype(np.float64))
        smallest = np.finfo(np.float64 if self.value.itemsize == 8 else np.float32).tiny
        self.has_subnormal |= ((size > 0) & (size <= smallest)).any(0)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(each[each == 0]) for each in (actual, expected)))


@pytest.mark.parametrize("share", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_chains(share):
    @settings(max_examples=share * settings().max_examples)
    @given(st.sampled_from(FLOAT.members), st.sampled_from(SHAPES), STEPS, st.integers(0, 999))
    def holds(dtype, shape, steps, seed):
        with gd.Graph() as graph, np.errstate(all="ignore"):
            chain = Chain(dtype, shape, seed)
            for step in steps:
                chain.step(*step)
        with gd.Session(graph) as session:
            ours = session.run(chain.x, chain.feeds)
        text = gd.to_stablehlo(list(chain.feeds), [chain.x])
        for found in (ours, *on_plain_client(text, *chain.feeds.values())):
            assert_same_bits(*(each[:, ~chain.has_subnormal] for each in (found, chain.value)))

    holds()


def nearest(value, precision):
    """A positive number rounded to so many bits, with ties to even, in exact arithmetic."""
    unit = Fraction(2) ** (int(value).bit_length() - precision)
    return float(round(Fraction(value) / unit) * unit)


@pytest.mark.parametrize("target", [gd.bfloat16, gd.float16, gd.float32])
@pytest.mark.parametrize("source", [gd.float64, gd.int32, gd.uint32, gd.int64, gd.uint64])
def test_a_cast_rounds_once(backend, source, target):
    info = ml_dtypes.finfo(target.dtype)
    is_float, precision = source == gd.float64, info.nmant + 1
    top = min(info.maxexp, 62 if is_float else source.bits - 1)
    ties = [2**e + k * 2 ** (e - precision) for e in range(precision + 1, top) for k in (1, 3)]
    beside = (lambda t, by: float(np.nextafter(t, t + by * 2.0**70))) if is_float else operator.add
    values = [beside(tie, by) for tie in ties for by in (-1, 0, 1)]
    signs = [1] if source.kind == "uint" else [1, -1]
    given = np.array([sign * value for sign in signs for value in values], source.dtype)
    expected = [sign * nearest(value, precision) for sign in signs for value in values]
    found = run(backend, lambda x: gd.astype(x, target), given)
    np.testing.assert_array_equal(found.astype(np.float64), expected)


def test_fast_math_lets_xla_rewrite(graph):
    x = gd.placeholder(gd.float32, (4,))
    y = (x + 12582912.0) - 12582912.0
    exact, fast = (gd.Session(graph, fast_math=on).run(y, {x: [1.25] * 4}) for on in (False, True))
    assert (exact[0], fast[0]) == (1, 1.25)
    with pytest.raises(gd.InvalidArgumentError, match="fast_math is a bool"):
        gd.Session(graph, fast_math="no")

"""erfinv, lgamma, digamma and their derivatives, against mpmath and SciPy."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from helpers import assert_same, run
from numpy import inf, nan

import graphdsl as gd

ROUNDINGS = 16
"""The error that is allowed, in units of the dtype's epsilon."""


def polygamma(order):
    return lambda x: gd.ops.Polygamma.create(gd.current_scope(), x, order).y


def around(centres, dtype, count):
    """Points on both sides of each centre, from the next float up to a distance of 0.5."""
    gaps = np.geomspace(np.finfo(dtype).eps, 0.5, count)
    return np.add.outer(centres, [*gaps, *-gaps]).ravel()


def on_the_line(dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.geomspace(float(info.tiny) * 4, float(info.max) / 1000, count)
    points = [sizes, -sizes, rng.uniform(-12, 12, 4 * count), np.arange(-12.5, 13, 0.5)]
    points += [around([-170, -7, -1, 1, 1.4616321449683623, 2, 6, 10], dtype, count // 4)]
    points += [rng.choice([-1, 1], count) * 10 ** rng.uniform(1, 7, count)]
    x = np.concatenate(points).astype(dtype)
    return x[(x > 0) | (x != np.floor(x))]


def exact_polygamma(order, x):
    """The value, and the size of the terms that cancel in it at a negative `x`."""
    if order < 0:
        value = mp.loggamma(x).real
        return value, abs(value) + (x < 0) * (1 + abs(mp.loggamma(abs(x))))
    if x > -30:
        value = mp.psi(order, x)
    else:  # mpmath would add a term for each integer up to 0
        shift = mp.ceil(x) + 1
        value = mp.psi(order, x - shift) + (-1) ** order * (
            mp.psi(order, 1 - x) - mp.psi(order, 1 - x + shift)
        )
    return value, abs(value) + (x < 0) * abs(mp.psi(order, 1 + abs(x)))


@functools.cache
def table(order, dtype, count):
    x = on_the_line(dtype, count)
    with mp.workdps(40 + 3 * order):
        return x, *np.array([exact_polygamma(order, mp.mpf(float(v))) for v in x], float).T


def assert_accurate(x, found, exact, size, roundings=ROUNDINGS):
    info = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        error = np.abs(found - exact) / (float(info.eps) * size + 1000 * float(info.tiny))
        error[found == exact.astype(x.dtype)] = 0
    worst = np.argmax(error)
    assert error[worst] <= roundings, f"at {x[worst]!r}: {found[worst]!r}, not {exact[worst]!r}"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("order", "count"),
    [(-1, 12), (0, 12)]
    + [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [(-1, 400), (0, 400), (1, 40), (2, 20), (3, 12), (8, 8), (20, 8)]
    ],
)
def test_lgamma_and_its_derivatives_over_the_line(backend, dtype, order, count):
    x, exact, size = table(order, dtype, count)
    function = {-1: gd.lgamma, 0: gd.digamma}.get(order, polygamma(order))
    # A power multiplies the rounding of its base by the exponent.
    assert_accurate(x, run(backend, function, x), exact, size, ROUNDINGS + 4 * max(order, 0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_erfinv_up_to_the_last_float(backend, dtype, count):
    info = np.finfo(dtype)
    sizes = [np.geomspace(float(info.tiny) * 4, 0.5, count), np.linspace(0, 1, count, False)]
    sizes += [1 - np.geomspace(float(info.epsneg), 0.5, 2 * count)]
    x = (np.concatenate(sizes) * np.resize([1, -1], 4 * count)).astype(dtype)
    with mp.workdps(30):
        exact = np.array([mp.erfinv(float(v)) for v in x], float)
    assert_accurate(x, run(backend, gd.erfinv, x), exact, abs(exact))


@pytest.mark.parametrize(
    "dtype",
    [
        gd.float32,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (gd.float16, gd.bfloat16, gd.float64)
        ),
    ],
    ids=str,
)
def test_poles_zeros_and_infinities(backend, dtype):
    most = gd.finfo(dtype).max
    x = np.array([0.0, -0.0, -1, -2, -1000, -most, inf, -inf, nan], dtype.dtype)
    unit = np.array([0.0, -0.0, 1, -1, 1.01, -2, inf, -inf, nan], dtype.dtype)

    def functions(x, unit):
        of_x = [f(x) for f in (gd.lgamma, gd.digamma, polygamma(1), polygamma(2))]
        return [*of_x, gd.erfinv(unit), gd.lgamma(gd.constant([1, 2], dtype))]

    found = [each.astype(float) for each in run(backend, functions, x, unit)]
    assert_same(found[0], [inf] * 8 + [nan])  # as in C, and in math.lgamma for the infinities
    assert_same(found[1], scipy.special.psi(x.astype(float)))
    assert_same(found[2], [inf] * 6 + [0, nan, nan])
    assert_same(found[3], [-inf] * 6 + [0, nan, nan])
    assert_same(found[4], scipy.special.erfinv(unit.astype(float)))
    assert_same(found[5], [0, 0])
    assert np.signbit([*found[4][:2], *found[5]]).tolist() == [False, True, False, False]


@pytest.mark.slow
def test_gradients_can_be_differentiated_again(backend):
    def derivatives(function, x):
        found = [function(x)]
        for _ in range(3):
            found += gd.gradients(found[-1], [x])
        return found

    x = np.array([-0.9, -0.3, 0.2, 0.99])
    found = run(backend, lambda x: [derivatives(f, x) for f in (gd.lgamma, gd.erfinv)], x)
    for ours, exact in zip(found, [lambda v: mp.log(abs(mp.gamma(v))), mp.erfinv], strict=True):
        series = np.array([mp.taylor(exact, v, 3) for v in x], float).T
        expected = [row * math.factorial(k) for k, row in enumerate(series)]
        np.testing.assert_allclose(ours, expected, rtol=1e-12)


def test_an_order_that_is_out_of_range_is_refused(graph):
    with pytest.raises(gd.ValidationError, match="Polygamma: the order must be from 1 to 20"):
        polygamma(21)(1.0)

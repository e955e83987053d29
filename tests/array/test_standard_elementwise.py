"""Every elementwise function of the array API standard against array-api-strict.

Zeros and infinities must have the right sign, wherever the standard gives one.
"""

import functools
import inspect
import itertools

import array_api_strict as strict
import numpy as np
import pytest
from array_api_strict import _elementwise_functions
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl.testing.arrays import make_array

inf, nan = np.inf, np.nan

FUNCTIONS = {
    name: sum(p.kind is p.POSITIONAL_ONLY for p in inspect.signature(function).parameters.values())
    for name in sorted(strict.__all__)
    if getattr(function := getattr(strict, name), "__module__", "")
    == _elementwise_functions.__name__
}
"""The number of operands of each."""

SPECIAL = [nan, *(sign * x for x in (0.0, 0.5, 1, 2, 2.5, 3, inf) for sign in (1, -1))]
EXTREME = [sign * x for x in (1e-25, 1e-4, 0.999, 30, 88.9, 710, 1e20, 3e38) for sign in (1, -1)]
RANDOM = 256  # elements
ULPS = 16


def pairs(values, dtype):
    return np.array([complex(*pair) for pair in itertools.product(values, repeat=2)], dtype)


def special_operands(dtype, count):
    """Every combination of the dtype's special values."""
    kind = np.dtype(dtype).kind
    if kind == "c":
        values = pairs(SPECIAL + EXTREME if count == 1 else SPECIAL[:7] + SPECIAL[-4:], dtype)
    elif kind == "f":
        values = np.array(SPECIAL + EXTREME, dtype)
    elif kind == "b":
        values = np.array([False, True])
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([low, high, high - 1, 0, 1, 2, 7, *([-1, -3] if low else [])], dtype)
    return [each.ravel() for each in np.meshgrid(*[values] * count)]


def allowed(name, operands):
    """The operands, without any for which the standard has no result at all."""
    if name.endswith("_shift") or (name == "pow" and operands[0].dtype.kind == "i"):
        return [operands[0], np.maximum(operands[1], 0)]
    return operands


def by_strict(name, *operands):
    with np.errstate(all="ignore"):
        return np.array(np.from_dlpack(getattr(strict, name)(*map(strict.asarray, operands))))


@functools.cache
def functions_of(dtype):
    def takes(name):
        try:
            by_strict(name, *[np.ones(1, dtype)] * FUNCTIONS[name])
        except TypeError:
            return False
        return True

    return list(filter(takes, FUNCTIONS))


def may_cancel(name, z):
    """Where `expm1` and `log1p` need a formula that neither adds nor subtracts 1."""
    return (abs(z.real if name == "expm1" else z) < 0.5) & (z != 0) & np.isfinite(z)


def standard(name, *operands):
    """What array-api-strict gives, but for the complex cases in which NumPy misses the standard."""
    y, z = by_strict(name, *operands), operands[0]
    if z.dtype.kind != "c":
        return y
    with np.errstate(all="ignore"):
        wide = z.astype(np.complex128)
        if name == "expm1":  # its special cases are those of exp, less 1
            product = 2 * np.exp(wide / 2) * np.sinh(wide / 2)
            y = np.where(may_cancel(name, z), product, by_strict("exp", wide) - 1)
        elif name == "log1p":  # NumPy adds the 1 first
            y = np.where(
                may_cancel(name, z), 2 * np.arctanh(wide / (2 + wide)), by_strict(name, wide)
            )
        elif name == "sign":
            y = np.where(np.isnan(z), complex(nan, nan), by_strict(name, wide))
        elif name == "reciprocal":
            y = by_strict("divide", np.ones_like(z), z)
        return y.astype(z.dtype) if y.dtype.kind == "c" else y


def is_open(name, *operands):
    """Where the standard leaves the whole result to the library."""
    z = operands[0]
    if z.dtype.kind != "c":
        return np.zeros(z.shape, bool)
    if name == "sign":
        return np.isinf(z) & ~np.isnan(z)
    if name == "pow":  # "as if exp(x2 * log(x1))", or "more carefully"
        return ~np.isfinite(z) | ~np.isfinite(operands[1])
    if name in ("square", "reciprocal"):  # NumPy fuses the products, and overflows in the divisor
        return np.isfinite(z) & (abs(z) > np.sqrt(np.finfo(z.dtype).max))
    return np.zeros(z.shape, bool)


def has_open_sign(name, *operands):
    """Where the standard does not give the sign of a zero or of an infinity."""
    z = operands[0]
    if name in ("maximum", "minimum"):
        return (z == 0) & (operands[1] == 0)
    if z.dtype.kind != "c":
        return np.zeros(z.shape, bool)
    if name in ("pow", "sign"):
        return np.ones(z.shape, bool)
    if name in ("expm1", "log1p"):  # the formulas in `standard` keep no zero's sign
        return may_cancel(name, z) | (~np.isfinite(z.imag) & (name == "expm1"))
    if name in ("exp", "sinh", "cosh", "tanh"):
        return ~np.isfinite(z.imag) | np.isnan(z.real) & (name == "cosh")
    if name in ("sin", "cos", "tan"):
        return ~np.isfinite(z.real) | np.isnan(z.imag) & (name == "cos")
    return np.isnan(z) & (name in ("sqrt", "acos", "asin", "atan", "acosh", "asinh", "atanh"))


def misses(name, actual, operands):
    """A line for each of the first few elements that are not the standard's."""
    expected = standard(name, *operands)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    is_right = actual == expected
    if expected.dtype.kind in "fc":
        info, is_free = np.finfo(expected.dtype), has_open_sign(name, *operands)
        is_right = np.ones(expected.shape, bool)
        with np.errstate(all="ignore"):
            # The error of a complex number is relative to its longer part.
            size = np.maximum(*(abs(np.nan_to_num(p, posinf=0, neginf=0)) for p in parts(expected)))
            if name == "logaddexp":  # whose two terms may cancel
                size += abs(np.nan_to_num(np.maximum(*operands), posinf=0, neginf=0))
            growth = 1 + abs(operands[1] * np.log(operands[0] + 0j)) if name == "pow" else 1
            limit = ULPS * info.eps * size * np.nan_to_num(growth, nan=1, posinf=1) + 2 * info.tiny
            for pair in zip(parts(actual), parts(expected), strict=True):
                x, y = (np.where(is_free & ~np.isfinite(operands[0]), abs(p), p) for p in pair)
                is_close = (x == y) | (abs(x - y) <= limit) | (np.isnan(x) & np.isnan(y))
                is_flipped = (x == 0) & (y == 0) & (np.signbit(x) != np.signbit(y))
                is_right &= is_close & (is_free | ~is_flipped)
    wrong = np.flatnonzero(~is_right & ~is_open(name, *operands))
    return [
        f"{name}({', '.join(str(x[i]) for x in operands)}) is {actual[i]}, not {expected[i]}"
        for i in wrong[:8]
    ]


def parts(z):
    return z.real, z.imag


@functools.cache
def runner(dtype, backend):
    """Runs every function in one program, since compiling is what takes time."""
    with gd.Graph() as graph:
        inputs = {
            name: [gd.placeholder(dtype, [None]) for _ in range(FUNCTIONS[name])]
            for name in functions_of(dtype)
        }
        outputs = {name: getattr(gd, name)(*xs) for name, xs in inputs.items()}
    session = gd.Session(graph, backend)

    def run(seed):
        given = {}
        for name, xs in inputs.items():
            style = "special" if name == "pow" else "wide"
            drawn = (make_array(x.dtype, [RANDOM], style, seed + i, None) for i, x in enumerate(xs))
            operands = zip(special_operands(dtype, len(xs)), drawn, strict=True)
            given[name] = allowed(name, list(map(np.concatenate, operands)))
        feeds = {
            x: value for name in inputs for x, value in zip(inputs[name], given[name], strict=True)
        }
        found = session.run(outputs, feeds)
        return [line for name in inputs for line in misses(name, found[name], given[name])]

    return run


QUICK = {"numpy": ["float32", "complex64", "complex128", "int8", "bool"], "jax": ["complex64"]}


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        pytest.param(dtype, backend, marks=[] if dtype in quick else [pytest.mark.slow])
        for backend, quick in QUICK.items()
        for dtype in gd.__array_namespace_info__().dtypes()
    ],
)
@settings(max_examples=max(settings().max_examples // 5, 2))
@given(seed=st.integers(0, 2**32))
def test_each_function_gives_the_standards_values(dtype, backend, seed):
    wrong = runner(dtype, backend)(seed)
    assert not wrong, "\n".join(wrong)


def test_every_elementwise_function_is_among_them():
    assert len(FUNCTIONS) == 67 and len(functions_of("complex64")) == 39

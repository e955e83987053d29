"""Every gradient at large, tiny and infinite operands, and with zeros on either side."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from helpers import FACTORING, SAMPLED, run
from hypothesis import given, settings, strategies as st
from numpy import inf, nan

import graphdsl as gd
from graphdsl import ops
from graphdsl.array.families import Elementwise
from graphdsl.testing import op_cases
from graphdsl.testing.finite_differences import NOT_THE_SLOPE

mp.mp.dps = 60
HUGE = mp.ldexp(1, 10**400)  # stands for infinity, at which a slope is its limit


def exp(x):
    """Far past any float, it is quicker to take the limit."""
    return mp.exp(x) if abs(x) < 10**6 else HUGE**9 if x > 0 else mp.mpf(0)


def logistic(x):
    return 1 / (1 + exp(-x))


def gelu(x):
    return mp.ncdf(max(min(x, 1000), -1000)) + x * exp(-x * x / 2) / mp.sqrt(2 * mp.pi)


def approximate_gelu(x):
    scale, cubic = mp.sqrt(8 / mp.pi), mp.mpf("0.044715")
    inner = scale * (x + cubic * x**3)
    return logistic(inner) * (1 + x * logistic(-inner) * scale * (1 + 3 * cubic * x * x))


def power(x, y):
    return (y * exp((y - 1) * mp.log(x)), exp(y * mp.log(x)) * mp.log(x)) if x > 0 else None


def periodic(slope):
    return lambda x: slope(x) if abs(x) < HUGE else None


def remainder(whole):
    return lambda x, y: (1, -whole(x / y)) if abs(x) < HUGE else None


def polygamma(order):
    """Every large negative float is a pole."""

    def slope(x):
        if x >= HUGE:
            return mp.mpf(0) if order else HUGE
        return None if x <= 0 and (x < -1e20 or mp.isint(x)) else mp.psi(order, x)

    return slope


# Closed forms. None, or a complex number, stands for a point that has no slope.
SLOPES = {
    "Abs": mp.sign,
    "Acos": lambda x: -1 / mp.sqrt(1 - x * x),
    "Acosh": lambda x: 1 / mp.sqrt(x * x - 1) if x > 0 else None,
    "Add": lambda x, y: (1, 1),
    "Asin": lambda x: 1 / mp.sqrt(1 - x * x),
    "Asinh": lambda x: 1 / mp.sqrt(x * x + 1),
    "Atan": lambda x: 1 / (1 + x * x),
    "Atan2": lambda y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "Atanh": lambda x: 1 / (1 - x * x) if abs(x) < 1 else None,
    "Copysign": lambda x, y: (mp.sign(x * y), 0),
    "Cos": periodic(lambda x: -mp.sin(x)),
    "Cosh": lambda x: mp.sinh(max(min(x, 1000), -1000)),
    "Digamma": polygamma(1),
    "Divide": lambda x, y: (1 / y, -x / y**2) if abs(x) < HUGE else None,
    "Erf": lambda x: 2 / mp.sqrt(mp.pi) * exp(-x * x),
    "Erfc": lambda x: -2 / mp.sqrt(mp.pi) * exp(-x * x),
    "Erfinv": lambda x: mp.sqrt(mp.pi) / 2 * exp(mp.erfinv(x) ** 2) if abs(x) < 1 else None,
    "Gelu": gelu,
    "Hypot": lambda x, y: (x / mp.hypot(x, y), y / mp.hypot(x, y)),
    "Lgamma": polygamma(0),
    "Log10": lambda x: 1 / (x * mp.log(10)) if x > 0 else None,
    "Log1p": lambda x: 1 / (1 + x) if x > -1 else None,
    "Log2": lambda x: 1 / (x * mp.log(2)) if x > 0 else None,
    "Log": lambda x: 1 / x if x > 0 else None,
    "Logaddexp": lambda x, y: (logistic(x - y), logistic(y - x)),
    "Maximum": lambda x, y: ((1 + mp.sign(x - y)) / 2, (1 - mp.sign(x - y)) / 2),
    "Minimum": lambda x, y: ((1 - mp.sign(x - y)) / 2, (1 + mp.sign(x - y)) / 2),
    "Negative": lambda x: -1,
    "Nextafter": lambda x, y: (1, 0),
    "Polygamma": polygamma(2),
    "Positive": lambda x: 1,
    "Pow": power,
    "Reciprocal": lambda x: -1 / x**2,
    "Relu": lambda x: int(x > 0),
    "Remainder": remainder(mp.floor),
    "Sigmoid": lambda x: logistic(x) * logistic(-x),
    "Silu": lambda x: logistic(x) * (1 + x * logistic(-x)),
    "Sin": periodic(mp.cos),
    "Sinh": lambda x: (exp(x) + exp(-x)) / 2,
    "Sqrt": lambda x: 1 / (2 * mp.sqrt(x)),
    "Square": lambda x: 2 * x,
    "Subtract": lambda x, y: (1, -1),
    "Tan": periodic(lambda x: mp.sec(x) ** 2),
    "Tanh": lambda x: 4 * logistic(2 * x) * logistic(-2 * x),
    "TruncateRemainder": remainder(lambda q: mp.sign(q) * mp.floor(abs(q))),
    "FloorDivide": lambda x, y: (0, 0),
    **dict.fromkeys(["Exp", "Expm1"], exp),
    **dict.fromkeys(["Ceil", "Floor", "Round", "Sign", "Trunc"], lambda x: 0),
    **dict.fromkeys(["ChainProduct", "Multiply", "MultiplyNoNan"], lambda x, y: (y, x)),
}
CHECKS = {"CheckNumerics", "CheckSetting"}  # they refuse what is not finite
ELEMENTWISE = [
    op
    for op in SAMPLED
    if issubclass(op, Elementwise)
    and gd.float32 in op.ACCEPTS
    and op.GIVES is None
    and op.OP_NAME not in CHECKS
    and op is not gd.ops.Complex  # whose result is no float
]
TOLERANCES = {"float32": 3e-5, "float64": 1e-12}  # exp(-x*x) magnifies the rounding of x*x


def operands(dtype, count):
    """Fixed points in every range, and as many random ones as the profile asks for."""
    info = np.finfo(dtype)
    sizes = [info.tiny * 4, 1e-20, 1e-8, 0.3, 1 - 1e-6, 1 + 1e-6, 3, 8, 12, 20, 80, 300, 1e10, 1e30]
    sizes += [info.max * 0.9, inf]
    rng = np.random.default_rng(settings().max_examples)
    sizes += list(10 ** rng.uniform(-4, 3, settings().max_examples))
    points = np.array([*sizes, *np.negative(sizes)], dtype)
    return np.array(list(itertools.product(points, repeat=count))).T


def exactly(value):
    return mp.sign(value) * HUGE if np.isinf(value) else mp.mpf(float(value))


def assert_relatively_close(actual, expected, where=""):
    """But for what underflows, as subnormals do on XLA."""
    with np.errstate(over="ignore"):
        expected = np.array(expected, np.float64).astype(actual.dtype)
    leeway = {"rtol": TOLERANCES[actual.dtype.name], "atol": 1000 * np.finfo(actual.dtype).tiny}
    wrong = ~np.isclose(actual, expected, **leeway)
    assert not wrong.any(), (
        f"{actual[wrong][:4]}, not {expected[wrong][:4]}, {where and where(wrong)}"
    )


def check_slopes(backend, dtype, function, slopes, count):
    xs = operands(dtype, count)
    exact = [np.atleast_1d(slopes(*map(exactly, point))) for point in xs.T]
    kept = [all(isinstance(s, mp.mpf | int | np.integer) for s in each) for each in exact]
    xs, expected = xs[:, kept], np.array(list(itertools.compress(exact, kept))).T
    found = run(backend, lambda *given: gd.gradients(function(*given), list(given)), *xs)
    for actual, wanted in zip(found, expected, strict=True):
        assert_relatively_close(actual, wanted, lambda wrong: f"at {xs[:, wrong].T[:4].tolist()}")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("op_class", ELEMENTWISE, ids=lambda op: op.OP_NAME)
def test_elementwise_slopes(backend, op_class, dtype):
    def function(*xs):
        return op_class.create(gd.current_scope(), *xs)

    check_slopes(backend, dtype, function, SLOPES[op_class.OP_NAME], len(op_class.schema.inputs))


def pair(function):
    return lambda x, y: function(gd.stack([x, y], axis=-1))


def between_finite(slopes):
    return lambda x, y: slopes(x, y) if max(abs(x), abs(y)) < 1e37 else None


def apart(slope):
    """For a function of `x - y` alone."""
    return between_finite(lambda x, y: (slope(x - y), -slope(x - y)))


OF_PAIRS = {
    "logsumexp": (lambda z: gd.logsumexp(z, -1), SLOPES["Logaddexp"]),
    "softmax": (lambda z: gd.nn.softmax(z)[:, 0], apart(SLOPES["Sigmoid"])),
    "log_softmax": (lambda z: gd.nn.log_softmax(z)[:, 0], apart(lambda d: logistic(-d))),
    "cross_entropy": (
        lambda z: gd.nn.cross_entropy(z, gd.zeros_like(z[:, 0], dtype=gd.int32)),
        apart(lambda d: -logistic(-d)),
    ),
    "cross_entropy of probabilities": (
        lambda z: gd.nn.cross_entropy(z, gd.zeros_like(z) + np.float32([1, 0])),
        apart(lambda d: -logistic(-d)),
    ),
    "std": (lambda z: gd.std(z, axis=-1), apart(lambda d: mp.sign(d) / 2)),
    "mean": (lambda z: gd.mean(z, axis=-1), lambda x, y: (mp.mpf(0.5),) * 2),
    "prod": (lambda z: gd.prod(z, axis=-1), SLOPES["Multiply"]),
    "cumulative_prod": (lambda z: gd.cumulative_prod(z, axis=-1)[:, 1], SLOPES["Multiply"]),
    "max": (lambda z: gd.max(z, axis=-1), SLOPES["Maximum"]),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", OF_PAIRS)
def test_slopes_along_an_axis(backend, name, dtype):
    function, slopes = OF_PAIRS[name]
    check_slopes(backend, dtype, pair(function), slopes, 2)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_slope_of_the_approximate_gelu(backend, dtype):
    check_slopes(backend, dtype, lambda x: gd.nn.gelu(x, True), approximate_gelu, 1)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_tails_of_erfc_and_gelu(backend, dtype):
    x = np.linspace(-40, 40, 1601).astype(dtype)
    found = run(backend, lambda x: [gd.erfc(x), gd.nn.gelu(x), gd.erf(x)], x)
    for actual, exact in zip(found, [mp.erfc, lambda v: v * mp.ncdf(v), mp.erf], strict=True):
        assert_relatively_close(actual, [exact(exactly(each)) for each in x])


# Matrix products and transforms stay IEEE, and the others hold ops that are drawn at random.
MULTIPLY_MATRICES = {
    "Attention", "Conv", "ConvKernel", "ConvTranspose", "Einsum", "Fft", "MaskedMatMul",
    "MatMul", "Tensordot", "Vecdot",
}  # fmt: skip
BACKENDS = st.sampled_from(["numpy", "numpy", "numpy", "jax"])
ABSORBING = [
    op
    for op in SAMPLED
    if op.OP_NAME not in {*MULTIPLY_MATRICES, *NOT_THE_SLOPE}
    and op not in FACTORING  # whose gradients are matrix products
    and op.schema.inputs
    and not op.schema.regions
]


@pytest.mark.slow
@pytest.mark.parametrize("op_class", ABSORBING, ids=lambda op: op.OP_NAME)
@settings(max_examples=3 * settings().max_examples)
@given(data=st.data())
def test_a_zero_gradient_stays_zero_whatever_the_operands(op_class, data):
    case = data.draw(op_cases(op_class))
    xs = [x for x in case.feeds if x.dtype.is_differentiable]
    for y in (y for y in case.fetches if xs and y.dtype.is_differentiable):
        with case.graph:
            found = gd.gradients(gd.real(gd.where(False, y, 0)), xs)
        for gradient in gd.Session(case.graph, data.draw(BACKENDS)).run(found, case.feeds):
            assert not gradient.any()


def test_an_unused_complex_sign_of_nan_has_no_gradient(backend):
    def slope(z):
        return gd.gradients(gd.real(gd.where([False, True], gd.sign(z), 0)), [z])[0]

    assert run(backend, slope, np.complex64([nan, 1j])).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("incoming", [inf, nan])
@pytest.mark.parametrize(
    "op_class",
    [op for op in ABSORBING if op not in (ops.LayerNorm, ops.Var, ops.Std, ops.Diff)],
    ids=lambda op: op.OP_NAME,
)
@given(data=st.data())
def test_a_zero_slope_stops_any_gradient(op_class, incoming, data):
    """The ops that are left out have slopes that are zero only because terms cancel."""
    case = data.draw(op_cases(op_class))
    xs = [x for x in case.feeds if x.dtype.kind == "float"]
    for y in (y for y in case.fetches if xs and y.dtype.kind == "float" and case.expected[y].size):
        is_chosen = np.arange(case.expected[y].size).reshape(case.expected[y].shape) == 0
        with case.graph:
            # Slopes are float32, so a small one must be scaled up before float16 can show it.
            is_narrow = any(x.dtype == gd.float16 for x in xs)
            chosen = gd.astype(gd.where(is_chosen, y, 0), gd.float32 if is_narrow else y.dtype)
            scale = 2.0 ** (126 if is_narrow else 12)
            found = [gd.gradients(chosen * k, xs) for k in (scale, incoming)]
        for slope, gradient in zip(
            *gd.Session(case.graph, data.draw(BACKENDS)).run(found, case.feeds), strict=True
        ):
            assert not gradient[slope == 0].any()

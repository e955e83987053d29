"""Rules that recognise softmax, GELU, layer norm and attention in their spelled-out forms.

Each has a few choices of spelling at each step, and there is a rule for each combination. A layer
norm is found in stages: first the normalisation, and then its scale and its offset.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from graphdsl.array import reductions
from graphdsl.array.arithmetic import divide, reciprocal, sqrt, square
from graphdsl.array.exponential import erf, erfc, exp
from graphdsl.array.logic import where
from graphdsl.array.reshapes import MatrixTranspose
from graphdsl.array.sources import constant, stop_gradient
from graphdsl.array.statistics import logsumexp, var
from graphdsl.array.trigonometry import tanh
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.types.dtypes import FLOAT
from graphdsl.ir.types.sizes.dims import Size, product
from graphdsl.nn.activations import gelu, softmax
from graphdsl.nn.attention import attention
from graphdsl.nn.normalisation import layer_norm
from graphdsl.passes.rule import Rule

T = TypeVar("T")
Step: TypeAlias = Callable[..., Output]


def _each(make: Callable[..., T], *choices: Mapping[str, Any]) -> tuple[T, ...]:
    """A rule for each combination. `make` takes its name, and then one choice of each kind."""
    return tuple(
        make(", ".join(name for name, _ in chosen), *(step for _, step in chosen))
        for chosen in itertools.product(*(each.items() for each in choices))
    )


def _fits_into(shape: Sequence[Size], whole: Sequence[Size]) -> bool:
    """Whether a tensor of this shape is proved to broadcast to `whole`."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)


def _peak(x: Output, axis: Any) -> Output:
    return reductions.max(x, axis=axis, keepdims=True)


_SHIFTS: dict[str, Step] = {
    "x - max": lambda x, axis: x - _peak(x, axis),
    "x - stop_gradient(max)": lambda x, axis: x - stop_gradient(_peak(x, axis)),
    "x": lambda x, axis: x,
}
_QUOTIENTS: dict[str, Step] = {
    "a / b": lambda a, b: a / b,
    "a * (1 / b)": lambda a, b: a * (1 / b),
    "a * reciprocal(b)": lambda a, b: a * reciprocal(b),
}


def _softmax(name: str, shift: Step, quotient: Step) -> Rule:
    def pattern(x: Output, *, axis: Any) -> Output:
        weights = exp(shift(x, axis))
        return quotient(weights, reductions.sum(weights, axis=axis, keepdims=True))

    return Rule(
        pattern,
        lambda x, *, axis: softmax(x, axis[0]),
        lambda x, *, axis: x.dtype in FLOAT and axis is not None and len(axis) == 1,
        approximate=True,
        name=f"softmax ({name})",
    )


SOFTMAX = (
    *_each(_softmax, _SHIFTS, _QUOTIENTS),
    Rule(
        lambda x, *, axis: exp(x - logsumexp(x, axis, keepdims=True)),
        lambda x, *, axis: softmax(x, axis[0]),
        lambda x, *, axis: axis is not None and len(axis) == 1,
        approximate=True,
        name="softmax (x - logsumexp)",
    ),
)

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_BY_ERF: dict[str, Step] = {
    "erf(x / 1.414)": lambda x: erf(x / math.sqrt(2)),
    "erf(x * 0.707)": lambda x: erf(x * math.sqrt(0.5)),
    "erf(x / sqrt(2))": lambda x: erf(x / sqrt(constant(2, x.dtype))),
}
_BY_TANH: dict[str, Step] = {
    "x ** 3": lambda x: tanh(_SLOPE * (x + _CUBIC * x**3)),
    "c * x * x * x": lambda x: tanh(_SLOPE * (x + _CUBIC * x * x * x)),
    "c * (x * x * x)": lambda x: tanh(_SLOPE * (x + _CUBIC * (x * x * x))),
    "x * (1 + c * x * x)": lambda x: tanh(_SLOPE * x * (1 + _CUBIC * x * x)),
}
_HALVES: dict[str, Step] = {
    "0.5 * x * g": lambda x, g: 0.5 * x * g,
    "x * g * 0.5": lambda x, g: x * g * 0.5,
    "x * (0.5 * g)": lambda x, g: x * (0.5 * g),
    "x * g / 2": lambda x, g: x * g / 2,
    "x * (g / 2)": lambda x, g: x * (g / 2),
    "x / 2 * g": lambda x, g: x / 2 * g,
}


def _gelu(name: str, curve: Step, half: Step) -> Rule:
    return Rule(
        lambda x: half(x, 1 + curve(x)),
        lambda x: gelu(x, approximate=curve in _BY_TANH.values()),
        lambda x: x.dtype in FLOAT,
        approximate=True,
        name=f"gelu ({name})",
    )


GELU = (
    *_each(_gelu, _BY_ERF | _BY_TANH, _HALVES),
    Rule(
        lambda x: 0.5 * x * erfc(-x * math.sqrt(0.5)),
        lambda x: gelu(x),
        lambda x: x.dtype in FLOAT,
        approximate=True,
        name="gelu (erfc)",
    ),
)

_VARIANCES: dict[str, Step] = {
    "d * d": lambda mean, d, x, axis: mean(d * d),
    "d ** 2": lambda mean, d, x, axis: mean(d**2),
    "square(d)": lambda mean, d, x, axis: mean(square(d)),
    "var(x)": lambda mean, d, x, axis: var(x, axis=axis, keepdims=True),
}
_NORMALISATIONS: dict[str, Step] = {
    **{f"{name} with sqrt": (lambda d, v, q=q: q(d, sqrt(v))) for name, q in _QUOTIENTS.items()},
    "v ** -0.5": lambda d, v: d * v**-0.5,
    "v ** 0.5": lambda d, v: d / v**0.5,
}


def _axes(x: Output, axis: Sequence[int] | None) -> Sequence[int]:
    return range(len(x.shape)) if axis is None else [each % len(x.shape) for each in axis]


def _is_parameter(p: Output, x: Output, axis: Sequence[int] | None) -> bool:
    """Whether `p` varies only along the normalised axes, as a scale does, unlike a residual."""
    return _fits_into(p.shape, [n if a in _axes(x, axis) else 1 for a, n in enumerate(x.shape)])


def _layer_norms(name: str, variance: Step, normalised: Step) -> list[Rule]:
    """The plain form, one with the scale before the division, and one with sums for its means."""

    def spelled(x: Output, scale: Output | None, axis: Any, epsilon: Any, count: Any) -> Output:
        def mean(y: Output) -> Output:
            if count is None:
                return reductions.mean(y, axis=axis, keepdims=True)
            return divide(reductions.sum(y, axis=axis, keepdims=True), count)

        centred = x - mean(x)
        spread = variance(mean, centred, x, axis) + epsilon
        return normalised(centred if scale is None else scale * centred, spread)

    def fused(
        x: Output, scale: Output | None = None, *, axis: Any, epsilon: Any, **_: Any
    ) -> Output:
        return layer_norm(x, scale, axis=_axes(x, None) if axis is None else axis, epsilon=epsilon)

    def holds(
        x: Output, scale: Output | None = None, *, axis: Any, epsilon: Any, count: Any = None
    ) -> bool:
        size = product(*(x.shape[each] for each in _axes(x, axis)))
        is_mean = count is None or (
            isinstance(size, int) == isinstance(count, float) and size == count
        )
        is_plain = x.dtype in FLOAT and isinstance(epsilon, float) and epsilon >= 0
        return is_plain and is_mean and (scale is None or _is_parameter(scale, x, axis))

    patterns: dict[str, Step] = {
        "": lambda x, *, axis, epsilon: spelled(x, None, axis, epsilon, None),
        ", scale first": lambda x, g, *, axis, epsilon: spelled(x, g, axis, epsilon, None),
        ", sums": lambda x, *, axis, epsilon, count: spelled(x, None, axis, epsilon, count),
    }
    return [
        Rule(pattern, fused, holds, approximate=True, name=f"layer norm ({name}{form})")
        for form, pattern in patterns.items()
    ]


LAYER_NORM = (
    *(rule for rules in _each(_layer_norms, _VARIANCES, _NORMALISATIONS) for rule in rules),
    Rule(
        lambda x, scale, *, axis, epsilon: layer_norm(x, axis=axis, epsilon=epsilon) * scale,
        layer_norm,
        lambda x, scale, *, axis, epsilon: _is_parameter(scale, x, axis),
        approximate=True,
        name="layer norm's scale",
    ),
    Rule(
        lambda x, offset, *, axis, epsilon: layer_norm(x, axis=axis, epsilon=epsilon) + offset,
        lambda x, offset, **given: layer_norm(x, None, offset, **given),
        lambda x, offset, *, axis, epsilon: _is_parameter(offset, x, axis),
        approximate=True,
        name="layer norm's offset",
    ),
    Rule(
        lambda x, g, offset, *, axis, epsilon: (
            layer_norm(x, g, axis=axis, epsilon=epsilon) + offset
        ),
        layer_norm,
        lambda x, g, offset, *, axis, epsilon: _is_parameter(offset, x, axis),
        approximate=True,
        name="layer norm's offset, after its scale",
    ),
)


_HIDINGS: dict[str, Step] = {
    "bias": lambda scores, bias: scores + bias,
    "mask": lambda scores, seen: where(seen, scores, -math.inf),
    "hidden": lambda scores, hidden: where(hidden, -math.inf, scores),
}


def _untransposed(keys: Output) -> Output:
    return keys.op.inputs[0] if keys.op.is_a(MatrixTranspose) else keys.mT


def _attention(name: str, scaled: Step | None, hiding: str | None) -> Rule:
    """`keys` is the transposed key. Optional parts of the pattern take the names in `parts`."""
    parts = [*["factor"] * bool(scaled), *filter(None, [hiding])]

    def scores(query: Output, keys: Output, factor: Output | None) -> Output:
        return scaled(query @ keys, factor) if scaled else query @ keys

    def spelled(query: Output, keys: Output, value: Output, *rest: Output) -> Output:
        given = dict(zip(parts, rest, strict=True))
        logits = scores(query, keys, given.get("factor"))
        if hiding:
            logits = _HIDINGS[hiding](logits, given[hiding])
        return softmax(logits, -1) @ value

    def holds(query: Output, keys: Output, value: Output, *rest: Output) -> bool:
        given = dict(zip(parts, rest, strict=True))
        if min(len(x.shape) for x in (query, keys, value)) < 2:
            return False
        if scaled and given["factor"].rank:
            return False
        if hiding and not _fits_into(given[hiding].shape, (query @ keys).shape):
            return False
        return fused(query, keys, value, *rest).shape == spelled(query, keys, value, *rest).shape

    def fused(query: Output, keys: Output, value: Output, *rest: Output) -> Output:
        given: dict[str, Any] = dict(zip(parts, rest, strict=True))
        scale, factor = 1.0, given.pop("factor", None)
        if scaled and factor.op.is_a(Const) and (number := float(factor.op.attrs["value"])):
            scale = cast(float, scaled(1.0, number))
        elif scaled:
            query = scaled(query, factor)
        if "hidden" in given:
            given = {"mask": ~given["hidden"]}
        return attention(query, _untransposed(keys), value, scale=scale, **given)

    patterns: list[Step] = [
        lambda query, keys, value: spelled(query, keys, value),
        lambda query, keys, value, extra: spelled(query, keys, value, extra),
        lambda query, keys, value, factor, extra: spelled(query, keys, value, factor, extra),
    ]
    return Rule(patterns[len(parts)], fused, holds, approximate=True, name=f"attention ({name})")


ATTENTION = _each(
    _attention,
    {"scores / d": lambda a, b: a / b, "scores * s": lambda a, b: a * b, "scores": None},
    {"with a bias": "bias", "with a mask": "mask", "with its opposite": "hidden", "unmasked": None},
)

FUSIONS = (*SOFTMAX, *GELU, *LAYER_NORM, *ATTENTION)

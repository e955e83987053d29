"""The rule for Fft. StableHLO's own op transforms the last one to three axes, at static lengths."""

import math
from collections.abc import Mapping

from graphdsl.fft.transform import Fft
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim
from graphdsl.lower import syntax
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import StableHloLimitError, lowers
from graphdsl.lower.values import Value

_MOST_AXES = 3


@lowers(Fft)
def _fft(b: Lowering, op: Fft, out: TensorType, x: Value) -> Value:
    traits, lengths = op.traits, _static_lengths(b, op)
    x = b.resize(x, op.fitted_shape)
    if not traits.takes_real and x.dtype not in dtypes.COMPLEX:
        x = b.complex(x, b.like(0, x))
    # StableHLO transforms a real signal only forwards, and to one only backwards. The other
    # direction is the same with the Hermitian side conjugated.
    if traits.takes_real:
        y = _from_real(b, x, lengths)
        y = _conjugate(b, y) if traits.is_inverse else y
    elif traits.gives_real:
        y = _to_real(b, x if traits.is_inverse else _conjugate(b, x), lengths)
    else:
        y = _in_steps(b, "IFFT" if traits.is_inverse else "FFT", x, lengths)
    has_divided = traits.gives_real or (traits.is_inverse and not traits.takes_real)
    if (factor := math.prod(lengths.values()) ** (has_divided - op.power)) != 1:
        y = b.map("multiply", y, factor)
    return b.conform(y, out.shape)


def _static_lengths(b: Lowering, op: Fft) -> dict[int, int]:
    """Refuses a length that is open. A padded program then gives way to one for each shape."""
    operation = b.current[0]
    for axis, length in op.signal.items():
        if isinstance(length, Dim):
            declared = operation.signature.op  # it has the graph's own names for the sizes
            name = (
                declared.signal[axis] if isinstance(declared, Fft) and declared.x.rank else length
            )
            raise StableHloLimitError(
                f"a program transforms one fixed length, but that of axis {axis} is {name}"
            )
    return {axis: int(length) for axis, length in op.signal.items()}


def _conjugate(b: Lowering, x: Value) -> Value:
    return b.complex(b.real(x), b.map("negate", b.imag(x)))


def _split(lengths: Mapping[int, int], count: int) -> tuple[dict[int, int], dict[int, int]]:
    """The earlier axes, and the last `count`."""
    items = list(lengths.items())
    return dict(items[:-count]), dict(items[-count:])


def _from_real(b: Lowering, x: Value, lengths: Mapping[int, int]) -> Value:
    earlier, last = _split(lengths, _MOST_AXES)
    return _in_steps(b, "FFT", _step(b, "RFFT", x, last), earlier)


def _to_real(b: Lowering, x: Value, lengths: Mapping[int, int]) -> Value:
    """StableHLO leaves open what a spectrum gives that is not Hermitian, so this makes it so."""
    if b.target.is_cpu:  # whose own transform does what NumPy's does
        earlier, last = _split(lengths, _MOST_AXES)
        return _step(b, "IRFFT", _in_steps(b, "IFFT", x, earlier), last)
    earlier, last = _split(lengths, 1)
    x, ((axis, length),) = _in_steps(b, "IFFT", x, earlier), last.items()
    k = b.iota(TensorType(dtypes.int32, x.shape), axis)
    is_paired = b.map("and", b.compare("GT", k, 0), b.compare("LT", k, (length + 1) // 2))
    imag = b.imag(x)
    return _step(b, "IRFFT", b.complex(b.real(x), b.select(is_paired, imag, b.like(0, imag))), last)


def _in_steps(b: Lowering, kind: str, x: Value, lengths: Mapping[int, int]) -> Value:
    """A transform between complex tensors, in which the axes may come in any order."""
    lengths = dict(sorted(lengths.items()))
    while lengths:
        lengths, last = _split(lengths, _MOST_AXES)
        x = _step(b, kind, x, last)
    return x


def _step(b: Lowering, kind: str, x: Value, lengths: Mapping[int, int]) -> Value:
    """One of StableHLO's transforms, with its axes moved to the end and back."""
    axes = list(range(len(x.shape)))
    order = [*(axis for axis in axes if axis not in lengths), *lengths]
    x = x if order == axes else b.transpose(x, order)
    *_, length = lengths.values()
    dtype = (dtypes.real_of if kind == "IRFFT" else dtypes.complex_of)(x.dtype)
    type_ = TensorType(dtype, [*x.shape[:-1], length // 2 + 1 if kind == "RFFT" else length])
    y = b.call("fft", [x], type_, f"type = {kind}, length = {syntax.integers(lengths.values())}")
    return y if order == axes else b.transpose(y, list(map(order.index, axes)))

"""DequantizePacked. A decoder takes bytes, `[blocks, length]`, to floats, `[blocks, numbers]`."""

import math
from collections.abc import Callable

import numpy as np

from graphdsl import _namespace as gd
from graphdsl.formats.importer.common import shaped
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import converter, dtype_named
from graphdsl.ir.nodes import Output

_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12)  # the highest of the four bits is the sign


def _stored(data: Output, dtype: gd.DType) -> Output:
    """The numbers of one dtype that the bytes spell."""
    blocks, length = data.shape
    if (width := dtype.bits // 8) > 1:
        data = gd.reshape(data, [blocks, length // width, width])
    return gd.astype(gd.bitcast(data, dtype), gd.float32)


def _half(x: Output, start: int) -> Output:
    return _stored(x[:, start : start + 2], gd.float16)


def _fields(data: Output, bits: int, run: int) -> Output:
    """Fields of `bits` bits: the lowest of each of `run` bytes, then the next lowest, and so on."""
    blocks, length = data.shape
    runs = gd.reshape(data, [blocks, length // run, 1, run])
    fields = (runs >> gd.arange(0, 8, bits, dtype=gd.uint8)[:, None]) & (2**bits - 1)
    return gd.astype(gd.reshape(fields, [blocks, length * 8 // bits]), gd.float32)


def _shared(factors: Output) -> Output:
    """A factor for each of 256 numbers, from one for each equal part of them."""
    return gd.repeat(factors, 256 // int(factors.shape[1]), axis=1)


def _looked_up(table: object, codes: Output) -> Output:
    return gd.take(
        gd.constant(np.array(table, np.float32)), gd.astype(codes, gd.int32), mode="clip"
    )


def _four_bits(x: Output) -> Output:
    return _fields(x[:, -16:], 4, 16)


def _five_bits(x: Output) -> Output:
    return _four_bits(x) + 16 * _fields(x[:, -20:-16], 1, 1)


def _float4(x: Output) -> Output:
    """The first byte is the exponent of a scale, with a bias of 127."""
    levels = [*_TWICE_FLOAT4, *(-each for each in _TWICE_FLOAT4)]
    return _looked_up(2.0 ** np.arange(-128, 128), x[:, :1]) * _looked_up(levels, _four_bits(x))


def _q2_k(x: Output) -> Output:
    scales, lows = gd.split(_fields(x[:, :16], 4, 16), 2, axis=1)
    return _shared(_half(x, 80) * scales) * _fields(x[:, 16:80], 2, 32) - _shared(
        _half(x, 82) * lows
    )


def _q3_k(x: Output) -> Output:
    scales = _fields(x[:, 96:104], 4, 8) + 16 * _fields(x[:, 104:108], 2, 4) - 32
    levels = _fields(x[:, 32:96], 2, 32) + 4 * _fields(x[:, :32], 1, 32) - 4
    return _shared(_half(x, 108) * scales) * levels


def _q4_k(x: Output, fifth_bits: Output | int = 0) -> Output:
    """Twelve bytes hold eight scales and eight lowest values, of six bits each."""
    first = gd.astype(x[:, 4:12], gd.float32)
    parts = gd.split(first % 64, 2, axis=1)
    rests = gd.split(_fields(x[:, 12:16], 4, 4) + 16 * (first // 64), 2, axis=1)
    scales, lows = (gd.concat(pair, axis=1) for pair in zip(parts, rests, strict=True))
    levels = _fields(x[:, -128:], 4, 32) + 16 * fifth_bits
    return _shared(_half(x, 0) * scales) * levels - _shared(_half(x, 2) * lows)


def _q6_k(x: Output) -> Output:
    levels = _fields(x[:, :128], 4, 64) + 16 * _fields(x[:, 128:192], 2, 32) - 32
    return _shared(_half(x, 208) * _stored(x[:, 192:208], gd.int8)) * levels


# The numbers in a block, its bytes, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Output], Output]]] = {
    "gguf:q4_0": (32, 18, lambda x: _half(x, 0) * (_four_bits(x) - 8)),
    "gguf:q4_1": (32, 20, lambda x: _half(x, 0) * _four_bits(x) + _half(x, 2)),
    "gguf:q5_0": (32, 22, lambda x: _half(x, 0) * (_five_bits(x) - 16)),
    "gguf:q5_1": (32, 24, lambda x: _half(x, 0) * _five_bits(x) + _half(x, 2)),
    "gguf:q8_0": (32, 34, lambda x: _half(x, 0) * _stored(x[:, 2:], gd.int8)),
    "gguf:q8_1": (32, 36, lambda x: _half(x, 0) * _stored(x[:, 4:], gd.int8)),
    "gguf:iq4_nl": (32, 18, lambda x: _half(x, 0) * _looked_up(_UNEVEN_LEVELS, _four_bits(x))),
    "gguf:mxfp4": (32, 17, _float4),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, _q4_k),
    "gguf:q5_k": (256, 176, lambda x: _q4_k(x, _fields(x[:, 16:48], 1, 32))),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (
        256,
        292,
        lambda x: _stored(x[:, :4], gd.float32) * _stored(x[:, 4:260], gd.int8),
    ),
}


@converter("DequantizePacked")
def dequantize_packed(node: Node, x: Output) -> Output:
    if (name := node.attr("format")) not in FORMATS:
        node.refuse(f"format={name!r} is not supported", f"these are: {', '.join(FORMATS)}")
    shape, (numbers, length, decode) = node.attr("shape"), FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % numbers:
        node.refuse(f"the shape {shape} is not made of rows of whole blocks")
    blocks = math.prod(shape) // numbers
    y = decode(gd.reshape(shaped(x, [blocks * length]), [blocks, length]))
    return gd.astype(gd.reshape(y, shape), dtype_named(node, node.attr("output_dtype")))

"""Reads a model's large weights straight from its file, and leaves the rest to protobuf.

Parsing a whole file and then asking for each weight would hold and copy every weight three times.
"""

import os
from typing import BinaryIO

from graphdsl.formats.onnx.package import onnx

TAKEN = "graphdsl.taken"
"""The key, in a tensor's `external_data`, for the place of its bytes among the weights."""
_PATH = (7, 5, 9)  # ModelProto.graph, GraphProto.initializer, TensorProto.raw_data
_SMALLEST = 4096
_MOST_FIELDS = 100_000  # in one message; protobuf is quicker at the rest
_VARINT, _BYTES = 0, 2


def split(file: BinaryIO) -> tuple[bytes, list[bytes]]:
    """The model without its large weights, and those. What is damaged is left as it is."""
    weights: list[bytes] = []
    return _without(file, os.fstat(file.fileno()).st_size, _PATH, weights), weights


def _without(file: BinaryIO, end: int, path: tuple[int, ...], weights: list[bytes]) -> bytes:
    """The message that runs up to `end`, less the large fields along `path`."""
    parts, marks, kept_from = list[bytes](), list[bytes](), file.tell()

    def keep_up_to(stop: int) -> None:
        file.seek(kept_from)
        parts.append(file.read(stop - kept_from))

    for _ in range(_MOST_FIELDS):
        start, tag, length = file.tell(), _varint(file), _varint(file)
        stop = file.tell() + (length if tag & 7 == _BYTES else 0)
        if tag < 8 or length < 0 or stop > end or tag & 7 not in (_VARINT, _BYTES):
            break
        if tag == path[0] << 3 | _BYTES and length >= _SMALLEST:
            keep_up_to(start)
            file.seek(stop - length)
            if path[1:]:
                inner = _without(file, stop, path[1:], weights)
                parts += [_encoded(tag), _encoded(len(inner)), inner]
            else:
                marks.append(_mark(len(weights)))
                weights.append(file.read(length))
            kept_from = stop
        file.seek(stop)
    keep_up_to(end)
    return b"".join([*marks, *parts])


def _mark(place: int) -> bytes:
    entry = onnx.StringStringEntryProto(key=TAKEN, value=str(place))
    return bytes(onnx.TensorProto(external_data=[entry]).SerializeToString())


def _varint(file: BinaryIO) -> int:
    """The next number, or -1 if there is none."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    return -1


def _encoded(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)

"""The function by which a loop on a CPU asks the host whether its run should stop.

JAX keeps no program that has one of its callbacks in the compile cache. A custom call is linked by
name when a program is loaded, so this is one. The structures are the start of those in XLA's
`ffi/api/c_api.h`.
"""

import contextlib
import ctypes
from ctypes import POINTER, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from graphdsl.lower.effects import News
from graphdsl.runtime.xla.callbacks import answer_poll

TARGET = "graphdsl_poll"
_METADATA, _API_VERSION = 1, (0, 3)
_HEADER: list[Any] = [("size", c_size_t), ("extension", c_void_p)]


class _Metadata(ctypes.Structure):
    _fields_ = [("whole_size", c_size_t), *_HEADER, ("major", c_int), ("minor", c_int)]


class _Extension(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("kind", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    ]


class _Buffer(ctypes.Structure):
    _fields_ = [*_HEADER, ("dtype", c_int), ("data", POINTER(c_int32))]


class _Buffers(ctypes.Structure):
    _fields_ = [
        *_HEADER,
        ("count", c_int64),
        ("kinds", c_void_p),
        ("items", POINTER(POINTER(_Buffer))),
    ]


class _CallFrame(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("extension", POINTER(_Extension)),
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("operands", _Buffers),
        ("results", _Buffers),
    ]


@ctypes.CFUNCTYPE(c_void_p, POINTER(_CallFrame))  # type: ignore[untyped-decorator]
def handler(pointer: Any) -> None:
    """Takes the program's report and the number of its host call, and gives the host's news."""
    frame = pointer[0]
    if frame.extension and frame.extension[0].kind == _METADATA:  # XLA asks as it registers
        metadata = frame.extension[0].metadata[0]
        metadata.major, metadata.minor = _API_VERSION
        return
    news = frame.results.items[0][0].data
    news[0] = News.FAILED
    with contextlib.suppress(BaseException):  # ctypes would return an arbitrary pointer to XLA
        news[0] = answer_poll(*(frame.operands.items[i][0].data[0] for i in range(2)))

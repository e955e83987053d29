"""The operators and array methods of Output: the one place where `ir` imports the ops above it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, cast

import graphdsl
from graphdsl.errors import Builtins
from graphdsl.ir.locations import misuse

if TYPE_CHECKING:
    from graphdsl.array.array_api import Device
    from graphdsl.ir.nodes import Operand, Output
    from graphdsl.ir.types.dtypes import DTypeLike

    _Binary = Callable[["Operators", Operand], Output]


def _unary(function: str) -> Callable[[Operators], Output]:
    return lambda self: getattr(graphdsl, function)(self)


def _binary(function: str) -> _Binary:
    return lambda self, other: getattr(graphdsl, function)(self, other)


def _both_ways(function: str) -> tuple[_Binary, _Binary]:
    return _binary(function), lambda self, other: getattr(graphdsl, function)(other, self)


def _equality(function: str) -> Callable[[Operators, object], Output]:
    def method(self: Operators, other: object) -> Any:
        # `x == None` is False, as it is for other objects.
        return NotImplemented if other is None else getattr(graphdsl, function)(self, other)

    return method


class Operators:
    """The base class that gives Output the operators and methods of a NumPy array."""

    __slots__ = ()
    __array_ufunc__ = None  # so that an array on the left leaves the operation to us

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _equality("equal")  # type: ignore[assignment]
    __ne__ = _equality("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")

    @property
    def _output(self) -> Output:
        return cast("Output", self)

    @property
    def T(self) -> Output:
        """The tensor with its axes in reverse order, as `gd.transpose` gives it."""
        return graphdsl.transpose(self._output)

    @property
    def mT(self) -> Output:
        """The tensor with its last two axes swapped, which transposes each matrix of a batch."""
        return graphdsl.matrix_transpose(self._output)

    def astype(self, dtype: DTypeLike) -> Output:
        """Returns the tensor converted to `dtype`, as `gd.astype` does."""
        return graphdsl.astype(self._output, dtype)

    def __divmod__(self, other: Operand) -> tuple[Output, Output]:
        return self // other, self % other

    def __getitem__(self, key: Any) -> Output:
        return graphdsl.array.subscript.subscript(self._output, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        graphdsl.array.subscript.assign(self._output, key, value)

    def __len__(self) -> int:
        x = self._output
        if not x.rank or not isinstance(x.shape[0], int):
            reason = f"only a first axis of fixed size can be counted or iterated, not {x.type}"
            raise misuse(reason, x.op.name, "x.shape[0] gives a size that may be symbolic")
        return x.shape[0]

    def __iter__(self) -> Iterator[Output]:
        return (self[row] for row in range(len(self)))

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
            reason = f"the array API is supported up to 2024.12, not {api_version}"
            raise misuse(reason, also=(ValueError,))
        return graphdsl

    @property
    def device(self) -> Device:
        """The tensor's device, for the `device=` argument of functions such as `gd.zeros`.

        Its `ordinal` is the number given to `Scope.with_device`, or None if the session chooses.
        """
        return graphdsl.array.array_api.Device(self._output.op.device, self._output.op.env)

    def to_device(self, device: Device, /, *, stream: None = None) -> Output:
        """Returns the tensor on `device`, which is the `.device` of some tensor."""
        if stream is not None:
            raise misuse("there are no streams", "to_device", also=(ValueError,))
        return graphdsl.asarray(self._output, device=device)

    def _no_value(self, *_: Any, also: Builtins = (), **__: Any) -> NoReturn:
        raise misuse(
            "a tensor in a graph has no value until a session runs it, so Python and NumPy "
            "cannot read it",
            self._output.op.name,
            "choose with gd.where, combine conditions with & and |, compare objects with `is`, "
            "or fetch the value with Session.run",
            also,
        )

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        self._no_value(also=(BufferError,))

    __bool__ = __int__ = __float__ = __complex__ = __index__ = _no_value
    __array__ = __dlpack_device__ = _no_value

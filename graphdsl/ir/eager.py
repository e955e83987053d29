"""Eager, the environment that runs each op as it is made."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdsl.errors import UnimplementedError, ValidationError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.locations import builtins_of, misuse
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Source
from graphdsl.ir.opdef.signature import Signature, spec_of
from graphdsl.ir.reference import evaluate, read_only
from graphdsl.ir.scope import Environment
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType


def _of_value(method: str) -> Callable[..., Any]:
    def convert(self: EagerOutput, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self.op.values[self.index], method)(*args, **kwargs)
        except (TypeError, ValueError, OverflowError) as error:
            reason = f"{self.type} cannot be converted by {method}: {error}"
            raise misuse(reason, self.op.name, also=builtins_of(error)) from error

    return convert


class EagerOutput(Output):
    """An output that has its value, which Python and NumPy can read."""

    __slots__ = ("__weakref__",)
    op: EagerOperation

    def as_tensor(self) -> Array:
        """The value, as an array that cannot be written to."""
        return self.op.values[self.index]

    __bool__, __int__ = _of_value("__bool__"), _of_value("__int__")
    __float__, __complex__ = _of_value("__float__"), _of_value("__complex__")
    __index__, __array__ = _of_value("__index__"), _of_value("__array__")
    __dlpack_device__ = _of_value("__dlpack_device__")

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Gives a copy, unless `copy` is False.

        Tensors share memory, and some libraries write even to what is marked as read-only.
        """
        value = self.as_tensor() if copy is False else self.as_tensor().copy()
        try:
            return value.__dlpack__(
                stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
            )
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            reason = f"{self.type} cannot be exported by DLPack: {error}"
            raise misuse(reason, self.op.name, also=builtins_of(error)) from error

    def become(self, new: Output) -> None:
        """Takes the place of a tensor that nothing else holds. No value is written to."""
        assert isinstance(new, EagerOutput)
        if self.op._made.get(self.index) is self:
            del self.op._made[self.index]
        self.op, self.index = new.op, new.index
        self.op._made[self.index] = self

    def __format__(self, spec: str) -> str:
        return format(self.as_tensor(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]} = {np.array2string(self.as_tensor(), threshold=20)}>"


def copied(x: Output) -> Output:
    """`x` as a tensor that item assignment can change by itself. A graph's never changes."""
    return EagerOutput(x.op, x.index, x.type) if isinstance(x, EagerOutput) else x


class EagerOperation(Operation):
    """It holds its inputs and outputs weakly, so that a value is freed with its last user."""

    __slots__ = ("_given", "_made", "values")
    values: list[Array]
    _made: weakref.WeakValueDictionary[int, EagerOutput]
    _given: list[tuple[weakref.ref[Output], Output]]

    def __init__(self, *fields: Any) -> None:
        self.__attrs_init__(*fields)
        object.__setattr__(self, "values", [])  # `Eager.accept` fills it
        object.__setattr__(self, "_made", weakref.WeakValueDictionary())

    @property
    def inputs(self) -> tuple[Output, ...]:
        """The operands. One that has been freed or assigned to is replaced by one with no value."""
        pairs = ((reference(), remains) for reference, remains in self._given)
        return tuple(
            remains if x is None or x.op.position != remains.op.position else x
            for x, remains in pairs
        )

    @inputs.setter
    def inputs(self, operands: tuple[Output, ...]) -> None:
        object.__setattr__(self, "_given", [(weakref.ref(x), _remains(x)) for x in operands])

    @property
    def outputs(self) -> tuple[Output, ...]:
        types = (
            TensorType(t.dtype, v.shape)
            for t, v in zip(self.signature.results, self.values, strict=True)
        )
        return tuple(self._made.setdefault(i, EagerOutput(self, i, t)) for i, t in enumerate(types))


def _remains(x: Output) -> Output:
    """An output's name and type, without its value, inputs or attributes."""
    old = x.op
    bare = Signature(spec_of(old.op_class, {}), ())
    source = Operation(old.name, bare, (), (), old.scope, old.location, old.position)
    return Output(source, x.index, x.type)


class Eager(Environment):
    """Runs each op by its NumPy reference as soon as it is made. `as_tensor()` gives the value.

    >>> with gd.Eager():
    ...     gd.sum(gd.arange(4)).as_tensor()
    array(6, dtype=int32)
    """

    NODE = EagerOperation

    def accept(self, operation: Operation) -> None:
        assert isinstance(operation, EagerOperation)
        signature = operation.signature
        spec = signature.spec
        if spec.is_a(Source) or spec.needs_state or spec.symbols or spec.regions:
            reason = "eager mode has no placeholders, named sizes, regions or ops with state"
            raise UnimplementedError([diagnostics.of_values(operation, signature, reason)])
        if signature.fault:
            raise ValidationError([diagnostics.of_fault(operation, signature)])
        results = evaluate(operation, signature, [x.as_tensor() for x in operation.inputs])
        operation.values.extend(map(read_only, results))

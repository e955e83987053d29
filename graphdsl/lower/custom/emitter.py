"""Emitter, the whole of what a user's rule can write StableHLO with."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import syntax
from graphdsl.lower.builder import Builder
from graphdsl.lower.custom.attributes import entries, verbatim
from graphdsl.lower.effects import HOST_CALL
from graphdsl.lower.values import TextBlock, Value

_TYPED_FFI = 4
_INSTEAD = {"custom_call": "use custom_call()", "return": "return the values from the function"}

_Layouts = Sequence[Sequence[int]] | None


class HloValue:
    """A tensor inside a lowering rule: an operand, or a result of the rule's `Emitter`."""

    __slots__ = ("_block", "_value")

    def __init__(self, value: Value, block: object) -> None:
        self._value, self._block = value, block

    @property
    def type(self) -> TensorType:
        """Its dtype and its shape."""
        return self._value.type

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._value.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes, which are integers."""
        return tuple(map(int, self._value.shape))

    def __repr__(self) -> str:
        return f"<HloValue {self.type}>"


class Emitter:
    """Writes the StableHLO of one use of an op. A rule of `lowers` is given one.

    Where a method takes `results`, one TensorType gives one value, and a list gives a list.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._open: list[object] = []
        """A mark for each block that is being written, whose values can therefore be used."""
        self._regions: dict[TextBlock, object] = {}
        """Each region that no op has taken yet, with the block that it was made in."""
        self._targets: list[str] = []
        self._attributes: list[tuple[str, str]] = []

    @overload
    def op(
        self,
        name: str,
        operands: Sequence[HloValue],
        results: TensorType,
        attributes: Mapping[str, object] | None = None,
        regions: Sequence[object] = (),
    ) -> HloValue: ...
    @overload
    def op(
        self,
        name: str,
        operands: Sequence[HloValue],
        results: Sequence[TensorType],
        attributes: Mapping[str, object] | None = None,
        regions: Sequence[object] = (),
    ) -> list[HloValue]: ...
    def op(
        self,
        name: str,
        operands: Sequence[HloValue],
        results: TensorType | Sequence[TensorType],
        attributes: Mapping[str, object] | None = None,
        regions: Sequence[object] = (),
    ) -> HloValue | list[HloValue]:
        """Writes the StableHLO op `name`, such as "add". Each of `regions` comes from `region`."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f'an op has a name such as "add", not {name!r}')
        if name in _INSTEAD:
            raise ValueError(f"op() does not write {name}: {_INSTEAD[name]}")
        return self._write(name, operands, results, attributes or {}, regions)

    def constant(self, value: Any, type: TensorType) -> HloValue:
        """Writes a constant, from a number or an array that broadcasts to the shape of `type`."""
        (type_,) = _checked_types([type])
        array = conversion.to_array(value, type_.dtype, exact_across_kinds=True)
        whole = np.broadcast_to(array, tuple(map(int, type_.shape)))
        self._require_open()
        return self._wrapped(self._builder.constant(conversion.compact(whole), type_))

    def region(
        self, types: Sequence[TensorType], build: Callable[..., HloValue | Sequence[HloValue]]
    ) -> object:
        """A region for one `op`, such as the body of a "reduce".

        `build` takes a value for each of `types`, and returns the region's results.
        """
        self._require_open()
        block = self._builder.block(_checked_types(types), lambda *xs: self._call(build, xs))
        self._regions[block] = self._open[-1]
        return block

    def verbatim(self, text: str) -> object:
        """An attribute in MLIR's own syntax, such as "#stablehlo<comparison_direction LT>"."""
        return verbatim(text)

    @overload
    def custom_call(
        self,
        target: str,
        operands: Sequence[HloValue],
        results: TensorType,
        config: Mapping[str, object] | str | bytes | None = None,
        *,
        api_version: int = _TYPED_FFI,
        operand_layouts: _Layouts = None,
        result_layouts: _Layouts = None,
        aliases: Mapping[int, int] | None = None,
    ) -> HloValue: ...
    @overload
    def custom_call(
        self,
        target: str,
        operands: Sequence[HloValue],
        results: Sequence[TensorType],
        config: Mapping[str, object] | str | bytes | None = None,
        *,
        api_version: int = _TYPED_FFI,
        operand_layouts: _Layouts = None,
        result_layouts: _Layouts = None,
        aliases: Mapping[int, int] | None = None,
    ) -> list[HloValue]: ...
    def custom_call(
        self,
        target: str,
        operands: Sequence[HloValue],
        results: TensorType | Sequence[TensorType],
        config: Mapping[str, object] | str | bytes | None = None,
        *,
        api_version: int = _TYPED_FFI,
        operand_layouts: _Layouts = None,
        result_layouts: _Layouts = None,
        aliases: Mapping[int, int] | None = None,
    ) -> HloValue | list[HloValue]:
        """Writes a call to a target that XLA knows, or that was registered with `jax.ffi`.

        `config` is a dict of the target's attributes or, with an `api_version` below 4, its opaque
        string. A layout lists the axes from minor to major, and by default is row-major. `aliases`
        maps an operand's position to that of the result which takes over its buffer.
        """
        if not isinstance(target, str) or not target:
            raise TypeError(f"a target is a name, not {target!r}")
        if target == HOST_CALL:
            raise ValueError(f"the target {target!r} is graphdsl's own")
        given = [x.type for x in self._unwrapped(operands)]
        made = _checked_types([results] if isinstance(results, TensorType) else results)
        if config is None:
            config = {} if api_version == _TYPED_FFI else ""
        attributes = {
            "call_target_name": target,
            "api_version": np.int32(api_version),
            "backend_config": config,
            "operand_layouts": _layouts(operand_layouts, given),
            "result_layouts": _layouts(result_layouts, made),
        }
        if aliases:
            attributes["output_operand_aliases"] = [
                verbatim(
                    f"#stablehlo.output_operand_alias<output_tuple_indices = "
                    f"[{f'{result:d}' if made[1:] or result else ''}], "
                    f"operand_index = {operand:d}, operand_tuple_indices = []>"
                )
                for operand, result in aliases.items()
            ]
        self._targets.append(target)
        return self._write("custom_call", operands, results, attributes, ())

    def _write(
        self,
        name: str,
        operands: Sequence[HloValue],
        results: TensorType | Sequence[TensorType],
        attributes: Mapping[str, object],
        regions: Sequence[Any],
    ) -> HloValue | list[HloValue]:
        self._require_open()
        types = _checked_types([results] if isinstance(results, TensorType) else results)
        if not isinstance(regions, list | tuple) or not all(
            isinstance(each, TextBlock) and self._regions.pop(each, None) in self._open
            for each in regions
        ):
            raise TypeError("regions is a list of what region() gives, and each is used once")
        values = self._builder.with_blocks(
            name, self._unwrapped(operands), types, regions, entries(attributes)
        )
        self._attributes += [(f"stablehlo.{name}", each) for each in attributes]
        made = list(map(self._wrapped, values))
        return made[0] if isinstance(results, TensorType) else made

    def _call(self, build: Callable[..., object], arguments: Sequence[Value]) -> list[Value]:
        """Calls the user's function for one block, and returns the block's results."""
        self._open.append(object())
        try:
            made = build(*map(self._wrapped, arguments))
            return self._unwrapped(made if isinstance(made, list | tuple) else [made])
        finally:
            self._open.pop()

    def _require_open(self) -> None:
        if not self._open:
            raise ValueError("this Emitter is that of a rule which has returned")

    def _wrapped(self, value: Value) -> HloValue:
        return HloValue(value, self._open[-1])

    def _unwrapped(self, values: Sequence[object]) -> list[Value]:
        if not isinstance(values, list | tuple):
            raise TypeError(f"operands are given as a list, not as {values!r}")
        for x in values:
            if not isinstance(x, HloValue):
                raise TypeError(f"expected an operand or a value from the Emitter, not {x!r}")
            if x._block not in self._open:  # here, its name could be that of another value
                raise ValueError(f"{x!r} is from another call of a rule, or from inside a region")
        return [x._value for x in values]


def _checked_types(types: Sequence[TensorType]) -> list[TensorType]:
    if not isinstance(types, list | tuple):
        raise TypeError(f"expected a TensorType or a list of them, not {types!r}")
    for type_ in types:
        if not isinstance(type_, TensorType):
            raise TypeError(f"expected a TensorType, not {type_!r}")
        if not type_.is_static or type_.dtype not in dtypes.NUMERIC_OR_BOOL:
            raise TypeError(f"a value holds numbers or bools and has integer sizes, unlike {type_}")
    return list(types)


def _layouts(given: _Layouts, types: Sequence[TensorType]) -> object:
    """They are always written, since XLA is otherwise free to choose what the target is given."""
    orders = [range(len(type_.shape))[::-1] for type_ in types] if given is None else given
    spelled = (
        f"dense<{syntax.integers(map(int, order)) if len(order) else ''}>"
        f" : tensor<{len(order)}xindex>"
        for order in orders
    )
    return verbatim(f"[{', '.join(spelled)}]")

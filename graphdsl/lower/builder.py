"""Builder, which writes StableHLO statements and knows nothing of ops or effects."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from graphdsl.ir.mesh import Sharding
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.lower import syntax
from graphdsl.lower.target import Target


@attrs.define(eq=False)
class Value:
    """An SSA value in the StableHLO text. `literal` holds its elements if they are known.

    `origins` names the arithmetic ops that XLA may find behind a float, or is None if they are
    unknown. `varies` is true if the value is certainly not a constant. `lower/rules/arithmetic.py`
    explains both.
    """

    name: str
    type: TensorType
    literal: Array | None = None
    origins: frozenset[str] | None = None
    varies: bool = False

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape  # type: ignore[return-value]  # lowering sees no symbols


OPAQUE = frozenset[str]()
"""The origins of a value through which XLA cannot see."""
COMPUTED = frozenset(["other"])
"""The origins of a result that XLA merges with nothing, but for a cast from 16 bits."""

Window: TypeAlias = tuple[Size, int, tuple[Size, Size]]
"""On one axis: the window's size, its stride, and the padding before and after."""


@attrs.define(eq=False)
class TextBlock:
    """The statements of a function, or of a region of one of StableHLO's own ops."""

    arguments: list[Value]
    lines: list[str]
    results: list[Value]

    def as_function(self, symbol: str) -> list[str]:
        types = ", ".join(syntax.tensor(x.type) for x in self.results)
        heading = f"  func.func {symbol}({parameters(self.arguments)}) -> ({types}) {{"
        return [heading, *self.lines, f"    {returning(self.results)}", "  }"]


class Builder:
    """Writes the StableHLO statements of one function. Each carries the current `loc`."""

    def __init__(self, target: Target) -> None:
        self.lines: list[str] = []
        self.loc = "unknown"
        self.target = target
        self.shardings: dict[Value, Sharding | None] = {}
        """The sharding of each variable, by its handle, and the first one given to other values."""
        self._count = 0

    def emit(self, statement: str, type_: TensorType) -> Value:
        """Writes a StableHLO statement with one result, and returns that result."""
        self._count += 1
        name = f"%{self._count}"
        self.lines.append(f"    {name} = stablehlo.{statement} loc({self.loc})")
        return Value(name, type_)

    def statement(self, results: Sequence[Value], text: str) -> None:
        names = ", ".join(x.name for x in results)
        self.lines.append(f"    {names and f'{names} = '}{text} loc({self.loc})")

    def call(
        self, op: str, operands: Sequence[Value], type_: TensorType, options: str = ""
    ) -> Value:
        """Writes an op in the usual short syntax: operands, options, then all the types."""
        words = ", ".join([x.name for x in operands] + ([options] if options else []))
        return self.emit(f"{op} {words} : {function_type(operands, [type_])}", type_)

    def generic(
        self,
        op: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        properties: str,
        region: tuple[Sequence[DType], Callable[..., Sequence[Value]]] | None = None,
    ) -> list[Value]:
        """Writes any op in MLIR's generic syntax.

        `region` is the dtypes of a region's scalar arguments, and a function that builds its body.
        """
        blocks = [self.block([TensorType(d, ()) for d in region[0]], region[1])] if region else []
        return self.with_blocks(op, operands, results, blocks, properties)

    def block(
        self, types: Sequence[TensorType], build: Callable[..., Sequence[Value]]
    ) -> TextBlock:
        """Collects what `build` writes, given arguments of `types`, for `with_blocks`."""
        arguments, outer, self.lines = [self.fresh(type_) for type_ in types], self.lines, []
        try:
            return TextBlock(arguments, self.lines, list(build(*arguments)))
        finally:
            self.lines = outer

    def with_blocks(
        self,
        op: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        blocks: Sequence[TextBlock],
        properties: str = "",
    ) -> list[Value]:
        """Writes an op in MLIR's generic syntax, with `blocks` as its regions."""
        text = f'"stablehlo.{op}"({", ".join(x.name for x in operands)})'
        text += f" <{{{properties}}}>" if properties else ""
        bodies = []
        for block in blocks:
            lines = [*block.lines, f"    stablehlo.{returning(block.results)}"]
            heading = f"\n    ^bb0({parameters(block.arguments)}):" if block.arguments else ""
            bodies.append("{" + heading + "\n".join(["", *lines]).replace("\n", "\n  ") + "\n    }")
        text += f" ({', '.join(bodies)})" if blocks else ""
        values = [self.fresh(type_) for type_ in results]
        self.statement(values, f"{text} : {function_type(operands, results)}")
        return values

    def fresh(self, type_: TensorType) -> Value:
        self._count += 1
        return Value(f"%{self._count}", type_)

    def constant(self, value: Any, type_: TensorType) -> Value:
        """Writes a constant, from all its elements or from one element to repeat."""
        array = np.asarray(value, type_.dtype.dtype)
        result = self.emit(
            f"constant {syntax.dense(array, type_.dtype)} : {syntax.tensor(type_)}", type_
        )
        result.literal = array
        return result

    def zeros(self, type_: TensorType) -> Value:
        return self.constant(() if type_.is_empty else 0, type_)

    def scalar(self, value: Any, dtype: DType) -> Value:
        return self.constant(value, TensorType(dtype, ()))

    def like(self, value: "Value | float", x: Value) -> Value:
        """`value` itself if it is a Value, or else a constant with the type of `x`."""
        return value if isinstance(value, Value) else self.constant(value, x.type)

    def map(self, op: str, x: Value, *others: Value | float) -> Value:
        """An elementwise op on operands of one type."""
        names = ", ".join([x.name, *(self.like(other, x).name for other in others)])
        return self.emit(f"{op} {names} : {syntax.tensor(x.type)}", x.type)

    def compare(self, direction: str, x: Value, y: Value | float) -> Value:
        return self.call(
            f"compare {direction},", [x, self.like(y, x)], TensorType(dtypes.bool_, x.shape)
        )

    def select(self, condition: Value, x: Value | float, y: Value) -> Value:
        return self.call("select", [condition, self.like(x, y), y], y.type)

    def convert(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if x.dtype in dtypes.HALF and x.origins != OPAQUE:
            x = self.sealed(x)  # or XLA skips the rounding to 16 bits
        return self.call("convert", [x], TensorType(dtype, x.shape))

    def sealed(self, x: Value) -> Value:
        """`x` behind an optimisation barrier, so XLA cannot merge its producer with its readers.

        Only floats get a barrier, and none do with fast math.
        """
        if self.target.fast_math or x.dtype.kind != "float":
            return x
        barrier = self.emit(f"optimization_barrier {x.name} : {syntax.tensor(x.type)}", x.type)
        barrier.literal, barrier.origins, barrier.varies = x.literal, OPAQUE, x.varies
        return barrier

    def bitcast(self, x: Value, dtype: DType) -> Value:
        if (x.dtype, dtype) == (dtypes.float64, dtypes.int64):  # which the TPU compiler gets wrong
            return self.convert(self.bitcast(x, dtypes.uint64), dtype)
        type_ = TensorType(dtype, x.shape)
        return x if x.dtype is dtype else self.call("bitcast_convert", [x], type_)

    def split(self, x: Value, sharding: Sharding | None) -> Value:
        """`x` constrained to `sharding`, if there is one."""
        if sharding is None:
            return x
        self.shardings.setdefault(x, sharding)
        return self._constrained(x, sharding)

    def whole(self, x: Value) -> Value:
        """`x` replicated on every device of the mesh, if there is one."""
        return self._constrained(x, ())

    def _constrained(self, x: Value, sharding: Sharding) -> Value:
        if self.target.mesh is None or x.type.is_empty:
            return x
        result, layout = (
            self.fresh(x.type),
            syntax.sharding(self.target.mesh, sharding, len(x.shape)),
        )
        self.statement(
            [result], f"sdy.sharding_constraint {x.name} {layout} : {syntax.tensor(x.type)}"
        )
        return result

    def widen(self, x: Value) -> Value:
        """`x` as float32 if it is a 16-bit float, or else unchanged."""
        return self.convert(x, dtypes.float32) if x.dtype in dtypes.HALF else x

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        type_ = TensorType(x.dtype, shape)
        return x if type_ is x.type else self.call("reshape", [x], type_)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.type.shape == shape:
            return x
        type_ = TensorType(x.dtype, shape)
        axes = syntax.integers(range(len(shape) - len(x.shape), len(shape)))
        return self.call("broadcast_in_dim", [x], type_, f"dims = {axes}")

    def iota(self, type_: TensorType, axis: int) -> Value:
        return self.emit(f"iota dim = {axis} : {syntax.tensor(type_)}", type_)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        shape = list(values[0].shape)
        shape[axis] = sum(x.shape[axis] for x in values)
        type_ = TensorType(values[0].dtype, shape)
        return self.call("concatenate", values, type_, f"dim = {axis}") if values[1:] else values[0]

    def reduce(self, op: str, x: Value, initial: Any, axes: Sequence[int]) -> Value:
        start = self.scalar(initial, x.dtype)
        if self.target.standalone and op == "add" and x.dtype in dtypes.FLOAT:
            x = self._unfused(x)
        type_ = TensorType(x.dtype, [size for axis, size in enumerate(x.shape) if axis not in axes])
        result = self.emit(
            f"reduce({x.name} init: {start.name}) applies stablehlo.{op} across dimensions = "
            f"{syntax.integers(sorted(axes))} : {function_type([x, start], [type_])}",
            type_,
        )
        if self.may_drop_nan(op, x):
            has_nan = self.reduce("or", self.compare("NE", x, x), False, axes)
            return self.select(has_nan, np.nan, result)
        return result

    def _unfused(self, x: Value) -> Value:
        """`x`, rounded to its own format, which changes nothing.

        By default, XLA's CPU compiler hands a large sum to YNNPACK along with the ops before it,
        and YNNPACK gets some of those wrong. YNNPACK lacks this op, so the fusion stops here.
        """
        layout = "e11m52" if x.dtype is dtypes.float64 else "e8m23"
        statement = f"reduce_precision {x.name}, format = {layout} : {syntax.tensor(x.type)}"
        return self.emit(statement, x.type)

    def may_drop_nan(self, op: str, x: Value) -> bool:
        """Whether XLA may lose a NaN in the maximum or minimum `op` on `x`.

        A collective's maximum skips NaN, and so does XLA's on a CPU unless it is told not to.
        """
        is_extreme = op in ("maximum", "minimum") and x.dtype in dtypes.FLOAT
        return is_extreme and (self.target.standalone or self.target.mesh is not None)

    def reduce_window(
        self, op: str, x: Value, initial: Any, out: Sequence[Size], windows: Sequence[Window]
    ) -> Value:
        if any(size == 1 and any(widths) for size, _, widths in windows):  # YNNPACK pads it wrongly
            x = self.pad(
                x, [each[2] for each in windows], self.sealed(self.scalar(initial, x.dtype))
            )
            windows = [(size, stride, (0, 0)) for size, stride, _ in windows]
        operands, type_ = [x, self.scalar(initial, x.dtype)], TensorType(x.dtype, out)
        region = [x.dtype] * 2, lambda *scalars: [self.map(op, *scalars)]
        properties = window_properties(windows)
        (result,) = self.generic("reduce_window", operands, [type_], properties, region)
        if self.may_drop_nan(op, x):
            has_nan = self.reduce_window("or", self.compare("NE", x, x), False, out, windows)
            return self.select(has_nan, np.nan, result)
        return result

    def slice(self, x: Value, picks: Sequence[range]) -> Value:
        """Slices `x` by a non-empty range of positions for each axis. A step may be negative."""
        type_ = TensorType(x.dtype, map(len, picks))
        if type_ is not x.type:
            forwards = (pick if pick.step > 0 else pick[::-1] for pick in picks)
            # A step past the end of the axis may be too large for MLIR's integers.
            ranges = syntax.integers(
                f"{p[0]}:{p[-1] + 1}:{p.step if len(p) > 1 else 1}" for p in forwards
            )
            x = self.emit(f"slice {x.name} {ranges} : {function_type([x], [type_])}", type_)
        return self.reverse(x, [axis for axis, pick in enumerate(picks) if pick.step < 0])

    def pad(
        self,
        x: Value,
        widths: Sequence[tuple[Size, Size]],
        fill: Value | None = None,
        gaps: Sequence[int] = (),
    ) -> Value:
        """Puts `fill`, or zeros, around each axis, and with `gaps` between its elements."""
        gaps = gaps or [0] * len(x.shape)
        sizes = zip(x.shape, widths, gaps, strict=True)
        type_ = TensorType(
            x.dtype, [low + n + (n - 1) * gap + high for n, (low, high), gap in sizes]
        )
        if type_ is x.type:
            return x
        low, high = map(syntax.integers, zip(*widths, strict=True))
        options = f"low = {low}, high = {high}, interior = {syntax.integers(gaps)}"
        return self.call("pad", [x, fill or self.scalar(0, x.dtype)], type_, options)

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        statement = f"reverse {x.name}, dims = {syntax.integers(axes)} : {syntax.tensor(x.type)}"
        return self.emit(statement, x.type) if axes else x


def window_properties(windows: Sequence[Window]) -> str:
    sizes, strides, widths = zip(*windows, strict=True)
    padding = f"dense<{[list(pair) for pair in widths]}> : tensor<{len(widths)}x2xi64>"
    return (
        f"window_dimensions = {syntax.array(sizes)}, "
        f"window_strides = {syntax.array(strides)}, padding = {padding}"
    )


def function_type(operands: Sequence[Value], results: Sequence[TensorType]) -> str:
    given = ", ".join([syntax.tensor(x.type) for x in operands])
    returned = ", ".join(map(syntax.tensor, results))
    return f"({given}) -> {returned if len(results) == 1 else f'({returned})'}"


def parameters(values: Sequence[Value]) -> str:
    return ", ".join(f"{x.name}: {syntax.tensor(x.type)}" for x in values)


def returning(values: Sequence[Value]) -> str:
    names, types = (
        ", ".join(x.name for x in values),
        ", ".join(syntax.tensor(x.type) for x in values),
    )
    return f"return {names} : {types}" if values else "return"

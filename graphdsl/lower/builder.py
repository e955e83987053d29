"""Builder, which writes StableHLO statements and knows nothing of ops or effects."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphdsl.ir.mesh import Sharding
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, max_size, total
from graphdsl.lower import syntax
from graphdsl.lower.forms import Combine, Convolving, Forms, Window
from graphdsl.lower.spans import Span
from graphdsl.lower.target import Target
from graphdsl.lower.values import OPAQUE, TextBlock, Value, function_type, parameters, returning


class Builder:
    """Writes the StableHLO statements of one function. Each carries the current `loc`.

    A size in a type may be a Dim. Whatever depends on a size is left to `forms`, which alone knows
    how such a size is represented.
    """

    def __init__(self, target: Target) -> None:
        self.lines: list[str] = []
        self.loc = "unknown"
        self.target, self.forms = target, Forms(self)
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
        result = self.forms.constant(array, type_)
        result.literal = array
        return result

    def zeros(self, type_: TensorType) -> Value:
        return self.constant(() if type_.is_empty else 0, type_)

    def scalar(self, value: Any, dtype: DType) -> Value:
        return self.constant(value, TensorType(dtype, ()))

    def size(self, size: Size, dtype: DType = dtypes.int64) -> Value:
        """The value of a size, as a scalar. An integer dtype gets the low bits of a Dim."""
        if isinstance(size, Dim):
            return self.convert(self.forms.size(size), dtype)
        return self.scalar(size, dtype)

    def sizes(self, sizes: Sequence[Size], dtype: DType = dtypes.int64) -> Value:
        """The values of some sizes, as a vector."""
        if not any(isinstance(size, Dim) for size in sizes):
            return self.constant(sizes, TensorType(dtype, [len(sizes)]))
        return self.concatenate([self.reshape(self.size(size, dtype), [1]) for size in sizes], 0)

    def conform(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` with its shape written as `shape`, which is known to be equal in value."""
        return self.forms.conform(x, shape)

    def like(self, value: Value | Size | float, x: Value) -> Value:
        """`value` with the shape of `x`. A number or a size is repeated, in the dtype of `x`."""
        if isinstance(value, Value):
            return self.conform(value, x.shape)
        return self.full(value, x.type)

    def full(self, value: Size | float, type_: TensorType) -> Value:
        """A tensor in which a number or a size is repeated."""
        if isinstance(value, Dim):
            return self.broadcast(self.size(value, type_.dtype), type_.shape)
        return self.constant(value, type_)

    def map(self, op: str, x: Value, *others: Value | Size | float) -> Value:
        """An elementwise op on operands of one type."""
        names = ", ".join([x.name, *(self.like(other, x).name for other in others)])
        return self.emit(f"{op} {names} : {syntax.tensor(x.type)}", x.type)

    def compare(self, direction: str, x: Value, y: Value | Size | float) -> Value:
        return self.call(
            f"compare {direction},", [x, self.like(y, x)], TensorType(dtypes.bool_, x.shape)
        )

    def select(self, condition: Value, x: Value | Size | float, y: Value) -> Value:
        if condition.type.shape:
            condition = self.conform(condition, y.shape)
        return self.call("select", [condition, self.like(x, y), y], y.type)

    def convert(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if dtype in dtypes.COMPLEX and x.dtype not in dtypes.COMPLEX:
            x = self.convert(x, dtypes.real_of(dtype))
            return self.complex(x, self.broadcast(self.sealed(self.scalar(0, x.dtype)), x.shape))
        if x.dtype in dtypes.COMPLEX and dtype is dtypes.bool_:
            return self.compare("NE", x, 0)  # a conversion would look at the real part alone
        if x.dtype in dtypes.HALF and x.origins != OPAQUE:
            x = self.sealed(x)  # or XLA skips the rounding to 16 bits
        return self.call("convert", [x], TensorType(dtype, x.shape))

    def complex(self, real: Value, imag: Value) -> Value:
        """The complex numbers with these parts, which are float32 or float64 of one shape."""
        type_ = TensorType(dtypes.complex_of(real.dtype), real.shape)
        return self.call("complex", [real, self.like(imag, real)], type_)

    def real(self, x: Value) -> Value:
        return self.call("real", [x], TensorType(dtypes.real_of(x.dtype), x.shape))

    def imag(self, x: Value) -> Value:
        return self.call("imag", [x], TensorType(dtypes.real_of(x.dtype), x.shape))

    def is_finite(self, x: Value) -> Value:
        if x.dtype in dtypes.COMPLEX:
            return self.map("and", self.is_finite(self.real(x)), self.is_finite(self.imag(x)))
        return self.call("is_finite", [x], TensorType(dtypes.bool_, x.shape))

    def sealed(self, x: Value) -> Value:
        """`x` behind an optimisation barrier, so XLA cannot merge its producer with its readers.

        Only floats and complex numbers get a barrier, and none do with fast math.
        """
        if self.target.fast_math or x.dtype not in dtypes.INEXACT:
            return x
        barrier = self.emit(f"optimization_barrier {x.name} : {syntax.tensor(x.type)}", x.type)
        barrier.literal, barrier.origins, barrier.varies = x.literal, OPAQUE, x.varies
        return barrier

    def bitcast(self, x: Value, dtype: DType) -> Value:
        if (x.dtype, dtype) == (dtypes.float64, dtypes.int64):  # which the TPU compiler gets wrong
            return self.convert(self.bitcast(x, dtypes.uint64), dtype)
        type_ = TensorType(dtype, x.shape)
        return x if x.dtype is dtype else self.call("bitcast_convert", [x], type_)

    def regroup_bits(self, x: Value, type_: TensorType) -> Value:
        """A bitcast to a dtype of another width, which adds or removes a last axis."""
        return self.forms.regroup_bits(x, type_)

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
        return x if type_ is x.type else self.forms.reshape(x, type_)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.type.shape == shape:
            return self.forms.conform(x, shape)
        return self.forms.broadcast(x, TensorType(x.dtype, shape))

    def resize(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` with the end of each axis cut off, or filled up with zeros."""
        widths = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
        return self.conform(self.pad(x, widths), shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        type_ = TensorType(x.dtype, [x.shape[axis] for axis in order])
        return self.call("transpose", [x], type_, f"dims = {syntax.integers(order)}")

    def iota(self, type_: TensorType, axis: int) -> Value:
        return self.forms.iota(type_, axis)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        if not values[1:]:
            return values[0]
        shape, lengths = list(values[0].shape), [x.shape[axis] for x in values]
        shape[axis] = sum(lengths) if all(x.type.is_static for x in values) else total(lengths)
        return self.forms.concatenate(values, axis, TensorType(values[0].dtype, shape))

    def reduce(self, op: str, x: Value, initial: Any, axes: Sequence[int]) -> Value:
        if op == "add" and x.dtype in dtypes.COMPLEX:  # compilers do best with sums of floats
            real, imag = self.real(x), self.imag(x)
            return self.complex(*(self.reduce(op, part, initial, axes) for part in (real, imag)))
        start = self.scalar(initial, x.dtype)
        if self.target.standalone and op == "add" and x.dtype in dtypes.FLOAT:
            x = self._unfused(x)
        type_ = TensorType(x.dtype, [size for axis, size in enumerate(x.shape) if axis not in axes])
        result = self.forms.reduce(op, x, start, axes, type_)
        if self.may_drop_nan(op, x):
            has_nan = self.reduce("or", self.compare("NE", x, x), False, axes)
            return self.select(has_nan, np.nan, result)
        return result

    def reduce_together(
        self, xs: Sequence[Value], starts: Sequence[Value], combine: Combine
    ) -> list[Value]:
        """Reduces vectors to scalars. `combine` takes two sets of elements, and gives one."""
        return self.forms.reduce_together(xs, starts, combine)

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
        # YNNPACK pads a window of one element wrongly.
        if any(size == 1 and widths != (0, 0) for size, _, widths in windows):
            x = self.pad(
                x, [each[2] for each in windows], self.sealed(self.scalar(initial, x.dtype))
            )
            windows = [(size, stride, (0, 0)) for size, stride, _ in windows]
        (result,) = self.reduce_windows(
            [x], [self.scalar(initial, x.dtype)], out, windows, lambda *xs: [self.map(op, *xs)]
        )
        if self.may_drop_nan(op, x):
            has_nan = self.reduce_window("or", self.compare("NE", x, x), False, out, windows)
            return self.select(has_nan, np.nan, result)
        return result

    def reduce_windows(
        self,
        xs: Sequence[Value],
        starts: Sequence[Value],
        out: Sequence[Size],
        windows: Sequence[Window],
        combine: Combine,
    ) -> list[Value]:
        """Reduces each window of several tensors together. The padding holds `starts`."""
        return self.forms.reduce_windows(xs, starts, out, windows, combine)

    def slice(self, x: Value, picks: Sequence[Span | range]) -> Value:
        """Slices `x` by some positions on each axis. A step may be negative."""
        spans = [Span.of(pick) if isinstance(pick, range) else pick for pick in picks]
        type_ = TensorType(x.dtype, [span.length for span in spans])
        if type_ is not x.type:
            x = self.forms.slice(x, spans, type_)
        return self.reverse(x, [axis for axis, span in enumerate(spans) if span.step < 0])

    def dynamic_slice(self, x: Value, starts: Sequence[Value], shape: Sequence[Size]) -> Value:
        """The part of `x` with this shape, from a scalar start on each axis. It must fit."""
        return self.forms.dynamic_slice(x, starts, TensorType(x.dtype, shape))

    def dynamic_update_slice(self, x: Value, update: Value, starts: Sequence[Value]) -> Value:
        """`x` with `update` in place from a scalar start on each axis. It must fit."""
        return self.forms.dynamic_update_slice(x, update, starts)

    def pad(
        self,
        x: Value,
        widths: Sequence[tuple[Size, Size]],
        fill: Value | None = None,
        gaps: Sequence[int] = (),
    ) -> Value:
        """Puts `fill`, or zeros, around each axis, and with `gaps` between its elements."""
        gaps = gaps or [0] * len(x.shape)
        shape = [
            low + n + (gap and max_size(n - 1, 0) * gap) + high
            for n, (low, high), gap in zip(x.shape, widths, gaps, strict=True)
        ]
        type_ = TensorType(x.dtype, shape)
        if type_ is x.type:
            return x
        return self.forms.pad(x, fill or self.scalar(0, x.dtype), widths, gaps, type_)

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        return self.forms.reverse(x, axes) if axes else x

    def gather(self, x: Value, vectors: Value, first: int, type_: TensorType) -> Value:
        """Indexes the axes of `x` from `first` on, by the last axis of `vectors`."""
        return self.forms.gather(x, vectors, first, type_)

    def scatter(self, x: Value, rows: Value, updates: Value, op: str = "") -> Value:
        """Replaces rows of `x`, or combines them with `op`. A row past the end is skipped."""
        return self.forms.scatter(
            x, rows, updates, lambda old, new: [self.map(op, old, new) if op else new]
        )

    def sort(self, xs: Sequence[Value], axis: int, comes_first: Combine) -> list[Value]:
        """A stable sort. `comes_first` takes two elements of each of `xs`."""
        return self.forms.sort(xs, axis, comes_first)

    def dot(
        self, x: Value, y: Value, batch: tuple[list[int], list[int]], type_: TensorType
    ) -> Value:
        """Contracts the last axis of `x` with the rows of `y`, pairing the axes in `batch`."""
        return self.forms.dot(x, y, batch, type_)

    def product_with_weight(self, x: Value, y: Value, type_: TensorType) -> Value | None:
        """The static `x @ y` in a faster form, if `y` is a weight for which there is one."""
        return None

    def convolution(self, x: Value, kernel: Value, how: Convolving, type_: TensorType) -> Value:
        """A convolution. If either operand is empty in a run, its elements are unspecified."""
        return self.forms.convolution(x, kernel, how, type_)

"""The Gen that ops' samples draw from, which builds a Case as it goes."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
from hypothesis import strategies as st

from graphdsl.control.tracing import Trace
from graphdsl.ir.check.inference import instantiate, set_results
from graphdsl.ir.graph import Graph
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Placeholder
from graphdsl.ir.opdef.signature import Spec
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import walk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array, DType, Family
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, evaluate, name_of, named_size
from graphdsl.testing import bodies
from graphdsl.testing.arrays import Style, make_array
from graphdsl.testing.case import Case

T = TypeVar("T")

_SMALL_SIZES = (1, 2, 3, 0, 4, 2, 3, 5, 6, 7)
LARGEST_SMALL_SIZE = max(_SMALL_SIZES)
_NAMES = "nmkabcdhw"


def types_of(arrays: Sequence[Array]) -> tuple[TensorType, ...]:
    return tuple(TensorType(dtypes.as_dtype(x.dtype), x.shape) for x in arrays)


def by_reference(
    spec: Spec, operands: Sequence[Array], value_of: Callable[[Size], int] = int
) -> Sequence[Array]:
    """What NumPy makes of an op. No type rule runs, so this can judge the rules."""

    def call(region: Region, *arguments: Array) -> Sequence[Array]:
        return walk(
            region.live, arguments, lambda op, given: by_reference(op.spec, given, value_of)
        )

    signature = instantiate(spec.with_sizes(value_of), types_of(operands))
    if spec.regions:  # a scan with no steps has only its rule to go by
        given = cast(Sequence[TensorType], signature.op.infer())
        set_results(signature, tuple(TensorType(t.dtype, map(value_of, t.shape)) for t in given))
    with np.errstate(all="ignore"):
        return signature.compute(operands, *(functools.partial(call, r) for r in spec.regions))


class Drawer:
    """Implements `Gen`. Every draw shrinks towards a small, static, float32 case."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw
        self.graph = Graph(defer_errors=True)
        self.feeds: dict[Output, Array] = {}
        self.values: dict[Output, Array] = {}
        self.dims: dict[str, int] = {}
        self._named: dict[str, Dim] = {}
        self._sizes_from_data: dict[str, int] = {}

    def integer(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def flag(self) -> bool:
        return self.draw(st.booleans())

    def permutation(self, count: int) -> list[int]:
        left = list(range(count))
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(count)]

    def dtype(self, family: Family) -> DType:
        return self.choice(family.members)

    def size(self, low: int = 0, high: int | None = None) -> Size:
        if high is None:
            return self.size_of(max(low, self.choice(_SMALL_SIZES)))
        return self.size_of(self.integer(low, high))

    def size_of(self, value: int) -> Size:
        form = self.choice(["integer", "name", "name", "old name", "successor", "double"])
        old = [name for name, size in self.dims.items() if size == value]
        if form == "integer" or value < 0:
            return value
        if form == "old name" and old:
            return self._named[self.choice(old)]
        if form == "successor" and value:
            return self.new_size(value - 1) + 1
        return (
            2 * self.new_size(value // 2)
            if form == "double" and value % 2 == 0
            else self.new_size(value)
        )

    def new_size(self, value: int) -> Dim:
        lap, position = divmod(len(self.dims), len(_NAMES))
        name = f"{_NAMES[position]}{lap or ''}"
        self.dims[name] = value
        self._named[name] = named_size(name, *self._bounds(value))
        return self._named[name]

    def _bounds(self, value: int) -> tuple[int, int | None, int]:
        """A least value, a greatest and a divisor. Where there is a bound, it is often `value`."""
        if self.choice([True, True, False]):
            return 0, None, 1
        low = self.choice([0, value, value // 2])
        high = self.choice([None, value, value + 1, max(512, 2 * value)])
        return low, high, self.choice([1, *(each for each in (2, 3, 4) if value % each == 0)])

    def value_of(self, size: Size) -> int:
        value = evaluate(size, self.dims | self._sizes_from_data)
        assert value is not None, f"{size} was not drawn from this generator"
        return value

    def shape(self, min_rank: int = 0, max_rank: int = 4, min_size: int = 0) -> tuple[Size, ...]:
        return tuple(self.size(min_size) for _ in range(self.integer(min_rank, max_rank)))

    def alike(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(self.size_of(self.value_of(size)) if self.flag() else size for size in shape)

    def broadcastable(self, shape: Sequence[Size], *, grow: bool = True) -> tuple[Size, ...]:
        kept = self.alike(shape[self.choice([0, 0, *range(len(shape) + 1)]) :])
        result = []
        for size in kept:
            change = self.choice([False, False, True])
            widen = grow and self.value_of(size) == 1
            result.append((self.size() if widen else self.size_of(1)) if change else size)
        return tuple(result)

    def array(
        self,
        dtype: DType,
        shape: Sequence[int],
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Array:
        styles: list[Style] = ["counting", "small", "special", "wide" if wide else "small"]
        style = self.choice(styles)
        seed = 0 if style == "counting" else self.integer(0, 2**16)
        return make_array(dtype, shape, style, seed, within)

    def tensor(
        self,
        dtype: DType | Family,
        shape: Sequence[Size] | None = None,
        *,
        min_rank: int = 0,
        max_rank: int = 4,
        min_size: int = 0,
        within: tuple[int, int] | None = None,
        wide: bool = False,
    ) -> Output:
        chosen = dtype if isinstance(dtype, DType) else self.dtype(dtype)
        sizes = self.shape(min_rank, max_rank, min_size) if shape is None else shape
        value = self.array(chosen, [self.value_of(size) for size in sizes], within, wide)
        # Drawn whether or not it matters, so that a size can shrink without shifting later draws.
        if self.choice([False, False, True]) and all(isinstance(size, int) for size in sizes):
            return self.evaluate(Const.create(self.graph.scope, value).op)[0]
        return self.placeholder(value, sizes)

    def holding(self, value: Array) -> Output:
        return self.placeholder(value, [self.size_of(size) for size in value.shape])

    def axis(self, x: Output) -> int:
        return self.integer(0, len(x.shape) - 1) - self.choice([0, len(x.shape)])

    def axes(self, x: Output) -> tuple[int, ...]:
        rank = len(x.shape)
        chosen = self.permutation(rank)[: self.choice([1, *range(rank + 1)])]
        return tuple(axis - self.choice([0, rank]) for axis in chosen)

    def placeholder(self, value: Array, shape: Sequence[Size | None] | None) -> Output:
        scope = self.graph.scope.with_name("x")
        x = Placeholder.create(scope, value.dtype, shape).output
        self.feeds[x] = self.values[x] = value
        return x

    def region(self, types: Sequence[TensorType], build: Callable[..., Sequence[Output]]) -> Region:
        root = self.graph.scope
        trace = Trace.start(root, root.claim("region"), [("x", type_) for type_ in types])
        trace.close(trace.tensors(trace.call(build, *trace.parameters)))
        return trace.region

    def changed(self, x: Output, *others: Output) -> Output:
        return bodies.changed(self, x, *others)

    def evaluate(self, operation: Operation) -> Sequence[Output]:
        """Records the values of a new operation's outputs, and gives the outputs."""
        if operation.is_a(Placeholder):
            (x,) = operation.outputs
            self.feeds[x] = self.array(x.dtype, [self.value_of(size) for size in x.shape])
            results: Sequence[Array] = [self.feeds[x]]
        else:
            operands = [self.values[x] for x in operation.inputs]
            results = by_reference(operation.spec, operands, self.value_of)
        self.record(operation, results)
        return operation.outputs

    def record(self, operation: Operation, results: Sequence[Array]) -> None:
        counts = f"has {len(operation.outputs)} outputs, but its reference gives {len(results)}"
        same, signature = len(results) == len(operation.outputs), operation.signature
        assert same or signature.fault, f"{operation.type} {counts}"
        for x, value in zip(operation.outputs, results, strict=False):
            self.values[x] = value
            for size, actual in zip(x.shape if x.rank else (), value.shape, strict=False):
                if (name := name_of(size)) and name.startswith("?"):
                    self._sizes_from_data.setdefault(name, actual)

    def case(self, fetches: Sequence[Output], valid: bool = True) -> Case:
        """The finished case. A size that only attributes use gets a placeholder to bind it."""
        used = {name for op in self.graph.operations for name in op.spec.symbols}
        bound = {
            name
            for x in self.feeds
            for size in (x.shape if x.rank else ())
            if isinstance(size, Dim) and size.poly.weight == 1
            for name in size.poly.symbols
        }
        dims = {name: size for name, size in self.dims.items() if name in used}
        for name, size in dims.items():
            if name not in bound:
                self.placeholder(np.zeros(size, bool), [self._named[name]])
        return Case(self.graph, self.feeds, list(fetches), dims, self.values if valid else None)

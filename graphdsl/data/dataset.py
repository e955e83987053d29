"""Dataset and Iterator, whose chained methods build a pipeline's ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from graphdsl._util import trees
from graphdsl.array.creation import asarray
from graphdsl.control import tracing
from graphdsl.data import groups
from graphdsl.data.cache import NO_FILES, CacheDatasetV2, DummyMemoryCache
from graphdsl.data.groups import BatchDatasetV2, RepeatDataset, TakeDataset
from graphdsl.data.iterators import IteratorGetNext, IteratorV2, MakeIterator
from graphdsl.data.maps import MapDataset
from graphdsl.data.prefetch import PrefetchDataset
from graphdsl.data.recipes import Component, component
from graphdsl.data.shuffle import DummySeedGenerator, ShuffleDatasetV3
from graphdsl.data.sources import RangeDataset, TensorSliceDataset, range_count
from graphdsl.errors import UnimplementedError
from graphdsl.ir.locations import here, validation_error
from graphdsl.ir.nodes import Operand, Operation, Output
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, entered_scope, scope_for
from graphdsl.ir.types import dtypes

_TENSORFLOWS_SEED = 87654321  # what tf.data pairs with an op's seed when there is no global one
_SEEDS = 2**31 - 1  # and it takes a seed modulo this


def _plain(value: Operand) -> int | None:
    return int(value) if isinstance(value, int | np.integer) else None


def _number(scope: Scope, value: Operand, what: str, lowest: float = -math.inf) -> Output:
    if (known := _plain(value)) is not None and known < lowest:
        raise validation_error(f"{what} must be at least {lowest}, not {known}")
    return lift(scope, value, dtypes.int64, what)


@attrs.frozen(eq=False)
class Iterator:
    """A position in a dataset, which each session keeps. `Dataset.make_iterator` makes one.

    Run the operation `initializer` to start a pass, or to start again. `handle` is the tensor that
    the iterator ops take.
    """

    handle: Output
    initializer: Operation
    _dataset: "Dataset"

    def get_next(self) -> Any:
        """Adds an op that takes one element, and returns its tensors in the dataset's structure.

        Running the op raises OutOfRangeError at the end of the data, and FailedPreconditionError if
        `initializer` has not run.
        """
        kinds, shapes = zip(*self._dataset._components, strict=True)
        taken = IteratorGetNext.create(scope_for([self.handle]), self.handle, kinds, shapes)
        return tracing.like(self._dataset._structure, taken.components)


@attrs.frozen(eq=False, repr=False)
class Dataset:
    """A sequence of elements, each a tensor or several tensors in tuples and dicts.

    Start from `from_tensor_slices` or `range`. Each transformation returns a new dataset, and
    nothing is computed until a session runs an iterator from `make_iterator`. Sizes, counts and
    seeds may be tensors, which are evaluated when the iterator's initializer runs. `handle` is the
    tensor that the dataset ops take.

    >>> with gd.Graph() as graph:
    ...     iterator = gd.data.range(2, 5).map(lambda n: n * n).prefetch().make_iterator()
    ...     square = iterator.get_next()
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(iterator.initializer)
    >>> session.run(square), session.run(square)
    (array(4), array(9))
    """

    handle: Output
    _structure: Any
    _components: Sequence[Component]
    _count: float | None

    @property
    def _scope(self) -> Scope:
        return scope_for([self.handle])

    def _then(self, op: Op, **changes: Any) -> "Dataset":
        return attrs.evolve(self, handle=self._scope.add(op).outputs[0], **changes)

    def map(self, function: Callable[..., Any]) -> "Dataset":
        """A dataset of the results of `function` on each element.

        `function` is traced once, on tensors. A tuple element is passed as separate arguments. The
        function cannot write a variable, and sees the values that variables had when the iterator's
        initializer ran.
        """
        is_spread = type(self._structure) is tuple
        names = [f"element[{i}]" for i in range(len(self._structure))] if is_spread else ["element"]
        tracing.check_call(function, "function", MapDataset.OP_NAME, *names)
        op = tracing.Named(self._scope, MapDataset)
        trace = op.trace("f")
        trace.parameters += [
            Parameter.create(trace.region.scope.with_name("x"), *each).output
            for each in self._components
        ]
        element = tracing.like(self._structure, trace.parameters)
        results = trace.tensors(trace.call(function, *(element if is_spread else [element])))
        tracing.hoist_reads(trace)
        trace.close(results)
        keyed = trace.region.random_key is not None
        others = trace.inputs(op.scope)
        (handle,) = op.add(
            MapDataset(self.handle, others, trace.region, preserve_cardinality=True, keyed=keyed)
        )
        structure = tuple(trace.returned) if isinstance(trace.returned, list) else trace.returned
        return Dataset(
            handle, structure, [component(y.dtype, y.shape) for y in results], self._count
        )

    def cache(self, filename: str = "") -> "Dataset":
        """A dataset of the same elements, which keeps its first complete pass in memory.

        The later passes of a following `repeat` read the cache. Running the initializer again
        starts with an empty one. A `filename` other than "" raises UnimplementedError.
        """
        if filename != "":
            raise UnimplementedError(here(NO_FILES, CacheDatasetV2.OP_NAME))
        return self._then(
            CacheDatasetV2(self.handle, "", DummyMemoryCache.create(self._scope.unnamed))
        )

    def shuffle(
        self,
        buffer_size: Operand,
        seed: Operand | None = None,
        reshuffle_each_iteration: bool = True,
    ) -> "Dataset":
        """A dataset that draws each element at random from a buffer of the next `buffer_size`.

        A `seed` gives the order that tf.data gives; without one, the session's seed decides. With
        `reshuffle_each_iteration`, each pass of a following `repeat` has a new order.
        """
        scope = self._scope.unnamed
        size = _number(scope, buffer_size, "the size of shuffle's buffer", 1)
        first, second = (
            _number(scope, each, "a seed")
            for each in ((0, 0) if seed is None else (_TENSORFLOWS_SEED, seed))
        )
        if seed is not None:
            with scope:
                second %= _SEEDS
        inputs = self.handle, size, first, second, DummySeedGenerator.create(scope)
        return self._then(
            ShuffleDatasetV3(*inputs, reshuffle_each_iteration=reshuffle_each_iteration)
        )

    def batch(self, batch_size: Operand, drop_remainder: bool = False) -> "Dataset":
        """A dataset that stacks `batch_size` elements at a time along a new first axis.

        The last batch may be short, and `drop_remainder` leaves such a batch out. The first axis is
        static if every batch is known to be full. Elements of different shapes fail the run.
        """
        size, count = _plain(batch_size), self._count
        op = BatchDatasetV2(
            self.handle, _number(self._scope, batch_size, "a batch's size", 1), drop_remainder
        )
        is_full = (
            drop_remainder is True
            or count == math.inf
            or (size and count is not None and count % size == 0)
        )
        batches = None
        if size and isinstance(drop_remainder, bool):
            batches = groups.batch_count(count, size, drop_remainder)
        components = groups.stacked(self._components, size if is_full else None)
        return self._then(op, components=components, count=batches)

    def repeat(self, count: Operand | None = None) -> "Dataset":
        """A dataset of `count` passes over this one, or endless passes if None or negative."""
        count = -1 if count is None else count
        op = RepeatDataset(self.handle, _number(self._scope, count, "the count"))
        passes = _plain(count)
        known = None if passes is None else groups.repeat_count(self._count, passes)
        return self._then(op, count=known)

    def take(self, count: Operand) -> "Dataset":
        """A dataset of at most the first `count` elements, or of all if `count` is negative."""
        op = TakeDataset(self.handle, _number(self._scope, count, "the count"))
        most = _plain(count)
        known = None if most is None else groups.take_count(self._count, most)
        return self._then(op, count=known)

    def prefetch(self, buffer_size: Operand = -1) -> "Dataset":
        """A dataset of the same elements, which a background thread reads ahead.

        The thread keeps up to `buffer_size` elements ready. -1 means two, and 0 uses no thread.
        """
        size = _number(self._scope, buffer_size, "the size of prefetch's buffer", -1)
        return self._then(PrefetchDataset(self.handle, size))

    def make_iterator(self) -> Iterator:
        """A new Iterator over the dataset. Run its `initializer` before its `get_next()`."""
        scope, (kinds, shapes) = self._scope, zip(*self._components, strict=True)
        handle = IteratorV2.create(scope, kinds, shapes).handle
        return Iterator(handle, MakeIterator.create(scope.unnamed, self.handle, handle).op, self)

    def __iter__(self) -> NoReturn:
        raise validation_error(
            "a dataset has no elements until it runs: use make_iterator().get_next()"
        )

    def __repr__(self) -> str:
        shapes = [
            f"{d}{'[...]' if shape is None else list(shape)}" for d, shape in self._components
        ]
        return f"<Dataset {self.handle.op.name!r} of {', '.join(shapes)}>"


def _without_lists(nest: Any, scope: Scope) -> Any:
    """`nest` with tensors for leaves. As in tf.data, a list is one tensor and not structure."""
    if isinstance(nest, dict):
        return {key: _without_lists(item, scope) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return trees.same_kind(nest, [_without_lists(item, scope) for item in nest])
    with scope.unnamed:
        return asarray(nest)


def from_tensor_slices(tensors: Any) -> Dataset:
    """A dataset of the slices of `tensors` along the first axis.

    `tensors` is one tensor, or several in tuples and dicts whose first axes have equal sizes. Each
    element has the same structure. A list counts as one tensor.

    >>> with gd.Graph() as graph:
    ...     iterator = gd.data.from_tensor_slices(([[1, 2], [3, 4]], [5, 6])).make_iterator()
    ...     element = iterator.get_next()
    >>> session = gd.Session(graph, "numpy")
    >>> session.run(iterator.initializer)
    >>> session.run(element)
    (array([1, 2], dtype=int32), array(5, dtype=int32))
    """
    scope = entered_scope() or scope_for(trees.flatten(tensors))
    structure = _without_lists(tensors, scope)
    leaves = trees.leaves(structure)
    handle = TensorSliceDataset.create(scope, leaves).handle
    rows = [component(x.dtype, x.shape[1:] if x.rank else None) for x in leaves]
    lengths = (x.shape[0] for x in leaves if x.rank)
    return Dataset(handle, structure, rows, next((n for n in lengths if isinstance(n, int)), None))


def numbers(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Dataset:
    """A dataset of int64 scalars from `start` up to but without `stop`, as in Python's `range`.

    With one argument, it counts from 0 up to that. `step` may be negative, but not 0.
    """
    given = [0, start, step] if stop is None else [start, stop, step]
    scope, (first, last, stride) = scope_for(given), map(_plain, given)
    if stride == 0:
        raise validation_error("the step cannot be 0", RangeDataset.OP_NAME)
    ends = [_number(scope, each, "an end of a range") for each in given]
    op = RangeDataset.create(scope, ends[0], ends[1], ends[2])
    count = None
    if first is not None and last is not None and stride is not None:
        count = range_count(first, last, stride)
    return Dataset(op.handle, 0, [(dtypes.int64, ())], count)


numbers.__name__ = numbers.__qualname__ = "range"

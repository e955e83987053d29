"""Dataset and Iterator, whose chained methods build a pipeline's ops."""

import contextlib
import math
import os
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from graphdsl.control import tracing
from graphdsl.data import batches, nests, selections
from graphdsl.data.batches import BatchDatasetV2, PaddedBatchDatasetV2
from graphdsl.data.cache import CacheDatasetV2, DummyMemoryCache
from graphdsl.data.elements import Component, component
from graphdsl.data.iterators import IteratorGetNext, IteratorV2, MakeIterator
from graphdsl.data.maps import FilterDataset, MapDataset, ParallelMapDatasetV2
from graphdsl.data.prefetch import PrefetchDataset
from graphdsl.data.python_iterator import PythonIterator
from graphdsl.data.selections import RepeatDataset, ShardDataset, SkipDataset, TakeDataset
from graphdsl.data.shuffle import DummySeedGenerator, ShuffleDatasetV3
from graphdsl.formats import disk
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Operand, Operation, Output
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.opdef.constraints import ValueFault
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.runtime.session import Session

_TENSORFLOWS_SEED = 87654321  # what tf.data pairs with an op's seed when there is no global one
_SEEDS = 2**31 - 1  # and it takes a seed modulo this


def plain(value: Operand) -> int | None:
    return int(value) if isinstance(value, int | np.integer) else None


def number(scope: Scope, value: Operand, what: str, lowest: float = -math.inf) -> Output:
    if (known := plain(value)) is not None and known < lowest:
        raise validation_error(f"{what} must be at least {lowest}, not {known}")
    return lift(scope, value, dtypes.int64, what)


@contextlib.contextmanager
def _refusing(op_name: str) -> abc.Iterator[None]:
    """Raises now what would fail every run."""
    try:
        yield
    except (ValueFault, ValueError) as fault:
        raise validation_error(str(fault), op_name) from None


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

    Start from a function of `gd.data`. Each transformation returns a new dataset, and nothing is
    computed until a session iterates it, or runs an iterator from `make_iterator`. Sizes, counts
    and seeds may be tensors, which are evaluated when the iterator's initializer runs. `handle` is
    the tensor that the dataset ops take.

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

    def map(
        self, function: Callable[..., Any], num_parallel_calls: Operand | None = None
    ) -> "Dataset":
        """A dataset of the results of `function` on each element.

        `function` is traced once, on tensors. A tuple element is passed as separate arguments. The
        function cannot write a variable, and sees the values that variables had when the iterator's
        initializer ran. With `num_parallel_calls`, that many threads call it, or one for each
        processor if that is -1. The elements and their order are the same.
        """
        kind = MapDataset if num_parallel_calls is None else ParallelMapDatasetV2
        op, trace, results = self._traced(kind, function)
        inputs: list[Any] = [self.handle, trace.inputs(op.scope)]
        if num_parallel_calls is not None:
            inputs.append(number(op.scope, num_parallel_calls, "num_parallel_calls", -1))
        keyed = trace.region.random_key is not None
        made: Any = kind
        (handle,) = op.add(made(*inputs, trace.region, preserve_cardinality=True, keyed=keyed))
        structure = tuple(trace.returned) if isinstance(trace.returned, list) else trace.returned
        return Dataset(
            handle, structure, [component(y.dtype, y.shape) for y in results], self._count
        )

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """A dataset of the elements for which `predicate` gives true. It is traced as in `map`."""
        op, trace, _ = self._traced(FilterDataset, predicate)
        keyed = trace.region.random_key is not None
        (handle,) = op.add(
            FilterDataset(self.handle, trace.inputs(op.scope), trace.region, keyed=keyed)
        )
        return attrs.evolve(self, handle=handle, count=None)

    def _traced(
        self, kind: type[Op], function: Callable[..., Any]
    ) -> tuple[tracing.Named, tracing.Trace, list[Output]]:
        is_spread = type(self._structure) is tuple
        names = [f"element[{i}]" for i in range(len(self._structure))] if is_spread else ["element"]
        tracing.check_call(function, "function", kind.OP_NAME, *names)
        op = tracing.Named(self._scope, kind)
        trace = op.trace("f")
        trace.parameters += [
            Parameter.create(trace.region.scope.with_name("x"), *each).output
            for each in self._components
        ]
        element = tracing.like(self._structure, trace.parameters)
        results = trace.tensors(trace.call(function, *(element if is_spread else [element])))
        tracing.hoist_reads(trace)
        trace.close(results)
        return op, trace, results

    def cache(self, filename: disk.PathLike = "") -> "Dataset":
        """A dataset of the same elements, which keeps its first complete pass for the later ones.

        By default it keeps that in memory, until the initializer runs again. With a `filename` it
        keeps it in a file of that name plus ".gdcache", which later processes read too. Delete the
        file if the data changes.
        """
        disk.as_path(filename)
        cache = DummyMemoryCache.create(self._scope.unnamed)
        return self._then(
            CacheDatasetV2(self.handle, np.array(os.fsencode(filename), object), cache)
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
        size = number(scope, buffer_size, "the size of shuffle's buffer", 1)
        first, second = (
            number(scope, each, "a seed")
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
        size = number(self._scope, batch_size, "a batch's size", 1)
        op = BatchDatasetV2(self.handle, size, drop_remainder)
        return self._batched(op, self._components, plain(batch_size), drop_remainder)

    def padded_batch(
        self,
        batch_size: Operand,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """`batch`, for elements of different shapes. Each is padded at the end of each axis.

        `padded_shapes` has a shape for each tensor, in the elements' structure. A size of None or
        -1, as all are by default, is the largest in the batch. `padding_values` has a scalar for
        each tensor, or is one for all. By default they are 0, False or "".

        >>> with gd.Graph() as graph:
        ...     rows = gd.data.range(1, 4).map(gd.arange).padded_batch(3, padding_values=-1)
        >>> next(gd.Session(graph, "numpy").iterate(rows)).tolist()
        [[0, -1, -1], [0, 1, -1], [0, 1, 2]]
        """
        scope, name = self._scope.unnamed, PaddedBatchDatasetV2.OP_NAME
        with _refusing(name):
            shapes = nests.padded_shapes(self._structure, self._components, padded_shapes)
            components = batches.padded_components(self._components, shapes)
            values = nests.padding_values(self._structure, self._components, padding_values)
        fills = [
            lift(scope, x, dtype, name) for x, (dtype, _) in zip(values, components, strict=True)
        ]
        for fill, (dtype, _) in zip(fills, components, strict=True):
            if fill.dtype is not dtype:
                raise validation_error(f"{fill.type} cannot pad a tensor of {dtype}", name)
        sizes = [np.array([-1 if n is None else n for n in each], np.int64) for each in shapes]
        size = number(scope, batch_size, "a batch's size", 1)
        op = PaddedBatchDatasetV2(self.handle, size, sizes, fills, drop_remainder)
        return self._batched(op, components, plain(batch_size), drop_remainder)

    def _batched(
        self, op: Op, components: Sequence[Component], size: int | None, drop_remainder: object
    ) -> "Dataset":
        count = self._count
        is_full = (
            drop_remainder is True
            or count == math.inf
            or (size and count is not None and count % size == 0)
        )
        known = None
        if size and isinstance(drop_remainder, bool):
            known = batches.batch_count(count, size, drop_remainder)
        components = batches.batched(components, size if is_full else None)
        return self._then(op, components=components, count=known)

    def repeat(self, count: Operand | None = None) -> "Dataset":
        """A dataset of `count` passes over this one, or endless passes if None or negative."""
        count = -1 if count is None else count
        op = RepeatDataset(self.handle, number(self._scope, count, "the count"))
        passes = plain(count)
        known = None if passes is None else selections.repeat_count(self._count, passes)
        return self._then(op, count=known)

    def take(self, count: Operand) -> "Dataset":
        """A dataset of at most the first `count` elements, or of all if `count` is negative."""
        op = TakeDataset(self.handle, number(self._scope, count, "the count"))
        most = plain(count)
        known = None if most is None else selections.take_count(self._count, most)
        return self._then(op, count=known)

    def skip(self, count: Operand) -> "Dataset":
        """A dataset of the elements after the first `count`, or of none if `count` is negative."""
        op = SkipDataset(self.handle, number(self._scope, count, "the count"))
        skipped = plain(count)
        known = None if skipped is None else selections.skip_count(self._count, skipped)
        return self._then(op, count=known)

    def shard(self, num_shards: Operand, index: Operand) -> "Dataset":
        """A dataset of the element at `index`, and of every `num_shards`th after it.

        Straight after a source that can be indexed, it does not read the others.
        """
        scope, shards, own, known = self._scope, plain(num_shards), plain(index), None
        given = number(scope, num_shards, "num_shards", 1), number(scope, index, "the index", 0)
        if shards is not None and own is not None:
            with _refusing(ShardDataset.OP_NAME):
                selections.check_shard(shards, own)
            known = selections.shard_count(self._count, shards, own)
        return self._then(ShardDataset(self.handle, *given), count=known)

    def prefetch(self, buffer_size: Operand = -1) -> "Dataset":
        """A dataset of the same elements, which a background thread reads ahead.

        The thread keeps up to `buffer_size` elements ready. -1 means two, and 0 uses no thread.
        """
        size = number(self._scope, buffer_size, "the size of prefetch's buffer", -1)
        return self._then(PrefetchDataset(self.handle, size))

    def make_iterator(self, name: str | None = None) -> Iterator:
        """A new Iterator over the dataset. Run its `initializer` before its `get_next()`.

        Checkpoints hold its place under its `name`.
        """
        scope, (kinds, shapes) = self._scope, zip(*self._components, strict=True)
        named = scope if name is None else scope.with_name(name)
        handle = IteratorV2.create(named, kinds, shapes).handle
        return Iterator(handle, MakeIterator.create(scope.unnamed, self.handle, handle).op, self)

    def _iterated(self, session: Session, feeds: Mapping[Any, Any] | None) -> abc.Iterator[Any]:
        return PythonIterator(session, self.handle, self._structure, feeds)

    def __iter__(self) -> NoReturn:
        raise validation_error(
            "a dataset has no elements until it runs: use session.iterate(dataset), or "
            "make_iterator().get_next()"
        )

    def __repr__(self) -> str:
        shapes = [
            f"{d}{'[...]' if shape is None else list(shape)}" for d, shape in self._components
        ]
        return f"<Dataset {self.handle.op.name!r} of {', '.join(shapes)}>"

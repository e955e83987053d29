"""The functions that start a pipeline, or join several."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from graphdsl._util import trees
from graphdsl.array.creation import asarray
from graphdsl.control import tracing
from graphdsl.data import nests
from graphdsl.data.dataset import Dataset, number, plain
from graphdsl.data.elements import component
from graphdsl.data.python_sources import GeneratorDataset, SequenceDataset
from graphdsl.data.selections import ZipDataset, zip_count
from graphdsl.data.sources import RangeDataset, TensorSliceDataset, range_count
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand
from graphdsl.ir.scope import Scope, current_scope, entered_scope, scope_for
from graphdsl.ir.types import dtypes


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
    scope, (first, last, stride) = scope_for(given), map(plain, given)
    if stride == 0:
        raise validation_error("the step cannot be 0", RangeDataset.OP_NAME)
    ends = [number(scope, each, "an end of a range") for each in given]
    op = RangeDataset.create(scope, ends[0], ends[1], ends[2])
    count = None
    if first is not None and last is not None and stride is not None:
        count = range_count(first, last, stride)
    return Dataset(op.handle, 0, [(dtypes.int64, ())], count)


def from_sequence(source: Any, dtype: Any, shape: Any) -> Dataset:
    """A dataset of `source[0]`, `source[1]` and so on, each read only when it is needed.

    `source` is anything with `len` and indexing, such as a memory-mapped array or a list of files.
    `dtype` and `shape` nest in tuples and dicts as the elements do, and a size of None may vary.
    Values are converted as feeds are. An element that raises or does not fit is reported once, and
    left out.

    >>> with gd.Graph() as graph:
    ...     rows = [{"word": "a", "ids": [1]}, {"word": "b", "ids": [2, 3]}]
    ...     data = gd.data.from_sequence(rows, {"ids": gd.int32}, {"ids": [None]})
    >>> list(gd.Session(graph, "numpy").iterate(data))
    [{'ids': array([1], dtype=int32)}, {'ids': array([2, 3], dtype=int32)}]
    """
    name = SequenceDataset.OP_NAME
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        reason = f"the source needs len and indexing, and a {type(source).__name__} lacks them"
        raise misuse(reason, name, "for an iterable, use from_generator")
    if isinstance(source, str | bytes | Mapping):
        raise misuse(f"the source is a sequence of elements, not a {type(source).__name__}", name)
    functions = functools.partial(len, source), functools.partial(operator.getitem, source)
    return _from_python(SequenceDataset, functions, dtype, shape, len(source))


def from_generator(make: Callable[[], Iterable[Any]], dtype: Any, shape: Any) -> Dataset:
    """A dataset of what the iterable `make()` gives. Each pass calls `make` again, on a thread.

    `dtype` and `shape` are as in `from_sequence`. To go on from a checkpoint it passes over the
    elements before that, and raises FailedPreconditionError if they are not the same as then.
    """
    if not callable(make):
        reason = f"make is a function that gives an iterable, not a {type(make).__name__}"
        raise misuse(reason, GeneratorDataset.OP_NAME, "pass it without calling it")
    tracing.check_call(make, "make", GeneratorDataset.OP_NAME)
    return _from_python(GeneratorDataset, (make,), dtype, shape, None)


def _from_python(
    kind: Any, functions: tuple[Any, ...], dtype: Any, shape: Any, count: int | None
) -> Dataset:
    structure = tuple(dtype) if isinstance(dtype, list) else dtype
    try:
        shapes = nests.matched(structure, shape, "shape")
    except ValueError as error:
        raise validation_error(str(error), kind.OP_NAME) from None
    flatten = functools.partial(nests.leaves_like, structure)
    op = kind.create(current_scope(), *functions, flatten, trees.leaves(structure), shapes)
    return Dataset(op.handle, structure, op.declared, count)


def zipped(*datasets: Any) -> Dataset:
    """A dataset of one element of each of `datasets` at a time, until any of them ends.

    The datasets are given one by one, or in tuples and dicts, whose structure the elements have.

    >>> with gd.Graph() as graph:
    ...     pairs = gd.data.zip(gd.data.range(2), gd.data.range(10, 20))
    >>> list(gd.Session(graph, "numpy").iterate(pairs))
    [(array(0), array(10)), (array(1), array(11))]
    """
    nest = datasets[0] if len(datasets) == 1 else datasets
    nest = tuple(nest) if isinstance(nest, list) else nest
    parts = trees.leaves(nest)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise misuse(
            "it takes one or more datasets, or tuples and dicts of them", ZipDataset.OP_NAME
        )
    handles = [part.handle for part in parts]
    return Dataset(
        ZipDataset.create(scope_for(handles), handles).handle,
        trees.refilled(nest, (part._structure for part in parts)),
        [each for part in parts for each in part._components],
        zip_count([part._count for part in parts]),
    )


numbers.__name__ = numbers.__qualname__ = "range"
zipped.__name__ = zipped.__qualname__ = "zip"

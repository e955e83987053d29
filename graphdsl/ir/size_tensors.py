"""Integer tensors that are given as sizes.

An element that follows from shapes and constants is written into the op's attribute, so a run need
not compute it. The graph notes where it came from, as `%shape.0`, so that an edit can work it out
again and a feed can be checked against it. Any other element gets an AsSize op.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from graphdsl.ir.locations import Location, validation_error
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import AsSize
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, map_dims
from graphdsl.ir.types.dtypes import INTEGER
from graphdsl.ir.types.shapes import MAX_RANK
from graphdsl.ir.types.sizes.dims import Dim, Size, name_of, symbol

if TYPE_CHECKING:
    from graphdsl.ir.graph import Graph
    from graphdsl.ir.known_values import Knowledge
    from graphdsl.ir.scope import Scope

MARK = "%"
MOST_ELEMENTS = 1024


def among(value: Any) -> list[Output]:
    """The tensors of a graph in an argument, at any depth of its lists and slices."""
    found, pending = [], [value]
    for _ in range(MAX_RANK):
        if not (pending := [each for each in pending if type(each) not in (int, str, Dim)]):
            break
        found += [x.as_output() if isinstance(x, Op) else x for x in pending if _is_tensor(x)]
        pending = [part for each in pending for part in _parts(each)]
    return found


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Output | Op)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value if isinstance(value, list | tuple) else ()


def replaced(scope: Scope, value: Any, op_name: str) -> Any:
    """An argument with a size in place of each scalar tensor, and a list in place of any other."""
    if not _is_tensor(value):
        parts = [replaced(scope, part, op_name) for part in _parts(value)]
        return slice(*parts) if isinstance(value, slice) else tuple(parts) or value
    x = checked(scope, value, op_name)
    sizes = [element(scope, x, index) for index in range(int(x.size or 0))]
    return np.array(sizes, object).reshape(tuple(map(int, x.shape))).tolist()


def checked(scope: Scope, value: Output | Op, op_name: str) -> Output:
    """`value` as a tensor of the scope. Raises unless its elements can be sizes."""
    x = value.as_output(scope) if isinstance(value, Output) else value.as_output()
    problem = hint = ""
    if x.dtype not in INTEGER:
        problem, hint = "a size is an integer", "cast it with gd.astype"
    elif not x.type.is_static:
        problem, hint = "the number of sizes must be known", "give it with gd.ensure_shape"
    elif int(x.size or 0) > MOST_ELEMENTS:
        problem = f"it has over {MOST_ELEMENTS} elements"
    if problem:
        raise validation_error(f"{label(x)}, {x.type}, cannot give sizes: {problem}", op_name, hint)
    return scope.own(x, op_name)


def known(x: Output) -> list[Size | None]:
    """The elements of a static integer tensor, with None for each that data decides."""
    elements = x.op.env.root.knowledge.of(x)
    return [None] * int(x.size or 0) if elements is None else list(elements.ravel().tolist())


def is_decided_by_data(x: Output) -> bool:
    """Whether `x` is a graph's tensor, and shapes and constants leave some element of it open."""
    if type(x.op) is not Operation:  # an eager tensor has its value
        return False
    elements = x.op.env.root.knowledge.of(x.as_node())
    return elements is None or (elements.dtype.hasobject and any(n is None for n in elements.flat))


def element(scope: Scope, x: Output, index: int) -> Size:
    """What to put in an attribute for an element of `x`, which is a tensor of the scope."""
    if scope.env.follows_size_tensors and known(x)[index] is not None:
        return symbol(f"{MARK}{label(x)}.{index}")
    size = built_into(scope, x)[index]
    return measured(scope, x, index) if size is None else size


def built_into(scope: Scope, x: Output) -> list[Size | None]:
    """The known elements of `x`, for use where no edit can find them. None may have to wait."""
    knowledge = x.op.env.root.knowledge
    if not set(knowledge.awaited_by(x)) <= set(scope.control_dependencies):
        return [None] * int(x.size or 0)
    build_in(x, knowledge)
    return known(x)


def build_in(x: Output, knowledge: Knowledge) -> None:
    """Marks the ops behind the known value of `x` as built into others."""
    for each in knowledge.newly_behind(x):
        each.op.env.built_in.add(each.op)


def measured(scope: Scope, x: Output, index: int = 0, most: Output | None = None) -> Size:
    """A new size, whose value in each run is an element of `x`."""
    with scope.unnamed as helpers:
        scalar = x[tuple(map(int, np.unravel_index(index, x.shape)))] if x.rank else x
        return AsSize.create(helpers, scalar, most).y.shape[0]


def are_in(spec: Spec) -> bool:
    """Whether some attribute has an element of a tensor."""
    return any(name[0] == MARK for name in spec.symbols)


def reference_in(size: Size) -> tuple[str, int] | None:
    """The tensor's name and the element's index, if `size` is one like `%shape.0`."""
    name = name_of(size) or ""
    tensor, _, index = name.removeprefix(MARK).rpartition(".")
    return (tensor, int(index)) if name.startswith(MARK) else None


def names_in(attrs: Mapping[str, Any]) -> list[str]:
    """The names of the tensors whose elements some attributes have."""
    found: list[tuple[str, int] | None] = []
    map_dims(tuple(attrs.values()), lambda size: found.append(reference_in(size)))
    return list(dict.fromkeys(each[0] for each in found if each))


def apply(
    scope: Scope, spec: Spec, inputs: tuple[Output, ...], path: str | None, location: Location
) -> Operation:
    """Adds an op with the value of each element in its place, and notes how it was written."""
    graph = cast("Graph", scope.env)

    def value(size: Dim) -> Any:
        found = reference_in(size)
        return known(graph.output(found[0]))[found[1]] if found else size

    tensors = map(graph.output, names_in(spec.attrs))
    if awaited := [op for x in tensors for op in graph.knowledge.awaited_by(x)]:
        scope = scope.with_control_dependencies([*scope.control_dependencies, *awaited])
    with graph.lock:
        operation = scope.apply(spec.with_sizes(value), inputs, path, location)
        graph.attrs_as_written[operation] = dict(spec.attrs)
    return operation

"""Cuts a part out of a graph."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetches_of, graph_of
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.operands import prepare
from graphdsl.ir.regions import parameter_spec
from graphdsl.ir.traversal import declared_symbols, needed, sinks
from graphdsl.ir.types.dtypes import DTypeLike
from graphdsl.ir.types.shapes import ShapeLike
from graphdsl.ir.types.sizes import limits
from graphdsl.ir.types.sizes.dims import Dim, Size, name_of, within_limits
from graphdsl.passes import copies


def extract(
    inputs: Sequence[SupportsOutput], outputs: Sequence[SupportsOutput | Operation]
) -> Graph:
    """Returns a new graph of what `outputs` need, in which each of `inputs` is a placeholder.

    Both are lists of tensors of one graph, which is left unchanged; `outputs` may also hold
    operations. Ops keep their names, so look results up with `new.output(y.name)`. Other
    placeholders that the outputs need stay too. A variable among `inputs` is an
    InvalidArgumentError: cut at a read of it instead.

    >>> with gd.Graph():
    ...     hidden = gd.exp(gd.placeholder(gd.float32, ("n", 3), name="x"))
    ...     y = gd.sum(hidden, axis=1)
    >>> print(gd.extract([hidden], [y]))
    graphdsl 1
    Exp: float32[n, 3] = Placeholder()
    Sum: float32[n] = Sum(Exp, axis=[1])
    end graph
    """
    return part_of(graph_of(inputs, outputs), inputs, outputs)


def part_of(
    graph: Graph,
    inputs: Sequence[Any] | Mapping[Any, tuple[DTypeLike, ShapeLike]],
    outputs: Sequence[Any] | None,
    into: copies.Copier | None = None,
) -> Graph:
    """Does what `extract` does, but also accepts names, and new types for the inputs.

    `outputs` defaults to the graph's sinks. Given a copier `into`, it copies exactly the ops that a
    run executes, and does not validate them.
    """
    copier = copied_part(graph, inputs, outputs, into)
    return copier.graph if into else copies.finish(copier, graph)


def copied_part(
    graph: Graph,
    inputs: Sequence[Any] | Mapping[Any, tuple[DTypeLike, ShapeLike]],
    outputs: Sequence[Any] | None,
    into: copies.Copier | None = None,
) -> copies.Copier:
    """Does the work of `part_of`, and returns the copier, which knows each tensor's copy."""
    given = distinct_inputs(graph, list(inputs) if isinstance(inputs, Mapping) else inputs)
    types = dict(zip(given, inputs.values(), strict=True)) if isinstance(inputs, Mapping) else {}
    fetches = sinks(graph) if outputs is None else fetches_of(graph, outputs)
    kept = set(needed(fetches, given, size_tensors=not into))
    if not into:
        kept.update(needed(size_givers(graph, kept, given), given))
    cut: dict[Operation, list[Output]] = {}
    for x in given:
        cut.setdefault(x.op, []).append(x)
    copier = into or copies.new_copier()
    retyped = {x: _retyped(x, type_, copier) for x, type_ in types.items()}
    taken = declared_symbols(x for op in graph.operations for x in op.outputs) if given else set()

    def carried(size: Dim) -> Any:
        """An input's size. One that is named after an op left behind gets a name of its own."""
        for each in size.poly.atoms:
            if (name := each.name).startswith("?") and name not in copier.sizes:
                fresh = re.sub(r"\W|^(?=\d)", "_", name[1:])
                while fresh in taken:
                    fresh += "_"
                taken.add(fresh)
                copier.sizes[name] = Dim(limits.symbol(fresh, limits.numbers_of(each)))
        return copier.size(size)

    def placeholder(x: Output) -> Output:
        if x in retyped and not x.dtype.referent:
            spec = retyped[x]
        elif x.op.is_a(Placeholder):
            spec = x.op.spec.with_sizes(carried)
        elif x.dtype.referent:
            if not into:
                raise InvalidArgumentError(
                    here("a variable cannot be an input", x.op.name, "cut at a read of it")
                )
            spec = parameter_spec(x.type)
        else:
            shape = None if x.rank is None else x.shape
            spec = prepare(copier.scope, Placeholder(x.dtype, shape))[0].with_sizes(carried)
        name = copies.name_for(x, x.op in kept)
        scope = copier.scope.with_metadata(**x.op.metadata)
        return scope.apply(spec, (), name, x.op.location).outputs[0]

    for operation in sorted(kept | cut.keys(), key=lambda op: op.position):
        copier.operations[operation] = ()
        for x in cut.get(operation, ()):
            copier.bind(x, placeholder(x))
        if operation in kept:
            copier.copy(operation)
    return copier


def size_givers(graph: Graph, kept: set[Operation], given: Sequence[Output]) -> list[Output]:
    """The placeholders that are needed only for the named sizes in their shapes."""
    fed = [op.outputs[0] for op in graph.operations if op.is_a(Placeholder)]
    missing = {name for op in kept for name in op.spec.symbols if name[0] != "?"}
    missing -= declared_symbols([*given, *(x for x in fed if x.op in kept)])
    found = []
    for x in fed:
        if names := missing & declared_symbols([x]):
            missing -= names
            found.append(x)
    return found


def _retyped(x: Output, type_: Any, copier: copies.Copier) -> Spec:
    """The placeholder for an input's new type. The sizes that it had by name follow."""
    if not isinstance(type_, tuple | list) or len(type_) != 2:
        reason = f"an input's type is a dtype and a shape, not {type_!r}"
        raise InvalidArgumentError(here(reason, x.op.name))
    spec = prepare(copier.scope, Placeholder(*type_))[0]
    shape = spec.attrs["shape"]
    if not shape or x.rank != len(shape):
        return spec
    sizes = [_within_bounds_of(x, *pair) for pair in zip(x.shape, shape, strict=True)]
    for old, size in zip(x.shape, sizes, strict=True):
        if (name := name_of(old)) and size is not None:
            copier.sizes.setdefault(name, size)
    return spec_of(Placeholder, {**spec.attrs, "shape": tuple(sizes)})


def _within_bounds_of(x: Output, old: Size, new: Size | None) -> Size | None:
    """A new size for an axis of `x`. A bare name takes over the bounds, and a number must fit."""
    had = old.poly.lone_symbol if isinstance(old, Dim) else None
    if new is None or not (had and had.limits and had.name.isidentifier()):
        return new
    if isinstance(new, Dim):
        name = None if new.poly.depth else name_of(new)
        return Dim(limits.symbol(name, limits.numbers_of(had))) if name else new
    for fits, text in within_limits(new, had):
        if fits is False:
            raise InvalidArgumentError(
                here(f"{old} cannot be {new}: its bounds say {text}", x.op.name)
            )
    return new

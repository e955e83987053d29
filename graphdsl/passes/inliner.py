"""Copies one graph into another."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphdsl.array.sizes import EnsureShape
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here, validation_error
from graphdsl.ir.lookup import distinct_inputs, outputs_of
from graphdsl.ir.nodes import Operand, Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.size_names import bounds_text
from graphdsl.ir.traversal import declared_symbols, needed
from graphdsl.ir.types.sizes import limits, solver
from graphdsl.ir.types.sizes.dims import (
    Dim,
    Size,
    equal,
    from_poly,
    is_unnamed,
    name_of,
    substituted,
    symbols_in,
    to_poly,
    unknown_size,
)
from graphdsl.ir.types.sizes.polynomial import Poly
from graphdsl.passes import copies
from graphdsl.random.keys import RandomKey, split


def inline(
    graph: Graph, inputs: Mapping[Any, Operand], outputs: Sequence[Any] | None = None
) -> list[Output]:
    """Copies `graph` into the current scope, and returns the copies of `outputs` as a list.

    `inputs` maps tensors of `graph`, or their names, to the tensors or arrays that take their
    place. `outputs` lists tensors or names, and defaults to the results that no op reads. Only the
    ops that they need are copied, and a name that is taken gets a suffix. The graph's named sizes
    take their values from the shapes of the given tensors.

    A needed placeholder that `inputs` lacks is an InvalidArgumentError. An input whose dtype or
    shape cannot fit is a ValidationError.

    >>> with gd.Graph() as row_sums:
    ...     y = gd.sum(gd.placeholder(gd.float32, ("n", 3), name="x"), axis=1)
    >>> with gd.Graph():
    ...     batch = gd.placeholder(gd.float32, ("batch", 3))
    ...     (total,) = gd.inline(row_sums, {"x": batch})
    >>> total.shape
    [batch]
    """
    as_graph(graph, "inline")
    if not isinstance(inputs, Mapping):
        raise InvalidArgumentError(here("inputs are a dict from names to tensors"))
    scope = scope_for(inputs.values()).unnamed
    olds = distinct_inputs(graph, list(inputs))
    results = list(graph.results) if outputs is None else outputs_of(graph, outputs)
    operations = needed(results, olds, size_tensors=True)
    if missing := [op.name for op in operations if op.is_a(Placeholder)]:
        raise InvalidArgumentError(here(f"inputs must give a tensor for {', '.join(missing)}"))
    copier = _Inliner(scope)
    copier.operations.update((x.op, ()) for x in olds)
    news = (
        lift(scope, new, old.dtype, "inline")
        for old, new in zip(olds, inputs.values(), strict=True)
    )
    copier.take(dict(zip(olds, news, strict=True)))
    made = declared_symbols(x for op in operations for x in op.outputs)
    made = {name for name in made if name[0] == "?" or name in graph.named_sizes}
    for operation in operations:  # so that a size that is missing stops us before any copy
        operation.spec.with_sizes(lambda n: n if n.poly.symbols & made else copier.size(n))
    copier.copy_all(operations)
    copier.refuse_stale()
    return [copier.values[x] for x in results]


class _Inliner(copies.Copier):
    """A copier that rewrites the copied graph's named sizes in terms of the given tensors'."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, fresh_names=True)
        self._whole: dict[Poly, Size] = {}  # for a size such as m + n, whose parts stay unknown
        self._open: dict[str, Size] = {}
        self._holders: dict[str, set[str]] = defaultdict(set)  # the open sizes with each unknown

    def visit(self, old: Operation) -> None:
        if old.is_a(RandomKey):  # a new key, so that the copy can be inside a region
            self.merge(old, split(self.scope).op)
        else:
            self.copy(old)

    def take(self, inputs: dict[Output, Output]) -> None:
        """Binds the graph's sizes from the given tensors, and checks that their types fit."""
        for old, new in inputs.items():
            if old.dtype is not new.dtype or (
                None not in (old.rank, new.rank) and old.rank != new.rank
            ):
                raise validation_error(
                    f"it is {old.type}, so it cannot be given {new.type}", old.op.name
                )
            if new.rank is None and old.rank is not None:
                inputs[old] = EnsureShape.create(self.scope, new, [None] * old.rank).y
        axes = [
            pair
            for old, new in inputs.items()
            if old.rank
            for pair in zip(old.shape, new.shape, strict=True)
        ]
        self._whole = {to_poly(declared): given for declared, given in reversed(axes)}
        self.sizes = {name: given for size, given in reversed(axes) if (name := name_of(size))}
        for name in sorted(declared_symbols(inputs) - self.sizes.keys()):
            self._hold(name, unknown_size())
        for declared, given in sorted(axes, key=lambda pair: to_poly(pair[0]).weight):
            self._solve(substituted(declared, ChainMap(self._open, self.sizes)), given)
        self.sizes.update(self._open)
        for old, new in inputs.items():
            wanted = [self._within_bounds(size) for size in old.shape] if old.rank else []
            facts = [n is None or equal(n, new.shape[axis]) for axis, n in enumerate(wanted)]
            if any(fact is False for fact in facts):
                sizes = ", ".join(
                    f"{name} = {n}" for name, n in self.sizes.items() if not is_unnamed(n)
                )
                symbols = solver.limited_symbols(map(to_poly, old.shape))
                bounds = "".join(f", with {n.name}({bounds_text(n)})" for n in symbols)
                reason = f"it is {old.type}{bounds}, so it cannot be given {new.type}"
                raise validation_error(f"{reason}{sizes and f', where {sizes}'}", old.op.name)
            proved = all(fact is True for fact in facts)
            self.values[old] = new if proved else EnsureShape.create(self.scope, new, wanted).y

    def _solve(self, declared: Size, given: Size) -> None:
        """Finds one unknown from `declared == given`, if it is a term by itself."""
        poly = to_poly(declared)
        for atom, coefficient in poly.lone_atoms():
            if not atom.name or not is_unnamed(Dim(poly.of(atom))):
                continue
            rest = poly - poly.of(atom) * coefficient
            if atom.name not in rest.symbols:
                found = {atom.name: (given - from_poly(rest)) // coefficient}
                for name in self._holders.pop(atom.name, ()):
                    self._hold(name, substituted(self._open[name], found))
                return

    def _hold(self, name: str, size: Size) -> None:
        self._open[name] = size
        for unknown in symbols_in(size):
            self._holders[unknown].add(name)

    def _known(self, old: Size) -> Size | None:
        """A size of the copied graph in the caller's terms, or None if it is undetermined."""
        if isinstance(old, int):
            return old
        if old.poly.symbols <= self.sizes.keys() and not is_unnamed(
            new := substituted(old, self.sizes)
        ):
            return new
        return self._whole.get(old.poly)

    def _within_bounds(self, old: Size) -> Size | None:
        """`_known`, but an expression that differs from it if some name is outside its bounds."""
        new, symbols = self._known(old), to_poly(old).atoms
        if new is None or not symbols_in(old) <= self.sizes.keys():
            return new
        clamped = {
            each.name: from_poly(limits.clamped(to_poly(size), limits.numbers_of(each)))
            for each in symbols
            if each.limits and not is_unnamed(size := self.sizes[each.name])
        }
        checked = substituted(old, ChainMap(clamped, self.sizes)) if clamped else new
        return new if is_unnamed(checked) else checked

    def size(self, old: Dim) -> Size:
        if (new := self._known(old)) is None:
            raise validation_error(
                f"the graph uses the size {old}, which the given inputs do not determine"
            )
        return new

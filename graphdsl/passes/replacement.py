"""Puts other tensors in the place of some."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graphdsl.array.sizes import EnsureShape
from graphdsl.array.sources import Identity
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, outputs_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr, Const, ImplicitInput, Placeholder
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.traversal import declared_symbols, predecessors, reachable, sinks, size_sources
from graphdsl.ir.types import conversion
from graphdsl.ir.types.sizes import limits, solver
from graphdsl.ir.types.sizes.dims import equal, from_poly, name_of, to_poly
from graphdsl.ir.types.sizes.notation import clause_text
from graphdsl.passes import copies
from graphdsl.passes.dtype_changes import DtypeCheckingCopier

_IDENTITY = spec_of(Identity, {})


def replace(graph: Graph, replacements: Mapping[Any, Any]) -> Graph:
    """Returns a new graph in which the ops that read each old tensor read its replacement.

    `replacements` maps tensors, or their names, to a tensor of the same graph, its name, or an
    array. A replacement may be computed from the tensor that it replaces. Otherwise the old name
    now gives the replacement, and the ops that only the old tensor needed are gone. `graph` itself
    is left unchanged.

    Types are inferred again, and an op that no longer fits is a ValidationError unless the graph
    defers errors. Even then, so is a replacement of another dtype that some op does not take.
    Replacements that make a cycle are an InvalidArgumentError.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, (2,), name="x")
    ...     y = gd.sum(x)
    >>> fixed = gd.replace(graph, {x: [1.0, 2.0]})
    >>> float(gd.Session(fixed, "numpy").run(y.name))
    3.0
    """
    as_graph(graph, "replace")
    if not isinstance(replacements, Mapping):
        raise InvalidArgumentError(here("replacements are a dict from old tensors to new ones"))
    olds = distinct_inputs(graph, list(replacements))
    news = (_replacement(graph, *pair) for pair in zip(olds, replacements.values(), strict=True))
    return _Replacer(graph, {a: b for a, b in zip(olds, news, strict=True) if a is not b}).result()


def _replacement(graph: Graph, old: Output, new: Any) -> Output | Spec:
    tensor = outputs_of(graph, [new])[0] if isinstance(new, Output | Op | str) else None
    if bool(old.dtype.referent) != (tensor is not None and bool(tensor.dtype.referent)):
        hint = "replace one of its reads, or use Session.freeze"
        raise InvalidArgumentError(
            here("only a variable can stand for a variable", old.op.name, hint)
        )
    if tensor is not None:
        return tensor
    try:
        return spec_of(Const, {"value": ArrayAttr.convert(conversion.to_operand(new, old.dtype))})
    except conversion.ConversionError as error:
        reason = f"{conversion.summary(new)} cannot replace it: {error}"
        raise InvalidArgumentError(here(reason, old.op.name)) from None


class _Replacer:
    """Copies a graph with some tensors replaced, in an order that suits the new edges."""

    def __init__(self, graph: Graph, news: dict[Output, Output | Spec]) -> None:
        self._graph, self._news, self._copier = graph, news, DtypeCheckingCopier(news)
        self._constants: dict[Output, Output] = {}
        tensors = {old: new for old, new in news.items() if isinstance(new, Output)}
        self._makers = _makers(graph, tensors)
        """The ops from which a replacement is computed, which go on reading the old tensor."""
        wanted = {new.op for new in tensors.values()}
        wanted.update(old.op for old, makers in self._makers.items() if old.op in makers)
        self._gone = {
            old.op for old in news if len(old.op.outputs) == 1 and not old.dtype.referent
        } - wanted
        self._bounded = {
            old
            for old in tensors
            if old.op in self._gone and old.op.is_a(Placeholder) and old.rank
            if solver.limited_symbols(map(to_poly, old.shape))
        }
        """The placeholders whose readers take the replacement from a check of the bounds."""
        declared = declared_symbols(
            op.outputs[0]
            for op in graph.operations
            if op.is_a(Placeholder) and op.outputs[0] not in news
        )
        self._resized = {
            name: (old.op, axis)
            for old in news
            if old.op.is_a(Placeholder) and old.op in self._gone
            for axis, size in enumerate(old.shape if old.rank else ())
            if (name := name_of(size)) and name not in declared
        }

    def _source(self, x: Output, reader: Operation) -> Output | Spec:
        """What `reader` reads in place of `x`: a tensor of the old graph, or a constant's spec."""
        is_kept = x in self._bounded or reader in self._makers.get(x, ())
        return x if is_kept else self._news.get(x, x)

    def _needs(self, operation: Operation) -> Iterator[Operation]:
        """The ops of the old graph that must be copied before `operation`."""
        yield from operation.control_inputs
        read = (*operation.inputs, *self._graph.size_tensors(operation))
        for x in operation.outputs if operation in self._gone else read:
            source = self._news[x] if operation in self._gone else self._source(x, operation)
            if isinstance(source, Output):
                yield source.op
            elif x.op is not operation:
                yield x.op
        if operation not in self._gone:
            yield from (x.op for x in size_sources(operation))
            sized = operation.spec.symbols & self._resized.keys()
            yield from (self._resized[name][0] for name in sorted(sized))

    def result(self) -> Graph:
        """Copies each op after what it now needs, which may have been made later."""
        import networkx  # it takes a while to import

        operations = self._graph.operations
        roots = {*sinks(self._graph), *self._gone, *filter(copies.is_interface, operations)}
        reached = reachable(roots, self._needs)
        live = [op for op in operations if op in reached]
        before = _effect_order(live)
        needs: networkx.DiGraph[Operation] = networkx.DiGraph()
        needs.add_nodes_from(live)
        needs.add_edges_from(
            (op, x) for op in live for x in (*before.get(op, ()), *self._needs(op))
        )
        for operation in networkx.dfs_postorder_nodes(needs):
            if not all(each in self._copier.operations for each in needs[operation]):
                cycle = [op.name for op, *_ in networkx.find_cycle(needs, operation)]
                names = " needs ".join([*cycle[:8], cycle[0]])
                raise InvalidArgumentError(here(f"the replacements make a cycle: {names}"))
            self._copy(operation)
        return copies.finish(self._copier, self._graph)

    def _tensor(self, x: Output, source: Output | Spec) -> Output:
        if isinstance(source, Output):
            return self._copier.values[source]
        if x not in self._constants:
            name = copies.name_for(x, x.op not in self._gone)
            self._constants[x] = self._copier.add(x.op, source, (), name).outputs[0]
        return self._constants[x]

    def _copy(self, operation: Operation) -> None:
        copier = self._copier
        if operation not in self._gone:
            inputs = [self._tensor(x, self._source(x, operation)) for x in operation.inputs]
            sizes = self._graph.size_tensors(operation)
            tensors = {x: self._tensor(x, self._source(x, operation)) for x in sizes}
            copier.copy(operation, inputs, size_tensors=tensors)
            return
        (old,) = operation.outputs
        new = self._tensor(old, self._news[old])
        is_named = old in self._constants
        spec = _held_to_bounds(old, new)
        copier.merge(operation, new.op if is_named else copier.add(operation, spec, [new]))
        for axis, size in enumerate(old.shape if old.rank and old.rank == new.rank else ()):
            if (name := name_of(size)) in self._resized and self._resized[name] == (old.op, axis):
                held = None if spec is _IDENTITY else spec.attrs["shape"][axis]
                copier.sizes[name] = new.shape[axis] if held is None else held


def _held_to_bounds(old: Output, new: Output) -> Spec:
    """The op that hands on `new`. It checks any bounds that the placeholder `old` had."""
    if not (old.op.is_a(Placeholder) and old.rank and old.rank == new.rank):
        return _IDENTITY
    wanted = []
    for had, size in zip(old.shape, new.shape, strict=True):
        within = limits.numbers_of(to_poly(had)) if to_poly(had).depth else limits.ANY
        held = size if within == limits.ANY else from_poly(limits.clamped(to_poly(size), within))
        if (fits := equal(size, held)) is False:
            bounds = (
                c
                for each in solver.limited_symbols([to_poly(had)])
                for c in solver.limit_clauses(each)
            )
            reason = f"{had} cannot be {size}: its bounds say {', '.join(map(clause_text, bounds))}"
            raise InvalidArgumentError(here(reason, old.op.name))
        wanted.append(None if fits is True else held)
    is_sure = all(size is None for size in wanted)
    return _IDENTITY if is_sure else spec_of(EnsureShape, {"shape": tuple(wanted)})


def _effect_order(operations: Iterable[Operation]) -> dict[Operation, list[Operation]]:
    """Maps each op with effects to the latest earlier ops on its variables, or on the host."""
    latest: dict[Output | None, Operation] = {}
    before = {}
    for operation in operations:
        if operation.spec.effects != "none" and not operation.is_a(ImplicitInput):
            subjects: list[Output | None] = [x for x in operation.inputs if x.dtype.referent]
            subjects += [None] if not subjects or operation.spec.regions else []
            before[operation] = [latest[each] for each in subjects if each in latest]
            latest.update(dict.fromkeys(subjects, operation))
    return before


def _makers(graph: Graph, news: dict[Output, Output]) -> dict[Output, set[Operation]]:
    """Maps each old tensor to those of its own op and its readers that its replacement needs.

    One backward pass serves all replacements. Each has a bit, and an op gets the bits of those that
    are computed from it.
    """
    bits = {op: bit for bit, op in enumerate(dict.fromkeys(new.op for new in news.values()))}
    leads_to: dict[Operation, int] = {}
    makers: dict[Output, set[Operation]] = {old: set() for old in news}
    for operation in reversed(graph.operations):
        mask = leads_to.pop(operation, 0)
        if operation in bits:
            mask |= 1 << bits[operation]
        if not mask:
            continue
        for x in (*operation.outputs, *operation.inputs, *graph.size_tensors(operation)):
            if x in news and mask >> bits[news[x].op] & 1:
                makers[x].add(operation)
        for earlier in predecessors(operation):
            # The inputs of a wide op share its mask, instead of having a copy each.
            leads_to[earlier] = leads_to[earlier] | mask if earlier in leads_to else mask
    return makers

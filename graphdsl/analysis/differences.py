"""What differs between two graphs."""

import re
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from graphdsl.analysis.matcher import Fingerprints, is_named_by_user, match
from graphdsl.ir import names
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.size_names import bounds_text
from graphdsl.ir.text.printer import Writer, result_types
from graphdsl.ir.traversal import sinks
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes import solver

_SIZE_OF_AN_OP = re.compile(rf"(?<=\?){names.PATH}(?=(?::[0-9]+)?\.[0-9])")


@attrs.frozen
class Change:
    """An op that is in both graphs, and the old and new text of each thing that differs in it.

    The keys of `differences` are "name", "op", "inputs", "after", "device", "built in", "type", and
    the names of attributes.
    """

    old: Operation
    new: Operation
    differences: dict[str, tuple[str, str]]

    @property
    def name(self) -> str:
        """The op's name in the new graph."""
        return self.new.name


@attrs.frozen
class GraphDiff:
    """The ops added, removed and changed between two graphs. A diff with none is false."""

    added: list[Operation]
    removed: list[Operation]
    changed: list[Change]

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __repr__(self) -> str:
        writer = Writer()
        lines = [f"- {op.env.scope.names.prefix}{writer.line(op)}" for op in self.removed]
        lines += [f"+ {op.env.scope.names.prefix}{writer.line(op)}" for op in self.added]
        for change in self.changed:
            was = "" if change.old.name == change.name else f" (was {change.old.name})"
            lines.append(f"~ {change.name}{was}")
            lines += [f"    {key}: {a} -> {b}" for key, (a, b) in change.differences.items()]
        return "\n".join(lines) or "no differences"


def diff_graphs(a: Graph, b: Graph) -> GraphDiff:
    """Returns the ops that `b` adds to `a`, removes from it and changes.

    The result has the lists `.added`, `.removed` and `.changed`, prints as a report, and is false
    if all three are empty. Ops are paired by structure, so an op whose automatic number has only
    shifted, as from `Add_1` to `Add_2`, is no change. Constants are compared bit for bit.

    >>> with gd.Graph() as a:
    ...     y = gd.placeholder(gd.float32, ("n",), name="x") * 2.0
    >>> with gd.Graph() as b:
    ...     y = gd.placeholder(gd.float32, ("n",), name="x") * 3.0
    >>> gd.diff_graphs(a, b)
    ~ Const
        value: 2.0 -> 3.0
    """
    found = GraphDiff([], [], [])
    _Comparison(found).add(as_graph(a, "diff_graphs"), as_graph(b, "diff_graphs"))
    return found


def _renamed(a: Graph, b: Graph, pairs: Mapping[Operation, Operation]) -> Iterator[Operation]:
    """The ops that users feed or fetch, if their new numbers are not a mere shift."""
    fed = [[op for op in graph.operations if op.is_a(Placeholder)] for graph in (a, b)]
    for olds, news in (fed, map(sinks, (a, b))):
        shuffled = {op.name for op in olds} == {op.name for op in news}
        for old in olds:
            if old in pairs and old.name != (name := pairs[old].name):
                own_part_differs = old.name.rpartition("/")[2] != name.rpartition("/")[2]
                if shuffled or (own_part_differs and is_named_by_user(old)):
                    yield old


class _Comparison:
    """Collects into a GraphDiff the differences between two graphs and between their regions."""

    def __init__(self, found: GraphDiff) -> None:
        self._found, self._seen = found, set[tuple[Graph, Graph]]()
        self._exact, self._brief = Fingerprints(), Writer()
        self._pairs: dict[Operation, Operation] = {}
        self._names: dict[str, str] = {}
        self._renamed: set[Operation] = set()

    def add(self, a: Graph, b: Graph) -> None:
        """Compares two graphs, or two regions, and then the regions of their paired ops."""
        pairs, found = match(a, b, self._exact), self._found
        self._pairs |= pairs
        self._names |= {old.name: new.name for old, new in pairs.items()}
        self._renamed.update(() if a.depth else _renamed(a, b, pairs))
        kept = set(pairs.values())
        found.added.extend(op for op in b.operations if op not in kept)
        found.removed.extend(op for op in a.operations if op not in pairs)
        for old, new in pairs.items():
            for regions in zip(old.spec.regions, new.spec.regions, strict=False):
                if regions not in self._seen:
                    self._seen.add(regions)
                    self.add(*regions)
            if differences := dict(self.of(old, new)):
                found.changed.append(Change(old, new, differences))

    def _are_paired(self, olds: Sequence[Output], news: Sequence[Output]) -> bool:
        return [(self._pairs.get(x.op), x.index) for x in olds] == [(x.op, x.index) for x in news]

    def _same(self, old: str, new: str) -> bool:
        """Whether two texts agree, once sizes such as `?Nonzero_1.0` have their new names."""
        renamed = _SIZE_OF_AN_OP.sub(lambda name: self._names.get(name[0], name[0]), old)
        return new == (old if old.startswith('"') else renamed)

    def of(self, old: Operation, new: Operation) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yields each thing that differs between two paired ops, with its old and new text."""
        pairs, both = self._pairs, (old, new)
        if old in self._renamed:
            yield "name", (old.name, new.name)
        if old.type != new.type:
            yield "op", (old.type, new.type)
        regrouped = old.type == new.type and old.spec.arity != new.spec.arity
        if regrouped or not self._are_paired(old.inputs, new.inputs):
            before, after = (self._operands(op) for op in both)
            yield "inputs", (before, f"{after} (new)" if before == after else after)
        ours, theirs = (self._exact.attributes(op.spec) for op in both)
        for name in ours | theirs:
            if not self._same(ours.get(name, ""), theirs.get(name, "")):
                yield name, self._values(old, new, name)
        regions = zip(old.spec.regions, new.spec.regions, strict=False)
        for name, (a, b) in zip(new.op_class.schema.regions, regions, strict=False):
            if not self._are_paired([*a.parameters, *a.results], [*b.parameters, *b.results]):
                before, after = (
                    f"({_listed(r.parameters)}) gives ({_listed(r.results)})" for r in (a, b)
                )
                yield name, (before, after)
        if {pairs.get(op) for op in old.control_inputs} != set(new.control_inputs):
            before, after = (", ".join(each.name for each in op.control_inputs) for op in both)
            yield "after", (before or "nothing", after or "nothing")
        if old.device != new.device:
            yield "device", (str(old.device), str(new.device))
        if (was := old in old.env.built_in) != (new in new.env.built_in):
            yield "built in", (str(was), str(not was))
        if not self._same(result_types(old), result_types(new)):
            yield "type", (result_types(old), result_types(new))
        if (bounds := (_bounds(old), _bounds(new)))[0] != bounds[1]:
            yield "bounds", bounds

    def _operands(self, op: Operation) -> str:
        spec = op.spec
        call = self._brief.call(spec, [label(x) for x in op.inputs], hidden=list(spec.attrs))
        return call.removeprefix(op.type)

    def _values(self, old: Operation, new: Operation, name: str) -> tuple[str, str]:
        a, b = old.attrs.get(name), new.attrs.get(name)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            texts = self._brief.array(a), self._brief.array(b)
            return texts if texts[0] != texts[1] else _first_difference(a, b)
        before, after = (
            self._brief.value(op.attrs[name], op.op_class.schema.fields[name])
            if name in op.attrs
            else "none"
            for op in (old, new)
        )
        return before, f"{after} (another)" if before == after else after


def _listed(tensors: Sequence[Output]) -> str:
    return ", ".join(f"{x.op.path}:{x.index}".removesuffix(":0") for x in tensors)


def _first_difference(a: Array, b: Array) -> tuple[str, str]:
    if (a.dtype, a.shape) == (b.dtype, b.shape):
        pair = [conversion.compact(x) for x in (a, b)]
        left, right = (x if x.dtype.hasobject else x.view(f"u{x.itemsize}") for x in pair)
        unequal = np.asarray(left != right)
        at = np.unravel_index(unequal.argmax(), unequal.shape) or (0,) * a.ndim
        count = int(unequal.sum()) if unequal.ndim else a.size
        place = f"at {list(map(int, at))}"
        return (
            f"{a[at]!s:.60} {place}",
            f"{b[at]!s:.60}, and {count:,} of {a.size:,} elements differ",
        )
    return f"{a.dtype}{list(a.shape)}", f"{b.dtype}{list(b.shape)}"


def _bounds(operation: Operation) -> str:
    """The bounds of the sizes that an op brings into its graph."""
    is_source = operation.is_a(Placeholder) or operation.op_class.NAMES_SIZES
    sizes = solver.limited_symbols(operation.spec.sizes if is_source else ())
    return (
        ", ".join(f"{n.name}({bounds_text(n)})" for n in sizes if n.name.isidentifier()) or "none"
    )

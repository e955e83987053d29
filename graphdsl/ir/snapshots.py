"""The flat form in which `pickle` and `copy.deepcopy` see a graph.

Both follow references by recursion, which a chain of operations would exhaust. So an operation or a
region is stored as an empty object that leads only to its graph, and the graph's snapshot fills in
all of them. Whichever node is reached first, it comes back as a node of the one copied graph.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from graphdsl.ir import untyped
from graphdsl.ir.check.inference import infer
from graphdsl.ir.known_values import Knowledge
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ArrayAttr
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

if TYPE_CHECKING:
    from graphdsl.ir.graph import Graph
    from graphdsl.ir.regions import Region

_FIELDS = [field.name for field in attrs.fields(Operation) if field.name != "signature"]
# A function is traced again when it is next called.
_UNCOPIED = ("_consumers", "knowledge", "lock", "positions", "traces")


class _Attribute:
    """An attribute's value, such as a weight or a function. A deep copy shares it."""

    def __init__(self, value: Any, is_weight: bool) -> None:
        self.value, self.is_weight = value, is_weight

    def __deepcopy__(self, memo: dict[int, Any]) -> _Attribute:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_weight:  # NumPy would write out every element of a filled constant
            return _weight, (compact(self.value), self.value.shape)
        return _Attribute, (self.value, False)


def _weight(elements: Array, shape: tuple[int, ...]) -> _Attribute:
    return _Attribute(ArrayAttr.convert(np.broadcast_to(elements, shape)), True)


class _StoredSpec:
    """The parts of a spec, which can be made only once its regions are whole."""

    def __init__(self, spec: Spec) -> None:
        self.op_class: type[Op] = spec.op_class
        self.arity, schema = spec.arity, spec.op_class.schema
        self.attrs = {
            name: value
            if name in schema.regions
            else _Attribute(value, schema.fields[name].annotation is ArrayAttr)
            for name, value in spec.attrs.items()
        }

    def restored(self) -> Spec:
        values = {n: v.value if isinstance(v, _Attribute) else v for n, v in self.attrs.items()}
        return spec_of(self.op_class, values, self.arity)


class _StoredOperation(NamedTuple):
    operation: Operation
    fields: list[Any]
    spec: _StoredSpec
    operands: tuple[TensorType, ...]
    is_exact_unknown: bool
    """The mark for that is told by its identity, which a copy would lose."""


class StoredGraph(NamedTuple):
    """One part of a snapshot: a graph or a region, its attributes, and its operations."""

    graph: Graph
    state: dict[str, Any]
    operations: list[_StoredOperation]


def take(root: Graph) -> list[StoredGraph]:
    """The snapshot of a graph: each of its regions after those inside it, and then the graph."""
    specs: dict[Spec, _StoredSpec] = {}
    snapshot = []
    with root.lock:
        graphs = dict.fromkeys(_innermost_first(root))
        for graph in graphs:
            state = {name: value for name, value in vars(graph).items() if name not in _UNCOPIED}
            state["_by_name"] = dict(state["_by_name"])  # another thread may go on building
            if graph is not root:
                # What a region noted while it was traced may lead to regions that no op holds.
                outer = state["outer"] if state["outer"] in graphs else root
                state.update(outer=outer, captured={}, stands_for={}, after={})
            operations = [_stored(operation, specs) for operation in graph.operations]
            snapshot.append(StoredGraph(graph, state, operations))
    return snapshot


def _stored(operation: Operation, specs: dict[Spec, _StoredSpec]) -> _StoredOperation:
    if (spec := operation.spec) not in specs:
        specs[spec] = _StoredSpec(spec)
    fields = [getattr(operation, name) for name in _FIELDS]
    is_unknown = operation.exact is untyped.UNKNOWN
    return _StoredOperation(
        operation, fields, specs[spec], operation.signature.operands, is_unknown
    )


def _innermost_first(root: Graph) -> Iterator[Graph]:
    def regions_of(graph: Graph) -> Iterator[Region]:
        return (region for operation in graph.operations for region in operation.spec.regions)

    seen, path = {root}, [(root, regions_of(root))]
    while path:
        region = next((each for each in path[-1][1] if each not in seen), None)
        if region is None:
            yield path.pop()[0]
        else:
            seen.add(region)
            path.append((region, regions_of(region)))


def restore(snapshot: list[StoredGraph]) -> None:
    """Fills in the empty graph, regions and operations of a snapshot that has been copied."""
    specs: dict[_StoredSpec, Spec] = {}
    for graph, state, operations in snapshot:
        for operation, fields, spec, operands, is_exact_unknown in operations:
            for name, value in zip(_FIELDS, fields, strict=True):
                object.__setattr__(operation, name, value)
            if is_exact_unknown:
                object.__setattr__(operation, "exact", untyped.UNKNOWN)
            # An output that led to this graph is still empty, and a region's rules may read it.
            for index, x in enumerate(operation.outputs):
                Output.__init__(x, operation, index, operation.result_types[index])
            if spec not in specs:
                specs[spec] = spec.restored()
            # Signatures are interned, and hold closures, so they are inferred and not stored.
            object.__setattr__(operation, "signature", infer(specs[spec], operands))
        last = max((each.operation.position for each in operations), default=-1)
        vars(graph).update(
            state,
            _consumers=(0, {}),
            knowledge=Knowledge(),
            lock=threading.RLock(),
            positions=itertools.count(last + 1),
            traces={},
        )

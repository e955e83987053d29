"""Explains a fault: the op and its operands, where the clashing sizes came from, and a fix."""

from collections.abc import Container, Iterator, Mapping, Sequence

from graphdsl.errors import Diagnostic
from graphdsl.ir.check.inference import infer
from graphdsl.ir.check.unknown_rank import is_incomplete
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.constraints import Axis
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.text.printer import Writer
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, broadcast_size, is_unnamed, symbol, symbols_in

_MOST_OPERANDS = 8  # shown in a message, and tried for a fix
_MOST_TRACED = 64


def of_fault(
    operation: Operation,
    signature: Signature,
    tracer: "Tracer | None" = None,
    sizes: Mapping[str, int] | None = None,
) -> Diagnostic:
    """The diagnostic for the fault in `signature`, with notes on its sizes and a hint.

    `signature` is the operation's own, or the one that it has in a run. In a run, `sizes` has the
    values of the named sizes.
    """
    fault = signature.fault
    assert fault is not None
    notes = [typed_call(operation, signature, fault.sizes)]
    notes += (tracer or Tracer()).notes(operation, signature, fault.sizes)
    declared = [size for x in operation.inputs if x.rank for size in x.shape]
    involved = operation.spec.symbols.union(*map(symbols_in, declared))
    if known := [f"{name} = {sizes[name]}" for name in sorted(involved) if sizes and name in sizes]:
        needs = "; ".join(str(need.condition) for need in operation.signature.requirements)
        notes.append(f"{needs and f'it requires {needs}, and '}in this run {', '.join(known)}")
    fixes = [fault.hint] if fault.hint else _fixes(operation, signature)
    if hint := "; or ".join(fixes):
        notes.append(f"hint: {hint}")
    also = fault.also + operation.op_class.RAISES
    return operation.location.diagnostic(operation.name, fault.reason, notes, also)


def of_values(operation: Operation, signature: Signature, reason: str) -> Diagnostic:
    """The diagnostic for a fault that is not in the types, such as an index out of range."""
    notes, also = [typed_call(operation, signature)], operation.op_class.RAISES
    return operation.location.diagnostic(operation.name, reason, notes, (ValueError, *also))


def typed_call(operation: Operation, signature: Signature, blamed: Sequence[Axis] = ()) -> str:
    """The note that shows an op with its operands' types. A long list keeps the `blamed` ones."""
    shown = {x.op.position for x, _ in blamed}.union(range(_MOST_OPERANDS))
    typed = enumerate(zip(operation.inputs, signature.operands, strict=True))
    operands = [
        f"{label(x)}: {type_}" if position in shown else "..." * (position - 1 in shown)
        for position, (x, type_) in typed
    ]
    return f"op: {Writer().call(signature.spec, operands)}"


class Tracer:
    """Follows sizes back to the ops that brought them into the graph, or to the tensors fed."""

    def __init__(self, fed: Container[Output] = ()) -> None:
        self._fed = fed
        self._origins: dict[Axis, Axis] = {}  # so that many faults on one chain walk it once

    def notes(
        self, operation: Operation, signature: Signature, blamed: Sequence[Axis]
    ) -> list[str]:
        """A note for each blamed axis, which names the op that its size comes from."""
        notes = []
        for stand_in, either_way in blamed:
            x, size = operation.inputs[stand_in.op.position], stand_in.shape[either_way]
            if signature.operands[stand_in.op.position].shape.rank is None or is_unnamed(size):
                continue
            axis = either_way % len(stand_in.shape)
            source, source_axis = self.origin((x, axis)) if x.rank == stand_in.rank else (x, axis)
            where = "" if source is x else f"axis {source_axis} of "
            notes.append(
                f"{size} (axis {axis} of {label(x)}) comes from {where}"
                f"{source.op.type} {label(source)!r} at {source.op.location}"
            )
        return list(dict.fromkeys(notes))

    def origin(self, start: Axis) -> Axis:
        """The earliest axis whose size is handed on to this one."""
        path = [start]
        while path[-1] not in self._origins and path[-1][0] not in self._fed:
            if (earlier := _passed_on_from(*path[-1])) is None:
                break
            path.append(earlier)
        origin = self._origins.get(path[-1], path[-1])
        self._origins.update(dict.fromkeys(path, origin))
        return origin


def _passed_on_from(x: Output, axis: int) -> Axis | None:
    """The input axis whose size the op hands on to `axis` of `x`, or None if it makes the size.

    Ops do not declare this. The op's rule runs again with a marker on each input axis that has the
    size, and the result shows which marker came through.
    """
    operation = x.op
    if operation.signature.fault or not x.rank or not 0 < len(operation.inputs) <= _MOST_TRACED:
        return None
    markers: dict[str, Axis] = {}

    def marked(operand: Output) -> Iterator[Size]:
        for position, size in enumerate(operand.shape):
            if size == x.shape[axis]:
                name = f"?{len(markers)}"
                markers[name] = (operand, position)
                size = symbol(name)  # noqa: PLW2901
            yield size

    types = [TensorType(y.dtype, marked(y)) if y.rank else y.type for y in operation.inputs]
    traced = infer(operation.spec, tuple(types))
    if traced.fault or traced.results[x.index].shape.rank != x.rank:
        return None
    size = traced.results[x.index].shape[axis]
    arrived = [name for name in markers if name in symbols_in(size)]
    joined: Size = 1
    for name in arrived:
        joined = broadcast_size(joined, symbol(name))
    return markers[arrived[0]] if arrived and joined == size else None


def _fixes(operation: Operation, signature: Signature) -> Iterator[str]:
    """Hints for small changes that make the op valid: a cast, a new axis or a transpose."""
    types = signature.operands
    if len(types) > _MOST_OPERANDS or any(map(is_incomplete, types)):
        return
    names = [label(x) for x in operation.inputs]
    for kind in (
        _casts(types, names),
        _added_axes(types, names, signature),
        _transposes(types, names),
    ):
        for changes, advice in kind:
            attempt = infer(signature.spec, tuple(changes.get(i, t) for i, t in enumerate(types)))
            if not attempt.fault and not attempt.requirements:
                yield advice
                break


_Fix = tuple[dict[int, TensorType], str]


def _casts(types: Sequence[TensorType], names: Sequence[str]) -> Iterator[_Fix]:
    present = [type_.dtype for type_ in types if type_.dtype in dtypes.NUMERIC]
    present.sort(
        key=lambda dtype: (dtype not in dtypes.COMPLEX, dtype not in dtypes.FLOAT, -dtype.bits)
    )
    kinds = {type_.dtype for type_ in types}
    # A mask is not an index, nor a number a mask, so bool is cast only to match another operand.
    to_bool = [dtypes.bool_] if dtypes.bool_ in kinds else []
    for target in dict.fromkeys([*present, dtypes.float32, dtypes.int32, *to_bool]):
        sources = dtypes.NUMBER if target in dtypes.INTEGER else dtypes.NUMBER_OR_BOOL
        sources = dtypes.NUMERIC_OR_BOOL if target in dtypes.COMPLEX else sources
        others = [i for i, t in enumerate(types) if t.dtype is not target and t.dtype in sources]
        for chosen in [*([i] for i in others), others] if others else ():
            which = " and ".join(dict.fromkeys(names[i] for i in chosen))
            changes = {i: TensorType(target, types[i].shape) for i in chosen}
            yield changes, f"cast {which} with gd.astype(..., gd.{target})"


def _added_axes(
    types: Sequence[TensorType], names: Sequence[str], signature: Signature
) -> Iterator[_Fix]:
    most_axes = max((len(type_.shape) for type_ in types), default=0)
    sizes_clash = bool(signature.fault and signature.fault.sizes)
    for i, type_ in reversed(list(enumerate(types))):
        shape = type_.shape
        for axis in range(len(shape) + 1) if len(shape) < most_axes or not sizes_clash else ():
            wider = TensorType(type_.dtype, [*shape[:axis], 1, *shape[axis:]])
            index = ", ".join([":"] * axis + ["None"])
            yield {i: wider}, f"add an axis to {names[i]} with [{index}], which makes it {wider}"


def _transposes(types: Sequence[TensorType], names: Sequence[str]) -> Iterator[_Fix]:
    for i, type_ in reversed(list(enumerate(types))):
        if len(type_.shape) > 1 and len(types) > 1:
            *batch, rows, columns = type_.shape
            swapped = TensorType(type_.dtype, [*batch, columns, rows])
            yield {i: swapped}, f"transpose {names[i]} with .mT, which makes it {swapped}"

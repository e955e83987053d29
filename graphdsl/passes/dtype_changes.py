"""The copier for `replace`, which refuses a new dtype at the first op that does not take it."""

from collections.abc import Container, Iterable, Mapping, Sequence

import attrs

from graphdsl.errors import ValidationError
from graphdsl.ir.check.inference import infer
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import caller
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.signature import Spec
from graphdsl.ir.regions import RegionOp
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import TensorType
from graphdsl.passes.copies import Copier


@attrs.frozen
class _Change:
    """A tensor that is replaced, and the other dtype that its replacement has."""

    tensor: Output
    dtype: DType


class DtypeCheckingCopier(Copier):
    """Follows each new dtype from the `replaced` tensors through their readers, and into regions.

    Any other fault, such as one of shapes, is left in the copy.
    """

    def __init__(self, replaced: Container[Output]) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._replaced = replaced
        self._causes: dict[Output, _Change] = {}
        """For an old tensor, the replacement that gives its copy another dtype, if it has one."""

    def copy(
        self,
        old: Operation,
        inputs: Iterable[Output] | None = None,
        path: str | None = None,
        size_tensors: Mapping[Output, Output] | None = None,
    ) -> Operation:
        for x, y in (size_tensors or {}).items():
            if y.dtype not in dtypes.INTEGER and (change := self._change(x, y)):
                raise _refusal(change, old, x, f"a size is an integer, not {y.dtype}")
        return super().copy(old, inputs, path, size_tensors)

    def add(
        self, like: Operation, spec: Spec, inputs: Iterable[Output], path: str | None = None
    ) -> Operation:
        given = tuple(inputs)
        is_copy = spec.op_class is like.op_class
        pairs = enumerate(zip(like.inputs, given, strict=True) if is_copy else ())
        changes = {i: change for i, pair in pairs if (change := self._change(*pair))}
        if changes and spec.regions:
            self._enter(like, changes)
        new = super().add(like, spec, given, path)
        if not changes:
            return new
        if not (fault := new.signature.fault):
            if (i := _hidden(like, new, list(changes))) is not None:
                why = "the dtypes in its result are fixed, since only a run could check its readers"
                raise _refusal(changes[i], like, like.inputs[i], why)
            self._causes.update(dict.fromkeys(like.outputs, next(iter(changes.values()))))
            for x, y in zip(like.outputs, new.outputs, strict=False):
                alike = (each for each in changes.values() if each.dtype is y.dtype)
                self._causes[x] = next(alike, self._causes[x])
        elif not like.signature.fault and (i := _culprit(like, new, list(changes))) is not None:
            raise _refusal(changes[i], like, like.inputs[i], fault.reason)
        return new

    def _change(self, old: Output, new: Output) -> _Change | None:
        """The replacement to blame if an op that read `old` now reads another dtype in `new`."""
        if old.dtype is new.dtype or dtypes.UNKNOWN in (old.dtype, new.dtype):
            return None
        if old in self._causes and self.values.get(old) is new:
            return self._causes[old]
        return _Change(old, new.dtype) if old in self._replaced else None

    def _enter(self, operation: Operation, changes: Mapping[int, _Change]) -> None:
        """Hands the changes of an op's inputs on to the parameters of its regions."""
        op = operation.op_class.wrap(operation)
        assert isinstance(op, RegionOp)
        by_input = {operation.inputs[i]: change for i, change in changes.items()}
        for name, arguments in op.arguments().items():
            pairs = zip(operation.attrs[name].parameters, arguments, strict=False)
            self._causes.update((own, by_input[x]) for own, x in pairs if x in by_input)


def _culprit(old: Operation, new: Operation, changed: Sequence[int]) -> int | None:
    """The input whose dtype makes `new` faulty, or None if the dtypes alone would do."""
    if new.spec.regions:  # a fault of dtypes inside one has been raised already
        return None if any(region.is_faulty for region in new.spec.regions) else changed[0]

    def is_refused(retyped: Container[int]) -> bool:
        pairs = enumerate(zip(old.inputs, new.inputs, strict=True))
        types = (TensorType(y.dtype, x.shape) if i in retyped else x.type for i, (x, y) in pairs)
        return infer(old.spec, tuple(types)).fault is not None

    if not is_refused(set(changed)):
        return None
    return next((i for i in changed if is_refused([i])), changed[0])


def _hidden(old: Operation, new: Operation, changed: Sequence[int]) -> int | None:
    """An input whose new dtype goes into a variant, such as a dataset, whose type has no dtypes.

    A variant holds what the op's regions give, or else the op's lists. A lone input is a setting.
    """
    if not new.outputs or any(y.dtype is not dtypes.variant for y in new.outputs):
        return None
    if new.spec.regions:
        was, now = ([x.dtype for r in op.spec.regions for x in r.results] for op in (old, new))
        return None if was == now else changed[0]
    groups = old.op_class.schema.grouped(range(len(old.inputs)), old.spec.arity)
    listed = {i for group in groups if isinstance(group, tuple) for i in group}
    return next((i for i in changed if i in listed), None)


def _refusal(change: _Change, reader: Operation, read: Output, why: str) -> ValidationError:
    x = change.tensor
    was, now = (dtype.referent or dtype for dtype in (x.dtype, change.dtype))
    reason = f"it is {was}, but its replacement is {now}, which {reader.name} does not take"
    through = "it" if read is x else f"it through {label(read)}"
    notes = [f"{reader.name}, at {reader.location}, reads {through}: {why}"]
    if not x.dtype.referent and was in dtypes.NUMBER_OR_BOOL and now in dtypes.NUMBER_OR_BOOL:
        notes.append(f"hint: cast the replacement to {was}")
    return ValidationError([caller().diagnostic(label(x), reason, notes)])

"""Edit, which notes what a pass replaces in one block, and leaves the block as it is.

New ops are built in a scratch graph, where they may use the block's tensors. Nothing is copied
until the pass has finished, so a replacement costs the same in a graph of any size.
"""

import copy
import functools
import itertools
from collections.abc import Iterable, Sequence

from graphdsl.ir.check.inference import infer
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import validation_error
from graphdsl.ir.names import Names
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.regions import parameter_spec
from graphdsl.ir.scope import Environment, Scope
from graphdsl.ir.traversal import size_sources
from graphdsl.ir.types.shapes import TensorType

_MARK = "+"  # starts the names in a scratch graph, and so no name that a user can give


class Edit:
    """The changes to `operations`, which are those of `block` that `ends` need, in order."""

    def __init__(
        self, block: Graph, operations: Sequence[Operation], ends: Sequence[Output | Operation]
    ) -> None:
        self.block, self.operations, self.ends = block, operations, ends
        self.replaced: dict[Operation, Sequence[Operation]] = {}
        """Each op that is gone, with those that stand for it as a control input."""
        self.made: dict[Operation, list[Operation]] = {}
        """For an op of the block, the new ops that come at its place."""
        self.anchors: dict[Operation, Operation] = {}
        """The same, the other way round."""
        self.retyped: dict[Output, TensorType] = {}
        """The tensors that stay, but whose types follow those of their new operands."""
        self.own_copies: dict[Operation, Operation] = {}
        """For an op whose replacement reads its old results, the new op that gives those."""
        self.at: Operation | None = None
        """The op of the block at whose place new ops are being built."""
        self._successors: dict[Output, Output] = {}

    @functools.cached_property
    def scratch(self) -> "Scratch":
        return Scratch(self)

    def current(self, x: Output) -> Output:
        """The tensor that now stands for `x`."""
        successors = self._successors
        while x in successors:
            x = successors[x]
        return x

    def current_operations(self, operations: Iterable[Operation]) -> list[Operation]:
        """The ops that now stand for some control inputs."""
        found, pending, seen = [], list(operations)[::-1], set()
        while pending:
            if (operation := pending.pop()) in self.replaced and operation not in seen:
                awaited = self.replaced[operation][::-1]
                pending += [op for op in awaited if op.control_inputs or not op.is_a(Const)]
            elif operation not in seen:
                found.append(operation)
            seen.add(operation)
        return found

    def needs(self, operation: Operation) -> list[Operation]:
        """The ops that `operation` now reads, waits for, or takes a size from."""
        tensors: Sequence[Output] = operation.inputs
        scope = operation.scope
        if operation.signature.spec.symbols or scope.env.attrs_as_written:
            tensors = [*tensors, *scope.env.size_tensors(operation), *size_sources(operation)]
        found = [self.current(x).op for x in tensors]
        if scope.control_dependencies:
            found += self.current_operations(scope.control_dependencies)
        return found

    def scope_at(self, like: Operation, after: Iterable[Operation] = ()) -> Scope:
        """A scope for ops that come at the place of `like`, with its device and its metadata."""
        self.at = self.anchors.get(like, like)
        names = Names(f"{_MARK}{next(self.scratch.builds)}/")
        earlier = tuple(self.current_operations(after))
        return Scope(self.scratch, names, earlier, like.device, None, like.scope.metadata)

    def keep(self, made: Sequence[Operation]) -> None:
        """Puts new ops at the place of the latest scope."""
        assert self.at
        self.made.setdefault(self.at, []).extend(made)
        self.anchors.update(dict.fromkeys(made, self.at))

    def replace(
        self, old: Operation, pairs: Iterable[tuple[Output, Output]], awaited: Sequence[Operation]
    ) -> None:
        """Puts new tensors in the place of old ones, and `awaited` in that of the control input."""
        self._successors.update(pairs)
        self.replaced[old] = awaited

    def type_of(self, x: Output) -> TensorType:
        return self.retyped.get(x, x.type)


class Scratch(Graph):
    """Where a pass builds new ops. A tensor of the block becomes a parameter that stands for it."""

    follows_size_tensors = False

    def __init__(self, edit: Edit) -> None:
        super().__init__()
        self._edit, self.builds = edit, itertools.count()
        self.scope = Scope(self, Names(f"{_MARK}/"))
        self.size_names = copy.copy(edit.block.size_names)
        self.named_sizes = edit.block.named_sizes
        self._stand_ins: dict[Output, Output] = {}

    def sees(self, env: Environment) -> bool:
        return env is self._edit.block

    def wait_for(self, operation: Operation) -> Sequence[Operation] | None:
        return [self._in_reach(operation)] if self.sees(operation.env) else None

    def capture(self, x: Output) -> Output | None:
        edit = self._edit
        if not self.sees(x.op.env):
            return None
        x = edit.current(self._in_reach(x.op).outputs[x.index])
        if x.op.env is self:
            return x
        if x not in self._stand_ins:
            old, type_ = x.op, edit.type_of(x)
            signature, position = infer(parameter_spec(type_), ()), next(self.positions)
            new = Operation(
                old.name, signature, (), (type_,), self.scope, old.location, position,
                old.exact, old.facts,
            )  # fmt: skip
            edit.replace(new, [(new.outputs[0], x)], [old])
            self._stand_ins[x] = new.outputs[0]
        return self._stand_ins[x]

    def _in_reach(self, operation: Operation) -> Operation:
        """`operation`, or a copy if it is the very op that is being replaced."""
        edit, at = self._edit, self._edit.at
        if at is None or operation.position < at.position or operation in edit.replaced:
            return operation
        if operation is not at:
            reason = f"its replacement cannot use {operation.name!r}, which comes later"
            raise validation_error(reason, at.name)
        if at not in edit.own_copies:
            edit.own_copies[at] = at.copy(edit.scope_at(at))
        return edit.own_copies[at]

    def source_of(self, size: str) -> Output | None:
        is_own = size.startswith(f"?{_MARK}") or size in self._size_sources
        return super().source_of(size) if is_own else self._edit.block.source_of(size)

"""Takes the nodes of a block through their converters, and gives the results the nodes' names."""

import functools
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from graphdsl.array.assertions import Assert
from graphdsl.array.floats import CheckNumerics
from graphdsl.array.sources import Identity, IdentityN, constant
from graphdsl.errors import GraphError, ValidationError
from graphdsl.formats.importer import table
from graphdsl.formats.importer.definitions import Block, Definition, MalformedError, Ref
from graphdsl.formats.importer.node import GIVE_SHAPES, Node, Refusal
from graphdsl.ir.check import error_recovery
from graphdsl.ir.graph import Graph
from graphdsl.ir.known_values import Knowledge
from graphdsl.ir.locations import Location, attributed_to, is_users
from graphdsl.ir.names import PATH, Names
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.scope import Scope, current_scope
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.random.keys import Draw
from graphdsl.variables import NoOp


class Bundle:
    """The base of a value that is no tensor, such as a list, and that only converters see."""


Value: TypeAlias = Output | Bundle
_LEGAL = re.compile(PATH)
_ILLEGAL = re.compile(r"^[-/]|[^A-Za-z0-9_.\-/]")
_MISFITS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


class Converted(NamedTuple):
    """What a node has become: the values of its outputs, and the ops that stand for it."""

    values: Sequence[Value]
    operations: Sequence[Operation] = ()
    """What stands for the node as a control input."""
    is_guarded: bool = False
    """Whether it comes after a check or an effect, which must then run where it is needed."""


class NodeError(Exception):
    """A refusal, with the node that it is about, which may be deep inside the one converted."""

    def __init__(self, node: Definition, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.node, self.reason, self.hint = node, reason, hint


class Importer:
    """What all the frames of one file share. A subclass says how its format's nodes are read."""

    RUNS_BUILT_IN = True
    """Whether a node waits for an input whose value it took at load, as for its control inputs."""

    def __init__(self, names: Iterable[str]) -> None:
        self.knowledge = Knowledge(with_floats=True)
        self.reserved: set[str] = set()
        """The names of the graph's own nodes and their scopes, which no other op may take."""
        for name in names:
            part = name
            while part and part not in self.reserved:
                self.reserved.add(part)
                part = part.rpartition("/")[0]

    def entry(self, definition: Definition) -> table.Entry | None:
        """The node's converter, if it has one."""
        raise NotImplementedError

    def location(self, definition: Definition) -> Location:
        raise NotImplementedError

    def decoded(self, value: Any) -> Any:
        """An attribute as a converter gets it. Raises ValueError if it cannot be read."""
        raise NotImplementedError

    def default(self, definition: Definition, name: str) -> Any:
        """What stands for an attribute that the node leaves out, if the format says."""
        return None

    def is_harmless(self, name: str, value: Any) -> bool:
        """Whether an attribute cannot change a result, and so need not be read."""
        return False

    def opset(self, definition: Definition) -> int:
        return 0


class _FreeNames(Names):
    """Names for a converter's helper ops, under the node's name and clear of other nodes'."""

    __slots__ = ("_frame",)

    def __init__(self, prefix: str, frame: "Frame") -> None:
        super().__init__(prefix)
        self._frame = frame

    def claim(self, name: str) -> str:
        while self._frame.is_taken(full := super().claim(name)):
            pass
        return full

    def release(self, name: str, claimed: str) -> None:
        pass


@attrs.define
class Frame:
    """One use of a block: the scope that it is built in, and what each of its nodes has become."""

    importer: Importer
    scope: Scope
    nodes: dict[str, Converted] = attrs.field(factory=dict)
    prefix: str = ""
    """The name of the call, for a function that is written out where it is called."""
    block: Block | None = None
    """None for the graph itself."""
    counts: dict[Output, Size] = attrs.field(factory=dict)
    """For each mask that a converter has counted, how many of its elements are true."""

    @functools.cached_property
    def graph(self) -> Graph:
        assert isinstance(self.scope.env, Graph)
        return self.scope.env

    def is_taken(self, name: str) -> bool:
        return name in self.graph or name in self.importer.reserved

    def call(
        self, block: Block, arguments: Sequence[Value], scope: Scope, prefix: str = ""
    ) -> tuple[list[Value], list[Operation]]:
        """Builds a block in `scope`, and returns its results and the checks that must run."""
        if len(arguments) != len(block.parameters):
            count = len(block.parameters)
            raise Refusal(f"its function takes {count} inputs, but is given {len(arguments)}")
        given = {name: Converted([x]) for name, x in zip(block.parameters, arguments, strict=True)}
        given.update((name, self.nodes[name]) for name in block.outer)
        inner = Frame(self.importer, scope, given, prefix, block)
        for each in block.nodes:
            inner.convert(each)
        ends = [inner.nodes[name] for name in (*block.after, *(r.node for r in block.results))]
        checks = [op for each in ends if each.is_guarded for op in each.operations]
        return list(map(inner.value, block.results)), checks

    def value(self, ref: Ref) -> Value:
        values = self.nodes[ref.node].values
        if ref.output >= len(values):
            raise Refusal(f"it needs {ref}, but that node gives {len(values)} outputs here")
        return values[ref.output]

    def convert_all(
        self,
        nodes: Iterable[Definition],
        prepared: Callable[[Definition], Definition] = lambda node: node,
    ) -> list[NodeError]:
        """Converts each node that does not follow one that failed, and returns the failures."""
        errors: list[NodeError] = []
        for node in nodes:
            if not errors or all(name in self.nodes for name in node.needs):
                try:
                    self.convert(prepared(node))
                except NodeError as error:
                    errors.append(error)
                except MalformedError as error:
                    errors.append(NodeError(node, error.reason, error.hint))
        return errors

    def convert(self, definition: Definition) -> None:
        entry = self.importer.entry(definition)
        if entry is None:
            raise NodeError(definition, "")
        try:
            with attributed_to(self.importer.location(definition)):
                self.nodes[definition.name] = self._converted(definition, entry)
        except Refusal as refusal:
            raise NodeError(definition, refusal.reason, refusal.hint) from None
        except ValidationError as error:
            reason = error.diagnostics[0].headline
            hint = GIVE_SHAPES if "unknown rank" in reason else ""
            raise NodeError(definition, reason, hint) from None
        except (GraphError, *_MISFITS) as error:
            if not entry.is_builtin:
                raise _of_users_converter(definition, error) from error
            reason = f"its inputs or attributes are not what a {definition.op} takes"
            raise NodeError(definition, reason) from error

    def _converted(self, definition: Definition, entry: table.Entry) -> Converted:
        node, path, count = Node(definition, self), self._path(definition), len(self.graph)
        inputs = list(map(self.value, definition.inputs))
        self.scope.names.reserve(path)
        with self.scope.under(_FreeNames(f"{self.scope.names.prefix}{path}/", self)):
            values = _for_outputs(definition, _as_values(entry.convert(node, *inputs)))
            made = self.graph.added_after(count)
            _refuse_if_inexact(node, entry, values, made)

            earlier = [self.nodes[name] for name in definition.needs]
            after = [*self._unread(earlier, values, made), *node._after]
            is_guarded = bool(node._after) or any(each.is_guarded for each in earlier)
            is_guarded = is_guarded or any(map(_is_check, nested(made)))
            ends_in_own_op = bool(made) and _gives(made[-1], values)
            # Inside a region nothing can be fetched, so a name is not worth an op of its own.
            keeps_name = not definition.is_made_up and (self.block is None or ends_in_own_op)
            if not keeps_name and not after:
                makers = [x.op for x in values if isinstance(x, Output)]
                return Converted(values, makers or made[-1:], is_guarded)
            if not ends_in_own_op:
                _add_naming_op(values)
        named = self._renamed_last(path if keeps_name else None, after)
        pairs = zip(values, named.outputs or values, strict=True)
        return Converted([y if isinstance(x, Output) else x for x, y in pairs], [named], is_guarded)

    def _renamed_last(self, path: str | None, after: Sequence[Operation]) -> Operation:
        """Gives the newest op, which nothing uses yet, a name and further control inputs."""
        last = self.graph.withdraw_last()
        after = [each for each in (*last.control_inputs, *after) if each is not last]
        scope = self.scope.with_control_dependencies(after) if after else self.scope
        scope = scope.with_metadata(**last.metadata) if last.scope.metadata else scope
        new = scope.apply(last.spec, last.inputs, path or last.path, last.location, last.exact)
        if last in self.graph.attrs_as_written:
            self.graph.attrs_as_written[new] = self.graph.attrs_as_written.pop(last)
        return new

    def _unread(
        self, earlier: Sequence[Converted], values: Sequence[Value], made: Sequence[Operation]
    ) -> list[Operation]:
        """Control inputs, and tensors whose values were taken at once. They still have to run."""
        read: set[Value] = {x for x in values if isinstance(x, Output)}
        awaited: set[Operation] = set()
        for operation in made:
            read.update(operation.inputs, self.graph.size_tensors(operation))
            awaited.update(operation.control_inputs)
        unread = [each for each in earlier if read.isdisjoint(each.values)]
        if self.graph.depth:
            return [op for each in unread if each.is_guarded for op in each.operations]
        # In the graph itself, an op that nothing needs would pass for one of its results.
        own = [op for op in made if read.isdisjoint(op.outputs) and op not in awaited]
        needless = () if self.importer.RUNS_BUILT_IN else self.graph.built_in
        return [
            op
            for op in (*(op for each in unread for op in each.operations), *own)
            if op not in needless
        ]

    def _path(self, definition: Definition) -> str:
        """The node's name within this frame's graph or region."""
        if self.block is None and _LEGAL.fullmatch(definition.name):
            return definition.name
        name = definition.name.partition(":")[0] if definition.is_made_up else definition.name
        name = name.removeprefix(self.block.prefix) if self.block else name
        path = _ILLEGAL.sub("_", self.prefix + name) or "_"
        while not definition.is_made_up and self.is_taken(self.scope.names.prefix + path):
            path += "_"
        return path


def _as_values(returned: Any) -> list[Value]:
    if isinstance(returned, Value):
        return [returned]
    items = returned if isinstance(returned, Sequence) else [returned]
    values = [each.as_output() if isinstance(each, Op) else each for each in items]
    if not all(isinstance(each, Value) for each in values):
        raise Refusal(f"its converter must give a tensor or a list of them, not {returned!r:.60}")
    return values


def _for_outputs(definition: Definition, values: list[Value]) -> list[Value]:
    """As many values as the node has names for, in a format that names them."""
    if definition.outputs is not None and len(values) < len(definition.outputs):
        raise Refusal(f"it has {len(definition.outputs)} outputs, and {len(values)} are supported")
    return values if definition.outputs is None else values[: len(definition.outputs)]


def _gives(operation: Operation, values: Sequence[Value]) -> bool:
    """Whether the op can take the node's name. Regions and parameters are named for good."""
    spec = operation.spec
    is_movable = not spec.regions and not spec.is_a(Parameter)
    return is_movable and list(map(id, operation.outputs)) == list(map(id, values))


def _add_naming_op(values: Sequence[Value]) -> None:
    """Adds an op that passes `values` on, to take the node's name. A constant stands for a list."""
    if not any(isinstance(each, Output) for each in values):
        NoOp.create(current_scope())
        return
    tensors = tuple(each if isinstance(each, Output) else constant(False) for each in values)
    spec = spec_of(IdentityN, {}, (len(tensors),)) if tensors[1:] else spec_of(Identity, {})
    current_scope().apply(spec, tensors)


def _is_check(operation: Operation) -> bool:
    spec = operation.spec
    return spec.effects == "writes" or spec.is_a(Assert, CheckNumerics)


def _draws(operation: Operation) -> bool:
    """A branch or a loop that draws comes after a draw of its key."""
    return operation.is_a(Draw)


def _refuse_if_inexact(
    node: Node, entry: table.Entry, values: Sequence[Value], made: Sequence[Operation]
) -> None:
    given, importer = node._definition.attrs, node._frame.importer
    ignored = [n for n in given if n not in node._read and not importer.is_harmless(n, given[n])]
    if entry.is_builtin and ignored:
        raise Refusal(f"its attribute {min(ignored)} is not supported")
    if node._definition.has_unnamed_outputs and len(values) > 1:
        hint = "give their names to its converter, as outputs=[...]"
        raise Refusal("a function picks one of its outputs by a name that we do not know", hint)
    if node._definition.is_repeated and any(map(_draws, made)):
        raise Refusal("its random values are shared in a way that we cannot keep")
    for each in made:
        if (fault := each.signature.fault) and has_wrong_dtypes(each):
            raise Refusal(f"its dtypes are not supported: {fault.reason}")


def _of_users_converter(definition: Definition, error: Exception) -> NodeError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if is_users(each.filename)] or frames
    hint = f"it was at {own[-1].filename}:{own[-1].lineno}"
    return NodeError(definition, f"its converter raised {error!r}", hint)


def has_wrong_dtypes(operation: Operation) -> bool:
    """A file's op may take a dtype that ours does not. Other faults are left for `validate`."""
    signature = operation.signature
    is_faulty = signature.fault and not signature.spec.regions
    return bool(is_faulty and error_recovery.with_any_dtypes(signature))

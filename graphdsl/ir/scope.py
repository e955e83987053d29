"""Scope, through which every op is added, and Environment, which receives the ops."""

from __future__ import annotations

import itertools
import os
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

import attrs

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir import size_tensors, untyped
from graphdsl.ir.aliases import Aliases
from graphdsl.ir.check.inference import infer
from graphdsl.ir.check.refinement import refined
from graphdsl.ir.known_values import Knowledge
from graphdsl.ir.locations import (
    GivenLocation,
    Location,
    caller,
    here,
    misuse,
    pinned,
    validation_error,
)
from graphdsl.ir.metadata import Metadata, merged
from graphdsl.ir.names import Names, checked
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op, unchecked
from graphdsl.ir.opdef.signature import Signature, Spec
from graphdsl.ir.operands import prepare
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.facts import NO_FACTS, union

_MOST_SCOPES = 32  # of a path; the rest stays in the op's own name, so that memory is linear


class Environment:
    """Receives ops as they are made. Graphs, regions and eager mode are its subclasses.

    `with env:` enters its root scope.
    """

    NODE: type[Operation] = Operation
    follows_size_tensors = False
    """Whether it keeps track of the tensors that its ops were given as sizes."""

    def __init__(self) -> None:
        self.scope = Scope(self, Names(""))
        self._inner_names: dict[str, Names] = {}
        self.lock = threading.RLock()
        """Held while an op is added, since users may build one graph from several threads."""
        self.positions = itertools.count()
        self.defer_errors = False
        self.root, self.depth = self, 0
        """The outermost environment, and how many regions lie between."""
        self.random_key: Output | None = None
        self.streams: Counter[str] = Counter()
        self.region_names = Names("")
        self.traces: dict[Hashable, Any] = {}
        self.knowledge = Knowledge()
        self.aliases = Aliases()
        self.built_in: set[Operation] = set()
        """Ops whose results were written into other ops for good, so that no edit reaches those."""
        self.attrs_as_written: dict[Operation, Mapping[str, Any]] = {}
        """For each op that was given a tensor as a size, its attributes with `%x.0` there."""

    def accept(self, operation: Operation) -> None:
        """Keeps a new operation, or raises if it is not allowed here."""
        raise NotImplementedError

    def names_under(self, prefix: str) -> Names:
        """The names of the scope with this full prefix, which ends in a slash."""
        return self._inner_names.get(prefix) or self._inner_names.setdefault(prefix, Names(prefix))

    def place(self, names: Names, path: str) -> tuple[Names, str]:
        """Takes the scopes of a path such as `a/b/c`. Returns the innermost's names, and `c`."""
        folder, _, rest = path.rpartition("/")
        if rest and (known := self._inner_names.get(f"{names.prefix}{folder}/")):
            return known, rest
        *scopes, rest = path.split("/", _MOST_SCOPES)
        for each in scopes if rest else ():
            names = self.names_under(f"{names.reserve(each)}/")
        return names, rest or path

    def consumers(self, x: Output) -> tuple[Operation, ...]:
        """The operations that read one of its tensors."""
        raise misuse("only a graph keeps track of the ops that read a tensor", x.op.name)

    def result_types(self, signature: Signature, name: str) -> Sequence[TensorType]:
        """The types of a new op's outputs, if the op is faulty or has sizes that need names."""
        return signature.results

    def with_own_sizes(self, spec: Spec) -> Spec:
        """`spec`, in which each name is the size that it means here."""
        return spec

    def size_tensors(self, operation: Operation) -> Sequence[Output]:
        """The tensors that were given to an op as sizes, and whose values are in its attributes."""
        return ()

    def sees(self, env: Environment) -> bool:
        """Whether `env` lies around this environment, so that ops here may use its tensors."""
        return False

    def capture(self, x: Output) -> Output | None:
        """The tensor that stands here for `x` of another environment, or None if none can."""
        return None

    def stands_in_for(self, x: Output) -> Output | None:
        """The outer tensor for which `capture` gave `x`, if it did."""
        return None

    def wait_for(self, operation: Operation) -> Sequence[Operation] | None:
        """The control inputs that stand here for an op of another environment, if any can."""
        return None

    def source_of(self, size: str) -> Output | None:
        """The output that gives a size such as `?x.0` its value, or None if the feeds do."""
        return None

    def __getstate__(self) -> Any:
        hint = "for the value of an eager tensor, use as_tensor()"
        raise misuse("only a graph and its nodes can be copied or pickled", hint=hint)

    def __enter__(self) -> Self:
        self.scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.scope.__exit__()


_Stack: TypeAlias = "tuple[Scope, _Stack, Location | None] | None"
"""The current scope, those around it, and the location that was pinned before it."""
_entered: ContextVar[_Stack] = ContextVar("entered", default=None)


@attrs.frozen(eq=False, repr=False)
class Scope:
    """Where new ops go: a graph or eager mode, a name prefix, control dependencies and a device.

    Get one from `graph.scope` or `current_scope()`. A scope is immutable, and its `with_` methods
    return new ones. `with scope:` makes it current for this thread or task, so that functions such
    as `gd.add` build in it. The classes in `gd.ops` take one as the first argument of `create`.

    >>> with gd.Graph() as graph, graph.scope.with_sub_scope("layer"):
    ...     gd.constant(1.0).name
    'layer/Const:0'
    """

    env: Environment
    names: Names
    control_dependencies: tuple[Operation, ...] = ()
    device: int | None = None
    location: Location | None = None
    metadata: Metadata = ()
    _name: str | None = None

    def with_name(self, name: str) -> Scope:
        """Returns a scope whose ops are called `name`, `name_1`, ... instead of after their types.

        A name has ASCII letters, digits, `.`, `_` and `-`, and does not start with `_` or `-`. Any
        other is a ValidationError; for a name with a slash, use `with_sub_scope`.

        >>> scope = gd.Graph().scope.with_name("one")
        >>> [gd.ops.Const.create(scope, 1).op.name for _ in range(2)]
        ['one', 'one_1']
        """
        return self.under(self.names, checked(name))

    def with_sub_scope(self, name: str) -> Scope:
        """Returns a scope whose ops are under `name/`, or under `name_1/` if that is taken.

        On a scope from `with_name`, that name is used instead of `name`. All else carries over.
        """
        checked(name)
        with self.env.lock:
            prefix = self.names.claim(self._name or name)
        return self.under(self.env.names_under(f"{prefix}/"))

    def with_control_dependencies(self, ops: Iterable[Operation | Op | Output]) -> Scope:
        """Returns a scope whose ops run only after `ops` have.

        `ops` is a list of operations, or of tensors, which stand for the ops that make them. The
        list replaces any earlier one. An op of another graph is a ValidationError.
        """
        if isinstance(ops, Output) or not isinstance(ops, Iterable):
            raise misuse(f"control dependencies are given as a list, not as {ops!r}")
        operations = [each.op if isinstance(each, Op | Output) else each for each in ops]
        own: list[Operation] = []
        for operation in operations:
            if not isinstance(operation, Operation):
                raise misuse(f"a control dependency is an operation, not {operation!r}")
            found = [operation] if operation.env is self.env else self.env.wait_for(operation)
            if found is None:
                raise validation_error(f"the control dependency {foreign(operation)}")
            own += found
        return attrs.evolve(self, control_dependencies=tuple(dict.fromkeys(own)))

    def with_device(self, ordinal: int | None) -> Scope:
        """Returns a scope whose ops run on the device numbered `ordinal`, from 0 up.

        The number counts the devices of the session's platform. None leaves the choice to the
        session.
        """
        if ordinal is not None and (type(ordinal) is not int or ordinal < 0):
            raise validation_error(f"a device is an integer from 0 up, not {ordinal!r}")
        return attrs.evolve(self, device=ordinal)

    def with_location(self, file: str | os.PathLike[str], line: int = 0) -> Scope:
        """Returns a scope whose ops, and their errors, point to a line of another file.

        A converter uses it to name the place in the source model. Dumps, files and passes keep it.

        >>> with gd.Graph() as graph, graph.scope.with_location("model.txt", 12):
        ...     str(gd.constant(1).op.location)
        'model.txt:12'
        """
        name = os.fspath(file) if isinstance(file, os.PathLike) else file
        if not isinstance(name, str) or type(line) is not int or line < 0:
            raise misuse(f"a location is a file's name and a line, not {file!r} and {line!r}")
        return attrs.evolve(self, location=GivenLocation(name, line))

    def with_metadata(self, /, **values: Any) -> Scope:
        """Returns a scope whose ops have these values in `Operation.metadata`, beside any it had.

        Each is a string, a number, a bool or None, or a list of those. Dumps, files and passes
        keep them, and they have no effect on a run.

        >>> with gd.Graph() as graph, graph.scope.with_metadata(layer=3):
        ...     gd.constant(1).op.metadata["layer"]
        3
        """
        return attrs.evolve(self, metadata=merged(self.metadata, values))

    def under(self, names: Names, name: str | None = None) -> Scope:
        """A scope whose ops get their names from `names`."""
        earlier = self.control_dependencies
        return Scope(self.env, names, earlier, self.device, self.location, self.metadata, name)

    def __enter__(self) -> Self:
        _entered.set((self, _entered.get(), pinned.get()))
        if self.location:
            pinned.set(self.location)
        return self

    def __exit__(self, *exception: object) -> None:
        stack = _entered.get()
        _entered.set(stack and stack[1])
        if stack and self.location:
            pinned.set(stack[2])

    def __repr__(self) -> str:
        return f"<Scope {self.names.prefix!r}>"

    def apply(
        self,
        spec: Spec,
        inputs: tuple[Output, ...],
        path: str | None = None,
        location: Location | None = None,
        exact: Array | float | None = None,
    ) -> Operation:
        """Adds an op whose operands are outputs and whose attributes have been checked.

        A copied or loaded op brings its own `location`, and a free `path` under this scope.
        """
        env = self.env
        types, is_untyped, facts = [], exact is None, NO_FACTS
        for x in inputs:
            source = x.op
            if source.scope.env is not env:
                own = tuple(self.own(x, spec.op_class.OP_NAME) for x in inputs)
                return self.apply(spec, own, path, location, exact)
            types.append(x.type)
            if source.facts is not facts:
                facts = source.facts if facts is NO_FACTS else union(facts, source.facts)
            if is_untyped and source.exact is None and x.type.dtype.kind in ("float", "complex"):
                is_untyped = False
        location = location or self.location or caller(3)
        if spec.sizes:
            if size_tensors.are_in(spec):
                return size_tensors.apply(self, spec, inputs, path, location)
            spec = env.with_own_sizes(spec)
        signature = infer(spec, tuple(types))
        if is_untyped and (inputs or spec.regions):
            exact = untyped.exact_values(signature, inputs)
        with env.lock:
            wanted = self._name or spec.op_class.OP_NAME
            scope = self
            if path and "/" in path:
                names, path = env.place(self.names, path)
                scope = self.under(names)
            name = scope.names.reserve(path) if path else self.names.claim(wanted)
            try:
                results: Sequence[TensorType] = signature.results
                if signature.unnamed or signature.fault:
                    results = env.result_types(signature, name)
                if facts is NO_FACTS:
                    facts = signature.facts
                else:
                    results, facts = refined(signature, results, facts)
                position = next(env.positions)
                operation = env.NODE(
                    name, signature, inputs, results, scope, location, position, exact, facts
                )
                env.accept(operation)
            except BaseException:
                if not path:
                    self.names.release(wanted, name)
                raise
        return operation

    def own(self, x: Output, op_name: str) -> Output:
        """`x` as a tensor of this scope's graph or region."""
        found = x if x.op.env is self.env else self.env.capture(x)
        if found is None:
            raise validation_error(f"the operand {foreign(x.op, f', {x.type},')}", op_name)
        return found

    def claim(self, default: str) -> str:
        """Sets aside the full name that an op of this type would get here."""
        with self.env.lock:
            return self.names.claim(self._name or default)

    def add(self, op: Op, exact: Array | float | None = None) -> Operation:
        """Adds an op, given as an instance of its class, and returns the new Operation.

        The attributes are checked, and plain values among the inputs become constants. An invalid
        op is a ValidationError unless the graph defers errors. `exact` is for graphdsl's own use:
        the unrounded value of a Python literal.

        >>> gd.Graph().scope.add(gd.ops.Add(1, 2))
        <Add 'Add'>
        """
        return self.apply(*prepare(self, op), None, None, exact)

    def add_copy(self, like: Operation, changes: Mapping[str, Any]) -> Operation:
        """Does the work of `Operation.copy`."""
        env, scope = self.env, self
        if like.env is env or env.sees(like.env):
            scope = self.with_control_dependencies(self.control_dependencies + like.control_inputs)
        elif like.spec.regions:
            hint = "use gd.inline or gd.transform"
            raise misuse("an op with regions is copied only within its graph", like.name, hint)
        device = like.device if self.device is None else self.device
        metadata = merged(like.scope.metadata, dict(self.metadata))
        scope = attrs.evolve(scope, device=device, metadata=metadata)
        given = env.attrs_as_written.get(like, like.attrs)
        op = unchecked(like.op_class, (), {**like.named_inputs, **given, **changes})
        return scope.apply(*prepare(scope, op), None, self.location or like.location)

    @property
    def is_plain(self) -> bool:
        """Whether a function with nothing to do may add no op, and lose no name or dependency."""
        return not self._name and not self.control_dependencies

    @property
    def unnamed(self) -> Scope:
        """This scope for helper ops, which must not take the name meant for the main one."""
        return self.under(self.names) if self._name else self


def foreign(operation: Operation, detail: str = "") -> str:
    """The part of an error message that says why `operation` cannot be used here."""
    problem = "belongs to another graph"
    if operation.env.depth:
        problem = "cannot leave its branch, loop or function except as a result of it"
    return f"{operation.name!r}{detail} {problem}; it was made at {operation.location}"


def current_scope() -> Scope:
    """Returns the scope of the innermost `with` block in this thread or task.

    Entering a Graph, Eager or Scope makes a scope current. There is no default graph, so outside
    any such block this raises FailedPreconditionError.

    >>> with gd.Graph(), gd.name_scope("layer"):
    ...     gd.current_scope()
    <Scope 'layer/'>
    """
    return scope_for(())


def name_scope(name: str) -> Scope:
    """Returns a sub-scope of the current scope. Inside `with`, new ops are named `name/...`.

    A name that is taken gets a suffix, so each call gives a new scope. An illegal name is a
    ValidationError, and having no current scope is a FailedPreconditionError.

    >>> with gd.Graph():
    ...     for _ in range(2):
    ...         with gd.name_scope("layer"):
    ...             print(gd.constant(1.0).name)
    layer/Const:0
    layer_1/Const:0
    """
    return current_scope().with_sub_scope(name)


def scope_for(
    operands: Iterable[Any], name: str | None = None, fallback: Environment | None = None
) -> Scope:
    """The scope that a function builds in: the current one, or else its operands' root scope."""
    stack = _entered.get()
    if stack:
        scope = stack[0]
    else:
        env = next((x.op.env for x in operands if isinstance(x, Output | Op)), fallback)
        if env is None:
            hint = "build inside `with gd.Graph():` or `with gd.Eager():`, or pass device=x.device"
            raise FailedPreconditionError(here("there is no current scope", hint=hint))
        scope = env.scope
    return scope if name is None else scope.with_name(name)


def entered_scope() -> Scope | None:
    """The current scope, or None outside any `with` block."""
    stack = _entered.get()
    return stack[0] if stack else None

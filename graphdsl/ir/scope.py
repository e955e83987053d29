"""Scope, through which every op is added, and Environment, which receives the ops."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir import untyped
from graphdsl.ir.check.inference import infer
from graphdsl.ir.locations import Site, caller, here, misuse, refusal
from graphdsl.ir.names import Names, checked
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec
from graphdsl.ir.operands import prepare


class Environment:
    """Where ops go as they are made. `with env:` enters its root scope."""

    NODE: type[Operation] = Operation

    def __init__(self) -> None:
        self.scope = Scope(self)
        self.lock = threading.RLock()
        self.defer_errors = False
        self.root, self.depth = self, 0
        """The outermost environment, and how many regions lie between."""
        self.random_key: Output | None = None
        self.streams: Counter[str] = Counter()
        self.region_names = Names("")
        self.traces: dict[Hashable, Any] = {}
        self.built_in: set[Operation] = set()
        """Ops whose results an importer wrote into other ops, which a feed would not reach."""

    def accept(self, operation: Operation) -> None:
        """Gives a new operation its outputs and keeps it, or refuses it."""
        raise NotImplementedError

    def sees(self, env: Environment) -> bool:
        """Whether its ops may use the tensors of another environment, which lies around it."""
        return False

    def capture(self, x: Output) -> Output | None:
        """What stands here for a tensor of another environment, if it can be used at all."""
        return None

    def wait_for(self, operation: Operation) -> bool:
        """Takes an op of another environment as a control input, if it can."""
        return False

    def source_of(self, size: str) -> Output | None:
        """The output after which a size such as `?x.0` is named."""
        return None

    def __enter__(self) -> Self:
        self.scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.scope.__exit__()


_Stack: TypeAlias = "tuple[Scope, _Stack] | None"
_entered: ContextVar[_Stack] = ContextVar("entered", default=None)


class Scope:
    """An environment, with the name prefix, control dependencies and device for new ops.

    A scope is immutable. `with scope:` makes it current for this thread or task.
    """

    __slots__ = ("_name", "control_dependencies", "device", "env", "names")

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.control_dependencies: tuple[Operation, ...] = ()
        self.device: int | None = None
        self.names = Names("")
        self._name: str | None = None

    def with_name(self, name: str) -> Scope:
        """A scope whose ops are called `name`, `name_1`, ... instead of after their types."""
        return self._with(_name=checked(name))

    def with_sub_scope(self, name: str) -> Scope:
        """A scope whose ops are under `name/`, made unique. A pending `with_name` wins over it."""
        checked(name)
        with self.env.lock:
            prefix = self.names.claim(self._name or name)
        return self.under(Names(f"{prefix}/"))

    def with_control_dependencies(self, ops: Iterable[Operation | Op | Output]) -> Scope:
        """A scope whose ops run only after `ops` have. It replaces any earlier list."""
        if isinstance(ops, Output) or not isinstance(ops, Iterable):
            raise misuse(f"control dependencies are given as a list, not as {ops!r}")
        operations = [each.op if isinstance(each, Op | Output) else each for each in ops]
        for operation in operations:
            if not isinstance(operation, Operation):
                raise misuse(f"a control dependency is an operation, not {operation!r}")
            if operation.env is not self.env and not self.env.wait_for(operation):
                raise refusal(f"the control dependency {foreign(operation)}")
        own = (operation for operation in operations if operation.env is self.env)
        return self._with(control_dependencies=tuple(dict.fromkeys(own)))

    def with_device(self, ordinal: int | None) -> Scope:
        """A scope whose ops run on that device of the session's platform."""
        if ordinal is not None and (type(ordinal) is not int or ordinal < 0):
            raise refusal(f"a device is an integer from 0 up, not {ordinal!r}")
        return self._with(device=ordinal)

    def under(self, names: Names) -> Scope:
        """A scope whose ops get their names from `names`."""
        return self._with(names=names, _name=None)

    def _with(self, **changes: Any) -> Scope:
        scope = Scope.__new__(Scope)  # several times as fast as copy.copy
        for field in self.__slots__:
            setattr(scope, field, changes[field] if field in changes else getattr(self, field))
        return scope

    def __enter__(self) -> Self:
        _entered.set((self, _entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        stack = _entered.get()
        _entered.set(stack and stack[1])

    def __repr__(self) -> str:
        return f"<Scope {self.names.prefix!r}>"

    def apply(
        self,
        spec: Spec,
        inputs: tuple[Output, ...],
        path: str | None = None,
        site: Site | None = None,
    ) -> Operation:
        """Adds an op whose operands are outputs and whose attributes have been checked.

        An op that is copied or loaded brings its own `site`, and a free `path` under this scope.
        """
        env = self.env
        types, is_untyped = [], True
        for x in inputs:
            if x.op.env is not env:
                own = tuple(self.own(x, spec.op_class.OP_NAME) for x in inputs)
                return self.apply(spec, own, path, site)
            types.append(x.type)
            if x.op.exact is None and x.type.dtype.kind == "float":
                is_untyped = False
        operation = env.NODE()
        operation.signature = infer(spec, tuple(types))
        operation.env = env
        operation.scope = self
        operation.inputs = inputs
        operation.site = site or caller(3)
        with env.lock:
            wanted = self._name or spec.op_class.OP_NAME
            operation.name = self.names.reserve(path) if path else self.names.claim(wanted)
            try:
                env.accept(operation)
            except BaseException:
                if not path:
                    self.names.release(wanted, operation.name)
                raise
        if is_untyped and (inputs or spec.regions):
            untyped.pass_on(operation)
        return operation

    def own(self, x: Output, op_name: str) -> Output:
        """`x` as a tensor of this scope's graph or region."""
        found = x if x.op.env is self.env else self.env.capture(x)
        if found is None:
            raise refusal(f"the operand {foreign(x.op, f', {x.type},')}", op_name)
        return found

    def claim(self, default: str) -> str:
        """Sets aside the full name that an op of this type would get here."""
        with self.env.lock:
            return self.names.claim(self._name or default)

    def add(self, op: Op) -> Operation:
        """Adds an op as its class was called."""
        return self.apply(*prepare(self, op))

    @property
    def is_plain(self) -> bool:
        """Whether a function with nothing to do may add no op, and lose no name or dependency."""
        return not self._name and not self.control_dependencies

    @property
    def unnamed(self) -> Scope:
        """This scope for helper ops, which must not take the name meant for the main one."""
        return self._with(_name=None) if self._name else self


def foreign(operation: Operation, detail: str = "") -> str:
    problem = "belongs to another graph"
    if operation.env.depth:
        problem = "cannot leave its branch, loop or function except as a result of it"
    return f"{operation.name!r}{detail} {problem}; it was made at {operation.site}"


def current_scope() -> Scope:
    """The scope of the innermost `with` block in this thread or task."""
    return scope_for(())


def name_scope(name: str) -> Scope:
    """A sub-scope of the current scope, to be entered with `with`."""
    return current_scope().with_sub_scope(name)


def scope_for(
    operands: Iterable[Any], name: str | None = None, fallback: Environment | None = None
) -> Scope:
    """Where a function builds: in the current scope, or else at the root of its operands' graph."""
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
    stack = _entered.get()
    return stack[0] if stack else None

"""Scope, through which every op is added, and Environment, which receives the ops."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from graphdsl.errors import FailedPreconditionError
from graphdsl.ir import dtypes, naming, values
from graphdsl.ir.dtypes import DType
from graphdsl.ir.fields import Declared
from graphdsl.ir.inference import infer
from graphdsl.ir.leaves import ArrayAttr, Const, SizeValue
from graphdsl.ir.nodes import Operand, Operation, Output
from graphdsl.ir.op import Op
from graphdsl.ir.signature import Spec, spec_of
from graphdsl.ir.sites import caller, here, misuse, refusal
from graphdsl.ir.sizes.dims import Condition, Dim


class Environment:
    """Where ops go as they are made. `with env:` enters its root scope."""

    NODE: type[Operation] = Operation

    def __init__(self) -> None:
        self.scope = Scope(self)
        self.lock = threading.RLock()

    def accept(self, operation: Operation) -> None:
        """Gives a new operation its outputs and keeps it, or refuses it."""
        raise NotImplementedError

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

    __slots__ = ("_name", "_names", "control_dependencies", "device", "env")

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.control_dependencies: tuple[Operation, ...] = ()
        self.device: int | None = None
        self._names = naming.Names("")
        self._name: str | None = None

    def with_name(self, name: str) -> Scope:
        """A scope whose ops are called `name`, `name_1`, ... instead of after their types."""
        return self._with(_name=naming.checked(name))

    def with_sub_scope(self, name: str) -> Scope:
        """A scope whose ops are under `name/`, made unique. A pending `with_name` wins over it."""
        naming.checked(name)
        with self.env.lock:
            prefix = self._names.claim(self._name or name)
        return self._with(_names=naming.Names(f"{prefix}/"), _name=None)

    def with_control_dependencies(self, ops: Iterable[Operation | Op | Output]) -> Scope:
        """A scope whose ops run only after `ops` have. It replaces any earlier list."""
        if isinstance(ops, Output) or not isinstance(ops, Iterable):
            raise misuse(f"control dependencies are given as a list, not as {ops!r}")
        operations = [each.op if isinstance(each, Op | Output) else each for each in ops]
        for operation in operations:
            if not isinstance(operation, Operation):
                raise misuse(f"a control dependency is an operation, not {operation!r}")
            if operation.env is not self.env:
                raise refusal(f"the control dependency {_foreign(operation)}")
        return self._with(control_dependencies=tuple(dict.fromkeys(operations)))

    def with_device(self, ordinal: int | None) -> Scope:
        """A scope whose ops run on that device of the session's platform."""
        if ordinal is not None and (type(ordinal) is not int or ordinal < 0):
            raise refusal(f"a device is an integer from 0 up, not {ordinal!r}")
        return self._with(device=ordinal)

    def _with(self, **changes: Any) -> Scope:
        scope = copy.copy(self)
        for field, value in changes.items():
            setattr(scope, field, value)
        return scope

    def __enter__(self) -> Self:
        _entered.set((self, _entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        stack = _entered.get()
        _entered.set(stack and stack[1])

    def __repr__(self) -> str:
        return f"<Scope {self._names.prefix!r}>"

    def apply(self, spec: Spec, inputs: tuple[Output, ...]) -> Operation:
        """Adds an op whose operands are outputs and whose attributes have been checked."""
        env = self.env
        types = []
        for x in inputs:
            if x.op.env is not env:
                reason = f"the operand {_foreign(x.op, f', {x.type},')}"
                raise refusal(reason, spec.op_class.OP_NAME)
            types.append(x.type)
        operation = env.NODE()
        operation.signature = infer(spec, tuple(types))
        operation.env = env
        operation.scope = self
        operation.inputs = inputs
        operation.site = caller(3)
        with env.lock:
            wanted = self._name or spec.op_class.OP_NAME
            operation.name = self._names.claim(wanted)
            try:
                env.accept(operation)
            except BaseException:
                self._names.release(wanted, operation.name)
                raise
        return operation

    def add(self, op: Op) -> Operation:
        """Adds an op as its class was called."""
        return self.apply(*self.prepare(op))

    def prepare(self, op: Op) -> tuple[Spec, tuple[Output, ...]]:
        """Checks an op's attributes, and makes tensors of the plain values among its inputs."""
        schema, given = op.schema, vars(op)
        attrs = {}
        for name, convert in schema.converters.items():
            try:
                attrs[name] = convert(given[name])
            except (TypeError, ValueError) as error:
                reason = error.diagnostics[0].message if hasattr(error, "diagnostics") else error
                raise misuse(f"{name}: {str(reason).splitlines()[0]}", op.OP_NAME) from None
        groups = [_operands(op, field) for field in schema.inputs]
        inputs = [x for group in groups for x in group]
        if not all(type(x) is Output for x in inputs):
            shares = [
                field.annotation.SHARES_DTYPE
                for field, group in zip(schema.inputs, groups, strict=True)
                for _ in group
            ]
            peers = [x for x, shared in zip(inputs, shares, strict=True) if shared]
            lifted = iter(self.lift_together(peers, op.OP_NAME))
            inputs = [
                next(lifted) if shared else self.lift(x, None, op.OP_NAME)
                for x, shared in zip(inputs, shares, strict=True)
            ]
        arity = tuple(map(len, groups)) if schema.arity_varies else ()
        return spec_of(type(op), attrs, arity), tuple(inputs)

    @property
    def unnamed(self) -> Scope:
        """This scope for helper ops, which must not take the name meant for the main one."""
        return self._with(_name=None) if self._name else self

    def lift(self, value: Operand, beside: DType | None, op_name: str) -> Output:
        """`value` as a tensor, which has the dtype `beside` if it is a plain value that fits."""
        if isinstance(value, Output | Op):
            return value.as_output()
        if isinstance(value, Condition):
            spec = spec_of(SizeValue, {"value": value.witness, "dtype": dtypes.bool_})
        elif isinstance(value, Dim):
            dtype = beside if beside and beside in dtypes.NUMBER else dtypes.int32
            spec = spec_of(SizeValue, {"value": value, "dtype": dtype})
        else:
            try:
                # 0.0 is left out because the cache would take -0.0 for it.
                cached = type(value) is int or (type(value) is float and value != 0)
                make: Callable[..., Spec] = _scalar_spec if cached else _literal_spec
                spec = make(value, beside)
            except values.ConversionError as error:
                reason = f"{values.summary(value)} cannot be an operand: {error}"
                raise misuse(reason, op_name) from None
        return self.unnamed.apply(spec, ()).outputs[0]

    def lift_together(self, operands: Sequence[Operand], op_name: str) -> list[Output]:
        """Lifts operands that should share a dtype: that of their tensors, if they have any."""
        found = [x.as_output().dtype for x in operands if isinstance(x, Output | Op)]
        if not found:
            found = [values.own_dtype(x) for x in operands]
            found = [dtype for dtype in found if dtype in dtypes.FLOAT] or found
        common = functools.reduce(lambda a, b: dtypes.promote(a, b) or a, found) if found else None
        return [self.lift(x, common, op_name) for x in operands]


def _operands(op: Op, field: Declared) -> Sequence[Any]:
    value = vars(op)[field.name]
    if not field.annotation.IS_LIST:
        return () if value is None and field.annotation.IS_OPTIONAL else (value,)
    if not isinstance(value, list | tuple):
        raise misuse(f"{field.name} must be a list of tensors, not {value!r}", op.OP_NAME)
    return value


def _literal_spec(value: Any, beside: DType | None) -> Spec:
    return spec_of(Const, {"value": ArrayAttr.convert(values.to_operand(value, beside))})


_scalar_spec = functools.lru_cache(maxsize=1024, typed=True)(_literal_spec)


def _foreign(operation: Operation, detail: str = "") -> str:
    return f"{operation.name!r}{detail} belongs to another graph; it was made at {operation.site}"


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
            hint = "build inside `with gd.Graph() as graph:`"
            raise FailedPreconditionError(here("there is no current scope", hint=hint))
        scope = env.scope
    return scope if name is None else scope.with_name(name)

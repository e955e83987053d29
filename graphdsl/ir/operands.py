"""Turns the arguments of a call into a Spec and tensors, adding constants for plain values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from graphdsl.errors import MisuseError
from graphdsl.ir import size_tensors, untyped
from graphdsl.ir.check.inference import infer
from graphdsl.ir.locations import builtins_of, misuse
from graphdsl.ir.nodes import Operand, Output, label
from graphdsl.ir.opdef.builtin import ArrayAttr, Const, SizeValue
from graphdsl.ir.opdef.fields import OpField, Wildcard
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.sizes.dims import Condition, Dim

if TYPE_CHECKING:
    from graphdsl.ir.scope import Scope


def prepare(scope: Scope, op: Op) -> tuple[Spec, tuple[Output, ...]]:
    """Checks an op's attributes, and makes tensors of the plain values among its inputs."""
    schema, given = op.schema, vars(op)
    attrs = {}
    for name, convert in schema.converters.items():
        try:
            attrs[name] = convert(given[name])
        except (MisuseError, TypeError, ValueError, OverflowError) as error:
            attrs[name] = _unconverted(scope, op, schema.fields[name], error)
    groups = [_operands(op, field) for field in schema.inputs]
    inputs = [x for group in groups for x in group]
    if not all(type(x) is Output for x in inputs):
        shares = [
            field.annotation.SHARES_DTYPE
            for field, group in zip(schema.inputs, groups, strict=True)
            for _ in group
        ]
        peers = [x for x, shared in zip(inputs, shares, strict=True) if shared]
        lifted = iter(lift_together(scope, peers, op.OP_NAME))
        inputs = [
            next(lifted) if shared else lift(scope, x, _dtype_if_empty(x), op.OP_NAME)
            for x, shared in zip(inputs, shares, strict=True)
        ]
    arity = tuple(map(len, groups)) if schema.arity_varies else ()
    return spec_of(type(op), attrs, arity), tuple(inputs)


def _unconverted(scope: Scope, op: Op, field: OpField, error: Exception) -> Any:
    """An attribute that its converter refused with `error`, if it has tensors or is a wildcard."""
    given, subject = vars(op)[field.name], field.name
    if isinstance(given, Wildcard):
        return given
    if field.holds_sizes and (tensors := size_tensors.among(given)):
        try:
            sizes = size_tensors.replaced(scope, given, op.OP_NAME)
            return op.schema.converters[field.name](sizes)
        except (TypeError, ValueError) as second:
            error = second
            subject += f", given {' and '.join(f'{label(x)}: {x.type}' for x in tensors[:4])}"
    reason = error.diagnostics[0].headline if isinstance(error, MisuseError) else error
    raise misuse(f"{subject}: {reason}", op.OP_NAME, also=builtins_of(error) + op.RAISES) from None


def lift(
    scope: Scope, value: Operand, beside: DType | None, op_name: str, is_typed: bool = False
) -> Output:
    """Returns `value` as a tensor. A plain value becomes a constant, of dtype `beside` if it fits.

    `is_typed` says that the user chose that dtype, so the literal's unrounded value is not kept.
    """
    if isinstance(value, Output | Op):
        return value.as_output(scope) if isinstance(value, Output) else value.as_output()
    exact = None
    if isinstance(value, Condition):
        spec = spec_of(SizeValue, {"value": value.witness, "dtype": dtypes.bool_})
    elif isinstance(value, Dim):
        dtype = dtypes.real_of(beside) if beside and beside in dtypes.NUMERIC else dtypes.int32
        spec = spec_of(SizeValue, {"value": value, "dtype": dtype})
    else:
        try:
            # 0.0 is left out because the cache would take -0.0 for it.
            cached = type(value) is int or (type(value) is float and value != 0)
            make: Callable[..., Spec] = _scalar_spec if cached else _literal_spec
            spec = make(value, beside)
        except conversion.ConversionError as error:
            reason = f"{conversion.summary(value)} cannot be an operand: {error}"
            raise misuse(reason, op_name, also=builtins_of(error)) from None
        if not is_typed and (cached or conversion.is_untyped(value)):
            exact = untyped.exact_literal(value, infer(spec, ()).results[0].dtype)
    return scope.unnamed.apply(spec, (), None, None, exact).outputs[0]


def lift_together(scope: Scope, operands: Sequence[Operand], op_name: str) -> list[Output]:
    """Makes tensors of operands that should share a dtype: that of any tensors among them."""
    found = [
        (x.as_output() if isinstance(x, Op) else x).dtype
        for x in operands
        if isinstance(x, Output | Op)
    ]
    if not found:
        found = [conversion.own_dtype(x) for x in operands]
        found = [dtype for dtype in found if dtype in dtypes.INEXACT] or found
    common = functools.reduce(lambda a, b: dtypes.promote(a, b) or a, found) if found else None
    return [lift(scope, x, common, op_name) for x in operands]


def _dtype_if_empty(value: Any) -> DType | None:
    """int32 for an empty list, which has no dtype and, as a side input, likely holds indices."""
    return dtypes.int32 if isinstance(value, list | tuple) and not value else None


def _operands(op: Op, field: OpField) -> Sequence[Any]:
    value = vars(op)[field.name]
    if not field.annotation.IS_LIST:
        return () if value is None and field.annotation.IS_OPTIONAL else (value,)
    if not isinstance(value, list | tuple):
        raise misuse(f"{field.name} must be a list of tensors, not {value!r}", op.OP_NAME)
    return value


def _literal_spec(value: Any, beside: DType | None) -> Spec:
    return spec_of(Const, {"value": ArrayAttr.convert(conversion.to_operand(value, beside))})


_scalar_spec = functools.lru_cache(maxsize=1024, typed=True)(_literal_spec)

"""Type inference: runs an op's rules on its operands' types, for building, validation and runs."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import attrs

from graphdsl.errors import GraphError, InternalError, MisuseError, ValidationError
from graphdsl.ir.check import refinement, unknown_rank
from graphdsl.ir.locations import Location, caller, here
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef import constraints
from graphdsl.ir.opdef.builtin import Parameter
from graphdsl.ir.opdef.constraints import Fault, Requirement
from graphdsl.ir.opdef.fields import Wildcard
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Body, Signature, Spec, spec_of
from graphdsl.ir.types.shapes import MAX_RANK, TensorType
from graphdsl.ir.types.sizes import limits, ranges, solver
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    follows_from_sizes,
    symbol,
    symbols_in,
    unnamed,
)
from graphdsl.ir.types.sizes.polynomial import Limits

if TYPE_CHECKING:
    from graphdsl.ir.scope import Scope

_MOST_SIGNATURES = 10_000
_HEAVIEST_SIZE = 1000  # atoms; a longer expression gets a name, and a run finds its value
_MOST_PREMISES = 4 * MAX_RANK  # sizes weighed against each requirement, however wide the op
_MOST_BYTES = 2**63 - 1

_OPERAND = Signature(spec_of(Parameter, {"dtype": None, "shape": None}), ())

_signatures: dict[Hashable, Signature] = {}


def infer(spec: Spec, operands: tuple[TensorType, ...]) -> Signature:
    """Returns the signature of the op `spec` at these operand types, memoised where it can be.

    The signature has the result types and the requirements on sizes. A fault is recorded in it, not
    raised.
    """
    signature = _signatures.get((spec, operands))
    if signature is None:
        signature = instantiate(spec, operands)
        if not spec.shared and Wildcard in map(type, spec.attrs.values()):
            signature.fault = Fault("it has a wildcard for an attribute")
        elif any(map(unknown_rank.is_incomplete, operands)) and not spec.regions:
            unknown_rank.conclude(signature, lambda types: infer(spec, types))
        else:
            _apply_rules(signature)
        signature.unnamed = spec.op_class.NAMES_SIZES or any(_unnamed_sizes(signature))
        if spec.shared:
            if len(_signatures) > _MOST_SIGNATURES:
                _signatures.clear()
            _signatures[spec, operands] = signature
    return signature


def instantiate(spec: Spec, operands: tuple[TensorType, ...]) -> Signature:
    """A new signature whose op has stand-ins for inputs, and on which no rule has run."""
    signature = Signature(spec, operands)
    signature.op = _stand_in(signature)
    return signature


def _stand_in(signature: Signature, scope: Scope | None = None) -> Op:
    """The op as its rules see it. Each input is a parameter that is named after its field."""
    op_class, location = signature.spec.op_class, caller() if scope else Location("")
    scope = scope or _nowhere()
    operands = zip(
        op_class.schema.operand_names(signature.spec.arity), signature.operands, strict=True
    )
    inputs = tuple(
        Operation(name, _OPERAND, (), (type_,), scope, location, position).outputs[0]
        for position, (name, type_) in enumerate(operands)
    )
    return op_class.wrap(
        Operation(op_class.OP_NAME, signature, inputs, signature.results, scope, location, 0)
    )


@functools.cache
def _nowhere() -> Scope:
    from graphdsl.ir.scope import Environment  # which imports this module

    return Environment().scope


def _apply_rules(signature: Signature) -> None:
    """Runs the op's `check`, then `infer` or `expand`, and records the outcome in `signature`."""
    op = signature.op
    needs: list[Requirement] = []
    token = constraints.recorded.set(needs)
    try:
        _check_handles(op, signature.operands)
        op.check()
        if op.defines("infer"):
            types = op.infer()
            results = (types,) if isinstance(types, TensorType) else tuple(types)
            if not all(isinstance(type_, TensorType) for type_ in results):
                raise TypeError(f"infer() must give a TensorType for each output, not {types!r}")
        else:
            body = expansion(signature)
            results = tuple(output.type for output in body.results)
            needs += _inherited(body)
        _check_limits(results)
        _check_handles(op, results)
        signature.requirements = _consistent(needs, signature)
        if not all(type_.is_static for type_ in results) or signature.requirements:
            signature.facts = refinement.facts_from(signature, results)
            results = refinement.own_results(signature, results)
        set_results(signature, results)
    except Fault as fault:
        signature.fault = fault.with_traceback(None)
    except GraphError:
        raise
    except Exception as error:
        raise _broken(signature, error) from error
    finally:
        constraints.recorded.reset(token)


def on_mesh(signature: Signature, mesh: Mesh | None) -> Signature:
    """The signature with what the op needs of a mesh added to its fault and requirements."""
    if mesh is None or signature.fault or not signature.op.defines("check_on"):
        return signature
    stricter, needs = copy.copy(signature), list(signature.requirements)
    token = constraints.recorded.set(needs)
    try:
        signature.op.check_on(mesh)
        stricter.requirements = _consistent(needs, signature)
    except Fault as fault:
        stricter.fault = fault.with_traceback(None)
    finally:
        constraints.recorded.reset(token)
    return stricter


def set_results(signature: Signature, results: tuple[TensorType, ...]) -> None:
    """Sets a signature's result types, and rebuilds its stand-in op to have those outputs."""
    signature.results, old = results, signature.op.op
    new = Operation(old.name, signature, old.inputs, results, old.scope, old.location, 0)
    signature.op = signature.spec.op_class.wrap(new)


def _check_handles(op: Op, types: Sequence[TensorType]) -> None:
    if not op.HOLDS_VARIABLES and any(type_.dtype.referent for type_ in types):
        raise Fault("a variable's handle is not a tensor", hint="read it with ReadVariable")


def expansion(signature: Signature) -> Body:
    """The ops that a composite stands for at these types. Raises Fault if they are not valid."""
    if signature.body:
        return signature.body
    from graphdsl.ir.expansions import Expansion  # it builds ops, whose rules bring us back here

    env = Expansion()
    op = _stand_in(signature, env.scope)
    token = constraints.recorded.set(
        constraints.recorded.get([])
    )  # for when no type rule called us
    try:
        with env.scope:
            built = op.expand(env.scope)
        outputs = [x.as_output() for x in (built if isinstance(built, Sequence) else [built])]
    except Fault:
        raise
    except Exception as error:
        if isinstance(error, ValidationError) and not isinstance(error, MisuseError):
            raise Fault(f"in its expansion, {str(error).splitlines()[0]}") from None
        raise _broken(signature, error) from error
    finally:
        constraints.recorded.reset(token)
    body = Body(op.op.inputs, env.built, tuple(outputs))
    if all(operation.spec.shared for operation in env.built):
        signature.body = body
    return body


def _broken(signature: Signature, error: Exception) -> InternalError:
    """The error for an op whose rule raised something other than a Fault."""
    types = ", ".join(map(str, signature.operands))
    reason = f"the op's definition failed on ({types}) with {type(error).__name__}: {error}"
    return InternalError(here(reason, signature.spec.op_class.OP_NAME))


def _inherited(body: Body) -> Iterator[Requirement]:
    """The requirements of an expansion's ops, which blame only the composite's own operands."""
    parameters = set(body.parameters)
    for operation in body.operations:
        for need in operation.signature.requirements:
            sizes = [(operation.inputs[x.op.position], axis) for x, axis in need.sizes]
            outer = tuple(size for size in sizes if size[0] in parameters)
            yield Requirement(need.condition, need.reason, outer)


def _check_limits(results: Sequence[TensorType]) -> None:
    for type_ in results:
        if (type_.shape.rank or 0) > MAX_RANK:
            raise Fault(f"a tensor has at most {MAX_RANK} axes, not {type_.shape.rank}")
        span = type_.dtype.bits // 8
        for size in type_.shape if type_.shape.rank else ():
            span *= size if isinstance(size, int) and size else 1
        if span > _MOST_BYTES:
            raise Fault(f"{type_} is too large to address")


def _consistent(needs: list[Requirement], signature: Signature) -> tuple[Requirement, ...]:
    """Returns the distinct requirements, or raises Fault if they cannot hold together.

    A requirement on a size that neither the operands nor the attributes have is dropped. A run
    checks it, when the rules see integers.
    """
    if not needs:
        return ()
    distinct: dict[solver.Clause, Requirement] = {}
    known = _given_symbols(signature)
    sizes = list(signature.operand_sizes())[:_MOST_PREMISES]
    for need in needs:
        statable = solver.symbols_of((need.condition.clause,)) <= known
        if statable and not follows_from_sizes(need.condition, sizes):
            for each in _solved(need):
                distinct.setdefault(each.condition.clause, each)
    if 1 < len(distinct) <= MAX_RANK and solver.is_impossible(tuple(distinct)):
        facts = "; ".join(str(need.condition) for need in distinct.values())
        blamed = [axis for need in distinct.values() for axis in need.sizes]
        raise Fault(f"it needs all of these, which no sizes satisfy: {facts}", *blamed)
    return tuple(distinct.values())


def _solved(need: Requirement) -> list[Requirement]:
    """The requirement as bounds on single sizes, if it comes down to those."""
    clause = need.condition.clause
    plain = ranges.solved(clause)
    if plain == (clause,) and not ranges.range_of(clause):
        return [need]
    return [attrs.evolve(need, condition=Condition(each)) for each in plain]


def _given_symbols(signature: Signature) -> set[str]:
    """The names in the op's operands, attributes and regions."""
    spec = signature.spec
    in_attributes = (size.symbols for size in spec.sizes)
    return spec.symbols.union(*in_attributes, *map(symbols_in, signature.operand_sizes()))


def _unnamed_sizes(signature: Signature) -> Iterator[tuple[int, int, Dim]]:
    """Yields the output, axis and size of each result size that is unknown or too long."""
    if all(type_.is_static for type_ in signature.results):
        return
    known = _given_symbols(signature)
    for index, type_ in enumerate(signature.results):
        for axis, size in enumerate(type_.shape if type_.shape.rank else ()):
            if isinstance(size, Dim) and (
                size.poly.weight - len(size.poly.symbols) > _HEAVIEST_SIZE
                or not size.poly.symbols <= known
            ):
                yield index, axis, size


def named_results(signature: Signature, op_name: str | None) -> tuple[TensorType, ...]:
    """The result types, with each size that no rule could give named after its op and axis."""
    shapes = [list(type_.shape) if type_.shape.rank else [] for type_ in signature.results]
    names: dict[Dim, Dim] = {}
    known = _given_symbols(signature)
    for index, axis, size in _unnamed_sizes(signature):
        output = f"{op_name}:{index}" if index else op_name
        name = unnamed() if op_name is None else f"?{output}.{axis}"
        shapes[index][axis] = names.setdefault(size, _renamed(size, name, known))
    return tuple(
        TensorType(type_.dtype, shape) if shape else type_
        for type_, shape in zip(signature.results, shapes, strict=True)
    )


def _renamed(size: Dim, name: str, known: set[str]) -> Dim:
    """A new size for `size`, which keeps what bounds it has in terms of the `known` names."""
    if size.poly.weight > _HEAVIEST_SIZE:
        return symbol(name)
    low, high = limits.ends_without(size.poly, lambda each: each not in known)
    return Dim(limits.symbol(name, Limits(low or limits.ZERO, high)))

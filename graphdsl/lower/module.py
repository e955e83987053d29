"""The one walk that takes operations at given sizes to a StableHLO module."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphdsl.errors import InternalError, InvalidArgumentError, UnimplementedError
from graphdsl.ir import diagnostics, dtypes
from graphdsl.ir.dtypes import Array, DType
from graphdsl.ir.inference import expansion
from graphdsl.ir.leaves import Const
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.probing import is_vague
from graphdsl.ir.rules import Fault
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.signature import Signature
from graphdsl.ir.sites import Site
from graphdsl.ir.specialise import Specialiser
from graphdsl.ir.values import compact
from graphdsl.lower import syntax
from graphdsl.lower.builder import (
    CHECKS_WHEN_EMPTY,
    RULES,
    Builder,
    Target,
    Value,
    parameters,
    returning,
)

_LARGEST_INLINE_CONSTANT = 4096  # bytes; XLA compiles larger ones far faster as arguments


def fits_device(x: Output) -> bool:
    return x.type.dtype in dtypes.NUMBER_OR_BOOL


def runs_on_device(operation: Operation) -> bool:
    """Whether an op can be lowered. Any other runs on the host, by its reference."""
    signature = operation.signature
    op_class = signature.spec.op_class
    if not all(map(fits_device, operation.inputs + operation.outputs)):
        return False
    if op_class in RULES or not op_class.defines("expand"):
        return op_class in RULES
    if op_class.is_builtin() or any(map(is_vague, signature.operands)):
        return True  # none of ours expands into a host op, and a vague one cannot be asked
    try:
        return all(map(runs_on_device, expansion(signature).operations))
    except (Fault, InternalError):  # it may expand at static sizes only
        return True


@dataclass(frozen=True)
class Check:
    """Something that can fail while a program runs."""

    operation: Operation
    signature: Signature
    reason: str
    dtype: DType | None

    def error(self, status: Array) -> InvalidArgumentError:
        reason = (
            self.reason.format(status.astype(self.dtype.dtype)[1]) if self.dtype else self.reason
        )
        return InvalidArgumentError([diagnostics.of_values(self.operation, self.signature, reason)])


@dataclass(frozen=True)
class Module:
    """The text of a module, with what a caller must know of its `main`.

    `main` takes the arguments and then the weights. It gives the results and then, if there are
    checks, the status word, in which the first check has the number 1.
    """

    text: str
    weights: Sequence[Array]
    results: Sequence[TensorType]
    checks: Sequence[Check]


def lower(
    operations: Iterable[Operation],
    specialiser: Specialiser,
    arguments: Sequence[Output],
    results: Sequence[Output],
    target: Target,
) -> Module:
    walk = _Walk(Builder(target))
    b = walk.builder
    checks: list[Check] = []
    given = [Value(f"%arg{i}", specialiser.inputs[x]) for i, x in enumerate(arguments)]
    values = dict(zip(arguments, given, strict=True))
    sites: dict[Site, int] = {}
    for operation in operations:
        operands = [values[x] for x in operation.inputs]
        signature = specialiser.signature(operation, tuple([x.type for x in operands]))
        b.location = f'"{operation.name}"(#site{sites.setdefault(operation.site, len(sites))})'
        try:
            made = walk.apply(signature, operands)
        except (Fault, NotImplementedError) as problem:
            kind = InternalError if isinstance(problem, Fault) else UnimplementedError
            raise kind([diagnostics.of_values(operation, signature, str(problem))]) from None
        for output in operation.outputs:
            values.setdefault(output, made[output.index])  # an output that is fed stays so
        while len(checks) < len(b.failures):
            checks.append(Check(operation, signature, *b.failures[len(checks)]))
    returned = [values[x] for x in results] + ([b.status] if b.status else [])
    weights = list(walk.weights.values())
    types = [x.type for x in returned]
    lines = [
        *(f"#site{i} = {syntax.location(site)}" for site, i in sites.items()),
        "module @graph {",
        f"  func.func public @main({parameters(given + weights)})"
        f" -> ({', '.join(map(syntax.tensor, types))}) {{",
        *b.lines,
        f"    {returning(returned)}",
        "  }",
        "}\n",
    ]
    return Module("\n".join(lines), walk.arrays, types, checks)


class _Walk:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.weights: dict[int, Value] = {}
        self.arrays: list[Array] = []

    def apply(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        op_class, results = signature.spec.op_class, signature.results
        rule = RULES.get(op_class)
        if rule is None:
            return self._expand(signature, operands)
        out = results[0]
        if out.is_empty and op_class not in CHECKS_WHEN_EMPTY:
            return [self.builder.constant((), type_) for type_ in results]
        if op_class is Const and not self.builder.target.standalone:
            array = signature.spec.attrs["value"]
            if compact(array).nbytes > _LARGEST_INLINE_CONSTANT:
                return (self._weight(array, out),)
        if op_class.schema.arity_varies:
            operands = op_class.schema.grouped(operands, signature.spec.arity)
        made = rule(self.builder, signature.op, out, *operands)
        return (made,) if isinstance(made, Value) else made

    def _weight(self, array: Array, type_: TensorType) -> Value:
        if id(array) not in self.weights:
            self.weights[id(array)] = Value(f"%weight{len(self.arrays)}", type_)
            self.arrays.append(array)
        return self.weights[id(array)]

    def _expand(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        op_class = signature.spec.op_class
        if not op_class.defines("expand"):
            raise NotImplementedError(f"it expands into {op_class.OP_NAME}, which runs on the host")
        body = expansion(signature)
        if (types := tuple(x.type for x in body.results)) != signature.results:
            raise Fault(
                f"{op_class.OP_NAME}.infer gives {signature.results}, but expand gives {types}"
            )
        values = dict(zip(body.parameters, operands, strict=True))
        for operation in body.operations:
            made = self.apply(operation.signature, [values[x] for x in operation.inputs])
            values.update(zip(operation.outputs, made, strict=True))
        return [values[x] for x in body.results]

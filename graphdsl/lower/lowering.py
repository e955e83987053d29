"""Lowering, which takes a block of operations, at the sizes of one run, to statements."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.errors import InternalError, InvalidArgumentError, UnimplementedError
from graphdsl.host.kernels import runner
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.locations import Location
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Body, Signature
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block, Bodies, walk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, Truth
from graphdsl.lower import weights
from graphdsl.lower.bounds import highest
from graphdsl.lower.control_flow import ControlFlow
from graphdsl.lower.custom.calls import call_rule
from graphdsl.lower.custom.fragments import Fragment, RuleUse
from graphdsl.lower.effects import Check
from graphdsl.lower.passage import Passage
from graphdsl.lower.registry import (
    CHECKS_WHEN_EMPTY,
    COMPLEX_RULES,
    RULES,
    USER_RULES,
    runs_on_device,
)
from graphdsl.lower.target import Target
from graphdsl.lower.values import COMPUTED, Value


class Lowering(ControlFlow):
    """Walks a block, and calls each primitive's rule. It is the `b` that every rule is given.

    `bodies` has the operations to lower for some regions, in place of their own.
    """

    def __init__(self, target: Target, specialiser: Specialiser, bodies: Bodies) -> None:
        super().__init__(target)
        self.specialiser, self._bodies = specialiser, bodies
        self.locations: dict[Location, int] = {}
        self.weights = weights.Weights()
        self.fragments: list[Fragment] = []
        self.own_arguments: list[Value] = []
        """What `main` takes after the block's parameters."""
        self._depth = 0

    def argument_type(self, x: Output) -> TensorType:
        """The static type at which `main` takes a parameter."""
        return self.specialiser.inputs[x]

    def main(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Writes the body of `main`, and returns its results."""
        return walk(block, arguments, self.visit)

    def visit(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        """Writes the statements of one of the user's operations, and returns its outputs."""
        signature = self.signature(operation, tuple([x.type for x in operands]))
        number = self.locations.setdefault(operation.location, len(self.locations))
        self.loc, self.current = f'"{operation.name}"(#site{number})', (operation, signature)
        try:
            if self._depth and not runs_on_device(operation):
                made: Sequence[Value] = self.by_kernel(operands)
            else:
                made = self._apply(signature, operands)
        except (Fault, NotImplementedError) as problem:
            kind = InternalError if isinstance(problem, Fault) else UnimplementedError
            raise kind([diagnostics.of_values(operation, signature, str(problem))]) from None
        if (
            signature.spec.effects == "writes"
            and operation.writes_variable
            and not operation.spec.regions
        ):
            self.wrote(operands[0])
        return made

    def signature(self, operation: Operation, operands: tuple[TensorType, ...]) -> Signature:
        return self.specialiser.signature(operation, operands)

    def require(self, fact: Truth, reason: str) -> None:
        """Adds a requirement on sizes that the current op's type rule leaves to a run."""
        if not fact:
            raise Fault(reason)

    def by_kernel(self, operands: Sequence[Value]) -> Sequence[Value]:
        """Has the host compute the current op."""
        return self.on_host(runner(*self.current), operands, self.current[1].results)

    def passage(self, types: Sequence[TensorType], most: Size | None = None) -> Passage:
        """How results of these types leave the current op's blocks. `most` is its `max_size`."""
        return Passage()

    def region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Writes out one call of a region, whose results have `types`.

        If it is not valid at this run's sizes, that is a failure only if it comes to run.
        """
        outer, place = self.specialiser, (self.loc, self.current)
        state, written = dict(self.state), len(self.lines)
        self._depth += 1
        try:
            given = dict(zip(region.parameters, (x.type for x in arguments), strict=True))
            self.specialiser = Specialiser(given, outer.sizes, outer.mesh)
            results = walk(self._bodies.get(region, region.live), arguments, self.visit)
            if (found := [x.type for x in results]) != list(types):
                reason = f"{region.name} gives {found} in this run, where {list(types)} is needed"
                raise InvalidArgumentError([diagnostics.of_values(*place[1], reason)])
            return results
        except InvalidArgumentError as error:
            if self.target.standalone:
                raise
            self.state = state
            del self.lines[written:]
            problem = error.diagnostics
            self.fail(self.scalar(True, dtypes.bool_), Check(lambda status: problem))
            return [self.zeros(type_) for type_ in types]
        finally:
            self.specialiser, (self.loc, self.current) = outer, place
            self._depth -= 1

    def call_region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Calls a region as a function, which is written once for each set of sizes."""
        sizes = [self.specialiser.sizes.values.get(name) for name in sorted(region.symbols)]
        return self.function(
            (region, *sizes), region.name, arguments, lambda xs: self.region(region, xs, types)
        )

    def _apply(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        """Calls an op's rule, or else lowers its expansion."""
        op_class, results = signature.spec.op_class, signature.results
        rule = RULES.get(op_class)
        if operands and operands[0].type.dtype.kind == "complex":
            rule = COMPLEX_RULES.get(op_class, rule)
        if rule is None and op_class in USER_RULES:
            return self._by_user_rule(
                RuleUse(USER_RULES[op_class], signature, self.current), operands
            )
        if rule is None:
            return self.expand(signature, operands)
        out = results[0] if results else None
        if out and out.is_empty and op_class not in CHECKS_WHEN_EMPTY:
            return [self.zeros(type_) for type_ in results]
        if not operands and signature.spec.is_a(Const) and not self.target.standalone:
            array = signature.spec.attrs["value"]
            if compact(array).nbytes > self.target.largest_inline:
                return (self._weight(array, results[0]),)
        if self._depth and out:
            moved = math.prod(map(highest, out.shape)) if signature.spec.effects == "none" else 0
            self.cost += highest(signature.op.flops()) + moved
        flat = operands
        if op_class.schema.arity_varies:
            operands = op_class.schema.grouped(operands, signature.spec.arity)
        made = rule(self, signature.op, out, *operands)
        made = (made,) if isinstance(made, Value) else made
        if made and made[0].origins is None and not signature.spec.regions:
            if any(x.type.is_empty for x in flat):  # so the result may be a constant
                return list(map(self.sealed, made))
            made[0].origins = _seen_through(flat)
            made[0].varies |= len(flat) == 1 and flat[0].varies and signature.op.IS_ELEMENTWISE
        return made

    def _by_user_rule(self, use: RuleUse, operands: Sequence[Value]) -> Sequence[Value]:
        signature = use.signature
        if not is_static(signature):
            return self.without_user_rule(use, operands)
        if all(type_.is_empty for type_ in signature.results):
            return [self.zeros(type_) for type_ in signature.results]
        if self._depth:
            moved = sum(math.prod(map(highest, type_.shape)) for type_ in signature.results)
            self.cost += highest(signature.op.flops()) + moved
        made, fragment = call_rule(self, use, operands)
        self.fragments.append(fragment)
        return made

    def without_user_rule(self, use: RuleUse, operands: Sequence[Value]) -> Sequence[Value]:
        """Lowers an op at sizes that are not static, which its user's rule is never given."""
        if use.signature.op.defines("expand"):
            return self.expand(use.signature, operands)
        hint = "hint: give the sizes in dims, or define expand() for the op"
        raise UnimplementedError([use.diagnostic("is for static sizes only", hint)])

    def is_known_finite(self, x: Value) -> bool:
        """Whether `x` is a constant or a weight, with no NaN or infinity."""
        known = self.weights.arrays.get(x, x.literal)
        return known is not None and bool(np.isfinite(compact(known)).all())

    def _weight(self, array: Array, type_: TensorType) -> Value:
        value = self.weights.value(array, type_)
        self.extras[value] = None
        return value

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        y = super().transpose(x, order)
        if x in self.weights.arrays and list(order) == [1, 0]:
            self.weights.transposes[y] = x
        return y

    def product_with_weight(self, x: Value, y: Value, type_: TensorType) -> Value | None:
        is_better = self.target.weights_on_left and weights.is_better_on_the_left(x, y)
        if not is_better or (transposed := self.weights.transposed(y)) is None:
            return None
        self.extras[transposed] = None
        return weights.product_on_the_left(self, x, transposed, type_)

    def expand(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        """Lowers a composite as the ops that it expands into."""
        op_class = signature.spec.op_class
        if not op_class.defines("expand"):
            raise NotImplementedError(f"it expands into {op_class.OP_NAME}, which runs on the host")
        return self._expanded(signature, expansion(signature), operands)

    def _expanded(
        self, signature: Signature, body: Body, operands: Sequence[Value]
    ) -> Sequence[Value]:
        if (types := tuple(x.type for x in body.results)) != signature.results:
            name = signature.spec.op_class.OP_NAME
            raise Fault(f"{name}.infer gives {signature.results}, but expand gives {types}")
        return walk(body, operands, lambda op, given: self._apply(op.signature, given))


def is_static(signature: Signature) -> bool:
    """Whether every size in an op's types and attributes is an integer."""
    types = *signature.operands, *signature.results
    return not signature.spec.symbols and all(type_.is_static for type_ in types)


def _seen_through(operands: Sequence[Value]) -> frozenset[str] | None:
    """The operands' `origins` combined, for a result through which XLA may see to them."""
    found = COMPUTED
    for x in operands:
        if x.type.dtype.kind in ("float", "complex", "opaque"):
            if x.origins is None:
                return None
            found |= x.origins
    return found

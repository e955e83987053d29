"""The one walk that takes operations, at the sizes of a run, to statements."""

import math
from collections.abc import Iterable, Sequence

from graphdsl.errors import InternalError, InvalidArgumentError, UnimplementedError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.locations import Location
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.reference import runner
from graphdsl.ir.regions import Region
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.conversion import compact
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.builder import CHECKS_WHEN_EMPTY, COMPUTED, OPAQUE, RULES, Check, Value
from graphdsl.lower.control_flow import ControlFlow
from graphdsl.lower.registry import runs_on_device
from graphdsl.lower.target import Target
from graphdsl.taps.probes import Watches, tapped


class Lowering(ControlFlow):
    def __init__(self, target: Target, specialiser: Specialiser, watches: Watches) -> None:
        super().__init__(target)
        self.specialiser, self._watches = specialiser, watches
        self.locations: dict[Location, int] = {}
        self.weights: dict[int, tuple[Array, Value]] = {}
        self._depth = 0

    def run(self, operations: Iterable[Operation], values: dict[Output, Value]) -> None:
        """Adds to `values` the outputs of each operation. One that is there already was fed."""
        specialiser, locations = self.specialiser, self.locations
        for operation in operations:
            operands = [values[x] for x in operation.inputs]
            signature = specialiser.signature(operation, tuple([x.type for x in operands]))
            number = locations.setdefault(operation.location, len(locations))
            self.loc = f'"{operation.name}"(#site{number})'
            self.blamed = (operation, signature)
            try:
                if self._depth and not runs_on_device(operation):
                    made: Sequence[Value] = self.by_kernel(operands)
                else:
                    made = self._apply(signature, operands)
            except (Fault, NotImplementedError) as problem:
                kind = InternalError if isinstance(problem, Fault) else UnimplementedError
                raise kind([diagnostics.of_values(operation, signature, str(problem))]) from None
            if signature.op.EFFECTS == "writes" and any(x.dtype.referent for x in operands):
                self.wrote()
            for output in operation.outputs:
                values.setdefault(output, made[output.index])

    def by_kernel(self, operands: Sequence[Value]) -> Sequence[Value]:
        """Has the host compute the current op."""
        return self.on_host(runner(*self.blamed), operands, self.blamed[1].results)

    def region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Writes out one call of a region, whose results have `types`.

        If it is not valid at this run's sizes, that is a failure only if it comes to run.
        """
        values = dict(zip(region.parameters, arguments, strict=True))
        outer, place = self.specialiser, (self.loc, self.blamed)
        state, written = dict(self.state), len(self.lines)
        self._depth += 1
        try:
            self.specialiser = Specialiser(
                {x: value.type for x, value in values.items()}, outer.sizes, outer.mesh
            )
            self.run(tapped(list(region.live.operations), region.parameters, self._watches), values)
            results = [values[x] for x in region.results]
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
            self.specialiser, (self.loc, self.blamed) = outer, place
            self._depth -= 1

    def _apply(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        op_class, results = signature.spec.op_class, signature.results
        rule = RULES.get(op_class)
        if rule is None:
            return self.expand(signature, operands)
        out = results[0] if results else None
        if out and out.is_empty and op_class not in CHECKS_WHEN_EMPTY:
            return [self.zeros(type_) for type_ in results]
        if op_class is Const and not self.target.standalone:
            array = signature.spec.attrs["value"]
            if compact(array).nbytes > self.target.largest_inline:
                return (self._weight(array, results[0]),)
        if self._depth and out:
            moved = math.prod(map(int, out.shape)) if signature.spec.effects == "none" else 0
            self.cost += int(signature.op.flops()) + moved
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

    def _weight(self, array: Array, type_: TensorType) -> Value:
        new = (array, Value(f"%weight{len(self.weights)}", type_, origins=OPAQUE))
        value = self.weights.setdefault(id(array), new)[1]
        self.extras[value] = None
        return value

    def expand(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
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
            made = self._apply(operation.signature, [values[x] for x in operation.inputs])
            values.update(zip(operation.outputs, made, strict=True))
        return [values[x] for x in body.results]


def _seen_through(operands: Sequence[Value]) -> frozenset[str] | None:
    """The origins of a result whose rule gives none. XLA may well find that the op does nothing."""
    found = COMPUTED
    for x in operands:
        if x.type.dtype.kind in ("float", "opaque"):
            if x.origins is None:
                return None
            found |= x.origins
    return found

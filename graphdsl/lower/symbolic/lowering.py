"""SymbolicLowering, which walks a block whose types keep their symbolic sizes."""

import functools
from collections.abc import Callable, Iterable, Sequence

from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.inference import infer, set_results
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import Requirement
from graphdsl.ir.opdef.signature import Body, Signature, map_dims
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block, walk
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.dims import (
    Condition,
    Dim,
    Size,
    Truth,
    follows_from_sizes,
    from_poly,
    name_of,
    substituted,
    symbol,
    symbols_in,
    to_poly,
    unequal,
)
from graphdsl.ir.types.sizes.solver import Constraint
from graphdsl.lower import failures
from graphdsl.lower.bounds import DERIVED
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.symbolic.arithmetic import SizeArithmetic, divisors
from graphdsl.lower.symbolic.forms import DynamicForms
from graphdsl.lower.symbolic.guards import Guard
from graphdsl.lower.symbolic.inputs import Inputs
from graphdsl.lower.symbolic.requirements import need_of
from graphdsl.lower.target import Target
from graphdsl.lower.values import Value

_HEAVIEST_COPIED = 20  # atoms; a longer size keeps a name, so that later ones stay short


class SymbolicLowering(Lowering):
    """Lowers each op at its symbolic types, and collects its requirements as checks."""

    def __init__(self, target: Target, inputs: Inputs) -> None:
        super().__init__(target, Specialiser({}), {})
        self._inputs = inputs
        self._meanings = dict(inputs.fixed)
        """What stands in place of some names: those that are fixed, and those that ops gave."""
        self.definitions: dict[str, Size] = {}
        """The expression for each name that is kept because that is long."""
        axes = (size for type_ in inputs.given.values() for size in type_.shape)
        self._known = {*inputs.solved}.union(*map(symbols_in, axes))
        self._guard: Guard
        self._sizes: SizeArithmetic
        self.forms = DynamicForms(self, lambda: self._sizes)

    def main(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Writes the body of `main`, after the arithmetic on sizes that it turns out to need."""
        places = {
            name: (x, axis)
            for x in reversed(arguments)
            for axis, size in enumerate(x.shape)
            if (name := name_of(size))
        }

        def measured(name: str) -> Value:
            if name not in places:
                return actual.scalar(self._inputs.solved[name])
            (x, axis), type_ = places[name], TensorType(dtypes.int32, ())
            size = self.call("get_dimension_size", [x], type_, f"dim = {axis}")
            return self.convert(size, dtypes.int64)

        actual = SizeArithmetic(self, measured, self.definitions)
        guard = Guard(self, actual, self.definitions, None)
        guard.entry_needs = self._inputs.needs
        guard.needs = {need.clause: need for need in self._inputs.premises}
        self._sizes = actual
        made = self._guarded(
            guard,
            arguments,
            self._inputs.types,
            lambda given: walk(block, given, self.visit),
            self.target.asserts_sizes,
        )
        self.loc = "unknown"
        results = failures.results(self, made)
        self.lines[:0] = actual.lines
        return results

    def _guarded(
        self,
        guard: Guard,
        arguments: Sequence[Value],
        types: Sequence[TensorType],
        build: Callable[[list[Value]], list[Value]],
        is_asserted: bool = False,
    ) -> list[Value]:
        def inside(given: list[Value]) -> list[Value]:
            outer, self._sizes, self._guard = self._sizes, guard.inside, guard
            results = build(given)
            self._sizes, self._guard = outer, guard.around or guard
            return results

        return guard.write(arguments, types, inside, is_asserted)

    def signature(self, operation: Operation, operands: tuple[TensorType, ...]) -> Signature:
        declared = operation.signature
        spec = declared.spec
        try:
            if spec.symbols:
                spec = spec.with_sizes(functools.partial(self._needed, operation))
            is_same = spec is declared.spec and operands == declared.operands and not spec.regions
            signature = declared if is_same else infer(spec, operands)
            if spec.regions and not signature.fault:
                set_results(signature, tuple(map(self._translated, signature.results)))
        except ZeroDivisionError:
            reason = "a size here divides by zero"
            raise InvalidArgumentError(
                [diagnostics.of_values(operation, declared, reason)]
            ) from None
        if signature.fault:
            raise InvalidArgumentError([diagnostics.of_fault(operation, signature)])
        return signature

    def _size(self, size: Size) -> Size:
        """A size of the graph's, in the terms of this module."""
        if isinstance(size, Dim) and self._inputs.unsolved:
            size = self._inputs.unsolved.get(size, size)
        return substituted(size, self._meanings)

    def _translated(self, type_: TensorType) -> TensorType:
        return type_ if type_.is_static else TensorType(type_.dtype, map(self._size, type_.shape))

    def _needed(self, operation: Operation, size: Size) -> Size:
        found = self._size(size)
        if not symbols_in(found) <= self._known:
            raise _undetermined(operation, symbols_in(found) - self._known)
        return found

    def visit(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        made = self._as_declared(operation.outputs, super().visit(operation, operands))
        signature = self.current[1]
        self._note(operation, signature.requirements, may_skip=False)
        # A fixed size can pass for something else, as -1 does in a reshape.
        self._note(operation, operation.signature.requirements, may_skip=True)
        self._note(operation, borrowed_requirements(operation), may_skip=True)
        if signature.spec.regions:  # its results have these sizes even if no region runs
            given = [size for x in operands for size in x.shape]
            for size in (size for x in made for size in x.shape):
                if not follows_from_sizes(size >= 0, given):
                    self.require(size >= 0, "a size of a result cannot be negative")
        return made

    def _apply(self, signature: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        sizes = [size for type_ in signature.results for size in type_.shape]
        if signature.spec.symbols:
            map_dims(tuple(signature.spec.attrs.values()), sizes.append)
        self._note(self.current[0], signature.requirements, may_skip=True)
        for size in sizes:
            if isinstance(size, Dim) and size.poly.symbols <= self._known:
                for divisor in divisors(size.poly):
                    self.require(unequal(from_poly(divisor), 0), f"the size {size} divides by it")
        return super()._apply(signature, operands)

    def _expanded(
        self, signature: Signature, body: Body, operands: Sequence[Value]
    ) -> Sequence[Value]:
        def step(operation: Operation, given: list[Value]) -> Sequence[Value]:
            types = tuple(x.type for x in given)
            inner = self.signature(operation, types)
            return self._as_declared(operation.outputs, self._apply(inner, given))

        return walk(body, self._as_declared(body.parameters, operands), step)

    def _as_declared(self, outputs: Sequence[Output], values: Sequence[Value]) -> list[Value]:
        """The values with the outputs' own types. A name that is new there gets its value."""
        return [self._declared(x, value) for x, value in zip(outputs, values, strict=False)]

    def _declared(self, x: Output, value: Value) -> Value:
        if not x.rank or (x.type.is_static and x.type is value.type):
            return value
        return self.conform(value, list(map(self._settled, x.shape, value.shape)))

    def _settled(self, declared: Size, actual: Size) -> Size:
        size = self._size(declared)
        if symbols_in(size) <= self._known:
            return size
        if name := name_of(size):
            if to_poly(actual).weight > _HEAVIEST_COPIED:
                actual = self._shortened(name, actual)
            self._meanings[name] = actual
        return actual

    def _shortened(self, name: str, size: Size) -> Size:
        short = f"{name}{DERIVED}{len(self.definitions)}"
        self.definitions[short] = size
        self._known.add(short)
        return symbol(short)

    def _is_required(self, clause: solver.Clause) -> bool:
        return clause in self._guard.needs

    def require(self, fact: Truth, reason: str) -> None:
        self._require(self.current[0], fact, reason)

    def _require(self, operation: Operation, fact: Truth, reason: str) -> None:
        for need in need_of(fact, operation, reason):
            self._guard.add(need)

    def _note(self, operation: Operation, needs: Iterable[Requirement], may_skip: bool) -> None:
        """Adds requirements. With `may_skip`, those on names that have no value are left out."""
        for need in needs:
            if self._is_required(need.condition.clause):
                continue
            fact = self._restated(need.condition)
            names = (
                solver.symbols_of((fact.clause,)) if isinstance(fact, Condition) else frozenset()
            )
            if names <= self._known:
                self._require(operation, fact, need.reason)
            elif not may_skip:
                raise _undetermined(operation, names - self._known)

    def _restated(self, condition: Condition) -> Truth:
        """A condition of the graph's, in the terms of this module."""
        if self._meanings.keys().isdisjoint(solver.symbols_of((condition.clause,))):
            return condition
        clause = []
        for poly, relation in condition.clause:
            try:
                clause.append(Constraint(to_poly(substituted(Dim(poly), self._meanings)), relation))
            except ZeroDivisionError:
                continue
        if solver.is_impossible(tuple((each.negated(),) for each in clause)):
            return True
        is_possible = bool(clause) and not solver.is_impossible((tuple(clause),))
        return is_possible and Condition(tuple(clause), functools.partial(str, condition))

    def region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Writes a region that may not run, and whose requirements count only if it does."""
        guard = Guard(self, self._sizes, self.definitions, self._guard)
        sizes = (size >= 0 for x in arguments for size in x.shape)
        guard.facts = [fact.clause for fact in sizes if isinstance(fact, Condition)]
        build = functools.partial(self.call_region, region, types=types)
        return self._as_typed(
            types, self._guarded(guard, arguments, [x.type for x in arguments], build)
        )

    def call_region(
        self, region: Region, arguments: Sequence[Value], types: Sequence[TensorType]
    ) -> list[Value]:
        """Writes a region in place, since refinement gives a function only one set of shapes."""
        place, meanings = (self.loc, self.current), dict(self._meanings)
        results = walk(region.live, self._as_declared(region.parameters, arguments), self.visit)
        (self.loc, self.current), self._meanings = place, meanings
        return self._as_typed(types, results)

    def _as_typed(self, types: Sequence[TensorType], results: Sequence[Value]) -> list[Value]:
        """A region's results with the types that its op gives them, where those have values."""
        return [
            self.conform(y, [n if symbols_in(n) <= self._known else own for n, own in sizes])
            for y, type_ in zip(results, types, strict=True)
            for sizes in [zip(type_.shape, y.shape, strict=True)]
        ]


def _undetermined(operation: Operation, names: Iterable[str]) -> UnimplementedError:
    name = min(names)
    reason = f"it needs the size {name}, which the module cannot work out from its inputs' shapes"
    hint = f"hint: give {name} in dims, or list an input that has {name} as the size of an axis"
    return UnimplementedError([operation.location.diagnostic(operation.name, reason, [hint])])

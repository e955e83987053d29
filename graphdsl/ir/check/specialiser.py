"""Specialises a graph to the sizes of one run, which gives each op a signature on integers."""

import itertools
from collections.abc import Mapping, Sequence

from graphdsl.errors import Builtins, InvalidArgumentError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.inference import infer, on_mesh, set_results
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.locations import run_location
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.constraints import Requirement
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.regions import Region
from graphdsl.ir.traversal import Block, declared_symbols, needed, size_sources, walk
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes import limits, solver
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import Dim, Size, evaluate, symbols_in, unknown_size
from graphdsl.ir.types.sizes.notation import clause_text
from graphdsl.ir.types.sizes.solver import Clause


def bad_feed(
    output: Output, reason: str, *notes: str, also: Builtins = (ValueError,)
) -> InvalidArgumentError:
    """The error for a feed that does not fit `output`."""
    text = f"the feed for {output.type} {reason}"
    diagnostic = output.op.location.diagnostic(
        output.op.name, text, [*notes, *run_location()], also
    )
    return InvalidArgumentError([diagnostic])


def _bad_size(operation: Operation, signature: Signature, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError([diagnostics.of_values(operation, signature, reason)])


def _is_plain(size: Dim | int) -> bool:
    """Whether a size is an integer or a multiple of one name."""
    return isinstance(size, int) or (size.poly.weight == 1 and not size.poly.offset)


class Specialiser:
    """Binds the named sizes from the shapes of a run's inputs, then types each op at those sizes.

    `known` has sizes that are already bound. Inputs that contradict their declared shapes, or each
    other, are an InvalidArgumentError.
    """

    def __init__(
        self,
        inputs: Mapping[Output, TensorType],
        known: Bindings | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.mesh = mesh
        envs = {x.op.env for x in inputs}
        local = (name for env in envs if isinstance(env, Region) for name in env.own_size_names)
        self.inputs, self.sizes = inputs, known.without(local) if known else Bindings({})
        axes = []
        for x, type_ in self.inputs.items():
            if x.rank not in (None, len(type_.shape)):
                raise bad_feed(x, f"has shape {type_.shape}, with another number of axes")
            axes += [(x, axis) for axis in range(x.rank or 0)]
        # Plain sizes go first, so that an error blames the axis that was derived from them.
        axes.sort(key=lambda each: not _is_plain(each[0].shape[each[1]]))
        for count, (x, axis) in enumerate(axes):
            if not self.sizes.bind(x.shape[axis], int(self.inputs[x].shape[axis])):
                raise self._misfit(x, axis, axes[:count])
        for facts, x in {x.op.facts: x for x in inputs}.items():
            if not all(map(self.sizes.assume, facts.clauses)):
                raise self._unassumed(x)
        for x, type_ in self.inputs.items() if mesh else ():
            if x.op.op_class.IS_SHARDED and not x.dtype.referent:
                self.signature(x.op, (type_,))  # a fed result is still split as its op says

    def _misfit(
        self, x: Output, axis: int, earlier: Sequence[tuple[Output, int]]
    ) -> InvalidArgumentError:
        declared, shape = x.shape[axis], self.inputs[x].shape
        notes: dict[Dim | int, str] = {}
        for other, position in earlier:
            if symbols_in(size := other.shape[position]) & symbols_in(declared):
                fed = self.inputs[other].shape
                source = f"{label(other)!r}, {other.type} at {other.op.location}"
                notes.setdefault(size, f"{size} is {fed[position]} in the feed {fed} for {source}")
        reason = f"has shape {shape}: axis {axis} is {shape[axis]}, "
        if isinstance(declared, int):
            return bad_feed(x, f"{reason}not {declared}")
        if broken := self.sizes.broken:
            reason += f"but the bounds of its sizes require {self._with_values(broken)}"
            return bad_feed(x, reason, *notes.values())
        return bad_feed(x, f"{reason}which {declared} cannot be", *notes.values())

    def _unassumed(self, x: Output) -> InvalidArgumentError:
        """The error for an inner tensor that is fed at sizes at which it could not be computed."""
        broken, names = self.sizes.broken, solver.symbols_of((self.sizes.broken,))
        askers = (
            f"{op.name} requires {need.condition}, at {op.location}"
            for op in needed([x], ())
            for need in op.signature.requirements
            if solver.symbols_of((need.condition.clause,)) & names
        )
        reason = f"has shape {self.inputs[x].shape}, but what reads it counts on"
        return bad_feed(x, f"{reason} {self._with_values(broken)}", *itertools.islice(askers, 4))

    def _with_values(self, clause: Clause) -> str:
        values, names = self.sizes.values, sorted(solver.symbols_of((clause,)))
        known = ", ".join(f"{name} = {values[name]}" for name in names if name in values)
        return f"{clause_text(clause)}{known and f', and in this run {known}'}"

    def signature(self, operation: Operation, operands: tuple[TensorType, ...]) -> Signature:
        """The op's signature at static operand types. Raises if the op is not valid there."""
        declared = operation.signature
        spec = declared.spec
        if operation.scope.env.attrs_as_written:
            self._check(borrowed_requirements(operation), operation, declared)
        if spec.symbols:
            spec = spec.with_sizes(lambda size: self._value(size, operation))
        elif operands == declared.operands and not declared.unnamed:
            return declared
        if spec.regions:
            self._check(declared.requirements, operation, declared)
        signature = on_mesh(infer(spec, operands), self.mesh)
        if signature.fault:
            found = diagnostics.of_fault(
                operation, signature, diagnostics.Tracer(self.inputs), self.sizes.values
            )
            raise InvalidArgumentError([found])
        if declared.requirements or signature.requirements:
            # Later types count on these, and the rule may have let an integer pass for something
            # else, as it does a size of -1 in a reshape.
            self._check([*declared.requirements, *signature.requirements], operation, signature)
        if spec.regions:  # they stay symbolic until they are entered, and so does what they give
            set_results(
                signature, tuple(self._given_by_region(t, operation) for t in signature.results)
            )
        if declared.unnamed:
            self._learn(operation, signature)
        return signature

    def check(self, block: Block) -> None:
        """Raises if an op is invalid, among those whose operands' shapes need no data to decide."""
        known = set(self.inputs)

        def visit(operation: Operation, types: list[TensorType]) -> Sequence[TensorType]:
            if not known.issuperset((*operation.inputs, *size_sources(operation))):
                return operation.result_types
            results = self.signature(operation, tuple(types)).results
            known.update(x for x in operation.outputs if results[x.index].is_static)
            return results

        walk(block, map(self.inputs.__getitem__, block.parameters), visit)

    def _check(
        self, needs: Sequence[Requirement], operation: Operation, signature: Signature
    ) -> None:
        for need in needs:
            if self.sizes.rules_out(need.condition):
                reason = f"it requires {need.condition}, which is false in this run"
                reason = f"{need.reason}; {reason}" if signature.spec.regions else reason
                raise _bad_size(operation, signature, reason)

    def _given_by_region(self, type_: TensorType, operation: Operation) -> TensorType:
        """A result type of an op with regions, with the sizes from outside them evaluated."""
        if type_.is_static or type_.shape.rank is None:
            return type_
        outer = operation.spec.symbols

        def evaluated(size: Size) -> Size:
            if isinstance(size, int) or size.poly.symbols <= outer:
                return size if isinstance(size, int) else self._value(size, operation)
            ends = limits.ends_without(size.poly, lambda name: name not in self.sizes.values)
            low, high = (end and evaluate(Dim(end), self.sizes.values) for end in ends)
            return low if low is not None and low == high else unknown_size(low or 0, high)

        shape = list(map(evaluated, type_.shape))
        if any(isinstance(size, int) and size < 0 for size in shape):
            reason = f"its result {type_} has a negative size in this run"
            raise _bad_size(operation, operation.signature, reason)
        return TensorType(type_.dtype, shape)

    def _learn(self, operation: Operation, signature: Signature) -> None:
        """Binds the sizes that are named after this op to the values in its results' types."""
        for x, type_ in zip(operation.outputs, signature.results, strict=True):
            if x.rank and type_.is_static and x not in self.inputs:
                pairs = zip(x.shape, map(int, type_.shape), strict=True)
                if not all(self.sizes.bind(size, actual) for size, actual in pairs):
                    reason = (
                        f"it gives {type_}, but the feeds make its shape {x.shape} something else"
                    )
                    raise _bad_size(operation, signature, reason)

    def _value(self, size: Dim, operation: Operation) -> int:
        """The value of a size in this run. Raises if the feeds do not determine it."""
        try:
            value = self.sizes.resolve(size)
        except ZeroDivisionError:
            reason = f"the size {size} divides by zero in this run"
            raise _bad_size(operation, operation.signature, reason) from None
        if value is not None and not self.sizes.assume_limits(size.poly):
            reason = f"the bounds of its sizes require {self._with_values(self.sizes.broken)}"
            raise _bad_size(operation, operation.signature, reason)
        if value is not None:
            return value
        names = size.poly.symbols - self.sizes.values.keys()
        notes = [diagnostics.typed_call(operation, operation.signature)]
        notes += [
            f"the feed for {label(x)!r} says only that {x.shape} is {type_.shape}"
            for x, type_ in self.inputs.items()
            if names & declared_symbols([x])
        ]
        feed_it = f"feed a tensor that has {min(names)} as the size of an axis"
        notes.append(f"hint: {suggestion(min(names), self.sizes.values) or feed_it}")
        reason = f"it needs the size {size}, which the feeds do not determine"
        raise InvalidArgumentError([operation.location.diagnostic(operation.name, reason, notes)])

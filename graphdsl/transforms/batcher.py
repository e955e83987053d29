"""Batcher, which copies the ops for one example as ops for a whole batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from graphdsl.array.casts import astype
from graphdsl.array.reductions import sum as sum_of
from graphdsl.autodiff import reverse
from graphdsl.autodiff.cotangents import Cotangents, is_differentiable, total
from graphdsl.control.custom_gradient import with_gradient
from graphdsl.control.scan import scan
from graphdsl.control.tracing import Trace, like
from graphdsl.dependencies import after
from graphdsl.errors import InternalError, UnimplementedError, ValidationError
from graphdsl.ir.check import diagnostics, validation
from graphdsl.ir.check.inference import infer
from graphdsl.ir.locations import Location, attributed_to
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.scope import current_scope
from graphdsl.ir.traversal import Block, nested
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, equal, name_of
from graphdsl.passes.copies import Copier
from graphdsl.passes.expansion import body_of
from graphdsl.random import keys
from graphdsl.transforms.operands import Operands, Value, alike, chosen

RegionRule: TypeAlias = Callable[["Batcher", Any, Sequence[Value]], Sequence[Value]]
"""The rule of a control-flow op: `(batcher, op, operands)` gives its results."""

REGION_RULES: dict[type[Op], RegionRule] = {}

_MOST_ORDER = 2  # a vjp may use its own op, so past this depth such an op is mapped by a loop


def refusal(operation: Operation, reason: str, hint: str = "") -> UnimplementedError:
    notes = [diagnostics.typed_call(operation, operation.signature)]
    notes += [f"hint: {hint}"] if hint else []
    problem = operation.location.diagnostic(operation.name, f"vmap cannot take it: {reason}", notes)
    return UnimplementedError([problem])


def _fit(values: Sequence[Value], types: Sequence[TensorType], count: Size) -> bool:
    """Whether a rule's results can be those of `count` examples of `types`."""
    return len(values) == len(types) and all(
        v.tensor.dtype is type_.dtype
        and v.tensor.rank == len(type_.shape) + 1
        and all(
            equal(a, b) is not False
            for a, b in zip(v.tensor.shape, [count, *type_.shape], strict=True)
        )
        for v, type_ in zip(values, types, strict=True)
    )


class Batcher(Copier):
    """Builds in the current scope. An op that no example's own value reaches is copied as it is."""

    def __init__(
        self,
        count: Size,
        blamed: Operation | None = None,
        runs: Output | None = None,
        order: int = 0,
    ) -> None:
        super().__init__(current_scope(), fresh_names=True)
        self.count, self.blamed = count, blamed
        """The number of examples, and the user's op if this is its expansion."""
        self._runs = runs
        """Inside a branch or a loop, which examples really take it."""
        self._order = order
        """How many composites' own vjps lie around these ops."""
        self._mapped: set[Output] = set()

    def block(
        self,
        body: Block,
        arguments: Iterable[Value],
        blamed: Operation | None = None,
        runs: Output | None = None,
    ) -> list[Value]:
        """The results of a region or an expansion for the whole batch, in the current scope."""
        if self._runs is not None:
            runs = self._runs if runs is None else runs & self._runs
        inner = Batcher(self.count, self.blamed or blamed, runs, self._order)
        inner.sizes = dict(self.sizes)
        for x, value in zip(body.parameters, arguments, strict=True):
            inner.give(x.op, [value])
        given = {x.op for x in body.parameters}
        inner.copy_all([op for op in body.operations if op not in given])
        return list(map(inner.value_of, body.results))

    def value_of(self, old: Output) -> Value:
        return Value(self.values[old], old in self._mapped)

    def stacked(self, value: Value) -> Output:
        return value.stacked(self.count)

    def give(self, old: Operation, values: Sequence[Value]) -> None:
        self.operations[old] = [v.tensor.op for v in values if v.tensor.op.env is self.scope.env]
        for x, value in zip(old.outputs, values, strict=True):
            self.values[x] = value.tensor
            if value.is_mapped:
                self._mapped.add(x)
            if old.signature.unnamed and x.rank and x.rank == value.type.shape.rank:
                for size, now in zip(x.shape, value.type.shape, strict=True):
                    if (name := name_of(size)) and old.env.source_of(name) is x:
                        self.sizes[name] = now

    def location(self, old: Operation) -> Location:
        return (self.blamed or old).location

    def visit(self, old: Operation) -> None:
        blamed = self.blamed or old
        if old.spec.effects == "writes":
            raise refusal(
                blamed, "it has an effect, which each example would repeat", "use gd.scan"
            )
        if self._mapped.isdisjoint(old.inputs):
            self.copy(old)
            return
        if any(x.rank is None for x in (*old.inputs, *old.outputs)):
            raise refusal(blamed, "it needs the ranks", "give them with gd.ensure_shape")
        earlier = [new for each in old.control_inputs for new in self.operations[each]]
        scope = self.scope.with_metadata(**old.metadata) if old.scope.metadata else self.scope
        scope = scope.with_control_dependencies([*scope.control_dependencies, *earlier])
        with attributed_to(blamed.location), scope, reverse.scope_named_after(old):
            self.give(old, self._batched(old, list(map(self.value_of, old.inputs))))

    def _batched(self, old: Operation, operands: Sequence[Value]) -> Sequence[Value]:
        op_class, blamed = old.op_class, self.blamed or old
        if op_class in REGION_RULES:
            return REGION_RULES[op_class](self, op_class.wrap(old), operands)
        signature = infer(self.spec(old), tuple(each.type for each in operands))
        if signature.fault:
            raise refusal(blamed, signature.fault.reason)
        if signature.unnamed and not op_class.NAMES_SIZES:
            reason = "its data decides a size, which would differ from example to example"
            raise refusal(blamed, reason, "keep the size, and mask with gd.where")
        made = Operands(self.count, signature, operands).by_rule()
        is_pure = signature.spec.effects == "none"  # a debug op's expansion would not publish
        if made is NotImplemented and is_pure and (body := body_of(signature)):
            if not op_class.defines("vjp") or not any(
                is_differentiable(v.tensor) for v in operands
            ):
                return self.block(body, operands, old)
            if self._order < _MOST_ORDER:
                made = self._with_its_vjp(old, signature, body, operands)
        if made is NotImplemented:
            made = self.by_loop(
                operands, lambda xs: current_scope().apply(signature.spec, xs).outputs
            )
        made = made if isinstance(made, list | tuple) else [made]
        found = [Value(y.as_output(), True) for y in made if isinstance(y, Output | Op)]
        if len(found) != len(made) or not _fit(found, signature.results, self.count):
            types = ", ".join(str(getattr(y, "type", y)) for y in made)
            wanted = f"{self.count} examples of {list(signature.results)}"
            reason = f"its vmap rule gives {types}, for {wanted}"
            raise InternalError([blamed.location.diagnostic(blamed.name, reason)])
        return found

    def by_loop(
        self, operands: Sequence[Value], compute: Callable[[tuple[Output, ...]], Sequence[Output]]
    ) -> Sequence[Output]:
        def step(_: None, rows: Sequence[Output]) -> tuple[None, Sequence[Output]]:
            each = iter(rows)
            return None, compute(tuple(next(each) if v.is_mapped else v.tensor for v in operands))

        return list(scan(step, None, [v.tensor for v in operands if v.is_mapped])[1])

    def _with_its_vjp(
        self, old: Operation, signature: Signature, body: Block, operands: Sequence[Value]
    ) -> Sequence[Output]:
        """A composite's expansion, with the gradient that the composite states for itself."""

        def backward(xs: Sequence[Output], dys: Sequence[Output]) -> list[Output]:
            operation = current_scope().apply(signature.spec, tuple(xs))
            given: list[Cotangents] = [[dy] if is_differentiable(dy) else [] for dy in dys]
            wanted = list(map(is_differentiable, xs))
            found = reverse.pull_back(operation, given, wanted, self.blamed or old)
            pairs = zip(found, xs, wanted, strict=True)
            return [astype(total(terms, x), x.dtype) if want else x for terms, x, want in pairs]

        def both(xs: Sequence[Output]) -> tuple[list[Output], Callable[..., Any]]:
            given = alike(xs, operands)

            def grad(*dys: Output) -> list[Output | None]:
                deeper = Batcher(self.count, self.blamed or old, self._runs, self._order + 1)
                count = len(xs)
                found = deeper.function(
                    lambda inner: backward(inner[:count], inner[count:]),
                    [*given, *(Value(dy, True) for dy in dys)],
                )
                return self.gradients(found, given)

            return list(map(self.stacked, self.block(body, given, old))), grad

        return list(with_gradient(current_scope(), [v.tensor for v in operands], both))

    def gradients(self, found: Sequence[Value], xs: Sequence[Value]) -> list[Output | None]:
        """Each example's gradients, added up for whatever the examples share."""

        def gradient(each: Output, x: Value) -> Output:
            real = each if self._runs is None else chosen(self._runs, each, 0)
            return real if x.is_mapped else sum_of(real, axis=0)

        pairs = zip(map(self.stacked, found), xs, strict=True)
        return [gradient(each, x) if is_differentiable(x.tensor) else None for each, x in pairs]

    def function(
        self, function: Callable[[Sequence[Output]], Any], arguments: Sequence[Value]
    ) -> Any:
        """Traces `function` on one example, and returns its results for the batch, nested alike."""
        scope = current_scope()
        types = [("x", each.type) for each in arguments]
        trace = Trace.start(scope, scope.claim("example"), types)
        try:
            results = trace.tensors(trace.call(function, trace.parameters))
            trace.close(results)
            if (region := trace.region).is_faulty:
                raise ValidationError(validation.faults(list(nested(region.operations))))
            # Each example draws its own numbers.
            key = (
                [] if region.random_key is None else [Value(keys.split(scope, [self.count]), True)]
            )
            outer = [Value(x, False) for x in region.captured]
        finally:
            trace.region.is_open = False
        with after(scope, region.after):
            found = self.block(region.live, [*arguments, *key, *outer])
        return like(trace.returned, found)

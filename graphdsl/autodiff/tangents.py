"""`jvp`: finds the ops between `xs` and `ys`, and adds their forward derivatives to the graph."""

from collections.abc import Sequence

from graphdsl.array.casts import astype
from graphdsl.array.promotion import widened
from graphdsl.array.sizes import ensure_shape
from graphdsl.autodiff import (
    forward,
    forward_regions,  # noqa: F401  (importing it registers the region rules)
)
from graphdsl.autodiff.cotangents import Cotangents, filled, value_dtype
from graphdsl.autodiff.gradients import ancestors, begun, finished, float_tensor, inputs_of
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Operand, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.operands import lift
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.sizes.dims import equal


def jvp(
    ys: SupportsOutput | Sequence[SupportsOutput],
    xs: Sequence[SupportsOutput],
    tangents: Sequence[Operand],
) -> list[Output]:
    """A list with the derivative of each of `ys`, as `xs` move in the direction `tangents`.

    `ys` is a float tensor or a list of them, and `xs` is a list of float tensors or variables. Each
    tangent has the shape and dtype of its `x`, and each result those of its `y`. It costs about as
    much as computing `ys`, and keeps no inner values. The rules are those of `gradients`.

    >>> with gd.Graph() as graph:
    ...     x = gd.constant(2.0)
    ...     (slope,) = gd.jvp(gd.stack([x**2, x**3]), [x], [1.0])
    >>> gd.Session(graph, "numpy").run(slope)
    array([ 4., 12.], dtype=float32)
    """
    if not (isinstance(xs, list | tuple) and isinstance(tangents, list | tuple)):
        raise misuse("xs and tangents are lists", "jvp", "for one of each, write [x], [tangent]")
    if len(xs) != len(tangents):
        raise misuse(f"there are {len(xs)} xs, but {len(tangents)} tangents", "jvp")
    ys = ys if isinstance(ys, Sequence) else [ys]
    outer = scope_for([*ys, *xs])
    ends = [float_tensor(y, outer, "each of ys", "jvp") for y in ys]
    sources = [float_tensor(x, outer, "each of xs", "jvp") for x in xs]
    operations, scope = ancestors(*ends), outer.with_sub_scope("jvp")
    given = [_tangent(scope, *pair) for pair in zip(sources, tangents, strict=True)]
    draft, _ = begun(scope, operations, sources)
    useful, found = forward.upstream(ends, inputs_of), dict[Output, Output]()
    with draft.scope:
        for x, tangent in zip(sources, map(widened, given), strict=True):
            found[x] = found[x] + tangent if x in found else tangent
        for operation in operations:
            if operation.inputs and not operation.is_a(ImplicitInput):
                forward.step(operation, operation, operation, found, useful)
            for x in () if operation.inputs else filter(found.__contains__, inputs_of(operation)):
                y = operation.outputs[0]
                found[y] = found[y] + found[x] if y in found else found[x]
        results: list[Cotangents] = [
            [astype(found[y] if y in found else filled(y, 0), value_dtype(y))] for y in ends
        ]
    made = finished(draft, scope, operations, results, ends)
    return [term for (term,) in made if isinstance(term, Output)]


def _tangent(scope: Scope, x: Output, given: Operand) -> Output:
    tangent = lift(scope, given, value_dtype(x), "jvp")
    sizes = zip(tangent.shape, x.shape, strict=False) if x.rank and tangent.rank else ()
    fits = None in (x.rank, tangent.rank) or x.rank == tangent.rank
    if tangent.dtype is not value_dtype(x) or not fits or any(equal(*p) is False for p in sizes):
        wanted = f"{value_dtype(x)}{x.shape}"
        raise validation_error(
            f"the tangent of {x.name} must be {wanted}, not {tangent.type}", "jvp"
        )
    with scope:
        return (
            tangent
            if x.rank is None or tangent.shape == x.shape
            else ensure_shape(tangent, x.shape)
        )

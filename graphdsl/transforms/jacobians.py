"""`jacobian`, the derivative of each element by each element."""

from graphdsl.array.grids import eye
from graphdsl.array.reshapes import reshape
from graphdsl.autodiff.cotangents import value_dtype
from graphdsl.autodiff.gradients import ancestors, float_tensor, gradients
from graphdsl.autodiff.tangents import jvp
from graphdsl.control.custom_gradient import CustomGradient
from graphdsl.ir.locations import validation_error
from graphdsl.ir.nodes import Output, SupportsOutput
from graphdsl.ir.scope import scope_for
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.sizes.dims import product
from graphdsl.transforms.mapping import vmap

_NAME = "jacobian"


def jacobian(y: SupportsOutput, x: SupportsOutput) -> Output:
    """The derivative of each element of `y` by each element of `x`, shaped `[*y.shape, *x.shape]`.

    `x` is a float tensor or a variable. The result has its dtype, unless `y` is complex, for which
    `x` must be real. It is `gradients` under `vmap`, once for each element of `y`, or `jvp` for
    each element of `x` if those are known to be fewer. The Jacobian of a gradient is a Hessian.

    >>> with gd.Graph() as graph:
    ...     x = gd.constant([1.0, 2.0])
    ...     hessian = gd.jacobian(gd.gradients(x[0] ** 2 * x[1], [x])[0], x)
    >>> gd.Session(graph, "numpy").run(hessian)
    array([[4., 2.], [2., 0.]], dtype=float32)
    """
    outer = scope_for([y, x])
    end, source = float_tensor(y, outer, "y", _NAME), float_tensor(x, outer, "x", _NAME)
    if end.rank is None or source.rank is None:
        raise validation_error("it needs the ranks", _NAME, "give them with gd.ensure_shape")
    is_complex = [value_dtype(each).kind == "complex" for each in (end, source)]
    if all(is_complex):
        hint = "take it of gd.real(y) and of gd.imag(y)"
        raise validation_error("x and y cannot both be complex", _NAME, hint)
    rows, columns = product(*end.shape), product(*source.shape)
    with outer.with_sub_scope(_NAME):
        if is_complex[0] or (not is_complex[1] and (columns < rows) is True and _is_plain(end)):
            made = vmap(lambda v: jvp(y, [x], [v])[0], out_axes=-1)(_basis(source))
            made = made if is_complex[0] else made.astype(value_dtype(source))
        else:
            made = vmap(lambda v: gradients(v * y, [x])[0])(_basis(end))
        return reshape(made, [*end.shape, *source.shape])


def _is_plain(y: Output) -> bool:
    """Whether no user's rule is on the way, which only `gradients` is sure to follow."""
    return not any(
        op.is_a(CustomGradient) or not op.op_class.is_builtin() for op in nested(ancestors(y))
    )


def _basis(x: Output) -> Output:
    count = product(*x.shape)
    return reshape(eye(count, dtype=value_dtype(x)), [count, *x.shape])

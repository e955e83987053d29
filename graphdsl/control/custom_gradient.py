"""`custom_gradient`, a function that says what its own gradient is."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Self, TypeVar, cast

import numpy as np

from graphdsl._util import trees
from graphdsl.array.creation import zeros, zeros_like
from graphdsl.array.reshapes import broadcast_to
from graphdsl.array.sources import constant
from graphdsl.control import tracing
from graphdsl.errors import UnimplementedError
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import here, misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import require, same_type
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import Region, RegionAttr, RegionOp
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.traversal import declared_symbols
from graphdsl.ir.types.dtypes import FLOAT, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.random import keys
from graphdsl.variables import Variable

P = ParamSpec("P")
T = TypeVar("T")

_NAME = "CustomGradient"


class CustomGradient(RegionOp):
    """The results of `body` on `xs` and `others`. `backward` gives the gradients of `xs`.

    The last `saved` results are values that `backward` uses. It takes a gradient for each of the
    results before them, and then those values. `others` get their gradients from the ops of `body`.
    """

    xs: SideInputs
    others: SideInputs
    body: RegionAttr
    backward: RegionAttr
    saved: int = 0
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"body": self.op.inputs, "backward": ()}

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        return {
            "body": [x.type for x in self.op.inputs],
            "backward": [None] * len(self.body.results),
        }

    def check(self) -> None:
        super().check()
        require(0 <= self.saved <= len(self.body.results), f"it cannot save {self.saved} results")
        for y, taken in zip(self.body.results, self.backward.parameters, strict=True):
            reason = f"body gives {y.type}, where backward takes {taken.type}"
            require(y.dtype is taken.dtype and y.rank == taken.rank, reason)
        made, count = self.backward.results, len(self.xs)
        require(len(made) == count, f"backward must give {count} gradients, not {len(made)}")
        for position, (x, gradient) in enumerate(zip(self.xs, made, strict=True)):
            reason = f"argument {position} is {x.type}, but its gradient is {gradient.type}"
            same_type(x.type, tracing.open_type(gradient, self.backward), reason)

    def infer(self) -> list[TensorType]:
        return [y.type for y in self.body.results]

    def reference(
        self, xs: Sequence[Array], others: Sequence[Array], body: RegionCall, backward: RegionCall
    ) -> Sequence[Array]:
        return body(*xs, *others)

    def total_flops(self, flops: Sequence[Size]) -> Size:
        return flops[0]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(FLOAT)
        body = g.region([x.type], lambda inner: [inner * inner, inner])
        backward = g.region([x.type] * 2, lambda dy, inner: [2 * inner * dy])
        return cls([x], [], body, backward, 1)


def custom_gradient(function: Callable[P, tuple[T, Callable[..., Any]]]) -> Callable[P, T]:
    """A decorator for a `function` that returns `(y, grad)`, where `grad` gives its gradient.

    `grad` takes a gradient for each tensor in `y`, and returns one for each positional argument's
    tensors, or None for zeros. It may use any tensor that `function` made. Other tensors and
    variables that `function` reads get their usual gradients. But if `grad` has a parameter called
    `variables`, it is given those variables, and returns `(gradients, their gradients)`.

    >>> @gd.custom_gradient
    ... def rounded(x):
    ...     return gd.round(x), lambda dy: dy
    >>> with gd.Graph() as graph:
    ...     x = gd.constant(2.6)
    ...     y = rounded(x) ** 2
    >>> gd.Session(graph, "numpy").run([y, *gd.gradients(y, [x])])
    [array(9., dtype=float32), array(6., dtype=float32)]
    """
    tracing.check_function(function, "the function", _NAME)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves = trees.leaves(args)
        scope = scope_for(trees.leaves([args, kwargs]))
        given = tracing.tensors(scope, list(filter(_is_tensor, leaves)), _NAME)

        def called(tensors: Sequence[Output]) -> tuple[Any, Callable[..., Any]]:
            each = iter(tensors)
            arguments = tracing.like(args, [next(each) if _is_tensor(x) else x for x in leaves])
            pair: Any = function(*arguments, **kwargs)
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
                raise misuse("the function must return a pair: its result and a function", _NAME)
            return pair[0], pair[1]

        if isinstance(scope.env, Eager):
            with scope.unnamed:
                return cast(T, tracing.lifted(scope, called(given)[0]))
        return cast(T, with_gradient(scope, given, called, list(map(_is_tensor, _flat(args)))))

    return call


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Output | Op | np.ndarray | np.generic)


def with_gradient(
    scope: Scope,
    given: Sequence[Output],
    function: Callable[[Sequence[Output]], tuple[Any, Callable[..., Any]]],
    are_tensors: Sequence[bool] = (),
    saved: Sequence[Output] = (),
) -> Any:
    """Adds the op for `function(given)`. `are_tensors` says which of a user's arguments those are.

    If `function` fills in `saved`, those of its tensors are saved too, and follow its list of
    results.
    """
    op = tracing.Named(scope, CustomGradient)
    body = op.trace("body", [("x", x.type) for x in given])
    returned, grad = body.call(function, body.parameters)
    ys = body.tensors(returned)
    takes_variables = _has_parameter(grad, "variables")
    handles = [x for x in body.region.captured if takes_variables and _is_trained(x)]
    if takes_variables:
        grad = functools.partial(grad, variables=list(map(Variable, handles)))
    tracing.check_call(grad, "grad", _NAME, *(f"dy{i}" for i in range(len(ys))))
    # The body is still open, so what the rule uses of it, or of anything outside, is captured.
    backward = tracing.Trace.start(body.scope, f"{op.name}/backward", [("dy", y.type) for y in ys])
    for x in saved:
        backward.scope.own(x, _NAME)
    made = backward.call(grad, *backward.parameters)
    ruled = [*body.parameters, *(body.region.captured[x] for x in handles)]
    gradients = _gradients(
        backward, made, ruled, are_tensors, len(handles) if takes_variables else None
    )
    tracing.hoist_reads(backward)
    backward.close(gradients)
    _check_rule(backward.region, body.region)
    used = [body.scope.own(x, _NAME) for x in backward.inputs(body.scope)]
    tracing.hoist_reads(body)
    inputs = dict(zip(body.region.captured, body.captures(op.scope), strict=True))
    xs = [*given, *(inputs.pop(x) for x in handles)]
    key = [] if body.region.random_key is None else [body.region.random_key]
    body.region.close([*ys, *used], [*ruled, *key, *map(body.region.captured.__getitem__, inputs)])
    others = [*(keys.split(op.scope) for _ in key), *inputs.values()]
    outputs = op.add(CustomGradient(xs, others, body.region, backward.region, len(used)))
    by_tensor = dict(zip(used, outputs[len(ys) :], strict=True))
    found = tracing.like(returned, outputs)
    return [*found, *(by_tensor[body.region.captured.get(x, x)] for x in saved)] if saved else found


def _check_rule(backward: Region, body: Region) -> None:
    if backward.writes_variable:
        raise UnimplementedError(here("grad cannot write a variable", _NAME))
    used = backward.symbols | declared_symbols(backward.parameters)
    if decided := sorted(filter(body.decides_name, used)):
        reason = f"grad cannot use the size {decided[0]}, which data decides inside the function"
        raise UnimplementedError(here(reason, _NAME, "select outside it, and pass the result in"))


def _is_trained(x: Output) -> bool:
    return bool(
        x.dtype.referent and x.dtype.is_differentiable and x.op.attrs.get("trainable", True)
    )


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def _gradients(
    backward: tracing.Trace,
    made: Any,
    ruled: Sequence[Output],
    are_tensors: Sequence[bool],
    variables: int | None,
) -> list[Output]:
    """What the rule returned, as a tensor of its region for each of `ruled`."""
    extra = []
    if variables is not None:
        if not isinstance(made, tuple | list) or len(made) != 2:
            raise misuse("grad takes variables, so it must return a pair of lists", _NAME)
        made, extra = made[0], _flat(made[1])
    found, count = _flat(made), len(ruled) - (variables or 0)
    if len(found) == len(are_tensors):  # it has a None for each argument that is no tensor
        found = list(itertools.compress(found, are_tensors))
    if (len(found), len(extra)) != (count, variables or 0):
        wanted = f"{count} gradients" + f" and {variables} for variables" * (variables is not None)
        reason = f"grad must give {wanted}, not {len(found) + len(extra)}"
        raise validation_error(reason, _NAME, "give one for each tensor that is passed by position")
    with backward.scope:
        filled = [_zeros(x) if g is None else g for g, x in zip(found + extra, ruled, strict=True)]
    return backward.tensors(filled, [x.dtype.referent or x.dtype for x in ruled])


def _flat(nest: Any) -> list[Any]:
    """The leaves in the order of the arguments' own, with each None kept."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest, key=repr)]
    return [x for item in nest for x in _flat(item)] if isinstance(nest, list | tuple) else [nest]


def _zeros(x: Output) -> Output:
    if x.dtype.kind == "string":  # it has no zero, and nothing reads its gradient
        return broadcast_to(constant(""), x.shape)
    return zeros_like(x) if x.rank is None else zeros(x.shape, dtype=x.dtype.referent or x.dtype)

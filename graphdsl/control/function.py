"""Functions: one region, shared by every call with the same types."""

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar, cast

import numpy as np

from graphdsl._util import trees
from graphdsl.control import tracing
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types.dtypes import NUMBER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.variables import Variable

P = ParamSpec("P")
T = TypeVar("T")


class Calling(RegionOp, family=True):
    """The base of the ops that call the region `body` once, on `inputs`."""

    inputs: SideInputs
    body: RegionAttr
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"body": self.inputs}

    def infer(self) -> list[TensorType]:
        return [x.type for x in self.body.results]

    def reference(self, inputs: Sequence[Array], body: RegionCall) -> Sequence[Array]:
        return body(*inputs)

    def total_flops(self, flops: Sequence[Size]) -> Size:
        return flops[0]

    @classmethod
    def sample(cls, g: Gen) -> Self:
        x = g.tensor(NUMBER)
        body = g.region([x.type], lambda inner: [g.changed(inner), g.changed(inner, x)])
        return cls([x, *body.captured], body)


class Call(Calling):
    """The results of the region `body`, called on `inputs`."""


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Output | Op | np.ndarray) and not isinstance(leaf, Variable)


def _static_key(leaf: Any, function_name: str) -> Hashable:
    if isinstance(leaf, Variable):
        return leaf.op
    if not isinstance(leaf, Hashable):
        raise misuse(
            f"an argument is a tensor or is hashable, and a {type(leaf).__name__} is neither",
            function_name,
        )
    # A float is keyed by its repr, since 0.0 == -0.0 and NaN equals nothing.
    return (type(leaf), repr(leaf) if isinstance(leaf, float | complex | np.generic) else leaf)


def function(body: Callable[P, T]) -> Callable[P, T]:
    """A decorator that makes each call of `body` one `Call` op, sharing a traced region.

    Tensors and NumPy arrays among the arguments are the op's inputs. Any other argument must be
    hashable, and is fixed in the trace. `body` is traced once for each graph, input types and fixed
    arguments, so its Python side effects happen only then. In eager mode it is simply called.

    >>> @gd.function
    ... def norm(x):
    ...     print("tracing")
    ...     return gd.sqrt(gd.sum(x * x))
    >>> with gd.Graph() as graph:
    ...     total = norm(gd.constant([3.0, 4.0])) + norm(gd.constant([6.0, 8.0]))
    tracing
    >>> gd.Session(graph, "numpy").run(total)
    array(15., dtype=float32)
    """
    name = name_of(body)

    @functools.wraps(body)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        scope, given, called = split_arguments(body, args, kwargs)
        if isinstance(scope.env, Eager):
            with scope.unnamed:
                return cast(T, tracing.lifted(scope, called(given)))
        root, leaves = scope.env.root, trees.leaves([args, kwargs])
        statics = (None if is_tensor(leaf) else _static_key(leaf, name) for leaf in leaves)
        structure = repr(tracing.like([args, kwargs], [0] * len(leaves)))
        key = (call, scope.device, structure, *statics, *(x.type for x in given))
        trace = root.traces.get(key)
        # A trace may have used tensors or sizes of a region that has since been finished.
        if trace is None or not all(
            x.op.env is scope.env or scope.env.sees(x.op.env) for x in trace.region.captured
        ):
            trace = tracing.Trace.start(
                scope, root.scope.claim(name), [("x", x.type) for x in given]
            )
            trace.whole_call(called)
            root.traces[key] = trace
        op = tracing.Named(scope, Call)
        outputs = op.add(Call(given + trace.inputs(op.scope), trace.region))
        return cast(T, tracing.like(trace.returned, outputs))

    return call


def name_of(body: Callable[..., Any]) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "", getattr(body, "__name__", "")).strip("_") or "function"


def split_arguments(
    body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Scope, list[Output], Callable[[Sequence[Output]], Any]]:
    """A call's scope, the tensors among its arguments, and the same call on other tensors."""
    arguments = [args, kwargs]
    leaves = trees.leaves(arguments)
    scope = scope_for(leaves)
    given = tracing.tensors(scope, list(filter(is_tensor, leaves)), name_of(body))

    def called(tensors: Sequence[Output]) -> Any:
        each = iter(tensors)
        args, kwargs = tracing.like(arguments, [next(each) if is_tensor(x) else x for x in leaves])
        return body(*args, **kwargs)

    return scope, given, called

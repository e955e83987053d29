"""A part of a graph as a JAX function, whose gradient is another such function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_batching import sequential_vmap

from graphdsl.array import reductions
from graphdsl.array.casts import astype
from graphdsl.array.reshapes import ensure_shape
from graphdsl.array.sources import placeholder
from graphdsl.autodiff.gradients import gradients
from graphdsl.errors import InvalidArgumentError, UnimplementedError
from graphdsl.ir.check.specialiser import Specialiser, bad_feed
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.export import Standalone
from graphdsl.passes import copies
from graphdsl.passes.extraction import part_of
from graphdsl.runtime.precision import Precision, resolved
from graphdsl.runtime.xla import link

Function = Callable[..., tuple[Any, ...]]
_Shapes = tuple[tuple[int, ...] | None, ...]


def function_of(part: Standalone, precision: Precision | None) -> Function:
    """`part` as a JAX function with a custom VJP, lowered anew for each set of shapes."""

    def graphdsl_function(*arrays: Any) -> tuple[Any, ...]:
        types = {x: TensorType(x.dtype, a.shape) for x, a in zip(part.inputs, arrays, strict=True)}
        module = part.lowered(Specialiser(types), resolved(precision))
        # Behind a barrier, the caller's constants cannot be folded into our arithmetic.
        return link.call(module, [jax.lax.optimization_barrier(each) for each in arrays])

    gradient_of = functools.lru_cache(maxsize=64)(functools.partial(_gradient, part, precision))

    def forward(*primals: Any) -> Any:
        arrays = [each.value for each in primals]
        # JAX keeps a tuple or None as it is, where it would make an array of a bool.
        return differentiable(*arrays), (arrays, [() if p.perturbed else None for p in primals])

    def backward(kept: Any, given: Sequence[Any]) -> tuple[Any, ...]:
        arrays, wanted = kept[0], tuple(mark is not None for mark in kept[1])
        given = given[: len(part.outputs)]  # without the status
        used = [None if isinstance(g, jax.custom_derivatives.SymbolicZero) else g for g in given]
        function, places = gradient_of(_shapes(arrays), wanted, _shapes(used))
        found = function(*arrays, *(g for g in used if g is not None))
        return tuple(map(dict(zip(places, found, strict=True)).get, range(len(arrays))))

    differentiable: Any = jax.custom_vjp(jax.jit(sequential_vmap(graphdsl_function)))
    differentiable.defvjp(forward, backward, symbolic_zeros=True)

    def function(*arguments: Any) -> tuple[Any, ...]:
        if len(arguments) != len(part.inputs):
            names = ", ".join(x.name for x in part.inputs)
            reason = f"the function takes {len(part.inputs)} arrays ({names}), not {len(arguments)}"
            raise InvalidArgumentError(here(reason))
        for x in (*part.inputs, *part.outputs):
            if jax.dtypes.canonicalize_dtype(x.dtype.dtype) != x.dtype.dtype:
                hint = "call the function under jax.enable_x64(True), or use 32 bits in the graph"
                reason = f"it is {x.dtype}, but JAX has 64-bit types turned off"
                raise InvalidArgumentError(here(reason, x.op.name, hint))
        return tuple(differentiable(*map(_converted, part.inputs, arguments)))

    return function


def _shapes(arrays: Sequence[Any]) -> _Shapes:
    return tuple(None if each is None else each.shape for each in arrays)


def _converted(x: Output, value: Any) -> Any:
    """The argument for `x`. A plain value converts as a feed does; a JAX array is only cast."""
    if not isinstance(value, jax.Array):
        try:
            return conversion.aligned_copy(
                conversion.to_array(value, x.dtype)
            )  # JAX may read it later
        except conversion.ConversionError as error:
            raise bad_feed(x, f"cannot be {conversion.summary(value)}: {error}") from None
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        reason = f"JAX gives it the symbolic shape {value.shape}, and StableHLO's must be static"
        raise UnimplementedError(here(reason, x.op.name))
    is_rounded = x.dtype in dtypes.FLOAT and jax.numpy.isdtype(
        value.dtype, ("real floating", "integral")
    )
    if not is_rounded and not np.can_cast(value.dtype, x.dtype.dtype):
        raise bad_feed(x, f"cannot be an array of {value.dtype}")
    return value.astype(x.dtype.dtype)


def _gradient(
    part: Standalone,
    precision: Precision | None,
    shapes: _Shapes,
    wanted: Sequence[bool],
    given: _Shapes,
) -> tuple[Function, list[int]]:
    """The backward function of `part`, and the positions of the inputs that it differentiates.

    The function maps the inputs and the outputs' gradients to those inputs' gradients. It is built
    in a copy of the graph, so the user's graph does not grow.
    """
    copier = copies.new_copier()
    pairs = zip(part.inputs, shapes, strict=True)
    part_of(part.graph, {x: (x.dtype, shape) for x, shape in pairs}, part.outputs, copier)
    inputs, outputs = ([copier.values[x] for x in each] for each in (part.inputs, part.outputs))
    places = [i for i, x in enumerate(inputs) if wanted[i] and x.dtype in dtypes.FLOAT]
    with copier.scope:
        total = astype(0.0, dtypes.float32)
        for y, shape in zip(outputs, given, strict=True):
            if shape is not None:
                inputs.append(placeholder(y.dtype, shape))
                weighted = reductions.sum(ensure_shape(y, shape) * inputs[-1])
                total += astype(weighted, dtypes.float32)
        found = gradients(total, [inputs[i] for i in places])
    # The outputs run too, so that a check which fails there spoils the gradients.
    ends: list[Output | Operation] = [*found, *(y.op for y in outputs)]
    return function_of(Standalone(inputs, ends, allows_feeds=False), precision), places

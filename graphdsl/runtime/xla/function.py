"""A part of a graph as a JAX function, whose gradient is another such function."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from graphdsl.array import reductions
from graphdsl.array.casts import astype
from graphdsl.array.complex_numbers import conjugated, real
from graphdsl.array.sizes import ensure_shape
from graphdsl.array.sources import placeholder
from graphdsl.autodiff.gradients import gradients
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.check.specialiser import bad_feed
from graphdsl.ir.locations import builtins_of, here
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.traversal import declared_symbols
from graphdsl.ir.types import conversion, dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Dim, Size, name_of, named_size, substituted, to_poly
from graphdsl.ir.types.sizes.polynomial import Atom, Poly
from graphdsl.lower.export import Standalone
from graphdsl.lower.module import Module
from graphdsl.lower.symbolic.inputs import axis_size
from graphdsl.passes import copies
from graphdsl.passes.extraction import part_of
from graphdsl.runtime.precision import Precision, resolved
from graphdsl.runtime.xla import link

Function = Callable[..., tuple[Any, ...]]
_Shapes = tuple[tuple[int | None, ...] | None, ...]


def function_of(part: Standalone, precision: Precision | None) -> Function:
    """`part` as a JAX function with a custom VJP, lowered anew for each set of shapes."""

    def graphdsl_function(*arrays: Any) -> tuple[Any, ...]:
        axes: dict[Any, Dim] = {}
        types = {
            x: TensorType(x.dtype, [_ours(size, axes) for size in array.shape])
            for x, array in zip(part.inputs, arrays, strict=True)
        }
        module = part.lowered_for(types, resolved(precision))
        shapes = _result_shapes(module, axes)
        # Behind a barrier, the caller's constants cannot be folded into our arithmetic.
        return link.call(module, [jax.lax.optimization_barrier(each) for each in arrays], shapes)

    gradient_of = functools.lru_cache(maxsize=64)(functools.partial(_gradient, part, precision))

    def forward(*primals: Any) -> Any:
        arrays = [each.value for each in primals]
        # JAX keeps a tuple or None as it is, where it would make an array of a bool.
        return differentiable(*arrays), (arrays, [() if p.perturbed else None for p in primals])

    def backward(kept: Any, given: Sequence[Any]) -> tuple[Any, ...]:
        arrays, wanted = kept[0], tuple(mark is not None for mark in kept[1])
        used = [
            g if y.dtype.is_differentiable and not isinstance(g, SymbolicZero) else None
            for y, g in zip(part.outputs, given, strict=False)  # without the status
        ]
        function, places = gradient_of(_shapes(arrays), wanted, _shapes(used))
        found = function(*arrays, *(g for g in used if g is not None))
        slopes = {i: _shaped_like(g, arrays[i]) for i, g in zip(places, found, strict=True)}
        return tuple(map(slopes.get, range(len(arrays))))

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


def _ours(size: Any, axes: dict[Any, Dim]) -> Size:
    """A size of JAX's. Each symbolic one that is new gets an entry in `axes`."""
    if jax.export.is_symbolic_dim(size):
        return axes.setdefault(size, axis_size(len(axes)))
    return int(size)


def _result_shapes(module: Module, axes: Mapping[Any, Dim]) -> list[list[Any]]:
    """The shapes of a module's results, in JAX's own symbolic sizes."""
    named = {name_of(ours): theirs for theirs, ours in axes.items()}
    values: dict[Atom, Any] = {}

    def total(poly: Poly) -> Any:
        return sum(math.prod((values[f] for f in factors), start=c) for factors, c in poly.terms)

    def evaluated(size: Size) -> Any:
        for atom in to_poly(size).atoms:
            if atom.name:
                values[atom] = named[atom.name]
            elif atom not in values:
                values[atom] = functools.reduce(_IN_JAX[atom.kind], map(total, atom.args))
        return total(to_poly(size))

    for name, size in module.sizes.items():
        named[name] = evaluated(size)
    shapes = (type_.shape for type_ in module.convention.result_types)
    # A size is negative only if a check fails, and then it is the check that should be heard.
    return [[jax.core.max_dim(evaluated(size), 0) for size in shape] for shape in shapes]


def _broadcast(a: Any, b: Any) -> Any:
    """The larger of two sizes that broadcast, unless one of them is 0."""
    return jax.core.min_dim(jax.core.min_dim(a, b), 1) * jax.core.max_dim(a, b)


_IN_JAX: dict[str, Callable[[Any, Any], Any]] = {
    "floor": operator.floordiv,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
    "broadcast": _broadcast,
}


def _shaped_like(gradient: Any, x: Any) -> Any:
    """`gradient` with its symbolic sizes written as those of `x`, which JAX may not prove equal."""
    if gradient.shape == x.shape:
        return gradient
    widths = [(0, new - old, 0) for old, new in zip(gradient.shape, x.shape, strict=True)]
    return jax.lax.pad(gradient, np.zeros((), gradient.dtype), widths)


def _shapes(arrays: Sequence[Any]) -> _Shapes:
    """The shape of each array that is not None, with None for each symbolic size."""
    return tuple(
        None
        if each is None
        else tuple(None if jax.export.is_symbolic_dim(n) else n for n in each.shape)
        for each in arrays
    )


def _converted(x: Output, value: Any) -> Any:
    """The argument for `x`. A plain value converts as a feed does; a JAX array is only cast."""
    if not isinstance(value, jax.Array):
        try:
            return conversion.aligned_copy(
                conversion.to_array(value, x.dtype)
            )  # JAX may read it later
        except conversion.ConversionError as error:
            raise bad_feed(
                x,
                f"cannot be {conversion.summary(value)}: {error}",
                also=(TypeError, *builtins_of(error)),
            ) from None
    kinds = "numeric" if x.dtype in dtypes.COMPLEX else ("real floating", "integral")
    is_rounded = x.dtype in dtypes.INEXACT and jax.numpy.isdtype(value.dtype, kinds)
    if not is_rounded and not np.can_cast(value.dtype, x.dtype.dtype):
        raise bad_feed(x, f"cannot be an array of {value.dtype}", also=(TypeError,))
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
    is_static = all(None not in (shape or ()) for shape in shapes)
    part_of(part.graph, _input_types(part.inputs, shapes, is_static), part.outputs, copier)
    inputs, outputs = ([copier.values[x] for x in each] for each in (part.inputs, part.outputs))
    places = [i for i, x in enumerate(inputs) if wanted[i] and x.dtype.is_differentiable]
    with copier.scope:
        total = astype(0.0, dtypes.float32)
        for y, shape in zip(outputs, given, strict=True):
            if shape is not None:
                inputs.append(placeholder(y.dtype, shape if is_static or not y.rank else y.shape))
                weighted = reductions.sum(ensure_shape(y, inputs[-1].shape) * inputs[-1])
                total += astype(real(weighted), dtypes.float32)
        # JAX's cotangents are the conjugates of ours: it pairs one with `y` by the plain product.
        found = list(map(conjugated, gradients(total, [inputs[i] for i in places])))
    # The outputs run too, so that a check which fails there spoils the gradients.
    ends: list[Output | Operation] = [*found, *(y.op for y in outputs)]
    return function_of(
        Standalone(inputs, ends, allows_feeds=False, is_for_jax=True), precision
    ), places


def _input_types(inputs: Sequence[Output], shapes: _Shapes, is_static: bool) -> dict[Output, Any]:
    """The inputs' types in a copy: the arguments' if those are static, or else the declared ones.

    The name that a placeholder gave to an unknown size is replaced, since the copy is a new op.
    """
    taken, fresh = declared_symbols(inputs), {}
    for name in sorted(name for name in taken if not name.isidentifier()):
        new = re.sub(r"\W", "_", name)
        while new in taken:
            new += "_"
        taken.add(new)
        fresh[name] = named_size(new)
    return {
        x: (
            x.dtype,
            shape if is_static or x.rank is None else [substituted(n, fresh) for n in x.shape],
        )
        for x, shape in zip(inputs, shapes, strict=True)
    }

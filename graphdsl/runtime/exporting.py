"""Hands a part of a graph to another compiler, or to a JAX program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from graphdsl.ir.nodes import Operation, SupportsOutput
from graphdsl.ir.resolve import graph_of, outputs_of
from graphdsl.lower.export import Standalone, at_sizes

_Inputs = Sequence[SupportsOutput]
_Outputs = Sequence[SupportsOutput | Operation]
_Dims = Mapping[str, int] | None


@overload
def to_stablehlo(inputs: _Inputs, outputs: _Outputs, dims: _Dims = None) -> str: ...
@overload
def to_stablehlo(
    inputs: _Inputs, outputs: _Outputs, dims: _Dims = None, *, version: str
) -> bytes: ...
def to_stablehlo(
    inputs: _Inputs, outputs: _Outputs, dims: _Dims = None, *, version: str | None = None
) -> str | bytes:
    """The text of a self-contained StableHLO module, whose `main` maps inputs to outputs.

    `dims` gives every size that is not static. The module cannot raise, so it clips an index that
    is out of range. An operation among the outputs, such as an outfeed, runs but gives no result.
    With a `version` of StableHLO, such as "1.0.0", it gives a portable artifact for that version.
    """
    part = Standalone(inputs, outputs, allows_feeds=True)
    text = part.lowered(at_sizes(part.inputs, dims)).text
    if version is None:
        return text
    from graphdsl.runtime import link  # it imports JAX

    return link.portable(text, version)


def to_jax(inputs: _Inputs, outputs: Sequence[SupportsOutput]) -> Callable[..., tuple[Any, ...]]:
    """A JAX function from an array for each input to a tuple of the outputs.

    It works under `jax.jit`, `jax.vmap`, `jax.export` and, by graphdsl's gradients, `jax.grad`.
    It cannot raise once it is compiled, so it clips an index that is out of range.
    """
    from graphdsl.runtime.as_jax import function_of  # it imports JAX

    tensors = outputs_of(graph_of(inputs, outputs), outputs)
    return function_of(Standalone(inputs, tensors, allows_feeds=False))

"""Hands a part of a graph to another compiler, or to a JAX program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import graph_of, outputs_of
from graphdsl.ir.nodes import Operation, SupportsOutput
from graphdsl.lower.export import Standalone, Weights
from graphdsl.runtime.precision import Precision, resolved

_Inputs = Sequence[SupportsOutput]
_Outputs = Sequence[SupportsOutput | Operation]
_Dims = Mapping[str, int] | None


@overload
def to_stablehlo(
    inputs: _Inputs,
    outputs: _Outputs,
    dims: _Dims = None,
    *,
    precision: Precision | None = None,
    status: bool = False,
    weights: Weights = "inline",
) -> str: ...
@overload
def to_stablehlo(
    inputs: _Inputs,
    outputs: _Outputs,
    dims: _Dims = None,
    *,
    version: str,
    precision: Precision | None = None,
    status: bool = False,
    weights: Weights = "inline",
) -> bytes: ...
def to_stablehlo(
    inputs: _Inputs,
    outputs: _Outputs,
    dims: _Dims = None,
    *,
    version: str | None = None,
    precision: Precision | None = None,
    status: bool = False,
    weights: Weights = "inline",
) -> str | bytes:
    """The text of a self-contained StableHLO module, whose `main` maps `inputs` to `outputs`.

    `dims` maps names of sizes to their values. Any other size is a `?` in the module's types, and
    the graph's requirements on it are among the module's checks. An operation among the outputs,
    such as an outfeed, runs but gives no result. With a `version` of StableHLO, such as "1.0.0",
    the result is the bytes of a portable artifact for that version. `precision` is as for a
    session. A module cannot hold variables, so use `Session.freeze` first.

    A module cannot raise, so a failed check makes every float NaN, and every integer the far end of
    its dtype. With `status`, a last int32 result is 0 or the number of the check that failed.

    With `weights="arguments"`, the constants of over 4 kB follow the inputs as arguments, and the
    module lists their names. "omitted" leaves out the elements of constants, for a text to read.

    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     y = gd.tanh(x)
    >>> print(gd.to_stablehlo([x], [y], {"n": 3}))
    #site0 = ... module @graph { ... stablehlo.tanh %arg0 : tensor<3xf32> ... }
    """
    if version is not None and weights == "omitted":
        raise InvalidArgumentError(here("an artifact cannot leave its weights out"))
    part = Standalone(inputs, outputs, allows_feeds=True, gives_status=status, weights=weights)
    module = part.lowered(dims, resolved(precision))
    if version is None and not module.fragments:
        return module.text
    from graphdsl.runtime.xla import link, user_rules  # they import JAX

    user_rules.verify(module.fragments)
    return module.text if version is None else link.portable(module.text, version)


def to_jax(
    inputs: _Inputs,
    outputs: Sequence[SupportsOutput],
    *,
    precision: Precision | None = None,
    status: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """A JAX function that takes an array for each of `inputs`, and returns a tuple of `outputs`.

    Symbolic sizes are bound from the arguments' shapes, which under `jax.export` may be symbolic
    too. The function works under `jax.jit`, `jax.vmap` and `jax.grad`, which uses graphdsl's
    gradients, but not `jax.jvp`. `precision`, `status`, variables and failed checks are as for
    `to_stablehlo`.

    >>> import jax
    >>> with gd.Graph():
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     f = gd.to_jax([x], [gd.sum(x * x)])
    >>> jax.grad(lambda x: f(x)[0])(np.float32([1, 2]))
    Array([2., 4.], dtype=float32)
    """
    from graphdsl.runtime.xla.function import function_of  # it imports JAX

    resolved(precision)  # a bad one is refused now, and JAX's setting is read at each trace
    tensors = outputs_of(graph_of(inputs, outputs), outputs)
    part = Standalone(inputs, tensors, allows_feeds=False, gives_status=status, is_for_jax=True)
    return function_of(part, precision)

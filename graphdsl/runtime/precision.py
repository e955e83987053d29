"""The precision of matrix products and convolutions on an accelerator."""

import os
import sys
from typing import Literal, TypeAlias, get_args

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here

Precision: TypeAlias = Literal["default", "high", "highest"]

_JAX_SETTINGS: dict[str, Precision] = {
    "default": "default",
    "bfloat16": "default",
    "BF16_BF16_BF16": "default",
    "BF16_BF16_F32": "default",
    "high": "high",
    "tensorfloat32": "high",
    "TF32_TF32_F32": "high",
    "BF16_BF16_F32_X3": "high",
}
"""JAX's settings for less than full precision, each with its equivalent in StableHLO."""


def resolved(precision: Precision | None) -> Precision:
    """The precision to use: `precision`, or else the user's JAX setting, or else "highest"."""
    if precision is None:
        jax = sys.modules.get("jax")  # which `to_stablehlo` does not import
        from_environment = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION")
        setting = jax.config.jax_default_matmul_precision if jax else from_environment
        return _JAX_SETTINGS.get(setting or "", "highest")
    if precision not in get_args(Precision):
        choices = [None, *get_args(Precision)]
        raise InvalidArgumentError(here(f"precision must be one of {choices}, not {precision!r}"))
    return precision

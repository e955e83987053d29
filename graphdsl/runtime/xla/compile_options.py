"""What XLA is told for a module."""

import math
from typing import Any

from graphdsl.lower.module import Module
from graphdsl.runtime.optimisations import Optimisations

EXACT_ROUNDING: dict[str, Any] = {"xla_allow_excess_precision": False}
"""On any platform, each 16-bit result is rounded before the next op reads it."""

_LIBRARY_OPS = "xla_cpu_experimental_ynn_fusion_type"
"""The ops that go to YNNPACK, and not to Eigen or to XLA's own code."""

_NO_REDUCTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"

_QUICK_COMPILE = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}

# A read that a write does not depend on makes the write copy its variable, unless XLA is told to
# order the two. Its pass that merges small loops forgets that order, so a loop would see the write.
_FEWER_COPIES = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
}
LARGE_VARIABLE = 2**18  # elements; copying fewer costs less than a slow loop might


def shuns_library_reductions(jax_version: tuple[int, ...]) -> bool:
    """Older compilers hand YNNPACK large reductions, with the ops before them, and some go wrong.

    Its maximum skips NaN, and it takes sum(log(x) - log(2*x)) for zero.
    """
    return jax_version < (0, 12, 1)


def for_cpu(
    module: Module, optimisations: Optimisations, jax_version: tuple[int, ...]
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if optimisations.eigen_convolutions and "= stablehlo.convolution(" in module.text:
        options[_LIBRARY_OPS] = ""
    elif shuns_library_reductions(jax_version):
        options[_LIBRARY_OPS] = _NO_REDUCTIONS
    if optimisations.quick_compile:
        options |= _QUICK_COMPILE
    written = (module.convention.arguments[position] for position in module.convention.written)
    if any(math.prod(map(int, type_.shape)) >= LARGE_VARIABLE for type_ in written):
        options |= _FEWER_COPIES
    return options

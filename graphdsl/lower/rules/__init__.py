"""The StableHLO of each primitive. Importing a module registers its rules."""

from graphdsl.lower.rules import (  # noqa: F401
    arithmetic,
    complex_numbers,
    control,
    elementwise,
    factorisations,
    fourier,
    gamma,
    indexing,
    matrix_products,
    reductions,
    search,
    special,
    structure,
    windows,
)

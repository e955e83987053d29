"""A graph at given sizes, written as StableHLO text. Each primitive op has one rule here."""

from graphdsl.lower import (
    arithmetic,
    control,
    elementwise,
    feeds,
    indexing,
    linear,
    reductions,
    special,
    structure,
    taps,
    windows,
)

__all__ = [
    "arithmetic",
    "control",
    "elementwise",
    "feeds",
    "indexing",
    "linear",
    "reductions",
    "special",
    "structure",
    "taps",
    "windows",
]

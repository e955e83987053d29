"""A graph at given sizes, written as StableHLO text. Each primitive op has one rule here."""

from graphdsl.lower import (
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

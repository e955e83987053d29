"""A graph at given sizes, written as StableHLO text. Each primitive op has one rule here."""

from graphdsl.lower import elementwise, indexing, linear, reductions, special, structure, windows

__all__ = ["elementwise", "indexing", "linear", "reductions", "special", "structure", "windows"]

"""Lowering: writes a block of operations, at the sizes of one run, as StableHLO text."""

from graphdsl.lower import rules  # noqa: F401  (which registers them)

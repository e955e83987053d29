"""Looks inside a session's runs."""

from graphdsl.debug.dumps import DumpedTensor, read_dump
from graphdsl.debug.non_finite import first_non_finite
from graphdsl.debug.watches import watch

__all__ = ["DumpedTensor", "first_non_finite", "read_dump", "watch"]

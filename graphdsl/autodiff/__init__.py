"""Reverse-mode differentiation, which adds ordinary ops to a graph."""

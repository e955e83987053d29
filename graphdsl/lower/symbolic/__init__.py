"""Lowering for all sizes at once, to a module with `?` in its types."""

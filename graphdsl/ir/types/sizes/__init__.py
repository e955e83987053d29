"""Symbolic sizes. Ops see only `dims`, and runs add `bindings`; the rest is their algebra."""

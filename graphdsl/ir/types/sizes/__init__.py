"""Symbolic sizes. Ops use `dims` and runs use `bindings`; the other modules are the algebra."""

"""Symbolic sizes. The rest of graphdsl sees `dims` and `bindings`; the other modules serve them."""

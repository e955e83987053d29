"""Loops whose state changes size within bounds, as modules in which every type is static."""

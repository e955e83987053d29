"""Branches, loops, functions, variables and random numbers."""

"""Control flow: branches, loops and functions."""

"""Rules for matrix factorisations and triangular systems."""

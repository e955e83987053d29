"""The rule for Fourier transforms."""

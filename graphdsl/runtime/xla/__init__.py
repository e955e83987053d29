"""The backend that compiles with XLA. Only this package and the TPU compiler import JAX."""

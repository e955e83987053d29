"""Random tensors: new in each run, and the same sequence for the same `Session(seed=)`."""

from graphdsl.random.distributions import integers, normal, uniform

__all__ = ["integers", "normal", "uniform"]

"""Datasets: recipes for sequences of elements, which a session's iterators run."""

from graphdsl.data.fluent import Dataset, Iterator, from_tensor_slices
from graphdsl.data.fluent import numbers as range

__all__ = ["Dataset", "Iterator", "from_tensor_slices", "range"]

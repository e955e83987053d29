"""Datasets: recipes for sequences of elements, which a session's iterators run."""

from graphdsl.data.dataset import Dataset, Iterator, from_tensor_slices
from graphdsl.data.dataset import numbers as range

__all__ = ["Dataset", "Iterator", "from_tensor_slices", "range"]

"""Datasets: recipes for sequences of elements, which a session's iterators run."""

from graphdsl._util.exports import declare_exports
from graphdsl.data import dataset
from graphdsl.data.dataset import (
    Dataset as Dataset,
    Iterator as Iterator,
    from_tensor_slices as from_tensor_slices,
)

range = dataset.numbers

declare_exports(globals())

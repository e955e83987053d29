"""Datasets: recipes for sequences of elements, which a session's iterators run."""

from graphdsl._util.exports import declare_exports
from graphdsl.data import constructors
from graphdsl.data.constructors import (
    from_generator as from_generator,
    from_sequence as from_sequence,
    from_tensor_slices as from_tensor_slices,
)
from graphdsl.data.dataset import Dataset as Dataset, Iterator as Iterator

range = constructors.numbers
zip = constructors.zipped

declare_exports(globals())

"""A converter for each of TensorFlow's ops that we know, written as a user's would be."""

from graphdsl.formats.graphdef.converters import (  # noqa: F401  (they fill the table)
    activations,
    blocks,
    cells,
    elementwise,
    images,
    indexing,
    linear,
    lists,
    reductions,
    reshapes,
    segments,
    slicing,
    sources,
    windows,
)

"""ONNX's values that are no tensors. They exist only while a model loads."""

import attrs

from graphdsl.formats.importer.translation import Bundle
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import DType


@attrs.frozen(eq=False)
class Tensors(Bundle):
    """A sequence whose length is known. Its tensors may differ in shape."""

    dtype: DType
    items: tuple[Output, ...] = ()


class Nothing(Bundle):
    """An optional value that is absent. One that is present is the value itself."""

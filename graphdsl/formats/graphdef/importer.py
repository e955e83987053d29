"""What the shared importer needs to know of TensorFlow's nodes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphdsl.formats import protos
from graphdsl.formats.graphdef.library import Library
from graphdsl.formats.importer import table
from graphdsl.formats.importer.definitions import Definition
from graphdsl.formats.importer.translation import Importer
from graphdsl.ir.locations import Location


class GraphDefImporter(Importer):
    def __init__(
        self, library: Library, location_of: Callable[[str], Location], names: Iterable[str]
    ) -> None:
        super().__init__(names)
        self.library, self._location_of = library, location_of

    def entry(self, definition: Definition) -> table.Entry | None:
        return table.entries["tensorflow"].get(definition.op)

    def location(self, definition: Definition) -> Location:
        return self._location_of(definition.name)

    def decoded(self, value: Any) -> Any:
        return _decoded(value)

    def is_harmless(self, name: str, value: Any) -> bool:
        is_type = hasattr(value, "HasField") and _holds_types(value)
        return name in _HARMLESS or name[:1] == "_" or is_type


def _decoded(value: Any) -> Any:
    if not hasattr(value, "WhichOneof"):
        return value
    if (kind := value.WhichOneof("value")) != "list":
        return _item(kind, getattr(value, kind or "s"))
    return [_item(field.name, item) for field, items in value.list.ListFields() for item in items]


def _item(kind: str | None, item: Any) -> Any:
    if kind in ("i", "f", "b"):
        return item
    if kind == "s":
        return item.decode(errors="surrogateescape")
    if kind == "type":
        return protos.dtype_of(item)
    if kind == "shape":
        return protos.shape_of(item)
    if kind == "tensor":
        return np.asarray(protos.constant_of(item))
    if kind == "func":
        return item.name
    raise ValueError("it has no value")


def _holds_types(value: Any) -> bool:
    return bool(value.HasField("type") or value.list.type)


# Counts of inputs, hints on shapes and speed, and checks that TensorFlow may skip.
_HARMLESS = frozenset(
    [
        *("N", "T", "Tin", "Tout", "data", "output_shapes", "use_cudnn_on_gpu", "validate_indices"),
        *("grad_a", "grad_b", "grad_x", "grad_y", "config", "config_proto", "executor_type"),
        *("parallel_iterations", "tensor_array_name", "clear_after_read", "is_stable", "sorted"),
        *("identical_element_shapes", "incompatible_shape_error"),
    ]
)

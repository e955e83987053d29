"""Protobuf classes for messages that no installed package has. They load when first used."""

import functools
from typing import Any


class Messages:
    """Protobuf message classes, each declared by a string of its fields.

    An example is `int32 size 1, Part[] parts 2`. A type such as `float?` marks an optional field.
    """

    def __init__(self, **declared: str) -> None:
        self._declared = declared

    @functools.cached_property
    def _classes(self) -> dict[str, Any]:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        file = descriptor_pb2.FileDescriptorProto(name="declared.proto", syntax="proto3")
        for name, fields in self._declared.items():
            message = file.message_type.add(name=name)
            for kind, called, number in map(str.split, filter(None, fields.split(","))):
                field: Any = message.field.add(name=called, number=int(number))
                field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
                if (base := kind.rstrip("[]?")) in self._declared:
                    field.type_name = base
                else:
                    field.type = getattr(field, f"TYPE_{base.upper()}")
                if kind.endswith("?"):
                    field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                    message.oneof_decl.add(name=f"_{called}")
        pool: Any = descriptor_pool.DescriptorPool()
        pool.Add(file)
        found = map(pool.FindMessageTypeByName, self._declared)
        return dict(zip(self._declared, map(message_factory.GetMessageClass, found), strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._classes[name]

    def parsed(self, name: str, content: bytes) -> Any:
        """The message that the bytes encode, or None if they are no such message."""
        from google.protobuf.message import DecodeError

        try:
            return self[name].FromString(content)
        except DecodeError:
            return None


def unknown_fields(message: Any) -> list[int]:
    from google.protobuf.unknown_fields import UnknownFieldSet

    found: Any = UnknownFieldSet(message)
    return [field.field_number for field in found]

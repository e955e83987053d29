"""The strings that the set-up steps pass to one another, in graphdsl's own versioned format."""

import hashlib
from collections.abc import Iterable
from typing import Any

from graphdsl.embedding import wire
from graphdsl.embedding.layout import Layout
from graphdsl.formats.protobuf import Messages, unknown_fields
from graphdsl.ir.opdef.constraints import Fault, ValueFault

VERSION = 1
COMMON, MEMORY, MERGED, NETWORK = (
    "common_config",
    "memory_config",
    "merged_memory_config",
    "network_config",
)

_FORMAT = "graphdsl.embedding"
_MOST_ENTRIES = 2**20
_MESSAGES = Messages(
    Envelope="string format 1, int32 version 2, bytes content 3, bytes digest 4",
    Content="string kind 1, bytes config 2, int32 hosts 3, int32 devices 4, int32[] processes 5, "
    "Shard[] shards 6, Allocation[] allocations 7",
    Shard="string table 1, int32 host 2, int32 device 3, int64 first_id 4, int64 step 5, "
    "int64 count 6, int64 size 7",
    Allocation="string table 1, string slot 2, int32 device 3, int64 offset 4, int64 size 5",
)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def sealed(kind: str, layout: Layout, **fields: Any) -> bytes:
    """Serializes a string of this `kind`, with a version and a checksum."""
    content = _MESSAGES["Content"](
        kind=kind, config=bytes(layout.config), hosts=layout.hosts, devices=layout.devices, **fields
    ).SerializeToString()
    envelope = _MESSAGES["Envelope"](
        format=_FORMAT, version=VERSION, content=content, digest=_digest(content)
    )
    return bytes(envelope.SerializeToString())


def opened(string: bytes, *kinds: str) -> tuple[Layout, Any]:
    """Decodes a string of one of `kinds` into its layout and fields, or raises ValueFault."""
    damaged = ValueFault(
        f"it needs a {kinds[0]}, but the string is damaged or is not one of graphdsl's"
    )
    envelope = _MESSAGES.parsed("Envelope", string)
    if envelope is None or not is_ours(string) or envelope.SerializeToString() != string:
        raise damaged
    if envelope.version != VERSION:
        raise ValueFault(
            f"the string is version {envelope.version}, but this graphdsl reads {VERSION}"
        )
    content = _MESSAGES.parsed("Content", envelope.content)
    if unknown_fields(envelope) or envelope.digest != _digest(envelope.content) or content is None:
        raise damaged
    try:
        config = wire.read(content.config)
    except Fault:
        raise damaged from None
    if not 0 < content.hosts <= content.devices or content.devices % content.hosts:
        raise damaged
    if content.kind not in kinds:
        raise ValueFault(f"it needs a {kinds[0]}, but was given a {content.kind}")
    return Layout(config, content.hosts, content.devices), content


def common(layout: Layout) -> bytes:
    config, each = layout.config, layout.devices // layout.hosts
    if len(config.tables) * layout.devices > _MOST_ENTRIES:
        raise ValueFault(f"the tables times the devices are at most {_MOST_ENTRIES:,}")
    if layout.device_bytes(layout.devices) * layout.devices >= 2**63:
        raise ValueFault("the tables would take more than 2**63 bytes")
    shards = [
        {
            "table": table.name,
            "host": device // each,
            "device": device,
            "first_id": (ids := layout.ids_on(table, device)).start,
            "step": ids.step,
            "count": len(ids),
            "size": layout.table_bytes(table, layout.devices),
        }
        for table in config.tables
        for device in range(layout.devices)
    ]
    return sealed(COMMON, layout, shards=shards)


def allocations(layout: Layout, own: Iterable[int], devices: int) -> list[dict[str, Any]]:
    """Each slot's allocation on the devices `own`, with the tables split over `devices` in all."""
    found = []
    for device in own:
        offset = 0
        for table in layout.config.tables:
            size = layout.part_bytes(table, devices)
            for slot in table.slots:
                found.append(
                    {
                        "table": table.name,
                        "slot": slot,
                        "device": device,
                        "offset": offset,
                        "size": size,
                    }
                )
                offset += size
    return found


def is_ours(string: bytes) -> bool:
    return string.startswith(_MESSAGES["Envelope"](format=_FORMAT).SerializeToString())

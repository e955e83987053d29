"""Decodes the strings that the set-up ops return, for people and for tests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from graphdsl.embedding import strings, wire
from graphdsl.embedding.config import Config
from graphdsl.embedding.layout import Layout
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.locations import here, printable
from graphdsl.ir.opdef.constraints import Fault, ValueFault
from graphdsl.ir.text.printer import columns


class Shard(NamedTuple):
    """The ids of a table on one device, and their bytes with those of every slot."""

    table: str
    host: int
    device: int
    ids: range
    size: int


class Allocation(NamedTuple):
    """The bytes that one slot of a table takes on one device."""

    table: str
    slot: str
    device: int
    offset: int
    size: int


@attrs.frozen(repr=False)
class Description:
    """The content of a set-up string, which prints as a table.

    A plan has `shards`, and a host's memory has `allocations`.
    """

    kind: str
    config: Config
    shards: Sequence[Shard]
    allocations: Sequence[Allocation]

    @property
    def total_bytes(self) -> int:
        return sum(s.size for s in self.shards) + sum(a.size for a in self.allocations)

    def __repr__(self) -> str:
        entries: list[Any] = [*self.shards, *self.allocations]
        rows = [entries[0]._fields, *([_cell(value) for value in each] for each in entries)]
        return f"{self.kind}: {self.total_bytes:,} bytes\n{columns(rows)}"


def _cell(value: object) -> str:
    if isinstance(value, range):
        steps = f" by {value.step}" * (value.step > 1)
        return f"{value[0]} to {value[-1]}{steps}" if value else "none"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def describe(string: bytes | Config) -> Description:
    """Decodes a string from the set-up ops into a Description, which prints as a table.

    `string` is a common, memory or network config. A Config, or its bytes, gives the plan for a
    session of one device. The result has `kind`, `config`, `shards`, `allocations` and
    `total_bytes`. Raises InvalidArgumentError if the string cannot be read.

    >>> words = gd.embedding.Table("words", 1000, 128, num_features=1)
    >>> plan = gd.embedding.describe(gd.embedding.Config([words], batch_size_per_tensor_core=8))
    >>> plan.shards[0].ids, plan.total_bytes
    (range(0, 1000), 512000)
    """
    given: Any = string.item() if isinstance(string, np.ndarray) and string.size == 1 else string
    if not isinstance(given, bytes | Config):
        raise InvalidArgumentError(here(f"describe() takes bytes or a Config, not {given!r:.60}"))
    kinds, content = (strings.COMMON, strings.MEMORY, strings.MERGED, strings.NETWORK), bytes(given)
    try:
        if not strings.is_ours(content):
            content = strings.common(Layout.of(wire.read(content), 1, 1))
        layout, fields = strings.opened(content, *kinds)
    except (Fault, ValueFault) as fault:
        raise InvalidArgumentError(here(f"the string cannot be read: {fault}")) from None
    shards = [
        Shard(
            s.table,
            s.host,
            s.device,
            range(s.first_id, s.first_id + s.count * s.step, s.step or 1),
            s.size,
        )
        for s in fields.shards
    ]
    allocations = [
        Allocation(a.table, a.slot, a.device, a.offset, a.size) for a in fields.allocations
    ]
    return Description(fields.kind, layout.config, shards, allocations)

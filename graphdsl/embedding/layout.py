"""Where each id's row lies among hosts and devices, and how many bytes that takes."""

import math

import attrs
import numpy as np

from graphdsl.embedding.config import Config, Strategy, Table
from graphdsl.ir.types.dtypes import Array

_LANES, _SUBLANES, _FLOAT = 128, 8, 4


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def padded_bytes(rows: int, columns: int) -> int:
    """The bytes of a float32 matrix on a TPU v5e: tiled, and transposed if that is smaller."""

    def tiled(major: int, minor: int) -> int:
        height = min(_SUBLANES, 1 << (major - 1).bit_length())
        return rounded_up(major, height) * rounded_up(minor, _LANES) * _FLOAT

    return min(tiled(rows, columns), tiled(columns, rows))


def shard_ids(size: int, strategy: Strategy, shards: int, shard: int) -> range:
    """The ids of one shard. Under both strategies, the first `size % shards` have one id more."""
    if strategy == "mod":
        return range(shard, size, shards)
    each, longer = divmod(size, shards)
    start = shard * each + min(shard, longer)
    return range(start, start + each + (shard < longer))


@attrs.frozen
class Layout:
    """The placement of tables on hosts and devices.

    A table is one array. Each host's shard is a block of it, cut evenly among the host's devices.
    """

    config: Config
    hosts: int
    devices: int

    @staticmethod
    def of(config: Config, processes: int, devices: int) -> "Layout":
        """The layout for the hosts and cores that `config` names, or else for the session's."""
        hosts, cores = config.num_hosts or processes, config.num_tensor_cores
        return Layout(config, hosts, math.lcm(hosts, cores if cores > 1 else devices))

    def rows(self, table: Table) -> int:
        """The number of rows in a table's array, padded so that every device has as many."""
        return rounded_up(table.vocabulary_size, self.devices)

    def ids_on(self, table: Table, device: int) -> range:
        host, place = divmod(device, self.devices // self.hosts)
        own = shard_ids(table.vocabulary_size, self.config.sharding_strategy, self.hosts, host)
        each = self.rows(table) // self.devices
        return own[place * each : (place + 1) * each]

    def part_bytes(self, table: Table, devices: int) -> int:
        """The bytes of one slot of a table on each device, when it is split over `devices`."""
        return padded_bytes(self.rows(table) // devices, table.dimension)

    def table_bytes(self, table: Table, devices: int) -> int:
        """The bytes of all of a table's slots on each device, when it is split over `devices`."""
        return self.part_bytes(table, devices) * len(table.slots)

    def device_bytes(self, devices: int) -> int:
        return sum(self.table_bytes(table, devices) for table in self.config.tables)

    def rows_of(self, table: Table, ids: Array) -> Array:
        """The row of the table's array that holds each id."""
        if self.hosts == 1:
            return ids
        if self.config.sharding_strategy == "mod":
            row, host = np.divmod(ids, self.hosts)
        else:
            size = table.vocabulary_size
            starts = np.array(
                [shard_ids(size, "div", self.hosts, h).start for h in range(self.hosts)]
            )
            host = np.searchsorted(starts, ids, "right") - 1
            row = ids - starts[host]
        return np.asarray(host * (self.rows(table) // self.hosts) + row)

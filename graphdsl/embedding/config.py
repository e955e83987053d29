"""What TensorFlow's TPUEmbeddingConfiguration says, as Python classes."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import attrs

from graphdsl.embedding.optimizers import KINDS, SGD, Dynamic, Optimizer
from graphdsl.ir.locations import validation_error

Mode: TypeAlias = Literal["inference", "training", "backward_pass_only"]
Strategy: TypeAlias = Literal["div", "mod"]

_MOST_DEVICES = 2**14
_PLAIN = SGD()


def _check(is_valid: object, reason: str) -> None:
    if not is_valid:
        raise validation_error(reason)


def _is_text(name: object) -> bool:
    return isinstance(name, str) and name.isprintable()


def _count(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    is_valid = isinstance(value, numbers.Integral) and least <= int(value) <= most
    is_valid &= not isinstance(value, bool)  # which protobuf refuses
    _check(is_valid, f"{name} must be an integer from {least} to {most:,}, not {value!r}")


def _frozen(items: Sequence[Any]) -> Sequence[Any]:
    return tuple(items) if isinstance(items, list) else items


@attrs.frozen
class Table:
    """An embedding table of `vocabulary_size` rows, each of `dimension` float32s.

    `optimizer` is this package's SGD, Adagrad, Adam or FTRL, and by default SGD at a rate of 0.01.
    `num_features` is the number of features that share the table in a Config without `features`,
    and must otherwise be 0. An invalid value raises ValidationError.
    """

    name: str
    vocabulary_size: int
    dimension: int
    optimizer: Optimizer = _PLAIN
    num_features: int = 0

    def __attrs_post_init__(self) -> None:
        _check(_is_text(self.name), f"a table's name is printable text, not {self.name!r}")
        _count(f"the vocabulary_size of {self.name!r}", self.vocabulary_size, 1, 2**48)
        _count(f"the dimension of {self.name!r}", self.dimension, 1)
        _count(f"the num_features of {self.name!r}", self.num_features, 0)
        reason = f"a table's optimizer is one of gd.embedding's, not {self.optimizer!r}"
        _check(type(self.optimizer) in KINDS, reason)

    @property
    def slots(self) -> dict[str, float]:
        """The arrays that are stored for the table, by name, each with its default fill."""
        return {"parameters": 0.0, **self.optimizer.SLOTS}


@attrs.frozen
class Feature:
    """A named input of a Config, whose ids are looked up in `table`.

    `input_shape` is the shape of its samples, usually `[batch_size]`. Its activations have the
    shape `[*input_shape, table.dimension]`.
    """

    name: str
    table: Table
    input_shape: Sequence[int] = attrs.field(converter=_frozen)

    def __attrs_post_init__(self) -> None:
        _check(_is_text(self.name), f"a feature's name is printable text, not {self.name!r}")
        _check(isinstance(self.table, Table), f"a feature has a Table, not {self.table!r}")
        reason = f"the input_shape of {self.name!r} must list 1 size or more"
        _check(isinstance(self.input_shape, tuple) and self.input_shape, reason)
        for size in self.input_shape:
            _count(f"a size in the input_shape of {self.name!r}", size, 1)
        _count(f"the number of samples of {self.name!r}", math.prod(self.input_shape), 1)


class Activation(NamedTuple):
    """The name, table and sample shape of a feature, or of a table if there are no features."""

    name: str
    table_id: int
    shape: tuple[int, ...]


@attrs.frozen
class Config:
    """The configuration for the TPUEmbedding ops. A `Layer` builds its own.

    Give either `features`, or else `batch_size_per_tensor_core` and each table's `num_features`.
    `mode` is "training", "inference" or "backward_pass_only". `sharding_strategy` splits ids among
    hosts in contiguous ranges for "div", and by remainder for "mod". A `num_hosts` or
    `num_tensor_cores` of 0 means the session's. An inconsistent configuration raises
    ValidationError.

    `bytes(config)` is TensorFlow's serialized TPUEmbeddingConfiguration.
    """

    tables: Sequence[Table] = attrs.field(converter=_frozen)
    features: Sequence[Feature] = attrs.field(default=(), converter=_frozen)
    batch_size_per_tensor_core: int = attrs.field(default=0, kw_only=True)
    mode: Mode = attrs.field(default="training", kw_only=True)
    sharding_strategy: Strategy = attrs.field(default="div", kw_only=True)
    num_hosts: int = attrs.field(default=0, kw_only=True)
    num_tensor_cores: int = attrs.field(default=0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for field, kind in (("tables", Table), ("features", Feature)):
            items = getattr(self, field)
            is_list = isinstance(items, tuple) and all(isinstance(x, kind) for x in items)
            _check(is_list, f"{field} is a list of {kind.__name__}s, not {items!r}")
        _check(self.tables, "a configuration has at least one table")
        _check(
            len(set(self.names)) == len(self.names), f"two of the tables {self.names} have one name"
        )
        _check(
            self.mode in get_args(Mode), f"mode must be one of {get_args(Mode)}, not {self.mode!r}"
        )
        strategy = self.sharding_strategy
        _check(strategy in get_args(Strategy), f"the strategy is 'div' or 'mod', not {strategy!r}")
        _count("batch_size_per_tensor_core", self.batch_size_per_tensor_core, 0)
        _count("num_hosts", self.num_hosts, 0, _MOST_DEVICES)
        _count("num_tensor_cores", self.num_tensor_cores, 0, _MOST_DEVICES)
        reason = f"{self.num_hosts} hosts cannot have {self.num_tensor_cores} cores between them"
        _check(
            self.num_tensor_cores < 2 or self.num_tensor_cores % (self.num_hosts or 1) == 0, reason
        )
        _check(
            self.tags == list(range(len(self.tags))),
            f"the tags of the dynamic rates, {self.tags}, must count up from 0",
        )
        self._check_style()

    def _check_style(self) -> None:
        counts = [self.batch_size_per_tensor_core, *(table.num_features for table in self.tables)]
        if not self.features:
            reason = "without features, the batch size and each num_features must be 1 or more"
            _check(all(counts), reason)
            _count("a table's number of samples", counts[0] * max(counts[1:]), 1)
            return
        _check(not counts[0], "with features, the batch size must be 0")
        for table in self.tables:
            _check(
                not table.num_features, f"with features, {table.name!r} can have no num_features"
            )
        known, used = set(self.tables), {feature.table for feature in self.features}
        for feature in self.features:
            _check(feature.table in known, f"the table of {feature.name!r} is not among the tables")
        for table in self.tables:
            _check(table in used, f"the table {table.name!r} has no feature")

    @functools.cached_property
    def names(self) -> list[str]:
        """The tables' names, with "#" and the position for a table that has none."""
        return [table.name or f"#{index}" for index, table in enumerate(self.tables)]

    @functools.cached_property
    def tags(self) -> list[int]:
        """The sorted tags of the tables' Dynamic learning rates."""
        rates = (table.optimizer.learning_rate for table in self.tables)
        return sorted({rate.tag for rate in rates if isinstance(rate, Dynamic)})

    @functools.cached_property
    def inputs(self) -> list[Activation]:
        """An entry for each feature, or for each table if there are no features."""
        if not self.features:
            counts = (self.batch_size_per_tensor_core * table.num_features for table in self.tables)
            return [Activation(self.names[i], i, (count,)) for i, count in enumerate(counts)]
        index = {table: i for i, table in enumerate(self.tables)}
        return [
            Activation(each.name or f"#{i}", index[each.table], tuple(each.input_shape))
            for i, each in enumerate(self.features)
        ]

    def __bytes__(self) -> bytes:
        from graphdsl.embedding import wire  # which builds these classes

        return wire.written(self)

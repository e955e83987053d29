"""Converts between Config and TPUEmbeddingConfiguration, refusing unsupported settings."""

import functools
from typing import Any, get_args

import attrs

from graphdsl.embedding.config import Config, Feature, Mode, Strategy, Table
from graphdsl.embedding.optimizers import KINDS, SGD, Dynamic, Optimizer
from graphdsl.errors import ValidationError
from graphdsl.formats.protobuf import Messages, unknown_fields
from graphdsl.ir.opdef.constraints import Fault

_MESSAGES = Messages(
    Configuration="Table[] table_descriptor 1, int32 mode 2, int32 batch_size_per_tensor_core 3, "
    "int32 num_hosts 4, int32 num_tensor_cores 5, int32 sharding_strategy 6, "
    "bool pipeline_execution_with_tensor_core 7, string profile_data_directory 9, "
    "Feature[] feature_descriptor 10, Spmd spmd_sharding 11",
    Table="string name 1, int64 vocabulary_size 2, int32 dimension 3, int32 num_features 4, "
    "Parameters optimization_parameters 5",
    Feature="string name 1, int32 table_id 2, int32[] input_shape 3",
    Spmd="bool enabled 1, int32 num_cores_per_replica 2",
    Parameters="Limits limits 2, Empty Adagrad 3, Empty SGD 4, FTRL FTRL 5, Adam Adam 6, "
    "Limits gradient_limits 7, Rate learning_rate 13, float weight_decay_factor 16, "
    "int32 gradient_accumulation_status 17, Status hot_id_replication_configuration 18, "
    "bool multiply_weight_decay_factor_by_learning_rate 22, "
    "Quantization simulated_quantization 27, int32 low_dimensional_packing_status 28",
    Rate="float? constant 1, Tag dynamic 2",
    Tag="int32 tag 1",
    Limits="Value lower 1, Value upper 2",
    Value="float value 1",
    Empty="",
    Status="int32 status 1",
    Quantization="bool enabled 1, Limits clipping_limits 2, int32 num_buckets 3",
    Adam="float beta1 3, float beta2 4, float epsilon 5, bool use_non_lazy_adam 8, "
    "bool use_sum_inside_sqrt 10",
    FTRL="float l1 1, float l2 2, float lr_power 3, bool multiply_linear_by_lr 6, float beta 7, "
    "bool allow_zero_accumulator 8",
)
_MODES, _STRATEGIES = (None, *get_args(Mode)), get_args(Strategy)
_ON, _OFF = 1, 2
_LIMITS, _ENDS = ("limits", "gradient_limits"), ("lower", "upper")


def _own_fields(kind: type[Optimizer]) -> list[str]:
    return [field.name for field in attrs.fields(kind)[len(attrs.fields(Optimizer)) :]]


def written(config: Config) -> bytes:
    message = _MESSAGES["Configuration"](
        mode=_MODES.index(config.mode),
        batch_size_per_tensor_core=config.batch_size_per_tensor_core,
        num_hosts=config.num_hosts,
        num_tensor_cores=config.num_tensor_cores,
        sharding_strategy=_STRATEGIES.index(config.sharding_strategy),
    )
    for table in config.tables:
        optimizer, rate = table.optimizer, table.optimizer.learning_rate
        kind = type(optimizer)
        parameters: dict[str, Any] = {
            kind.__name__: {name: getattr(optimizer, name) for name in _own_fields(kind)},
            "learning_rate": {"dynamic": attrs.asdict(rate)}
            if isinstance(rate, Dynamic)
            else {"constant": rate},
        }
        for name in _LIMITS:
            pairs = zip(_ENDS, getattr(optimizer, name), strict=True)
            parameters[name] = {end: {"value": v} for end, v in pairs if v is not None} or None
        message.table_descriptor.add(
            name=table.name,
            vocabulary_size=table.vocabulary_size,
            dimension=table.dimension,
            num_features=table.num_features,
            optimization_parameters=parameters,
        )
    for feature, (_, table_id, shape) in zip(config.features, config.inputs, strict=False):
        message.feature_descriptor.add(name=feature.name, table_id=table_id, input_shape=shape)
    return bytes(message.SerializeToString())


@functools.lru_cache(maxsize=16)
def read(content: bytes) -> Config:
    """Parses a serialized configuration. Raises Fault if it is invalid or unsupported."""
    if (message := _MESSAGES.parsed("Configuration", content)) is None:
        raise Fault("config is not a serialized TPUEmbeddingConfiguration")
    if not 0 < message.mode < len(_MODES):
        raise Fault("the mode of config is UNSPECIFIED", hint="set it to TRAINING or INFERENCE")
    _refuse(
        "config",
        pipeline_execution_with_tensor_core=message.pipeline_execution_with_tensor_core,
        profile_data_directory=message.profile_data_directory,
        spmd_sharding=message.spmd_sharding.enabled,
        sharding_strategy=message.sharding_strategy not in range(len(_STRATEGIES)),
    )
    try:
        tables = [
            Table(
                t.name, t.vocabulary_size, t.dimension, _optimizer(t, message.mode), t.num_features
            )
            for t in message.table_descriptor
        ]
        _refuse_unknown(message)
        # Tables compare by value, so unnamed ones get the distinct names that errors use.
        tables = [attrs.evolve(t, name=t.name or f"#{i}") for i, t in enumerate(tables)]
        for each in message.feature_descriptor:
            if each.table_id not in range(len(tables)):
                raise Fault(
                    f"the feature {each.name!r} has the table_id {each.table_id}, of no table"
                )
        return Config(
            tables,
            [
                Feature(f.name, tables[f.table_id], list(f.input_shape))
                for f in message.feature_descriptor
            ],
            batch_size_per_tensor_core=message.batch_size_per_tensor_core,
            mode=_MODES[message.mode],
            sharding_strategy=_STRATEGIES[message.sharding_strategy],
            num_hosts=message.num_hosts,
            num_tensor_cores=message.num_tensor_cores,
        )
    except ValidationError as error:
        raise Fault(f"in config, {error.diagnostics[0].headline}") from None


def _optimizer(table: Any, mode: int) -> Optimizer:
    given, owner = table.optimization_parameters, f"the table {table.name!r}"
    kinds = [kind for kind in KINDS if given.HasField(kind.__name__)]
    if not kinds and _MODES[mode] == "inference" and not unknown_fields(given):
        kinds = [SGD]  # which has no slots
    if len(kinds) != 1:
        raise Fault(f"{owner} needs one of the optimisers SGD, Adagrad, Adam and FTRL")
    limits: dict[str, Any] = {
        name: tuple(getattr(pair, end).value if pair.HasField(end) else None for end in _ENDS)
        for name, pair in ((name, getattr(given, name)) for name in _LIMITS)
    }
    is_linear = kinds == [SGD] and set(limits.values()) == {(None, None)}
    accumulations = (0, _ON, _OFF) if is_linear else (0, _ON)
    _refuse(
        owner,
        weight_decay_factor=given.weight_decay_factor,
        use_non_lazy_adam=given.Adam.use_non_lazy_adam,
        simulated_quantization=given.simulated_quantization.enabled,
        low_dimensional_packing_status=given.low_dimensional_packing_status not in (0, _OFF),
        hot_id_replication_configuration=given.hot_id_replication_configuration.status
        not in (0, _OFF),
        gradient_accumulation_status=given.gradient_accumulation_status not in accumulations,
    )
    rate, own = given.learning_rate, getattr(given, kinds[0].__name__)
    return kinds[0](
        Dynamic(rate.dynamic.tag) if rate.HasField("dynamic") else rate.constant,
        **limits,
        **{name: getattr(own, name) for name in _own_fields(kinds[0])},
    )


def _refuse(owner: str, **settings: object) -> None:
    if listed := ", ".join(name for name, is_set in settings.items() if is_set):
        raise Fault(f"{owner} sets {listed}, which graphdsl does not support")


def _refuse_unknown(outermost: Any) -> None:
    pending = [("config", outermost)]
    for path, message in pending:
        for number in unknown_fields(message):
            _refuse(path, **{f"field number {number}": True})
        for field, value in message.ListFields():
            if field.message_type:
                items = [value] if hasattr(value, "ListFields") else value
                pending += ((f"{path}.{field.name}", item) for item in items)

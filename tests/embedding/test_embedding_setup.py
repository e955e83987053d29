"""Plans, memory, and the steps that set embedding tables up."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from embedding_model import OPTIMIZERS
from helpers import assert_same
from hypothesis import given, strategies as st

import graphdsl as gd
from graphdsl import embedding, ops
from graphdsl.embedding import Config, Table, describe
from graphdsl.embedding.layout import Layout

SAMPLES = Path(__file__).parents[1] / "samples"


def config_of(*shapes, optimizer=OPTIMIZERS[0], **options):
    tables = [Table(f"t{i}", *shape, optimizer, 1) for i, shape in enumerate(shapes)]
    return Config(tables, batch_size_per_tensor_core=2, **options)


class Steps:
    """Runs one op at a time, on strings."""

    def __init__(self, backend="numpy", **options):
        self.session = gd.Session(gd.Graph(), backend, **options)

    def __getattr__(self, name):
        return lambda *args: self.session.run(
            getattr(ops, name).create(self.session.graph.scope, *args)
        )

    def strings(self, config):
        common = self.ExecuteTPUEmbeddingPartitioner(config)
        memory = self.ConfigureTPUEmbeddingMemory(common)
        merged = self.CollateTPUEmbeddingMemory([memory])
        return common, memory, merged, self.ConfigureTPUEmbeddingHost(common, merged, config)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1000, 1), 4096), ((1001, 3), 16_384), ((100, 64), 32_768), ((7, 256), 8192),
        ((25_000, 100), 10_436_608), ((25_000, 128), 12_800_000),
    ],
)  # fmt: skip
def test_bytes_have_tile_padding_and_slots(shape, size):
    totals = [describe(config_of(shape, optimizer=each)).total_bytes for each in OPTIMIZERS[:4]]
    assert totals == [size, 2 * size, 3 * size, 3 * size]


@pytest.mark.parametrize(
    "make",
    [
        lambda: config_of((3, True)),
        lambda: config_of((3, 2), num_hosts=True),
        lambda: Config([Table("t", 3, 2, num_features=1)], batch_size_per_tensor_core=True),
        lambda: Config(
            [t := Table("t", 3, 2)],
            [embedding.Feature("f", t, [1])],
            batch_size_per_tensor_core=0.0,
        ),
    ],
)
def test_a_count_that_protobuf_would_refuse_is_refused_where_it_is_given(make):
    with pytest.raises(gd.ValidationError, match="must be an integer from"):
        make()


configs = st.builds(
    lambda shapes, optimizer, hosts, each, strategy: config_of(
        *shapes,
        optimizer=optimizer,
        num_hosts=hosts,
        num_tensor_cores=hosts * each,
        sharding_strategy=strategy,
    ),
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 140)), min_size=1, max_size=3),
    st.sampled_from(OPTIMIZERS),
    st.integers(1, 5),
    st.sampled_from([4, 8]),
    st.sampled_from(["div", "mod"]),
)


@given(configs)
def test_shards_cover_every_id_once_and_say_where_its_row_is(config):
    shards, layout = describe(config).shards, Layout.of(config, 1, 1)
    for table in config.tables:
        own, ids = (
            [each for each in shards if each.table == table.name],
            np.arange(table.vocabulary_size),
        )
        assert sorted(i for each in own for i in each.ids) == list(ids)
        for host in range(config.num_hosts):
            is_mod = config.sharding_strategy == "mod"
            expected = (
                ids[host :: config.num_hosts]
                if is_mod
                else np.array_split(ids, config.num_hosts)[host]
            )
            assert [i for each in own if each.host == host for i in each.ids] == list(expected)
        for each in own:
            first = each.device * layout.rows(table) // layout.devices
            assert_same(
                layout.rows_of(table, np.array(each.ids, int)), first + np.arange(len(each.ids))
            )


@given(configs, st.sampled_from([None, gd.Mesh(a=2), gd.Mesh(a=2, b=2)]), st.floats(0, 2))
def test_allocations_neither_overlap_nor_pass_the_budget(config, mesh, share):
    needed = describe(Steps(mesh=mesh).strings(config)[1]).total_bytes
    steps = Steps(mesh=mesh, embedding_budget=(budget := int(needed * share)))
    if budget < needed:
        with pytest.raises(
            gd.ResourceExhaustedError, match=f"need {needed} bytes.* {budget} are.*'t"
        ):
            steps.strings(config)
        assert not steps.session._executor.variables.cells
        return
    found = describe(steps.strings(config)[1]).allocations
    devices, slots = range(mesh.size if mesh else 1), config.tables[0].slots
    assert sorted(each[:3] for each in found) == sorted(
        itertools.product(config.names, slots, devices)
    )
    for a, b in itertools.combinations(found, 2):
        assert (
            a.device != b.device or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
        )
    assert sum(t.vocabulary_size * t.dimension * 4 * len(slots) for t in config.tables) <= needed


def test_memory_is_reserved_on_the_devices_and_the_default_budget_refuses_a_vast_table():
    steps = Steps("jax", mesh=gd.Mesh(a=2, b=2))
    with pytest.raises(gd.ResourceExhaustedError, match=r"the largest are 't1' .*'t0'"):
        steps.strings(config_of((10, 10), (10**12, 128)))
    steps.strings(config_of((6, 2)))
    steps.strings(config_of((1001, 3), optimizer=OPTIMIZERS[1]))  # which takes the place of that
    held = [
        cell.value
        for cell in steps.session._executor.variables.cells.values()
        if cell.value is not None
    ]
    assert [[part.data.shape for part in v.addressable_shards] for v in held] == [
        [(251, 3)] * 4
    ] * 2


@pytest.mark.parametrize("finalize_first", [False, True])
def test_the_steps_in_either_order(finalize_first):
    steps, config = Steps(), config_of((4, 2))
    common, _, merged, network = steps.strings(config)
    last = [
        lambda: steps.ConnectTPUEmbeddingHosts([network]),
        lambda: steps.FinalizeTPUEmbedding(common, merged),
    ]
    names = ["ConnectTPUEmbeddingHosts", "FinalizeTPUEmbedding"]
    for position in (1, 0) if finalize_first else (0, 1):
        assert not steps.IsTPUEmbeddingInitialized()
        with pytest.raises(
            gd.FailedPreconditionError, match=f"{min(n for n in names if n)} must run first"
        ):
            steps.EnqueueTPUEmbeddingIntegerBatch([[0, 1]], "training", 0)
        last[position]()
        names[position] = ""
    assert steps.IsTPUEmbeddingInitialized() and steps.IsTPUEmbeddingInitialized(config)
    assert not steps.IsTPUEmbeddingInitialized(config_of((5, 2)))


def test_a_step_out_of_order_names_the_missing_one(tmp_path):
    config, steps = config_of((4, 2)), Steps()
    common, memory, merged, network = Steps().strings(config)

    def needs(missing, step, *args):
        with pytest.raises(
            gd.FailedPreconditionError, match=f"{step}.*: .*{missing}.* must run first"
        ):
            getattr(steps, step)(*args)

    needs("ConfigureTPUEmbeddingMemory", "ConfigureTPUEmbeddingHost", common, merged, config)
    needs("ConfigureTPUEmbeddingMemory", "FinalizeTPUEmbedding", common, merged)
    needs("ConfigureTPUEmbeddingMemory", "RecvTPUEmbeddingActivations", 1, config)
    steps.ConfigureTPUEmbeddingMemory(common)
    needs("CollateTPUEmbeddingMemory", "FinalizeTPUEmbedding", common, memory)
    needs("ConfigureTPUEmbeddingHost", "ConnectTPUEmbeddingHosts", [network])
    steps.ConfigureTPUEmbedding(config)
    steps.LoadTPUEmbeddingStochasticGradientDescentParameters(np.ones((2, 2), np.float32), 2, 0, 0)
    needs("LoadTPUEmbeddingStochastic.*'t0'", "RecvTPUEmbeddingActivations", 1, config)
    needs(
        "RecvTPUEmbeddingActivations",
        "SendTPUEmbeddingGradients",
        [np.ones((2, 2), "f")],
        [],
        config,
    )
    with pytest.raises(gd.FailedPreconditionError, match="every shard"):
        steps.session.save(tmp_path / "state.safetensors")
    with pytest.raises(gd.FailedPreconditionError, match="already holds the tables"):
        steps.ConfigureTPUEmbedding(config_of((5, 2)))


def test_corrupt_strings_and_those_of_other_plans():
    config, steps = config_of((4, 2)), Steps()
    other, _, other_merged, other_network = steps.strings(config_of((5, 2)))
    common, memory, merged, _ = steps.strings(config)
    flipped = (common[:i] + bytes([common[i] ^ 1]) + common[i + 1 :] for i in range(len(common)))
    for string in [*flipped, common[:-1], common + b"\x28\x01", b"", bytes(config), memory]:
        with pytest.raises(gd.InvalidArgumentError, match=r"damaged|version|was given a memory"):
            steps.ConfigureTPUEmbeddingMemory(string)
    for step, *args, reason in [
        ("FinalizeTPUEmbedding", common, other_merged, "different plans"),
        ("FinalizeTPUEmbedding", other, other_merged, "another plan"),
        ("ConnectTPUEmbeddingHosts", [other_network], "another plan"),
        ("CollateTPUEmbeddingMemory", [memory, memory], "each of 1 hosts"),
        ("ConfigureTPUEmbeddingHost", common, merged, config_of((5, 2)), "not the one"),
    ]:
        with pytest.raises(gd.InvalidArgumentError, match=reason):
            getattr(steps, step)(*args)
    with pytest.raises(gd.InvalidArgumentError, match="plan is for 1 devices"):
        Steps(mesh=gd.Mesh(a=2)).ConfigureTPUEmbeddingMemory(common)
    with pytest.raises(gd.InvalidArgumentError, match="cannot be read"):
        describe(b"\xff")


def test_the_frozen_strings_still_set_a_session_up():
    common, memory, merged, network = (
        (SAMPLES / f"v1-embedding-{kind}.bin").read_bytes()
        for kind in ("common", "memory", "merged", "network")
    )
    steps = Steps()
    steps.ConfigureTPUEmbeddingMemory(common)
    steps.ConfigureTPUEmbeddingHost(
        common, steps.CollateTPUEmbeddingMemory([memory]), describe(common).config
    )
    steps.ConnectTPUEmbeddingHosts([network])
    steps.FinalizeTPUEmbedding(common, merged)
    assert steps.IsTPUEmbeddingInitialized()
    assert str(describe(memory)).splitlines() == [
        "memory_config: 32,768 bytes",
        "table  slot          device  offset  size",
        "t0     parameters    0       0       16,384",
        "t0     accumulators  0       16,384  16,384",
    ]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda s: Table("t", 0, 1), "vocabulary_size"),
        (lambda s: Table("t", 1, 1, gd.optimizers.SGD()), "one of gd.embedding's"),
        (lambda s: embedding.SGD(limits=(1, 0)), "a lower and an upper bound"),
        (lambda s: embedding.Adam(use_sum_inside_sqrt=0.5), "True or False"),
        (lambda s: Table("\ud800", 1, 1), "printable text"),
        (
            lambda s: ops.EnqueueTPUEmbeddingArbitraryTensorBatch.create(s, [0], [[0]], [[]], ""),
            "1 or 2 axes",
        ),
        (lambda s: embedding.Adam(beta2=2), "from 0 to 1"),
        (lambda s: embedding.FTRL(0), "divides by the learning rate"),
        (lambda s: embedding.Adam("fast"), "must be a number"),
        (lambda s: Config([Table("t", 1, 1)]), "without features"),
        (lambda s: config_of((1, 1), num_hosts=2, num_tensor_cores=3), "2 hosts cannot have 3"),
        (lambda s: ops.ExecuteTPUEmbeddingPartitioner.create(s, b"\xff"), "not a serialized"),
        (
            lambda s: ops.ConfigureTPUEmbedding.create(s, bytes(config_of((1, 1))) + b"\x60\x01"),
            "number 12",
        ),
        (lambda s: ops.ConfigureTPUEmbeddingMemory.create(s, [b"a"]), "must be a scalar"),
        (
            lambda s: ops.RecvTPUEmbeddingActivations.create(s, 2, config_of((1, 1))),
            "gives 1 outputs",
        ),
        (
            lambda s: ops.RetrieveTPUEmbeddingADAMParameters.create(s, 1, 0),
            "table_id or a table_name",
        ),
        (lambda s: ops.RetrieveTPUEmbeddingADAMParameters.create(s, 1, 1, 0), "no shard 1"),
    ],
)
def test_refused_as_it_is_built(graph, make, reason):
    with pytest.raises(gd.ValidationError, match=f"test_embedding_setup.py:.*{reason}"):
        make(graph.scope)

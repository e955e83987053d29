"""Datasets, iterators and the memory cache. The oracle tests compare pipelines with tf.data."""

import gc
import threading

import numpy as np
import pytest
from helpers import assert_same, floats

import graphdsl as gd
from graphdsl import ops
from graphdsl.data.shuffle import philox_word

LONGS = {"output_types": [gd.int64], "output_shapes": [()]}


def reader(graph, handle):
    """The ops that start a pass over a dataset of integers, and take from it."""
    iterator = ops.IteratorV2.create(graph.scope, **LONGS)
    start = ops.MakeIterator.create(graph.scope, handle, iterator)
    return start, ops.IteratorGetNext.create(graph.scope, iterator, **LONGS).components[0]


def rest(session, fetch):
    found = []
    while len(found) < 1000:
        try:
            found.append(session.run(fetch))
        except gd.OutOfRangeError:
            return found
    raise AssertionError("it does not end")


def elements(dataset, backend="numpy", **options):
    iterator = dataset.make_iterator()
    with gd.Session(dataset.handle.op.env, backend, **options) as session:
        session.run(iterator.initializer)
        return rest(session, iterator.get_next())


@pytest.fixture
def counted(graph):
    """Makes `range(...)`, and notes in `.computed` each element as it is computed."""

    def make(*ends, fails_at=None):
        def note(n):
            make.computed.append(int(n))
            return 1 // (int(n) != fails_at) * n

        return gd.data.range(*ends).map(lambda n: gd.py_func(note, [n], gd.int64, ()))

    make.computed = []
    return make


def test_slices_find_their_graph_at_any_depth():
    with gd.Graph():
        x = gd.constant([1, 2])
    assert elements(gd.data.from_tensor_slices(({"a": x},))) == [({"a": 1},), ({"a": 2},)]
    assert_same(elements(gd.data.from_tensor_slices([x, x * 2]))[1], [2, 4], np.int32)


def test_a_whole_pipeline(graph, backend):
    images, labels = np.arange(12.0, dtype=np.float32).reshape(6, 2), np.arange(6)
    scale = gd.constant(2.0)
    data = gd.data.from_tensor_slices((images, {"label": labels, "word": list("abcdef")}))
    data = (
        data.map(lambda x, y: {"x": x * scale, **y})
        .cache()
        .shuffle(6)
        .batch(4)
        .repeat(2)
        .prefetch(2)
    )
    found = elements(data, backend)
    assert [len(batch["x"]) for batch in found] == [4, 2, 4, 2]
    for batch in found:
        assert_same(batch["x"], images[batch["label"]] * 2, np.float32)
        assert batch["word"].tolist() == [b"abcdef"[n : n + 1] for n in batch["label"]]
    assert sorted(np.concatenate([batch["label"] for batch in found[:2]])) == list(range(6))
    assert [op.type for op in graph.operations if "Cache" in op.type] == [
        "DummyMemoryCache",
        "CacheDatasetV2",
    ]
    assert gd.dumps(gd.extract([], list(gd.loads(gd.dumps(graph)).operations))) == gd.dumps(graph)


def test_batches_have_a_static_size_when_all_are_full(graph):
    numbers = gd.data.range(6)
    datasets = [
        numbers.batch(3),
        numbers.batch(4, True),
        numbers.repeat().batch(4),
        numbers.batch(4),
    ]
    sizes = [each.make_iterator().get_next().shape for each in datasets]
    assert sizes[:3] == [(3,), (4,), (4,)] and not sizes[3].is_static


def test_sizes_and_data_may_be_fed(graph, backend):
    x, size = floats("n", "m"), gd.placeholder(gd.int64, ())
    iterator = (
        gd.data.from_tensor_slices(x)
        .map(lambda row: gd.sum(row) / x.shape[1])
        .batch(size)
        .make_iterator()
    )
    session, value = gd.Session(graph, backend), np.float32([[1, 3], [5, 7], [0, 0]])
    session.run(iterator.initializer, {x: value, size: 2})
    value[:] = -1
    assert [each.tolist() for each in rest(session, iterator.get_next())] == [[2, 6], [0]]


def test_get_next_in_a_device_loop(graph, modules):
    iterator, total = (
        gd.data.range(5).map(lambda n: n * n).make_iterator(),
        gd.variable(0, dtype=gd.int64),
    )
    take = gd.function(iterator.get_next)
    loop = gd.while_loop(lambda _: True, lambda _: total.assign_add(take()), (total,))
    session = gd.Session(graph)
    with pytest.raises(gd.FailedPreconditionError, match="run its initializer"):
        session.run(loop)
    session.run(iterator.initializer)
    for _ in range(2):
        with pytest.raises(gd.OutOfRangeError, match="End of sequence"):
            session.run(loop)
        assert session.run(total) == 30
    assert any("stablehlo.while" in module.text for module in modules)


def test_a_map_draws_afresh_for_each_element(graph):
    noisy = gd.data.range(5).map(lambda _: gd.random.uniform()).repeat(2)
    assert len(set(map(float, elements(noisy)))) == 10 and elements(noisy, seed=1) == elements(
        noisy, seed=1
    )


def test_the_worked_shuffle(graph):
    def shuffled(reshuffle):
        numbers, generator = gd.data.range(8).handle, ops.DummySeedGenerator.create(graph.scope)
        once = ops.ShuffleDatasetV3.create(
            graph.scope, numbers, 8, 1, 2, generator, reshuffle_each_iteration=reshuffle
        )
        start, take = reader(graph, ops.RepeatDataset.create(graph.scope, once, 2))
        session = gd.Session(graph, "numpy")
        session.run(start)
        return "".join(map(str, rest(session, take)))

    assert (shuffled(True), shuffled(False)) == ("41265037" + "75402613", "74203615" * 2)
    assert philox_word(0, 0, 0) == 0x6627E8D5  # from Random123's known answers


def test_an_unseeded_shuffle_follows_the_sessions_seed(graph):
    data = gd.data.range(20).shuffle(20)
    assert elements(data, seed=1) == elements(data, seed=1) != elements(data, seed=2)


def test_edges(counted):
    assert elements(gd.data.range(0).repeat()) == elements(gd.data.range(3).repeat(0)) == []
    assert elements(gd.data.range(7, 0, -3).take(-1).prefetch(0)) == [7, 4, 1]
    assert elements(counted(9).take(2)) == counted.computed == [0, 1]


def test_prefetch_is_a_thread_that_reads_ahead_and_ends(graph):
    third, threads = threading.Event(), set()

    def note(n):
        threads.add(threading.current_thread())
        return third.set() or n if n == 2 else n

    iterator = (
        gd.data.range(10**9)
        .map(lambda n: gd.py_func(note, [n], gd.int64, ()))
        .prefetch(2)
        .make_iterator()
    )
    session = gd.Session(graph, "numpy")
    session.run([iterator.initializer, iterator.get_next()])
    assert third.wait(60)
    session.run(iterator.initializer)
    (thread,) = threads
    thread.join(60)
    assert thread is not threading.current_thread() and not thread.is_alive()


@pytest.mark.parametrize("ahead", [0, 2])
def test_an_error_takes_only_its_own_element(graph, counted, ahead):
    iterator = counted(4, fails_at=1).prefetch(ahead).make_iterator()
    session, take = gd.Session(graph, "numpy"), iterator.get_next()
    assert session.run([iterator.initializer, take])[1] == 0
    with pytest.raises(gd.InvalidArgumentError, match="ZeroDivisionError"):
        session.run(take)
    assert rest(session, take) == [2, 3]


def test_a_timeout_loses_no_element(graph):
    gate = threading.Semaphore(3)
    slow = gd.data.range(8).map(
        lambda n: gd.py_func(lambda n: gate.acquire(timeout=60) * n, [n], gd.int64, ())
    )
    iterator = slow.prefetch(1).batch(2).make_iterator()
    session, both = gd.Session(graph, "numpy"), [iterator.get_next(), iterator.get_next()]
    session.run(iterator.initializer)
    with pytest.raises(gd.DeadlineExceededError):
        session.run(both, timeout=0.3)
    gate.release(5)
    assert np.concatenate(rest(session, both[0])).tolist() == list(range(8))


def test_iterators_with_a_shared_name_are_one(graph):
    a, b = (ops.IteratorV2.create(graph.scope, **LONGS, shared_name="it") for _ in range(2))
    session = gd.Session(graph, "numpy")
    session.run(ops.MakeIterator.create(graph.scope, gd.data.range(2).handle, a))
    wrong = ops.IteratorGetNext.create(graph.scope, b, [gd.int8], [()])
    with pytest.raises(gd.InvalidArgumentError, match=r"still there, is \[int64\[\]\]"):
        session.run(wrong.op)
    assert rest(session, ops.IteratorGetNext.create(graph.scope, b, **LONGS)) == [0, 1]


FAILURES = {
    "ragged": (
        lambda: gd.data.range(3).map(lambda n: gd.arange(n)).batch(2),
        r"shapes \[0\] and \[1\]",
    ),
    "batch": (lambda: gd.data.range(3).batch(gd.constant(0)), "at least 1 element"),
    "step": (lambda: gd.data.range(0, 3, gd.constant(0)), "cannot be 0"),
    "lengths": (lambda: gd.data.from_tensor_slices(([1], [1, 2])), "first axes must be equal"),
    "scalar": (lambda: gd.data.from_tensor_slices(1), "at least 1 axis"),
    "file": (lambda: gd.data.range(3).cache("no folder/prefix"), "cannot be written: No such"),
    "arguments": (lambda: gd.data.range(3).map(lambda a, b: a), r"function\(element\)"),
    "write": (
        lambda: gd.data.range(3).map(gd.variable(0, dtype="int64").assign),
        "cannot write a variable",
    ),
    "shuffle": (lambda: gd.data.range(3).shuffle(0), "at least 1"),
}


@pytest.mark.parametrize(("build", "message"), FAILURES.values(), ids=FAILURES)
def test_bad_pipelines(graph, build, message):
    with pytest.raises(gd.GraphError, match=message) as caught:
        elements(build())
    assert caught.value.diagnostics[0].file == __file__


def test_the_explicit_ops_check_what_they_are_given(graph):
    session, scope = gd.Session(graph, "numpy"), graph.scope
    for handle, message in [
        (gd.data.from_tensor_slices([1.5]).handle, "is given elements of"),
        (ops.CacheDataset.create(scope, gd.data.range(1).handle, "a\0b"), "a file's name"),
        (ops.Prelinearize.create(scope, 1), "it needs a dataset"),
        (
            ops.TakeDataset.create(scope, gd.data.range(1).handle, 1, output_shapes=[(2,)]),
            "but it declares",
        ),
    ]:
        with pytest.raises(gd.InvalidArgumentError, match=message):
            session.run(reader(graph, handle)[0])


# The memory cache, case by case.
def cached(graph, dataset, handle):
    return ops.CacheDatasetV2.create(graph.scope, dataset.handle, "", handle)


def passes(graph, session, value, count=2):
    """Iterators over one dataset value. Each is a function that starts it, and a fetch."""
    fed = gd.placeholder(gd.variant, ())
    pairs = [reader(graph, fed) for _ in range(count)]
    return [(lambda start=start: session.run(start, {fed: value}), take) for start, take in pairs]


def whole(graph, session, value):
    ((start, take),) = passes(graph, session, value, 1)
    start()
    return rest(session, take)


def test_a_dummy_handle_shares_nothing(graph, counted):
    dummy, session = ops.DummyMemoryCache.create(graph.scope), gd.Session(graph, "numpy")
    old = ops.CacheDataset.create(graph.scope, counted(20, 22).handle, "")
    values = session.run(
        [cached(graph, counted(2), dummy), cached(graph, counted(10, 12), dummy), old]
    )
    assert [whole(graph, session, value) for value in values * 2] == [
        [0, 1],
        [10, 11],
        [20, 21],
    ] * 2
    assert len(counted.computed) == 6 and repr(session.run(dummy)) == "<dummy_resource>"


def test_a_real_handle_is_shared_even_by_other_inputs(graph, counted):
    real, session = ops.AnonymousMemoryCache.create(graph.scope).handle, gd.Session(graph, "numpy")
    values = session.run([cached(graph, counted(2), real), cached(graph, counted(10, 13), real)])
    assert [whole(graph, session, value) for value in values] == [[0, 1], [0, 1]]
    assert counted.computed == [0, 1]


def test_reader_or_writer_is_decided_when_the_iterator_is_made(graph, counted):
    session = gd.Session(graph, "numpy")
    (start_a, a), (start_b, b), (start_c, c) = passes(
        graph, session, session.run(counted(2).cache().handle), 3
    )
    start_a(), start_b()
    assert rest(session, a) == [0, 1] and len(counted.computed) == 2
    start_c()
    assert rest(session, c) == [0, 1] and len(counted.computed) == 2
    assert rest(session, b) == [0, 1] and len(counted.computed) == 4


@pytest.mark.parametrize(("is_known", "computed"), [(True, 3), (False, 6)])
def test_a_known_count_completes_the_cache_early(graph, counted, is_known, computed):
    given = counted(3).handle.op
    mapped = ops.MapDataset.create(
        graph.scope, given.inputs[0], [], given.attrs["f"], preserve_cardinality=is_known
    )
    taken = ops.TakeDataset.create(graph.scope, ops.CacheDataset.create(graph.scope, mapped, ""), 3)
    session = gd.Session(graph, "numpy")
    assert (
        whole(graph, session, session.run(ops.RepeatDataset.create(graph.scope, taken, 2)))
        == [0, 1, 2] * 2
    )
    assert len(counted.computed) == computed


@pytest.mark.parametrize(
    ("pipeline", "computed"),
    [
        (lambda d: d.cache().take(2).repeat(3), 6),
        (lambda d: d.take(2).cache().repeat(3), 2),
        (lambda d: d.cache().repeat(5), 4),
    ],
)
def test_a_pass_that_is_read_in_part_is_discarded(counted, pipeline, computed):
    elements(pipeline(counted(4)))
    assert len(counted.computed) == computed


def test_concurrent_writers_keep_their_own_values_and_the_first_to_finish_wins(graph):
    ticks, session = iter(range(100)), gd.Session(graph, "numpy")
    data = gd.data.range(2).map(lambda _: gd.py_func(lambda: next(ticks), [], gd.int64, ())).cache()
    (start_a, a), (start_b, b) = passes(graph, session, value := session.run(data.handle))
    start_a(), start_b()
    assert [session.run(fetch) for fetch in (a, b, b, a)] == [0, 1, 2, 3]
    assert whole(graph, session, value) == [1, 2] and next(ticks) == 4


def test_starting_again_makes_an_empty_cache(graph, counted):
    session = gd.Session(graph, "numpy")
    for handle in (
        ops.DummyMemoryCache.create(graph.scope).handle,
        ops.AnonymousMemoryCache.create(graph.scope).handle,
    ):
        start, take = reader(graph, cached(graph, counted(2), handle))
        for _ in range(2):
            session.run(start)
            assert rest(session, take) == [0, 1]
    assert len(counted.computed) == 8


def test_a_pass_in_which_an_element_failed_does_not_fill_the_cache(graph):
    computed = []

    def flaky(n):
        computed.append(int(n))
        return n // (len(computed) != 2)

    data = gd.data.range(3).map(lambda n: gd.py_func(lambda n: flaky(int(n)), [n], gd.int64, ()))
    found = gd.Session(graph, "numpy").iterate(data.cache().repeat(3))
    assert next(found) == 0
    with pytest.raises(gd.InvalidArgumentError, match="ZeroDivisionError"):
        next(found)
    assert list(found) == [2, 0, 1, 2, 0, 1, 2] and len(computed) == 6


def test_deleting_a_cache(graph, counted):
    real, session = ops.AnonymousMemoryCache.create(graph.scope), gd.Session(graph, "numpy")
    feeds = dict(zip(real.op.outputs, session.run(real.op.outputs), strict=True))
    before = session.run(cached(graph, counted(2), real.handle), feeds)
    whole(graph, session, before)
    for handle in (real.handle, ops.DummyMemoryCache.create(graph.scope)):
        session.run(ops.DeleteMemoryCache.create(graph.scope, handle, real.deleter), feeds)
    after = session.run(cached(graph, counted(5, 7), real.handle), feeds)
    assert [whole(graph, session, value) for value in (before, after, after)] == [
        [0, 1],
        [5, 6],
        [5, 6],
    ]
    assert counted.computed == [0, 1, 5, 6]


def test_a_shuffle_before_the_cache_is_frozen(counted):
    found = elements(counted(9).shuffle(9, seed=1).cache().repeat(2))
    assert found[:9] == found[9:] != list(range(9)) and len(counted.computed) == 9


def test_a_pipeline_has_a_limited_length(graph):
    dataset = gd.data.range(3)
    for _ in range(64):
        dataset = dataset.repeat(1)
    longest, session = dataset.make_iterator(), gd.Session(graph, "numpy")
    assert session.run([longest.initializer, longest.get_next()])[1] == 0
    with pytest.raises(gd.InvalidArgumentError, match="at most 64 steps"):
        session.run(dataset.take(1).handle)


def test_the_threads_of_a_dropped_session_end(graph):
    iterator = gd.data.range(100).prefetch(2).map(lambda x: x + 1).prefetch(2).make_iterator()
    session, before = gd.Session(graph, "numpy"), set(threading.enumerate())
    session.run([iterator.initializer, iterator.get_next()])
    readers = set(threading.enumerate()) - before
    del session
    gc.collect()
    for reader in readers:
        reader.join(10)
    assert [reader.is_alive() for reader in readers] == [False, False]


def test_a_dataset_is_no_python_iterable(graph):
    with pytest.raises(gd.GraphError, match="make_iterator"):
        list(gd.data.range(3))

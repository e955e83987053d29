"""A job that is restored gives the bits of one that never stopped."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same

import graphdsl as gd
from graphdsl import ops
from graphdsl.embedding import Adagrad, Layer, Table
from graphdsl.runtime import late_state

SAMPLES = Path(__file__).parents[1] / "samples"


def noisy_job():
    """Randomness in the data, a map, a shuffle and the step, with a cache between them."""
    with gd.Graph() as graph:
        w = gd.variable(gd.random.normal((2,)), name="w")
        rows = gd.data.from_tensor_slices(gd.random.normal((5, 2)))
        data = rows.map(lambda x: x * w + gd.random.uniform()).shuffle(5).cache()
        data = data.shuffle(3).repeat(3).map(lambda x: x + gd.random.uniform(), 2)
        iterator = data.batch(2).prefetch().make_iterator("rows")
        loss = gd.sum(gd.nn.dropout(iterator.get_next() * w, 0.5) ** 2)
        return graph, iterator.initializer, gd.optimizers.Adam(0.1).minimize(loss)


def finished(session, step):
    with pytest.raises(gd.OutOfRangeError):
        for _ in range(100):
            session.run(step)
    return session.run("w").tobytes()


@pytest.mark.parametrize("order", ["start, restore", "restore, start", "restore"])
def test_a_job_goes_on_from_any_step(tmp_path, order):
    graph, start, step = noisy_job()
    whole = gd.Session(graph, "numpy")
    whole.run(start)
    for number in range(9):
        whole.save(tmp_path / str(number))
        whole.run(step) if number < 8 else None
    expected = finished(whole, step)
    for number in range(9):
        graph, start, step = noisy_job()
        session = gd.Session(graph, "numpy")
        for action in order.split(", "):
            session.run(start) if action == "start" else session.restore(tmp_path / str(number))
        assert finished(session, step) == expected


def test_a_loop_with_dropout_goes_on_from_a_timeout_and_from_a_save_while_it_waits(
    graph, backend, tmp_path
):
    w, turns = gd.variable(gd.ones(8), name="w"), gd.variable(0)

    def turn():
        turns.assign_add(1)
        item = ops.InfeedDequeue.create(gd.current_scope(), gd.float32, ()).output
        w.assign_add(gd.nn.dropout(w * item, 0.5))
        ops.OutfeedEnqueue.create(gd.current_scope(), item)

    gd.while_loop(lambda: turns < 6, turn, ())
    put = ops.InfeedEnqueue.create(graph.scope, 0.5, device_ordinal=0)
    get, after = ops.OutfeedDequeueV2.create(graph.scope, 0, gd.float32, ()), gd.random.uniform()

    def ending(session, items):
        for _ in range(items):
            session.run(put)
        session.run("While", timeout=60)
        return session.run("w").tobytes(), float(session.run(after))

    expected = ending(gd.Session(graph, backend, seed=1), 6)
    session = gd.Session(graph, backend, seed=1)
    with ThreadPoolExecutor(1) as pool, session:
        pool.submit(session.run, "While")
        for _ in range(2):
            session.run([put, get], timeout=60)
        session.save(tmp_path / "c")
    resumed = gd.Session(graph, backend)
    resumed.restore(tmp_path / "c")
    resumed.run(put)
    while resumed.run(turns) < 3:
        with pytest.raises(gd.DeadlineExceededError):
            resumed.run("While", timeout=0.1)
    assert ending(resumed, 3) == expected


def test_an_initializer_starts_again_after_a_pass_that_ended_or_a_second_time(graph, tmp_path):
    iterator = gd.data.range(3).make_iterator()
    take, session = iterator.get_next(), gd.Session(graph, "numpy")
    session.run([iterator.initializer, take])
    session.save(tmp_path / "within")
    with pytest.raises(gd.OutOfRangeError):
        session.run([iterator.get_next() for _ in range(3)])
    session.save(tmp_path / "ended")
    for name, expected in [("within", [1, 0]), ("ended", [0, 0])]:
        session = gd.Session(graph, "numpy")
        session.restore(tmp_path / name)
        assert [session.run([iterator.initializer, take])[1] for _ in range(2)] == expected


def test_a_python_iterator_resumes_and_a_longer_job_goes_on(tmp_path):
    def started(epochs):
        with gd.Graph() as graph:
            data = gd.data.range(5).shuffle(5).repeat(epochs).batch(2, drop_remainder=True)
        return gd.Session(graph, "numpy", seed=1), data

    session, data = started(3)
    expected = np.concatenate(list(session.iterate(data))).tolist()
    session, data = started(1)
    elements = session.iterate(data)
    found = [next(elements), next(elements)]
    session.save(tmp_path / "c")
    session, data = started(3)
    session.restore(tmp_path / "c")
    assert np.concatenate([*found, *session.iterate(data)]).tolist() == expected


def test_a_source_that_cannot_resume_says_so(graph, tmp_path):
    stream = itertools.count()
    steady = gd.data.from_generator(lambda: range(9), gd.int32, ()).make_iterator("steady")
    live = gd.data.from_generator(lambda: stream, gd.int32, ()).make_iterator("live")
    dequeue = lambda _: ops.InfeedDequeue.create(gd.current_scope(), gd.int32, ())  # noqa: E731
    fed = gd.data.range(9).map(dequeue).make_iterator("fed")
    size = gd.placeholder(gd.int64, ())
    other = gd.data.range(size).make_iterator("other")
    starts = [each.initializer for each in (steady, live, fed, other)]
    first, second = gd.Session(graph, "numpy"), gd.Session(graph, "numpy")
    first.run(starts, {size: 4})
    first.run([each.get_next() for each in (steady, live, other) for _ in range(3)])
    first.save(tmp_path / "c")
    second.run(starts, {size: 5})
    with pytest.warns(UserWarning) as caught:
        report = second.restore(tmp_path / "c")
    assert "uses a queue" in str(caught[0].message) and "another dataset" in str(caught[1].message)
    assert report.missing == ["iterator:fed", "iterator:other"]
    assert second.run([steady.get_next(), other.get_next()]) == [3, 0]
    with pytest.raises(gd.FailedPreconditionError, match="cannot resume: its first 3 elements"):
        second.run(live.get_next())
    assert second.run([live.initializer, live.get_next()])[1] == 4  # only one was read to find out


@pytest.mark.parametrize("is_large", [False, True])
def test_state_reaches_what_is_made_later_and_is_saved_until_then(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(late_state, "_LARGEST_READ", 0 if is_large else 2**20)

    def first_part():
        return gd.variable([1.0, 2.0], name="w"), Layer({"id": Table("t", 4, 2, Adagrad())})

    def second_part(w, layer):
        iterator = gd.data.range(4).repeat().make_iterator("ids")
        loss = gd.sum((layer.lookup({"id": iterator.get_next()[None]})["id"] * w) ** 2)
        return iterator.initializer, [
            loss,
            layer.minimize(loss),
            gd.optimizers.Adam().minimize(loss),
        ]

    path = tmp_path / "c"
    with gd.Graph() as graph:
        (start, step), whole = second_part(*first_part()), gd.Session(graph, "numpy")
    whole.run(start)
    [whole.run(step) for _ in range(3)]
    whole.save(path)
    names = sorted(safetensors.numpy.load_file(path))
    with gd.Graph() as graph:
        parts, session = first_part(), gd.Session(graph, "numpy")
        report = session.restore(path)
        assert (report.restored, report.missing, report.unused) == (["w"], [], names[:-1])
        session.save(path)
        assert sorted(safetensors.numpy.load_file(path)) == names
        path.unlink()
        _, late_step = second_part(*parts)
    for _ in range(5):
        assert_same(session.run(late_step)[0], whole.run(step)[0])


def test_what_restore_reports_and_refuses(graph, tmp_path):
    path, one = tmp_path / "c", np.ones((), np.float32)
    gd.variable(0.0, name="a"), gd.variable(0.0, name="b")
    session = gd.Session(graph, "numpy")
    safetensors.numpy.save_file({"model/a": one}, path)
    with pytest.raises(gd.LoadError, match="none of the graph's variables"):
        session.restore(path, partial=True)
    safetensors.numpy.save_file({"a": one, "c": one}, path)
    report = session.restore(path, partial=True)
    assert (report.restored, report.missing, report.unused) == (["a"], ["b"], ["c"])
    with pytest.raises(gd.LoadError, match=r"'c' was made after the restore as int32\[\]"):
        session.run(gd.variable(0, name="c"))


def test_a_damaged_place_changes_nothing(graph, tmp_path):
    v, iterator = gd.variable(0, name="v"), gd.data.range(3).make_iterator("it")
    session, path = gd.Session(graph, "numpy"), tmp_path / "c"
    session.run(iterator.initializer)
    session.save(path)
    path.write_bytes(path.read_bytes().replace(b'"rows"', b'"rowz"'))
    session.run([v.assign(1), iterator.get_next()])
    with pytest.raises(gd.LoadError, match="the place of 'iterator:it' is damaged"):
        session.restore(path)
    assert session.run([v, iterator.get_next()]) == [1, 1]


def frozen_job():
    """The graph of the frozen checkpoint. It has every kind of place."""
    with gd.Graph() as graph:
        words = gd.data.from_sequence([["a"], ["b", "c"], []] * 4, gd.string, [None]).padded_batch(
            1
        )
        numbers = gd.data.from_generator(lambda: range(99), gd.int64, ()).skip(1).shard(2, 1)
        numbers = numbers.filter(lambda n: n != 4).map(
            lambda n: n + gd.random.integers((), 0, 1), 2
        )
        rows = gd.data.range(12).map(lambda n: n * 10).take(6).cache().shuffle(3, seed=1)
        data = gd.data.zip(words, numbers, rows.repeat().batch(2).prefetch())
        return graph, data.make_iterator("all").get_next()


def test_the_frozen_checkpoint_with_an_iterator_opens():
    graph, take = frozen_job()
    resumed, fresh = gd.Session(graph, "numpy"), gd.Session(graph, "numpy")
    resumed.restore(SAMPLES / "v2-checkpoint.safetensors")
    fresh.run("MakeIterator")
    found = [[], []]
    for session, elements in zip((fresh, resumed), found, strict=True):
        with contextlib.suppress(gd.OutOfRangeError):
            while True:
                elements.append([x.tolist() for x in session.run(take)])
    assert found[1] == found[0][4:] and found[1][0][:2] == [[[b"b", b"c"]], 12]


def test_ignored_names_are_left_alone(graph, tmp_path):
    v, iterator = gd.variable(0, name="v"), gd.data.range(9).make_iterator()
    head, session = gd.variable(0, name="head"), gd.Session(graph, "numpy")
    step = [v.assign_add(1), head.assign_add(1), iterator.get_next()]
    session.run(iterator.initializer)
    session.save(tmp_path / "c")
    session.run(step)
    report = session.restore(tmp_path / "c", ignore=["iterator:*", "head"])
    assert (report.restored, report.missing, report.unused) == (["v"], [], [])
    assert session.run(step) == [1, 2, 1]


def test_a_dry_run_keeps_the_restored_place(graph, tmp_path):
    iterator = gd.data.from_tensor_slices([1.0, 0.0, 2.0]).make_iterator()
    inverse, first, second = 1 / iterator.get_next(), gd.Session(graph), gd.Session(graph)
    first.run([iterator.initializer, inverse])
    first.save(tmp_path / "c")
    second.restore(tmp_path / "c")
    assert gd.debug.first_non_finite(second, inverse) is inverse.op
    assert second.run([iterator.initializer, inverse])[1] == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("around", ["nothing", "a loop", "two calls"])
def test_a_loop_with_state_draws_the_same_whether_or_not_it_is_stopped(graph, backend, around):
    count, drawn = gd.variable(0), gd.variable(gd.zeros(6))
    start = gd.placeholder(gd.int32, ())

    def turn(i):
        item = ops.InfeedDequeue.create(gd.current_scope(), gd.float32, ()).output
        drawn.scatter_add(count.assign_add(1) - 1, item * gd.random.uniform())
        return i + 1

    def up_to(limit):
        return gd.while_loop(lambda _: count < limit, turn, (start,))[0]

    if around == "a loop":
        job = gd.while_loop(lambda _: count < 6, lambda _: up_to(count // 3 * 3 + 3), (0,))
    else:
        shared = gd.function(up_to)
        job = up_to(6) if around == "nothing" else [shared(gd.constant(n)) for n in (3, 6)]
    put = ops.InfeedEnqueue.create(graph.scope, 1.0, device_ordinal=0)

    def outcome(*amounts):
        session = gd.Session(graph, backend, seed=2)
        for total, amount in zip(itertools.accumulate(amounts), amounts, strict=True):
            [session.run(put) for _ in range(amount)]
            while session.run(count) < total:
                with contextlib.suppress(gd.DeadlineExceededError):
                    session.run(job, {start: 0}, timeout=0.1 if total < 6 else 60)
        return session.run(drawn).tolist()

    assert len(set(outcome(6))) == 6 and outcome(1, 3, 2) == outcome(6)


def test_a_map_of_another_type_is_another_dataset(tmp_path):
    def session_of(dtype):
        with gd.Graph() as graph:
            data = gd.data.range(9).map(lambda n: gd.astype(n, dtype)).shuffle(4)
            start = data.make_iterator().initializer
        session = gd.Session(graph, "numpy")
        session.run(start)
        return session

    session_of(gd.int8).save(tmp_path / "c")
    with pytest.warns(UserWarning, match="another dataset"):
        session_of(gd.int16).restore(tmp_path / "c")


def test_a_bad_element_is_not_met_again_by_rewinding_after_a_restore(graph, tmp_path, monkeypatch):
    monkeypatch.setattr("graphdsl.host.ledger.MOST_HELD", 0)
    iterator = gd.data.from_sequence([0, 1, "x", 3, 4], gd.int32, ()).make_iterator()
    five, four = (
        gd.scan(lambda _, __: (None, iterator.get_next()), None, length=n)[1] for n in (5, 4)
    )
    session = gd.Session(graph, "numpy")
    session.run(iterator.initializer)
    with pytest.raises(gd.InvalidArgumentError):
        session.run(five)
    session.save(tmp_path / "c")
    session.restore(tmp_path / "c")
    with pytest.raises(gd.OutOfRangeError):
        session.run(five)
    assert session.run(four).tolist() == [0, 1, 3, 4]

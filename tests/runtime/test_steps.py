"""A step is done whole or not at all, and a run that waits holds nothing."""

import gc
import itertools
import multiprocessing
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, floats
from interrupts import interrupt_at

import graphdsl as gd
from graphdsl import ops
from graphdsl.host import ledger


def taken(dtype=gd.int32, shape=()):
    return ops.InfeedDequeue.create(gd.current_scope(), dtype, shape).output


def sent(x):
    return ops.OutfeedEnqueue.create(gd.current_scope(), x)


class Queues:
    """A session with the host's ends of its queues, and threads for its loops."""

    def __init__(self, graph, backend, **options):
        self.item, self.pool = gd.placeholder(gd.int32, ()), ThreadPoolExecutor(50)
        self._put = ops.InfeedEnqueue.create(graph.scope, self.item, device_ordinal=0)
        self._get = ops.OutfeedDequeueV2.create(graph.scope, 0, gd.int32, ())
        self.session = gd.Session(graph, backend, **options)

    def run(self, fetches, timeout=60):
        return self.session.run(fetches, timeout=timeout)

    def start(self, fetches):
        return self.pool.submit(self.session.run, fetches)

    def put(self, *items):
        for item in items:
            self.session.run(self._put, {self.item: item}, timeout=60)

    def get(self):
        return int(self.run(self._get))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.session.close()
        self.pool.shutdown()


def until_it_waits(session, fetches):
    """Runs with short timeouts, until one of them has come after the compile."""
    for timeout in (0, 0, 0, 0.05, 0.05):
        with pytest.raises(gd.DeadlineExceededError):
            session.run(fetches, timeout=timeout)


def test_the_end_of_one_iterator_gives_back_the_others_element(graph, backend):
    long, short = (gd.data.range(n).make_iterator() for n in (3, 1))
    count = gd.variable(0)
    step = [count.assign_add(1), long.get_next(), short.get_next()]
    session = gd.Session(graph, backend)
    session.run([long.initializer, short.initializer, step])
    with pytest.raises(gd.OutOfRangeError):
        session.run(step)
    assert session.run([count, long.get_next()]) == [1, 1]


@pytest.mark.parametrize("inside", ["the turn", "a function", "a branch", "a scan"])
def test_a_turn_that_writes_between_two_takes_is_undone(graph, backend, inside):
    turns, rows = gd.variable(0), gd.variable(np.zeros(3, np.int32))

    def turn(i):
        first = taken()
        turns.assign_add(1), rows.scatter_add(i, first)
        second = {
            "the turn": taken,
            "a function": gd.function(taken),
            "a branch": lambda: gd.cond(first > 0, taken, lambda: 0),
            "a scan": lambda: gd.scan(lambda total, _: (total + taken(), None), 0, length=1)[0],
        }[inside]()
        sent(first * 100 + second)
        return i + 1

    loop = gd.while_loop(lambda i: i < 2, turn, (0,))
    with Queues(graph, backend) as queues:
        queues.put(10)
        until_it_waits(queues.session, loop)
        assert [x.tolist() for x in queues.run([turns, rows])] == [0, [0, 0, 0]]
        running = queues.start(loop)
        queues.put(11, 12)
        assert queues.get() == 1011
        for _ in range(5):
            assert [x.tolist() for x in queues.run([turns, rows])] == [1, [10, 0, 0]]
        queues.put(13)
        assert running.result(60) == (2,) and queues.get() == 1213
        assert [x.tolist() for x in queues.run([turns, rows])] == [2, [10, 12, 0]]


@pytest.mark.parametrize("source", ["sequence", "generator", "queue"])
def test_a_long_evaluation_gives_everything_back(graph, backend, monkeypatch, source):
    monkeypatch.setattr(ledger, "MOST_HELD", 5000)
    made = []
    noted = lambda n: made.append(int(n)) or n  # noqa: E731
    data = gd.data.from_generator(lambda: range(40), gd.int32, ())
    data = gd.data.from_sequence(range(40), gd.int32, ()) if source == "sequence" else data
    iterator = data.map(lambda n: gd.py_func(noted, [n], gd.int32, ())).make_iterator()
    take = taken if source == "queue" else iterator.get_next
    too_many, every = (gd.scan(lambda _, __: (None, take()), None, length=n)[1] for n in (41, 40))
    with Queues(graph, backend) as queues:
        queues.run(iterator.initializer), queues.put(*range(40))
        for _ in range(2):
            with pytest.raises((gd.OutOfRangeError, gd.DeadlineExceededError)):
                queues.run(too_many, 0.5 if source == "queue" else 60)
        assert queues.run(every).tolist() == list(range(40))
    assert (len(made) > 40) == (source == "sequence")  # only that one is read again


def test_a_bad_value_drops_its_own_turn_only(graph, backend):
    table = gd.constant([5, 6, 7])
    values = gd.scan(lambda _, __: (None, table[taken()]), None, length=3)[1]
    with Queues(graph, backend) as queues:
        queues.put(0, 1, 99, 2)
        with pytest.raises(gd.InvalidArgumentError, match="index 99"):
            queues.run(values)
        assert queues.run(values).tolist() == [5, 6, 7]


def test_a_lack_of_memory_drops_nothing(graph, backend):
    failures, a, b = [MemoryError] * 2, gd.variable(0, dtype="int64"), gd.variable(0, dtype="int64")

    def hungry(x):
        if failures:
            raise failures.pop()
        return x

    iterator = gd.data.range(1, 9).make_iterator()
    first = a.assign_add(x := iterator.get_next())
    step = [first, b.assign_add(gd.py_func(hungry, [x], gd.int64, ()))]
    session = gd.Session(graph, backend)
    session.run(iterator.initializer)
    for _ in range(2):
        with pytest.raises(gd.ResourceExhaustedError):
            session.run(step)
    assert session.run(step) == [1, 1]


def test_ctrl_c_at_every_line_of_a_step(graph, backend):
    iterator = gd.data.range(10**6).batch(2).make_iterator()  # so that each run has the same lines
    count, total = gd.variable(0), gd.variable(0, dtype=gd.int64)
    batch = iterator.get_next()
    step = [count.assign_add(1), total.assign_add(gd.sum(batch))]
    session, reference = gd.Session(graph, backend), gd.Session(graph, "numpy")
    for each in (session, reference):
        each.run([iterator.initializer, step])
        each.run(step), each.run(batch)
    for fetch in (step, batch):
        for line in itertools.count(1):
            try:
                with interrupt_at(line) as left:
                    found = session.run(fetch)
            except KeyboardInterrupt:
                is_done = session.run(count) > reference.run(count)
                found = session.run([count, total]) if is_done else session.run(fetch)
            assert_same(np.array(found), reference.run(fetch))
            if left[0] > 0:
                break
        assert line > 200


def test_a_save_and_a_write_go_on_while_a_loop_waits(graph, backend, tmp_path):
    turns, w, rate = gd.variable(0, name="turns"), gd.variable(0, name="w"), gd.variable(1)

    def turn():
        sent(turns.assign_add(1))  # a request, which must not be sent twice
        w.assign(w + rate * taken())

    gd.while_loop(lambda: True, turn, ())
    with Queues(graph, backend) as queues:
        queues.start("While")
        for count in range(3):
            assert queues.get() == count + 1
            queues.session.save(tmp_path / "c")
            stored = safetensors.numpy.load_file(tmp_path / "c")
            assert (stored["turns"], stored["w"]) == (count, 5 * count)
            queues.put(5)
        assert queues.get() == 4
        queues.run([w.assign(100), rate.assign(2)])
        queues.put(5)
        assert queues.get() == 5 and queues.run(w) == 110


def test_a_py_func_before_a_wait_is_called_once(graph, backend):
    calls = []

    def turn(i):
        noted = gd.py_func(lambda i: calls.append(int(i)) or i, [i], gd.int32, ())
        sent(noted + taken())
        return i + 1

    loop = gd.while_loop(lambda i: i < 3, turn, (0,))
    with Queues(graph, backend) as queues:
        running = queues.start(loop)
        for n in range(3):
            while len(calls) <= n:
                time.sleep(0.01)
            time.sleep(0.02)
            queues.put(10)
            assert queues.get() == 10 + n
        assert running.result(60) == (3,) and calls == [0, 1, 2]


def test_a_turn_may_answer_twice(graph, backend):
    total = gd.variable(0)

    def turn():
        for _ in range(2):
            sent(total.assign(total + taken()))

    gd.while_loop(lambda: True, turn, ())
    with Queues(graph, backend) as queues:
        queues.start("While")
        for count in range(1, 5):
            queues.put(1)
            assert queues.get() == 101 * count - 100 == queues.run(total.assign_add(100)) - 100


def test_loops_that_share_a_variable_lose_no_update(graph, backend):
    total = gd.variable(0)

    def turn():
        before = total.read()
        two = gd.scan(lambda s, _: (s + taken(), None), 0, length=2)[0]
        sent(total.assign(before + two))

    gd.while_loop(lambda: True, turn, ())
    bump = total.assign_add(1000)
    with Queues(graph, backend, queue_capacity=1) as queues:
        queues.start("While")
        for _ in range(10):
            queues.put(1)
            time.sleep(0.005)
            queues.run(bump)
            queues.put(1)
            queues.get()
        assert queues.run(total) == 10_020


def test_a_loop_that_never_waits_lets_others_by(graph, backend):
    iterator = gd.data.range(10**12).make_iterator()
    count, last = gd.variable(0, dtype=gd.int64), gd.variable(-1, dtype=gd.int64)
    gd.while_loop(
        lambda: True, lambda: (count.assign_add(1), last.assign(iterator.get_next()))[:0], ()
    )
    with Queues(graph, backend) as queues:
        queues.run(iterator.initializer)
        queues.start("While")
        seen = set()
        while len(seen) < 4:
            turns, item = queues.run([count, last])
            assert item == turns - 1
            seen.add(int(turns))


def test_a_loop_waits_for_room_between_turns(graph, backend):
    count = gd.variable(0)
    loop = gd.while_loop(lambda i: i < 9, lambda i: (sent(count.assign_add(1)) and i + 1,), (0,))
    with Queues(graph, backend, queue_capacity=2) as queues:
        running = queues.start(loop)
        assert queues.get() == 1
        time.sleep(0.1)
        assert queues.run(count) <= 4
        assert [queues.get() for _ in range(8)] == list(range(2, 10)) and running.result(60) == (9,)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, gd.Mesh(data=2)])
def test_forty_waiting_loops_stop_nobody(graph, mesh):
    loop = gd.while_loop(lambda i, _: i < 1, lambda i, t: (i + 1, t + taken()), (0, 0))[1]
    x = gd.placeholder(gd.int32, ())
    computed = ops.InfeedEnqueue.create(graph.scope, x * 2, device_ordinal=0)
    with Queues(graph, "jax", mesh=mesh) as queues:
        until_it_waits(queues.session, loop)
        running = [queues.start(loop) for _ in range(40)]
        time.sleep(0.2)
        assert gd.Session(graph, mesh=mesh).run(x + 1, {x: 1}, timeout=60) == 2
        for n in range(40):
            queues.session.run(computed, {x: n}, timeout=60)
        assert sorted(each.result(60) for each in running) == list(range(0, 80, 2))


def test_threads_that_share_an_iterator_use_each_element_once(graph, backend):
    iterator = gd.data.from_generator(lambda: range(301), gd.int32, ()).make_iterator()
    pair, session = [iterator.get_next(), iterator.get_next()], gd.Session(graph, backend)
    session.run(iterator.initializer)

    def drained(fetch):
        found = []
        with pytest.raises(gd.OutOfRangeError):
            while True:
                found += session.run(fetch)
        return found

    with ThreadPoolExecutor(4) as pool:
        found = [n for each in pool.map(drained, [pair] * 4) for n in each]
    assert sorted(found + drained(pair[:1])) == list(range(301))


def test_a_gradient_through_a_loop_that_takes_items_is_refused(graph):
    w = gd.variable(1.0)
    total = gd.scan(lambda s, _: (s + w * taken(gd.float32), None), 0.0, length=2)[0]
    with pytest.raises(gd.UnimplementedError):
        gd.gradients(total, [w])


def test_a_dropped_session_is_freed_without_the_collector(graph, backend):
    v, iterator = gd.variable(np.zeros(3, np.int64)), gd.data.range(2).prefetch().make_iterator()
    gd.while_loop(lambda: True, lambda: (v.assign_add(iterator.get_next()),)[:0], ())
    plain = v.assign_add(1)
    gc.disable()
    try:
        session = gd.Session(graph, backend)
        session.run([iterator.initializer, plain])
        try:
            session.run("While")
        except gd.OutOfRangeError:
            held = weakref.ref(session._executor.variables.cells[v.op].value)
        del session
        assert held() is None
    finally:
        gc.enable()


def in_child(graph, session, y, pipe):
    found = []
    for each in (lambda: session, lambda: gd.Session(graph), lambda: gd.Session(graph, "numpy")):
        try:
            found.append(int(each().run(y)))
        except gd.FailedPreconditionError as error:
            found.append('get_context("spawn")' in str(error))
    pipe.send(found)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_xla(graph):
    y, session = gd.constant(3) + 4, gd.Session(graph)
    session.run(y)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=in_child, args=(graph, session, y, theirs), daemon=True
    )
    child.start()
    assert ours.poll(60) and ours.recv() == [True, True, 7]


@pytest.mark.parametrize("mesh", [None, gd.Mesh(data=2)])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("jax_debug_nans", True),
        ("jax_debug_infs", True),
        ("jax_transfer_guard", "disallow"),
        ("jax_transfer_guard", "disallow_explicit"),
    ],
)
def test_jaxs_own_guards_do_not_apply(graph, mesh, option, value):
    import jax

    v, x = gd.variable([1.0, 0.0]), floats(2)
    step = v.assign(v / x * gd.constant(np.ones((2000, 2), np.float32))[0])
    loop = gd.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y / x), (0, x + 1))[1]
    jax.config.update(option, value)
    try:
        found = gd.Session(graph, mesh=mesh).run(step, {x: [0, 0]})
        looped = gd.Session(graph, mesh=mesh).run(loop, {x: [0, 0]})
    finally:
        jax.config.update(option, False if value is True else None)
    assert_same(found, [np.inf, np.nan])
    assert_same(looped, [np.inf, np.inf])


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_step_that_others_overtake_gets_through_and_gives_way_again(
    graph, backend, monkeypatch, reads_first
):
    monkeypatch.setattr(ledger, "MOST_HELD", 3000)
    total, slow = gd.variable(0), lambda n: time.sleep(0.004) or 1
    data = gd.data.range(10**9).map(lambda n: gd.py_func(slow, [n], gd.int32, ())).prefetch(1)
    iterator = data.make_iterator()

    def turn():
        before = total.read() if reads_first else total
        ten = gd.scan(lambda s, _: (s + iterator.get_next(), None), 0, length=10)[0]
        total.assign(before + ten)

    gd.while_loop(lambda: True, turn, ())
    bump, bumps = total.assign_add(10**5), 0
    with Queues(graph, backend) as queues:
        queues.run(iterator.initializer)
        queues.start("While")
        while (found := queues.run(bump)) % 10**5 < 30:
            bumps += 1
            assert found // 10**5 == bumps < 10_000 and found % 10 == 0
            time.sleep(0.002)


def test_a_tap_in_an_inner_loop_is_not_repeated(graph, backend, tmp_path):
    iterator = gd.data.range(3).make_iterator()
    inner = gd.scan(lambda _, __: (None, gd.identity(iterator.get_next(), "seen")), None, length=3)
    fetches = [inner[1], taken()]
    with (
        Queues(graph, backend) as queues,
        gd.debug.watch(queues.session, "*/seen", tmp_path.as_uri()),
    ):
        queues.run(iterator.initializer)
        running = queues.start(fetches)
        while len(list(tmp_path.rglob("seen*"))) < 3:
            time.sleep(0.02)
        time.sleep(0.1)
        queues.put(1)
        running.result(60)
    assert [each.value for each in gd.debug.read_dump(tmp_path)] == [0, 1, 2]


def test_a_session_that_its_own_dataset_refers_to_is_collected():
    class Trainer:
        def __init__(self):
            with gd.Graph() as graph:
                self.data = gd.data.from_generator(self.rows, gd.int32, ()).make_iterator()
                self.session = gd.Session(graph, "numpy")
                self.session.run(self.data.initializer)

        def rows(self):
            return range(3)

    held = weakref.ref(Trainer().session)
    gc.collect()
    assert held() is None


def test_an_item_for_a_loop_goes_back_if_no_turn_used_it(graph, backend):
    runs, total = gd.variable(0), gd.variable(0)
    counted, header = runs.assign_add(1), taken()
    loop = gd.while_loop(lambda i: i < 1, lambda i: (total.assign_add(header * taken()),), (0,))
    with Queues(graph, backend) as queues:
        queues.put(10)
        until_it_waits(queues.session, [counted, loop])
        queues.put(3)
        assert queues.run(loop) == (30,)

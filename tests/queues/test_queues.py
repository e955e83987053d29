"""Infeed, outfeed and prelinearized buffers."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, floats
from hypothesis import given, strategies as st

import graphdsl as gd
from graphdsl import ops

INT = {"dtype": gd.int32, "shape": ()}


def doubler(scope, turns=None):
    """A loop on the scope's device, the op that feeds it, and the tensor that reads it."""

    def turn(i):
        inside = gd.current_scope()
        ops.OutfeedEnqueue.create(inside, ops.InfeedDequeue.create(inside, **INT).output * 2)
        return i + 1

    with scope:
        x = gd.placeholder(gd.int32, ())
        (loop,) = gd.while_loop(lambda i: True if turns is None else i < turns, turn, (0,))
    return loop, x, ops.InfeedEnqueue.create(scope, x), ops.OutfeedDequeue.create(scope, **INT)


@pytest.mark.parametrize("count", [500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_numbered_items_pass_through_two_devices_at_once(graph, count):
    ordinal = gd.placeholder(gd.int32, ())
    read = ops.OutfeedDequeueV2.create(graph.scope, ordinal, **INT).output
    with ThreadPoolExecutor(6) as pool, gd.Session(graph) as session:
        jobs = []
        for device in (0, 1):
            loop, x, put, _ = doubler(graph.scope.with_device(device), count)
            numbers = range(device * count, (device + 1) * count)
            jobs += [
                pool.submit(session.run, loop),
                pool.submit(
                    lambda put=put, x=x, ns=numbers: [session.run(put, {x: n}) for n in ns]
                ),
                pool.submit(
                    lambda d=device: [session.run(read, {ordinal: d}) for _ in range(count)]
                ),
            ]
        results = [job.result(600) for job in jobs]
        assert_same(np.array(results[2] + results[5]), 2 * np.arange(2 * count))
        with pytest.raises(gd.DeadlineExceededError):
            session.run(read, {ordinal: 0}, timeout=0)


def test_the_bytes_of_the_worked_examples(graph):
    x, y = np.int16([[1, 2, 3], [4, 5, 6]]), np.arange(12, dtype=np.int8).reshape(2, 3, 2)
    made = ops.PrelinearizeTuple.create(
        graph.scope,
        [x, True, y, y, x],
        [x.shape, (), y.shape, y.shape, x.shape],
        [0, 1, 2, 0, 1, 1, 2, 0, -1, -1],
    )
    assert gd.Session(graph).run(made).buffers == (
        bytes.fromhex("010004000200050003000600"),
        b"\1",
        bytes([0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]),
        bytes([0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]),
        x.tobytes(),
    )


@given(st.data())
def test_random_layouts_order_the_bytes_and_come_back(data):
    shapes = data.draw(st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=1, max_size=3))
    orders = [data.draw(st.permutations(range(len(shape)))) for shape in shapes]
    kinds = [data.draw(st.sampled_from(gd.extend.NUMERIC_OR_BOOL.members)) for _ in shapes]
    arrays = [
        (np.arange(np.prod(s)) % 7).reshape(s).astype(d.dtype)
        for s, d in zip(shapes, kinds, strict=True)
    ]
    with gd.Graph() as graph:
        made = ops.PrelinearizeTuple.create(
            graph.scope, arrays, shapes, [axis for order in orders for axis in order]
        )
        fed = gd.placeholder(gd.variant, ())
        put = ops.InfeedEnqueuePrelinearizedBuffer.create(graph.scope, fed, device_ordinal=0)
        back = ops.InfeedDequeueTuple.create(graph.scope, kinds, shapes).outputs
    session = gd.Session(graph)
    value = session.run(made)
    for buffer, array, order in zip(value.buffers, arrays, orders, strict=True):
        # An element's place is its index in a number system whose lowest digit is the minor axis.
        places = sorted(
            np.ndindex(array.shape), key=lambda index, o=order: [index[a] for a in o[::-1]]
        )
        assert buffer == b"".join(array[index].tobytes() for index in places)
    for _ in range(2):
        session.run(put, {fed: value})
        for found, array in zip(session.run(back), arrays, strict=True):
            assert_same(found, array, array.dtype)


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ([0, 1], "not enough"),
        ([0, 1, 0, 0], "too many"),
        ([-1, 0, 0], "all -1"),
        ([0, 0, 0], "once"),
        ([0, 2, 0], "from 0 to 1"),
    ],
)
def test_bad_layouts(graph, layouts, message):
    given_, shapes = [floats(2, 3), floats(), floats(4)], [(2, 3), (), (4,)]
    for op in (ops.PrelinearizeTuple, ops.InfeedEnqueueTuple):
        for fine in ([], [0, 1, 0], [-1, -1, 0], [1, 0, -1]):
            op.create(graph.scope, given_, shapes, fine)
        with pytest.raises(gd.ValidationError, match=message):
            op.create(graph.scope, given_, shapes, layouts)


REFUSED = {
    "default shape": (lambda s: ops.InfeedEnqueue.create(s, floats(2)), "the default is a scalar"),
    "shape": (
        lambda s: ops.PrelinearizeTuple.create(s, [1, floats(2)], [(), (3,)]),
        r"inputs\[1\] must have the declared shape \[3\]",
    ),
    "count": (lambda s: ops.InfeedDequeueTuple.create(s, [gd.int8], []), "0 shapes for 1 tensors"),
    "nothing": (lambda s: ops.OutfeedEnqueueTuple.create(s, []), "at least one"),
    "partial": (lambda s: ops.InfeedDequeue.create(s, gd.int8, (None,)), "expected an integer"),
    "string": (lambda s: ops.OutfeedEnqueue.create(s, "a"), "a number or bool"),
    "ordinal": (lambda s: ops.OutfeedDequeueV2.create(s, [0], **INT), "must be a scalar"),
    "buffer": (lambda s: ops.InfeedEnqueuePrelinearizedBuffer.create(s, 1), "must be a variant"),
}


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(graph, build, message):
    with pytest.raises(gd.ValidationError, match=message):
        build(graph.scope)


def test_ordinals(graph, backend):
    first, ordinal = graph.scope.with_device(1), gd.placeholder(gd.int32, ())
    send = ops.OutfeedEnqueueTuple.create(graph.scope, [7, np.float64([1, 2])])
    kinds, shapes = [gd.int32, gd.float64], [(), (2,)]
    placed, loose = (
        ops.OutfeedDequeueTupleV2.create(s, ordinal, kinds, shapes).outputs
        for s in (first, graph.scope)
    )
    fixed = ops.OutfeedDequeueTuple.create(graph.scope, kinds, shapes, device_ordinal=1).outputs
    session = gd.Session(graph, backend, device=1)
    for read in (placed, fixed):
        session.run(send)
        assert [x.tolist() for x in session.run(read, {ordinal: -1})] == [7, [1, 2]]
    with pytest.raises(gd.InvalidArgumentError, match="the op's scope, which has none"):
        session.run(loose, {ordinal: -1})
    with pytest.raises(gd.InvalidArgumentError, match=r"no device 9; the devices are .*1 \("):
        session.run(loose, {ordinal: 9})


def test_an_item_of_the_wrong_type_stays(graph, backend):
    scope = graph.scope.with_device(0)
    put = ops.InfeedEnqueue.create(scope.with_name("producer"), 5)
    wrong, right = (
        ops.InfeedDequeue.create(scope.with_name("consumer"), d, ()) for d in ("float32", "int32")
    )
    session = gd.Session(graph, backend)
    session.run(put)
    message = r"consumer: it reads float32\[\], but .* of device 0 is int32\[\], from 'producer' at"
    with pytest.raises(gd.InvalidArgumentError, match=message):
        session.run(wrong)
    assert session.run(right) == 5
    with pytest.raises(gd.InvalidArgumentError, match="a value that an earlier run gave"):
        session.run(fed := gd.placeholder(gd.variant, ()), {fed: b"bytes"})


def test_a_full_queue_makes_the_producer_wait_and_keeps_its_own_copy(graph):
    scope, x = graph.scope.with_device(0), floats(1)
    put, take = (
        ops.InfeedEnqueue.create(scope, x, (1,)),
        ops.InfeedDequeue.create(scope, gd.float32, (1,)),
    )
    session, value = gd.Session(graph, "numpy", queue_capacity=2), np.zeros(1, np.float32)
    for _ in range(2):
        value += 1
        session.run(put, {x: value})
    with pytest.raises(gd.DeadlineExceededError):
        session.run(put, {x: [3]}, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, put, {x: [4]})
        assert [session.run(take)[0] for _ in range(3)] == [1, 2, 4]


def test_a_run_that_times_out_takes_no_item(graph, backend):
    scope, x = graph.scope.with_device(0), gd.placeholder(gd.int32, ())
    put = ops.InfeedEnqueue.create(scope, x)
    total = gd.scan(
        lambda s, _: (s * 10 + ops.InfeedDequeue.create(gd.current_scope(), **INT), None),
        0,
        length=3,
    )[0]
    session = gd.Session(graph, backend)
    for n in (1, 2, 3, 4, 5):
        session.run(put, {x: n})
    assert session.run(total) == 123
    with pytest.raises(gd.DeadlineExceededError):
        session.run(total, timeout=0.2)
    session.run(put, {x: 6})
    assert session.run(total) == 456


def test_a_loop_that_is_stopped_hands_on_the_item_that_it_holds(graph, backend):
    loop, x, put, take = doubler(graph.scope.with_device(0))
    session, found = gd.Session(graph, backend, queue_capacity=2), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [session.run(put, {x: n}) for n in range(8)])
        for _ in range(40):
            with pytest.raises(gd.DeadlineExceededError):
                session.run(loop, timeout=0.1)
            with pytest.raises(gd.DeadlineExceededError):
                while True:
                    found.append(session.run(take, timeout=0.02))
            if len(found) >= 8:
                break
        session.close()
    assert found == [0, 2, 4, 6, 8, 10, 12, 14]


def dequeued():
    return ops.InfeedDequeue.create(gd.current_scope(), **INT).output


def filled(graph, backend, *items, **options):
    x = gd.placeholder(gd.int32, ())
    put = ops.InfeedEnqueue.create(graph.scope, x, device_ordinal=0)
    session = gd.Session(graph, backend, **options)
    for n in items:
        session.run(put, {x: n})
    return session


def drained(session, tensor):
    found = []
    with pytest.raises((gd.DeadlineExceededError, gd.OutOfRangeError)):
        while True:
            found.append(session.run(tensor, timeout=0.3))
    return found


@pytest.mark.parametrize("nested", [False, True])
def test_the_items_taken_since_the_last_write_are_put_back(graph, backend, nested):
    total = gd.variable(0)

    def turn(i):
        if nested:
            total.assign_add(gd.scan(lambda s, _: (s + dequeued(), None), 0, length=2)[0])
        else:
            total.assign_add(dequeued() + dequeued())
        return i + 1

    loop = gd.while_loop(lambda i: True, turn, (0,))
    session = filled(graph, backend, 1, 10, 100, 1000, 10000)
    while session.run(total) != 1111:
        with pytest.raises(gd.DeadlineExceededError):
            session.run(loop, timeout=0.3)
        assert session.run(total) <= 1111
    assert drained(session, dequeued()) == [10000]


def test_a_refused_read_puts_back_the_others(graph, backend):
    session = filled(graph, backend, 1, 2)
    with pytest.raises(gd.InvalidArgumentError, match="no device 9"):
        session.run([dequeued(), ops.OutfeedDequeue.create(graph.scope, **INT, device_ordinal=9)])
    assert drained(session, dequeued()) == [1, 2]


def test_two_stopped_runs_put_their_items_back_in_order(graph):
    session = filled(graph, "numpy", 1, 2, 3)
    stuck = [dequeued(), ops.OutfeedDequeue.create(graph.scope, **INT, device_ordinal=0)]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(session.run, stuck, timeout=0.3)
        time.sleep(0.1)
        second = pool.submit(session.run, stuck, timeout=0.4)
    assert {type(run.exception()) for run in (first, second)} == {gd.DeadlineExceededError}
    assert drained(session, dequeued()) == [1, 2, 3]


def test_elements_that_are_one_object_or_were_dequeued_are_put_back_once(graph):
    session = filled(graph, "numpy", 1, 2, 3)
    cached = gd.data.range(1).cache().repeat(5).make_iterator()
    mapped = gd.data.range(3).map(lambda _: dequeued()).make_iterator()
    session.run([cached.initializer, mapped.initializer])
    taken = [each.get_next() for each in (cached, cached, cached, mapped)]
    never = ops.OutfeedDequeue.create(graph.scope, **INT, device_ordinal=0)
    with pytest.raises(gd.DeadlineExceededError):
        session.run([taken, never], timeout=0.2)
    assert drained(session, taken[0]) == [0] * 5
    assert drained(session, taken[-1]) == [1, 2, 3]


def test_runs_that_time_out_do_not_overfill_a_queue(graph):
    session = filled(graph, "numpy", 1, queue_capacity=1)
    numbers = gd.data.range(4).make_iterator()
    put = ops.OutfeedEnqueue.create(graph.scope, numbers.get_next())
    session.run([numbers.initializer, put])
    for _ in range(2):
        with pytest.raises(gd.DeadlineExceededError):
            session.run(put, timeout=0.05)
    assert drained(session, numbers.get_next()) == [1, 2, 3]


def test_close_ends_every_wait(graph, backend):
    loop, _, _, take = doubler(graph.scope.with_device(0))
    session = gd.Session(graph, backend)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(session.run, fetch) for fetch in (loop, take)]
        time.sleep(0.5)
        session.close()
        assert [type(wait.exception(60)) for wait in waits] == [gd.CancelledError] * 2


INTERRUPTED = """
import os, signal, threading
import graphdsl as gd
signal.signal(signal.SIGINT, signal.default_int_handler)
with gd.Graph() as graph:
    v, scope = gd.variable(0), graph.scope.with_device(0)
    add = lambda _: v.assign_add(gd.ops.InfeedDequeue.create(gd.current_scope(), "int32", ()))
    loop, put = gd.while_loop(lambda _: True, add, (0,)), gd.ops.InfeedEnqueue.create(scope, 7)
    read = gd.ops.OutfeedDequeue.create(scope, "int32", ())
    numbers = gd.data.range(10**9).map(lambda n: n + 1).prefetch(2).make_iterator()
    first = numbers.get_next()
with gd.Session(graph) as session:
    session.run([put, numbers.initializer, first])
    for fetch in (loop, read):
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            session.run(fetch, timeout=60)
        except KeyboardInterrupt:
            print("interrupted")
    session.run(put)
    try:
        session.run(loop, timeout=0.3)
    except gd.DeadlineExceededError:
        print(session.run(v))
for thread in threading.enumerate()[1:]:
    thread.join(5) if not thread.name.startswith("Dummy") else None
print([t.name for t in threading.enumerate() if not t.name.startswith("Dummy")])
"""


@pytest.mark.slow
def test_ctrl_c_ends_each_wait_and_leaves_no_thread():
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED], text=True, timeout=100)
    assert output.splitlines() == ["interrupted", "interrupted", "14", "['MainThread']"]


def test_exported_modules_have_stablehlos_own_feeds(graph):
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    loop, *_ = doubler(graph.scope, 3)
    last = gd.function(
        lambda: ops.InfeedDequeueTuple.create(gd.current_scope(), ["int8"], [(2,)]).outputs
    )()
    module = gd.to_stablehlo([], [loop, ops.OutfeedEnqueue.create(graph.scope, last[0])])
    with mlir.make_ir_context():
        assert ir.Module.parse(module).operation.verify()
    assert [
        module.count(name) for name in ("stablehlo.infeed", "stablehlo.outfeed", "custom_call")
    ] == [2, 2, 0]


def test_feeds_are_stored_and_never_simplified_away(graph):
    loop, *_ = doubler(graph.scope.with_device(0))
    assert not gd.diff_graphs(graph, gd.simplify(gd.loads(gd.dumps(graph)), [loop.name]))
    with gd.Eager() as eager, pytest.raises(gd.UnimplementedError):
        ops.InfeedDequeue.create(eager.scope, **INT)

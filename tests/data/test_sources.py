"""Sequences and generators, the stages for real data, and the cache in a file."""

import gc
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same

import graphdsl as gd
from graphdsl._util import trees

SAMPLES = Path(__file__).parents[1] / "samples"


def outcomes(dataset, backend="numpy", **options):
    """Each element as a list, and the headline of each error."""
    found, elements = [], gd.Session(dataset.handle.op.env, backend, **options).iterate(dataset)
    while len(found) < 1000:
        try:
            found.append(trees.rebuild(x := next(elements), iter(flat(x))))
        except StopIteration:
            return found
        except gd.InvalidArgumentError as error:
            found.append(error.diagnostics[0].headline.partition(": ")[2])
    raise AssertionError("it does not end")


def flat(element):
    return [np.asarray(x).tolist() for x in trees.flatten(element)]


class Counted:
    """A sequence of the squares that notes what is read."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index * index


def test_sequences_of_several_kinds(graph, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (3, 2))
    mapped[:] = [[1, 2], [3, 4], [5, 6]]
    batches = gd.data.from_sequence(mapped, gd.float32, [2]).batch(3)
    assert batches.make_iterator().get_next().shape == (3, 2)
    assert outcomes(batches) == [[[1, 2], [3, 4], [5, 6]]]
    assert outcomes(gd.data.from_sequence([Path("é"), "b"], gd.string, ())) == ["é".encode(), b"b"]
    rows = [{"b": [1, "x"], "a": [True], "other": None}]
    nested = gd.data.from_sequence(
        rows, {"b": (gd.int8, gd.string), "a": gd.bool}, {"a": [None], "b": ((), ())}
    )
    assert outcomes(nested) == [{"b": (1, b"x"), "a": [True]}]


def test_skip_and_shard_do_not_read_what_they_leave_out(graph):
    source = Counted(10**15)
    data = gd.data.from_sequence(source, gd.int64, ())
    assert outcomes(data.shard(1000, 7).take(2)) == [7**2, 1007**2]
    assert outcomes(data.skip(10**9).take(1)) == [10**18] and source.read == [7, 1007, 10**9]


@pytest.mark.parametrize("is_generator", [False, True])
def test_each_bad_element_is_named_once(graph, is_generator):
    rows = [([1], 1), ([1.5], 2), ([[1]], 3), ([1],), "x", ([2**40], 4), ([5, 6], 7)]
    types = (gd.int32, gd.int32), ([None], ())
    make = gd.data.from_generator if is_generator else gd.data.from_sequence
    assert outcomes(make((lambda: rows) if is_generator else rows, *types)) == [
        ([1], 1),
        "element 1 has a list: it is float32, which does not convert to int32",
        "element 2 has shape [1, 1], not [?]",
        "element 3 has 1, where a tuple of 2 is needed",
        "element 4 has a str, where a tuple of 2 is needed",
        f"element 5 has a list: {2**40} does not fit in int32",
        ([5, 6], 7),
    ]


def test_a_generator_is_made_for_each_pass_and_its_buffer_is_copied(graph):
    def make():
        buffer = np.zeros(1, np.int32)
        for _ in range(3):
            buffer += 1
            yield buffer
        raise OSError("the stream broke")

    data = gd.data.from_generator(make, gd.int32, [1]).repeat(2).batch(6)
    broke = "making element 3 raised OSError('the stream broke')"
    assert outcomes(data) == [broke, [[1], [2], [3]] * 2, broke]


def test_a_generator_that_blocks_can_be_timed_out_and_is_not_read_ahead(graph):
    gate, made = threading.Semaphore(0), []

    def make():
        for n in range(3):
            gate.acquire(timeout=60)
            made.append(n)
            yield n

    iterator = gd.data.from_generator(make, gd.int32, ()).make_iterator()
    session, take = gd.Session(graph, "numpy"), iterator.get_next()
    session.run(iterator.initializer)
    with pytest.raises(gd.DeadlineExceededError):
        session.run(take, timeout=0.05)
    gate.release(3)
    assert session.run(take) == 0 and made == [0]


def test_a_failure_keeps_zipped_datasets_and_shards_in_step(graph):
    bad = gd.data.from_sequence([0, "x", 2, 3], gd.int64, ())
    error = "element 1 has a str: it is string, which does not convert to int64"
    pairs = gd.data.zip({"a": bad, "b": gd.data.range(10, 20)})
    assert outcomes(pairs) == [{"a": 0, "b": 10}, error, {"a": 2, "b": 12}, {"a": 3, "b": 13}]
    shards = [outcomes(bad.map(lambda x: x).shard(2, index)) for index in range(2)]
    assert shards == [[0, 2], [error, 3]]


def test_one_bad_element_does_not_jam_the_last_batch(graph, backend):
    rows = [0, 1, "x", 3, 4, 5, 6, 7]
    iterator = gd.data.from_sequence(rows, gd.int64, ()).batch(4).make_iterator()
    session, take = gd.Session(graph, backend), iterator.get_next()
    session.run(iterator.initializer)
    with pytest.raises(gd.InvalidArgumentError, match="element 2"):
        session.run(take)
    assert session.run(take).tolist() == [0, 1, 3, 4]
    with pytest.raises(gd.InvalidArgumentError, match=r"is \[int64\[3\]\].*dropped"):
        session.run(take)
    with pytest.raises(gd.OutOfRangeError):
        session.run(take)


def test_padded_batches(graph):
    rows = [([1], ["a"]), ([1, 2, 3, 4], []), ([2, 3], ["b", "c"]), ([], [])]
    data = gd.data.from_sequence(rows, (gd.int32, gd.string), ([None], [None]))
    assert outcomes(data.padded_batch(3))[0] == (
        [[1, 0, 0, 0], [1, 2, 3, 4], [2, 3, 0, 0]],
        [[b"a", b""], [b"", b""], [b"b", b"c"]],
    )
    fixed = data.padded_batch(3, ([3], [None]), (-1, "?"), drop_remainder=True)
    assert fixed.make_iterator().get_next()[0].shape == (3, 3)
    assert outcomes(fixed) == [
        "an element of shape [4] cannot be padded to [3]",
        ([[1, -1, -1], [2, 3, -1], [-1, -1, -1]], [[b"a", b"?"], [b"b", b"c"], [b"?", b"?"]]),
    ]


def test_a_parallel_map_overlaps_its_calls_and_changes_no_element(graph, backend):
    everyone = threading.Barrier(3, timeout=60)

    def meet(n):
        return everyone.wait() * 0 + n

    data = gd.data.range(6).map(lambda n: gd.py_func(meet, [n], gd.int64, ()), num_parallel_calls=3)
    assert outcomes(data, backend) == list(range(6))

    def noisy(calls):
        with gd.Graph():
            noise = gd.data.range(9).map(lambda _: gd.random.uniform(), calls)
            return outcomes(noise.filter(lambda x: x > gd.random.uniform() / 2), backend, seed=3)

    assert len(set(noisy(1))) > 3 and noisy(1) == noisy(4)


REFUSED = {
    "iterable": (lambda: gd.data.from_sequence(iter([]), gd.int8, ()), "use from_generator"),
    "text": (lambda: gd.data.from_sequence("a.txt", gd.int8, ()), "not a str"),
    "called": (lambda: gd.data.from_generator(iter([]), gd.int8, ()), "without calling it"),
    "nest": (lambda: gd.data.from_sequence([], (gd.int8, gd.int8), ((),)), "shape has 1"),
    "zip": (lambda: gd.data.zip([1, 2]), "one or more datasets"),
    "verdict": (lambda: gd.data.range(3).filter(lambda n: n), "one bool scalar"),
    "shard": (lambda: gd.data.range(3).shard(2, 2), "2 shards have no shard 2"),
    "threads": (lambda: gd.data.range(3).map(abs, 0), "from 1 to 256"),
    "padding": (lambda: gd.data.range(3).padded_batch(2, padding_values=0.5), "cannot pad"),
    "rank": (lambda: gd.data.range(3).padded_batch(2, [4]), r"cannot be padded to \[4\]"),
}


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(graph, build, message):
    with pytest.raises(gd.GraphError, match=message) as caught:
        outcomes(build())
    assert caught.value.diagnostics[0].file == __file__


def test_the_new_stages_are_stored_in_graph_files(graph):
    pairs = gd.data.zip(gd.data.range(9), gd.data.range(9, 0, -1)).skip(1).shard(2, 1)
    data = pairs.filter(lambda a, b: a != 4).map(lambda a, b: gd.arange(b), 2).padded_batch(3)
    iterator = data.make_iterator()
    take, session = iterator.get_next(), gd.Session(gd.loads(gd.dumps(graph)), "numpy")
    found = session.run([iterator.initializer.name, take.name])[1]
    assert_same(found, [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 0, 0, 0, 0], [0] * 7])


def test_memory_does_not_grow_with_the_source(graph, monkeypatch):
    monkeypatch.setattr("graphdsl.host.ledger.MOST_HELD", 2**16)

    def peak(count):
        data = gd.data.from_sequence(np.broadcast_to(1.0, (count, 1000)), gd.float64, [1000])
        iterator = data.shuffle(4).batch(2).prefetch().make_iterator()
        _, total = gd.while_loop(
            lambda i, _: i < count // 2,
            lambda i, total: (i + 1, total + gd.sum(iterator.get_next())),
            (0, np.float64(0)),
        )
        session = gd.Session(graph, "numpy")
        session.run(iterator.initializer)
        gc.collect()
        tracemalloc.start()
        try:
            assert session.run(total) == count * 1000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < peak(100) + 200_000  # the 900 further rows are 7,200,000 bytes


def cached_squares(path, count=5):
    with gd.Graph():
        source = Counted(count)
        data = gd.data.from_sequence(source, gd.int64, ()).map(lambda n: (n, "word")).cache(path)
    return [n for n, _ in outcomes(data)], len(source.read)


def test_a_file_cache_serves_later_sessions_and_is_never_left_in_part(graph, tmp_path):
    assert outcomes(gd.data.range(5).cache(tmp_path / "c").take(4)) == [0, 1, 2, 3]
    assert not list(tmp_path.iterdir())
    assert cached_squares(tmp_path / "c") == ([0, 1, 4, 9, 16], 5)
    assert cached_squares(tmp_path / "c") == ([0, 1, 4, 9, 16], 0)
    assert [path.name for path in tmp_path.iterdir()] == ["c.gdcache"]
    with pytest.raises(gd.LoadError, match=r"caches elements of \[int64\[\], string\[\]\]"):
        outcomes(gd.data.range(5).cache(tmp_path / "c"))


def test_a_file_cache_that_is_cut_or_damaged_anywhere_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr("graphdsl.data.stores._CHUNK", 2000)
    cached_squares(tmp_path / "c", 3)
    file = tmp_path / "c.gdcache"
    whole = file.read_bytes()
    cut = [whole[:length] for length in range(len(whole))]
    flipped = [whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :] for i in range(len(whole))]
    with gd.Graph() as graph:
        source = Counted(3)
        data = gd.data.from_sequence(source, gd.int64, ()).map(lambda n: (n, "word"))
        data, session = data.cache(tmp_path / "c"), gd.Session(graph, "numpy")
    for damaged in [*cut, *flipped, whole + b"\0"]:
        file.write_bytes(damaged)
        with pytest.warns(UserWarning, match="cut short or damaged"):
            assert list(session.iterate(data)) == [(0, b"word"), (1, b"word"), (4, b"word")]
        assert file.read_bytes() == whole
    file.write_bytes(whole.replace(b"cache 1", b"cache 2"))
    with pytest.raises(gd.LoadError, match="version 2"):
        next(session.iterate(data))


def test_the_frozen_cache_file_opens(graph):
    types = (gd.bfloat16, gd.string), ([None], ())
    data = gd.data.from_sequence([], *types).cache(SAMPLES / "v1")
    assert outcomes(data) == [([1.5], "é".encode()), ([2, -3], b"")]

"""One of two processes over 127.0.0.1: `worker.py SCENE PROCESS PORT FOLDER`."""

import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from embedding_model import OPTIMIZERS, train

import graphdsl as gd
from graphdsl.runtime.xla import multihost

scene, process, address = sys.argv[1], int(sys.argv[2]), f"127.0.0.1:{sys.argv[3]}"
folder = Path(sys.argv[4])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address,
    2,
    process,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
    heartbeat_timeout_seconds=10,
)
MESH = gd.Mesh(data=2, model=2)


def state(graph):
    start = np.arange(8, dtype=np.int64).reshape(4, 2) + 2**40
    v, x = gd.variable(start, sharding=["data", "model"]), gd.placeholder(gd.int64, ["n", 2])
    noise = gd.variable(gd.random.uniform([4]), sharding=["data"])
    step, session = v.assign_add(gd.shard(x, ["data"])), gd.Session(graph, mesh=MESH)
    whole = start + np.repeat([[1], [2]], 2, axis=0)
    np.testing.assert_array_equal(session.run(step, {x: np.full((2, 2), process + 1)}), whole)
    with pytest.raises(gd.InvalidArgumentError, match="has a size of 6"):
        session.run(step, {x: np.ones((3, 2), int)})
    with pytest.raises(gd.InvalidArgumentError, match="index 4"):
        session.run(v.scatter_add(gd.sum(gd.shard(x, ["data"])), 1), {x: np.full((1, 2), 1)})
    doubled = gd.py_func(lambda a: a * 2, [v + 0], gd.int64, [4, 2])
    np.testing.assert_array_equal(session.run(gd.shard(doubled, ["data"]) + 1), whole * 2 + 1)
    session.save(folder / "state.safetensors")
    other = gd.Session(graph, mesh=gd.Mesh(data=4, model=1))
    other.restore(folder / "state.safetensors")
    np.testing.assert_array_equal(other.run(v + 0), whole)
    with pytest.raises(gd.InvalidArgumentError, match="takes all"):
        gd.Session(graph, mesh=gd.Mesh(data=2))
    forever = gd.while_loop(lambda n: n >= 0, lambda n: n + gd.sum(noise), (0.0,))
    with pytest.raises(gd.CancelledError if process else gd.DeadlineExceededError):
        session.run(forever, timeout=None if process else 3)
    print("result", session.run([noise, gd.random.uniform([2])]))


def skew(graph):
    """After each failure in one process, the next run is right in both."""
    x, whole = gd.placeholder(gd.float32, ["n", 1]), gd.placeholder(gd.float32, ())
    split, session = gd.shard(x, ["data"]), gd.Session(graph, mesh=MESH)
    total, iterator = gd.sum(split), gd.data.range(3).make_iterator()
    slow = gd.py_func(lambda a: time.sleep(1.5 * process) or a, [total], gd.float32, ()) + 1
    loop = gd.while_loop(lambda n: n < 2, lambda n: iterator.get_next(), (np.int64(0),))
    for kind, reason, call in [
        (
            gd.GraphError,
            "process 1|axis 1",
            lambda: session.run(total, {x: np.ones((1, 1 + process))}),
        ),
        (
            gd.InvalidArgumentError,
            "differ",
            lambda: session.run(total, {x: np.ones((1 + process, 1))}),
        ),
        (gd.InvalidArgumentError, "differ", lambda: session.run(whole + 1, {whole: process})),
        (
            gd.InvalidArgumentError,
            "differ",
            lambda: session.run(gd.variable(np.full(9999, process)) + 1),
        ),
        (gd.GraphError, "process 1|more than 1", lambda: session.run(slow, {x: [[1]]}, timeout=1)),
        (gd.UnimplementedError, "no queue, iterator", lambda: session.run(loop)),
        (
            gd.ValidationError,
            "no axis",
            lambda: session.run(typo := gd.shard(x, ["dta"]), {typo: [[1]]}),
        ),
    ]:
        with pytest.raises(kind, match=reason):
            call()
        assert session.run(total, {x: jax.numpy.full((1, 1), 10.0**process)}) == 11
    multihost.GRACE_SECONDS = 0.1
    time.sleep(2 * process)
    if not process:
        with pytest.raises(gd.DeadlineExceededError):
            session.run(total, {x: [[1]]}, timeout=0.1)
        with pytest.raises(gd.FailedPreconditionError, match="gave up"):
            session.run(total, {x: [[1]]})
    print("finished", flush=True)
    time.sleep(3 - 2 * process)
    os._exit(0)


def embeddings(graph):
    table = gd.embedding.Table("t", 11, 3, gd.embedding.Adagrad(0.1))
    layer, ids = gd.embedding.Layer({"x": table}, "mod"), gd.placeholder(gd.int32, ["n", 2])
    found = layer.lookup({"x": gd.embedding.Bags(gd.shard(ids, ["data"]))})["x"]
    step, batch = layer.minimize(gd.square(found)), np.array([[0, 10], [3, 10], [4, 4], [9, 1]])
    alone, session = (gd.Session(graph, mesh=mesh, seed=0) for mesh in (None, MESH))
    for _ in range(3):
        session.run(step, {ids: np.split(batch, 2)[process]})
        alone.run(step, {ids: batch})
    np.testing.assert_allclose(session.run(layer.read("t")), alone.run(layer.read("t")), 1e-5)
    for optimizer in OPTIMIZERS[1:4]:
        ours, expected = (
            train(optimizer, "mean", 5, (2, process), mesh=MESH),
            train(optimizer, "mean", 5),
        )
        for a, b in zip(ours, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def death(graph, dying, signal):
    x = gd.placeholder(gd.float32, [4])
    total, session = gd.sum(gd.shard(x, ["data"])), gd.Session(graph, mesh=MESH)
    assert session.run(total, {x: [1, 2]}) == 6
    if process == dying:
        os.kill(os.getpid(), signal)
    while True:
        session.run(total, {x: [1, 2]})


with gd.Graph() as entered:
    name, *arguments = scene.split(":")
    globals()[name](entered, *map(int, arguments))

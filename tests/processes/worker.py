"""One of two processes over 127.0.0.1: `worker.py SCENE PROCESS PORT FOLDER`."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import graphdsl as gd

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
    with pytest.raises(gd.InvalidArgumentError, match="6"):
        session.run(step, {x: np.ones((3, 2), int)})
    with pytest.raises(gd.InvalidArgumentError, match="index 4"):
        session.run(v.scatter_add(gd.sum(x), 1), {x: np.full((1, 2), 1)})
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


def death(graph, dying):
    x = gd.placeholder(gd.float32, [4])
    total, session = gd.sum(gd.shard(x, ["data"])), gd.Session(graph, mesh=MESH)
    assert session.run(total, {x: [1, 2]}) == 6
    if process == dying:
        os._exit(9)
    while True:
        session.run(total, {x: [1, 2]})


with gd.Graph() as entered:
    name, *arguments = scene.split(":")
    globals()[name](entered, *map(int, arguments))

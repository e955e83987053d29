"""Build, run and discard a new graph of 20 ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
import tensorflow as tf

import graphdsl as gd
from benchmarks.chain import SHAPE, chain
from benchmarks.timing import compare

OPS = 20
rng = np.random.default_rng(0)
value = rng.normal(size=SHAPE).astype(np.float32)


def literals() -> list[float]:
    """New ones each time, so that no library has seen the graph before."""
    return rng.uniform(size=2).astype(np.float32).tolist()


def with_graphdsl() -> np.ndarray:
    with gd.Graph() as graph:
        x = gd.placeholder(gd.float32, SHAPE)
        y = chain(gd.tanh, x, *literals(), OPS)
    with gd.Session(graph, "numpy") as session:
        return session.run(y, {x: value})


def with_jax() -> np.ndarray:
    return np.asarray(jax.jit(lambda x: chain(jnp.tanh, x, *literals(), OPS))(value))


def with_tensorflow() -> np.ndarray:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, SHAPE)
        return session.run(chain(tf.tanh, x, *literals(), OPS), {x: value})


def with_pytensor() -> np.ndarray:
    """Its quickest way to one result: Python kernels, and no rewrites."""
    x = pt.tensor(dtype="float32", shape=SHAPE)
    mode = pytensor.compile.Mode(linker="py", optimizer=None)
    return pytensor.function([x], chain(pt.tanh, x, *literals(), OPS), mode)(value)


peers = {"jax.jit": with_jax, "TensorFlow": with_tensorflow, "PyTensor": with_pytensor}
for name, peer in peers.items():
    title = f"Build, run and discard {OPS} ops on NumPy / {name}"
    compare(title, with_graphdsl, peer, rounds=11, calls=10)

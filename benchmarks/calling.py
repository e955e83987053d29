"""The overhead of running a tiny graph."""

import jax
import numpy as np
import tensorflow as tf

import graphdsl as gd
from benchmarks.timing import compare

value = np.ones(4, np.float32)

with gd.Graph() as graph:
    x = gd.placeholder(gd.float32, ("n",))
    y = x * 2.0 + 1.0
session = gd.Session(graph)
compiled = session.compile([x], [y])
jitted = jax.jit(lambda x: (x * 2.0 + 1.0,))

for kind, argument in {"NumPy": value, "device": jax.device_put(value)}.items():
    compare(
        f"Compiled call on a {kind} array / jax.jit",
        lambda argument=argument: compiled(argument)[0].block_until_ready(),
        lambda argument=argument: jitted(argument)[0].block_until_ready(),
        rounds=21,
        calls=5000,
    )

with tf.Graph().as_default(), tf.compat.v1.Session() as their_session:
    their_x = tf.compat.v1.placeholder(tf.float32, (None,))
    their_y = their_x * 2.0 + 1.0
    compare(
        "Session.run / TensorFlow's Session.run",
        lambda: session.run(y, {x: value}),
        lambda: their_session.run(their_y, {their_x: value}),
        rounds=21,
        calls=2000,
    )

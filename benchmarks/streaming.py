"""Small items out of a device loop, and cached batches through Session.run. Times are per item."""

import queue

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import io_callback

import graphdsl as gd
from benchmarks.timing import compare

ITEMS, ROUNDS = 5000, 11
ROWS, BATCH = 16_384, 256


def outfeed() -> None:
    def send(i: gd.Output) -> gd.Output:
        gd.ops.OutfeedEnqueue.create(gd.current_scope(), gd.full(4, gd.astype(i, gd.float32)))
        return i + 1

    with gd.Graph() as graph:
        loop = gd.while_loop(lambda i: i < ITEMS, send, (0,))
    session = gd.Session(graph, queue_capacity=ITEMS * (ROUNDS + 1))
    received: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()

    def turn(i: jax.Array, carry: None) -> None:
        io_callback(
            lambda x: received.put(np.array(x)), None, jnp.full(4, i, jnp.float32), ordered=True
        )

    jitted = jax.jit(lambda: jax.lax.fori_loop(0, ITEMS, turn, None))

    def theirs() -> None:
        jitted()
        jax.effects_barrier()

    title = "4 floats from a device loop into the queue / ordered io_callback"
    compare(title, lambda: session.run(loop), theirs, rounds=ROUNDS, units=ITEMS)


def cached_epoch() -> None:
    rows = np.random.default_rng(0).normal(size=(ROWS, 1024)).astype(np.float32)
    with gd.Graph() as graph:
        iterator = gd.data.from_tensor_slices(rows).cache().batch(BATCH).repeat().make_iterator()
        ours, session = iterator.get_next(), gd.Session(graph)
    session.run(iterator.initializer)
    with tf.Graph().as_default():
        fed = tf.compat.v1.placeholder(tf.float32, rows.shape)
        data = tf.data.Dataset.from_tensor_slices(fed).cache().batch(BATCH).repeat()
        peer = tf.compat.v1.data.make_initializable_iterator(data)
        theirs, their_session = peer.get_next(), tf.compat.v1.Session()
    their_session.run(peer.initializer, {fed: rows})
    batches = ROWS // BATCH
    compare(
        "A cached epoch, by batches of 256 x 1,024 floats / tf.data",
        lambda: [session.run(ours).shape for _ in range(batches)],
        lambda: [their_session.run(theirs).shape for _ in range(batches)],
        rounds=21,
        units=batches,
    )


outfeed()
cached_epoch()

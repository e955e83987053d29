"""Build, validate and emit 10,000 elementwise ops. Times are per op."""

import functools

import jax
import jax.numpy as jnp
import tensorflow as tf

from benchmarks.chain import SHAPE, chain, to_stablehlo
from benchmarks.timing import compare

OPS = 10_000


def with_jax(literals: bool) -> object:
    def function(x: jax.Array, *others: jax.Array) -> jax.Array:
        return chain(jnp.tanh, x, *((0.5, 0.1) if literals else others), OPS)

    return jax.jit(function).lower(*[jax.ShapeDtypeStruct(SHAPE, jnp.float32)] * 3)


def with_tensorflow(literals: bool) -> object:
    with tf.Graph().as_default():
        x, *others = (tf.compat.v1.placeholder(tf.float32, (None, SHAPE[1])) for _ in range(3))
        return chain(tf.tanh, x, *((0.5, 0.1) if literals else others), OPS)


for literals in (False, True):
    title = f"10,000 ops{' with literals' * literals}, to StableHLO"
    ours = functools.partial(to_stablehlo, OPS, literals)
    for name, peer in {"jax.jit(f).lower()": with_jax, "TensorFlow": with_tensorflow}.items():
        compare(f"{title} / {name}", ours, functools.partial(peer, literals), rounds=5, units=OPS)

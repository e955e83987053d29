"""Training steps: an MLP against a donated `jax.jit`, and a few rows of a large table."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import graphdsl as gd
from benchmarks.timing import compare

RATE, STEPS = 0.01, 100
rng = np.random.default_rng(0)


def in_a_row(step: Callable[[], object], count: int) -> Callable[[], object]:
    """Waits only for the last of the steps, as a training loop does."""
    return lambda: jax.block_until_ready([step() for _ in range(count)])


def mlp() -> None:
    shapes = [(784, 256), (256,), (256, 10), (10,)]
    start = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
    batch = jax.device_put(
        (rng.normal(size=(128, 784)).astype(np.float32), rng.integers(0, 10, 128, np.int32))
    )
    with gd.Graph() as graph:
        x, labels = gd.placeholder(gd.float32, ("b", 784)), gd.placeholder(gd.int32, ("b",))
        w1, b1, w2, b2 = map(gd.variable, start)
        loss = gd.mean(gd.nn.cross_entropy(gd.nn.relu(x @ w1 + b1) @ w2 + b2, labels))
        with graph.scope.with_control_dependencies([gd.optimizers.SGD(RATE).minimize(loss)]):
            stepped = gd.identity(loss)
    ours, fast = (
        gd.Session(graph, fast_math=on).compile([x, labels], [stepped]) for on in (False, True)
    )

    def loss_of(weights: list[jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax(
            jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
        )
        return -jnp.take_along_axis(logs, labels[:, None], axis=1).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(weights: list[jax.Array], *batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        value, slopes = jax.value_and_grad(loss_of)(weights, *batch)
        return [w - RATE * g for w, g in zip(weights, slopes, strict=True)], value

    weights = [jnp.array(each) for each in start]

    def theirs() -> jax.Array:
        weights[:], value = update(weights, *batch)
        return value

    np.testing.assert_allclose(
        [ours(*batch)[0] for _ in range(5)], [theirs() for _ in range(5)], 1e-4
    )
    steps = in_a_row(lambda: ours(*batch), STEPS), in_a_row(theirs, STEPS)
    compare("A 784-256-10 MLP step at batch 128 / donated jax.jit", *steps, rounds=31, units=STEPS)
    steps = steps[0], in_a_row(lambda: fast(*batch), STEPS)
    compare("The same / our own with fast_math", *steps, rounds=31, units=STEPS)


def table_step(rows: int) -> Callable[[], object]:
    with gd.Graph() as graph:
        table, ids = gd.variable(gd.ones((rows, 64))), gd.placeholder(gd.int32, ("n",))
        loss = gd.sum(gd.take(table, ids, axis=0) ** 2)
        with graph.scope.with_control_dependencies([gd.optimizers.SGD(RATE).minimize(loss)]):
            step = gd.Session(graph).compile([ids], [gd.identity(loss)])
    batches = batches_of(rows)
    return lambda: jax.block_until_ready(step(next(batches)))


def batches_of(rows: int) -> Iterator[jax.Array]:
    """Fresh rows for each step, so that they are not all in the CPU's cache."""
    return itertools.cycle(
        [jax.device_put(rng.integers(0, rows, 4096, np.int32)) for _ in range(200)]
    )


def tables() -> None:
    @functools.partial(jax.jit, donate_argnums=0)
    def update(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, slope = jax.value_and_grad(lambda table: jnp.sum(table[ids] ** 2))(table)
        return table - RATE * slope, value

    held, batches = [jnp.ones((1_000_000, 64))], batches_of(1_000_000)

    def dense() -> None:
        held[0], _ = jax.block_until_ready(update(held[0], next(batches)))

    large, small = table_step(1_000_000), table_step(100_000)
    title = "SGD on 4,096 rows of 1,000,000 x 64"
    compare(f"{title} / dense jax.grad", large, dense, rounds=9, calls=5)
    compare(f"{title} / our own on 100,000", large, small, rounds=21, calls=50)


mlp()
tables()

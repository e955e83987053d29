"""Random pipelines against tf.data."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import graphdsl as gd

pytestmark = pytest.mark.oracle

small = st.integers(1, 5)
steps = st.one_of(
    st.tuples(st.just("map"), st.sampled_from([lambda x: x * 2 + 1, lambda x: -x])),
    st.tuples(st.just("cache")),
    st.tuples(st.just("shuffle"), st.integers(1, 12), st.integers(0, 2**40), st.booleans()),
    st.tuples(st.just("batch"), small, st.booleans()),
    st.tuples(st.just("repeat"), st.integers(0, 3)),
    st.tuples(st.just("take"), st.integers(-1, 9)),
    st.tuples(st.just("prefetch"), small),
    st.tuples(st.just("map"), st.just(lambda x: x - 3), small),
    st.tuples(st.just("filter"), st.integers(2, 4)),
    st.tuples(st.just("skip"), st.integers(-1, 5)),
    st.tuples(st.just("shard"), st.integers(3, 4), st.integers(0, 2)),
    st.tuples(st.just("padded_batch"), small),
    st.tuples(st.just("zip"), st.integers(0, 9)),
)


def built(data, pipeline, library, total, cast):
    for name, *arguments in pipeline:
        if name == "filter":
            data = data.filter(lambda x, n=arguments[0]: total(x) % n < n - 1)
        elif name == "zip":
            pairs = library.zip((data, library.range(arguments[0])))
            data = pairs.map(lambda x, n: x + cast(n, x.dtype))
        else:
            data = getattr(data, name)(*arguments)
    return data


def outcome(take, end, failure):
    found = []
    try:
        while True:
            found.append(take().tolist())
    except end:
        return found
    except failure:  # batches of unequal sizes
        return [*found, "error"]


@settings(max_examples=80 * settings().max_examples)
@given(st.integers(0, 12), st.booleans(), st.lists(steps, max_size=6))
def test_random_pipelines_give_the_elements_of_tf_data(count, is_range, pipeline):
    import tensorflow as tf

    # How far a thread has read when a later `take` or `zip` drops it is a race, on both sides.
    last = max((i for i, step in enumerate(pipeline) if step[0] in ("take", "zip")), default=0)
    has_thread = lambda step: step[0] == "prefetch" or (step[0] == "map" and step[2:])  # noqa: E731
    pipeline = [step for i, step in enumerate(pipeline) if i > last or not has_thread(step)]
    rows = np.arange(2.0 * count).reshape(count, 2)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.Graph().as_default(), tf.compat.v1.Session() as theirs:
        source = (
            tf.data.Dataset.range(count) if is_range else tf.data.Dataset.from_tensor_slices(rows)
        )
        iterator = tf.compat.v1.data.make_initializable_iterator(
            built(source, pipeline, tf.data.Dataset, tf.reduce_sum, tf.cast).with_options(options)
        )
        theirs.run(iterator.initializer)
        element = iterator.get_next()
        expected = outcome(
            lambda: theirs.run(element), tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError
        )
    with gd.Graph() as graph, gd.Session(graph, "numpy") as ours:
        source = gd.data.range(count) if is_range else gd.data.from_tensor_slices(rows)
        iterator = built(source, pipeline, gd.data, gd.sum, gd.astype).make_iterator()
        ours.run(iterator.initializer)
        element = iterator.get_next()
        assert (
            outcome(lambda: ours.run(element), gd.OutOfRangeError, gd.InvalidArgumentError)
            == expected
        )

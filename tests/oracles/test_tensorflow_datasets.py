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
)


def built(data, pipeline):
    for name, *arguments in pipeline:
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


@settings(max_examples=40 * settings().max_examples)
@given(st.integers(0, 12), st.booleans(), st.lists(steps, max_size=6))
def test_random_pipelines_give_the_elements_of_tf_data(count, is_range, pipeline):
    import tensorflow as tf

    # How far a thread has read when a later `take` drops it is a race, on both sides.
    last_take = max((i for i, step in enumerate(pipeline) if step[0] == "take"), default=0)
    pipeline = [step for i, step in enumerate(pipeline) if step[0] != "prefetch" or i > last_take]
    rows = np.arange(2.0 * count).reshape(count, 2)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.Graph().as_default(), tf.compat.v1.Session() as theirs:
        source = (
            tf.data.Dataset.range(count) if is_range else tf.data.Dataset.from_tensor_slices(rows)
        )
        iterator = tf.compat.v1.data.make_initializable_iterator(
            built(source, pipeline).with_options(options)
        )
        theirs.run(iterator.initializer)
        element = iterator.get_next()
        expected = outcome(
            lambda: theirs.run(element), tf.errors.OutOfRangeError, tf.errors.InvalidArgumentError
        )
    with gd.Graph() as graph, gd.Session(graph, "numpy") as ours:
        source = gd.data.range(count) if is_range else gd.data.from_tensor_slices(rows)
        iterator = built(source, pipeline).make_iterator()
        ours.run(iterator.initializer)
        element = iterator.get_next()
        assert (
            outcome(lambda: ours.run(element), gd.OutOfRangeError, gd.InvalidArgumentError)
            == expected
        )

"""Convolution and pooling against TensorFlow, over sizes, strides, dilations and paddings."""

import numpy as np
import pytest
from helpers import run
from hypothesis import given, settings, strategies as st

import graphdsl as gd

pytestmark = pytest.mark.oracle
sweep = settings(max_examples=20 * settings().max_examples)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@st.composite
def geometries(draw, dilated=True):
    rank = draw(st.integers(1, 3))
    padding = draw(st.sampled_from(["SAME", "VALID"]))
    each = lambda high: [draw(st.integers(1, high)) for _ in range(rank)]  # noqa: E731
    window, strides, dilations = each(4), each(3), each(3 if dilated else 1)
    least = [
        (k - 1) * d + 1 if padding == "VALID" else 1 for k, d in zip(window, dilations, strict=True)
    ]
    return [n + draw(st.integers(0, 6)) for n in least], window, strides, dilations, padding


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_matches(expected, function, *arrays):
    for backend in ("jax", "numpy"):
        np.testing.assert_allclose(
            run(backend, function, *arrays), expected, rtol=1e-4, atol=1e-4, strict=True
        )


def dilate(kernel, dilations):
    """TensorFlow's CPU kernels refuse most strided and dilated mixtures, but take the zeros."""
    reach = [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilations, strict=False)]
    spread = np.zeros((*reach, *kernel.shape[-2:]), kernel.dtype)
    spread[tuple(slice(None, None, d) for d in dilations)] = kernel
    return spread


@sweep
@given(geometries(), st.integers(1, 3))
def test_conv(tf, geometry, groups):
    sizes, window, strides, dilations, padding = geometry
    x, kernel = random(2, *sizes, 2 * groups), random(*window, 2, 3 * groups)

    def theirs(x, kernel):
        if max(strides) == 1:
            return tf.nn.convolution(x, kernel, padding=padding, dilations=dilations)
        return tf.nn.convolution(x, dilate(kernel, dilations), strides, padding)

    expected = np.concatenate(
        list(map(theirs, np.split(x, groups, -1), np.split(kernel, groups, -1))), -1
    )
    assert_matches(
        expected, lambda x, k: gd.nn.conv(x, k, strides, padding, dilations, groups), x, kernel
    )


@sweep
@given(geometries())
def test_conv_transpose(tf, geometry):
    sizes, window, strides, dilations, padding = geometry
    kernel = random(*window, 3, 2)
    spread = dilate(kernel, dilations)
    x = random(*tf.nn.convolution(random(2, *sizes, 3), spread, strides, padding).shape)
    expected = tf.nn.conv_transpose(x, spread, (2, *sizes, 3), strides, padding).numpy()

    def ours(x, kernel):
        return gd.nn.conv_transpose(x, kernel.mT, strides, padding, dilations, output_size=sizes)

    assert_matches(expected, ours, x, kernel)


@sweep
@given(geometries(dilated=False))
def test_conv_transpose_has_kerass_size(tf, geometry):
    sizes, window, strides, _, padding = geometry
    layer = getattr(tf.keras.layers, f"Conv{len(sizes)}DTranspose")(
        3, window, strides, padding.lower()
    )
    with gd.Graph():
        ours = gd.nn.conv_transpose(
            gd.zeros((1, *sizes, 2)), random(*window, 2, 3), strides, padding
        )
    assert ours.shape == tuple(layer.compute_output_shape((1, *sizes, 2)))


@sweep
@given(geometries(dilated=False), st.sampled_from(["max_pool", "avg_pool"]))
def test_pooling(tf, geometry, name):
    sizes, window, strides, _, padding = geometry
    x = random(2, *sizes, 3)
    pool = getattr(tf.nn, name)
    if len(sizes) == 3 and padding == "SAME" and any(np.greater(strides, window)):
        # Here TensorFlow's 3-D CPU kernel pads by a negative amount, against its own definition
        # of SAME. Pooling is separable, so its 2-D and 1-D kernels give the answer.
        planes = pool(x.reshape(-1, *x.shape[2:]), window[1:], strides[1:], padding).numpy()
        lines = pool(planes.reshape(2, sizes[0], -1), window[:1], strides[:1], padding).numpy()
        expected = lines.reshape(2, -1, *planes.shape[1:])
    else:
        expected = pool(x, window, strides, padding).numpy()
    assert_matches(expected, lambda x: getattr(gd.nn, name)(x, window, strides, padding), x)


@sweep
@given(st.lists(st.integers(0, 2), min_size=4, max_size=4), st.integers(1, 3))
def test_explicit_padding(tf, widths, stride):
    x, kernel, pairs = random(1, 5, 6, 2), random(3, 3, 2, 2), [widths[:2], widths[2:]]
    theirs = [[0, 0], *pairs, [0, 0]]
    expected = np.concatenate(
        [tf.nn.conv2d(x, kernel, stride, theirs), tf.nn.max_pool2d(x, 3, stride, theirs)]
    )

    def ours(x, kernel):
        return gd.concat(
            [gd.nn.conv(x, kernel, stride, pairs), gd.nn.max_pool(x, 3, stride, pairs)]
        )

    assert_matches(expected, ours, x, kernel)

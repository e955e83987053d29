"""gd.fft against NumPy and SciPy, at symbolic sizes, with its gradients and in exported modules."""

import numpy as np
import pytest
import scipy.fft
from helpers import floats, next_line, run
from hypothesis import given, settings, strategies as st

import graphdsl as gd
from graphdsl.runtime.xla.link import run_refined
from graphdsl.testing import check_gradients, op_cases

ON_ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
ON_AXES = ["fftn", "ifftn", "rfftn", "irfftn"]
TAKE_REAL = {"rfft", "ihfft", "rfftn"}
NORMS = ["backward", "ortho", "forward"]


def signal(name, *shape, bits=64):
    """No spectrum from here is Hermitian."""
    real, imag = np.random.default_rng(len(shape)).normal(size=(2, *shape)).astype(f"float{bits}")
    return real if name in TAKE_REAL else real + 1j * imag


def assert_close(found, expected):
    tolerance = 20 * np.finfo(expected.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, strict=True)


def calls(name):
    if name in ON_ONE_AXIS:
        return [{}, {"axis": 0}, {"n": 1}, {"n": 3, "axis": 1}, {"n": 8}, {"n": 7, "axis": -3}]
    return [
        {},
        {"axes": (0,)},
        {"axes": (4, 0, 2, 1)},
        {"s": (2, 7), "axes": (-1, 1)},
        {"s": (-1, 4), "axes": (1, 0)},
        {"s": (3, 1, 2, 2, 5), "axes": (0, 1, 2, 3, 4)},
    ]


@pytest.mark.parametrize(
    ("backend", "bits"),
    [
        ("numpy", 32),
        ("numpy", 64),
        *(pytest.param("jax", n, marks=pytest.mark.slow) for n in (32, 64)),
    ],
)
@pytest.mark.parametrize("name", ON_ONE_AXIS + ON_AXES)
def test_every_transform_at_symbolic_sizes(backend, name, bits):
    x = signal(name, 2, 3, 4, 2, 5, bits=bits)
    options = [{**each, "norm": NORMS[i % 3]} for i, each in enumerate(calls(name))]
    found = run(backend, lambda x: [getattr(gd.fft, name)(x, **each) for each in options], x)
    for actual, each in zip(found, options, strict=True):
        assert_close(actual, getattr(scipy.fft, name)(x, **each))


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ONE_AXIS + ON_AXES)
def test_an_exported_module_gives_the_same(graph, name):
    value = signal(name, 2, 3, 4, 2, 5)
    x = gd.placeholder(value.dtype, value.shape)
    text = gd.to_stablehlo([x], [getattr(gd.fft, name)(x, **each) for each in calls(name)])
    for actual, each in zip(run_refined(text, [value]), calls(name), strict=True):
        assert_close(actual, getattr(scipy.fft, name)(value, **each))


def test_what_is_accepted_beyond_the_standard():
    x = signal("rfft", 3, 4)
    with gd.Eager():
        assert_close(gd.fft.fft(x).as_tensor(), np.fft.fft(x))
        assert_close(gd.fft.irfft(x).as_tensor(), np.fft.irfft(x))
        assert_close(gd.fft.fftn(x, s=[6]).as_tensor(), np.fft.fft(x, 6))
        assert_close(gd.fft.fftn(x, axes=()).as_tensor(), x + 0j)
        assert_close(gd.fft.rfft(x[:, :0], n=4).as_tensor(), np.zeros((3, 3), complex))
        # -1 uses the whole input, also on the axis that holds half of a spectrum.
        assert_close(gd.fft.irfftn(x, s=(-1, -1), axes=(0, 1)).as_tensor(), np.fft.irfftn(x))


def test_sizes_stay_symbolic(graph):
    x, n = floats("batch", "n"), gd.dim("n")
    spectrum = gd.fft.rfft(x)
    assert (spectrum.dtype, spectrum.shape[1]) == (gd.complex64, n // 2 + 1)
    assert gd.fft.irfft(spectrum, n=n).type is x.type
    assert gd.fft.fft(x, n=2 * n).shape[1] == 2 * n
    assert gd.fft.rfftfreq(n).shape[0] == spectrum.shape[1]


@pytest.mark.parametrize(
    ("size", "dtype"), [(6, gd.float32), (1, gd.float64), (5, gd.float16)], ids=str
)
def test_frequencies_and_shifts(backend, size, dtype):
    def ours(x):
        found = [f(x.shape[1], d=1 / 44100, dtype=dtype) for f in (gd.fft.fftfreq, gd.fft.rfftfreq)]
        return found, [gd.fft.fftshift(x), gd.fft.ifftshift(x), gd.fft.ifftshift(x, axes=-1)]

    x = signal("fft", 3, size)
    frequencies, shifted = run(backend, ours, x)
    for actual, theirs in zip(frequencies, (np.fft.fftfreq, np.fft.rfftfreq), strict=True):
        expected = theirs(size, 1 / 44100).astype(dtype.dtype)
        np.testing.assert_allclose(actual, expected, rtol=2 * gd.finfo(dtype).eps, strict=True)
    expected = [np.fft.fftshift(x), np.fft.ifftshift(x), np.fft.ifftshift(x, -1)]
    np.testing.assert_array_equal(shifted, expected)


@pytest.mark.parametrize("shift", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("name", ON_ONE_AXIS + ON_AXES)
def test_the_gradient_is_the_adjoint(name, shift):
    """Under the real inner product, `<w, f(v)>` is `<gradient, v>` for a linear `f` and any `v`."""
    v = signal(name, 2, 3, 4, 2, 5)
    for i, each in enumerate(calls(name)):
        options = {**each, "norm": NORMS[(i + shift) % 3]}
        y = getattr(scipy.fft, name)(v, **options)
        w = signal("fft" if y.dtype.kind == "c" else "rfft", 1, *y.shape)[0]

        def gradient(x, options=options, w=w):
            ours = getattr(gd.fft, name)(x, **options)
            return gd.gradients(gd.sum(gd.real(ours * w.conj())), [x])[0]

        found = run("numpy", gradient, np.ones_like(v))
        assert (found.dtype, found.shape) == (v.dtype, v.shape)
        np.testing.assert_allclose(np.vdot(found, v).real, np.vdot(w, y).real, rtol=1e-11)


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(op_cases(gd.ops.Fft, smooth=True), st.sampled_from([1, 2]))
def test_compiled_gradients_of_both_orders(case, order):
    check_gradients(case, order, "jax")


def test_a_varying_batch_is_padded_and_a_varying_length_is_not(graph, modules):
    x = floats("batch", "n")
    fixed, open_ = gd.fft.rfft(x, n=6), gd.fft.rfft(x)
    session = gd.Session(graph, buckets={"batch": [8], "n": [8]})
    for y, n, programs in [(fixed, 6, 1), (open_, None, 3)]:
        modules.clear()
        for shape in [(3, 4), (5, 7), (2, 5)]:
            value = signal("rfft", *shape, bits=32)
            assert_close(session.run(y, {x: value}), scipy.fft.rfft(value, n))
        assert len(modules) == programs


def test_a_module_for_all_sizes_needs_fixed_lengths(graph):
    x = floats("batch", "samples")
    y = gd.fft.irfft(gd.fft.rfft(x))
    with pytest.raises(gd.UnimplementedError, match=r"Fft: .* that of axis 1 is samples"):
        gd.to_stablehlo([x], [y])
    text = gd.to_stablehlo([x], [y], {"samples": 6})
    for batch in (0, 3):
        value = signal("rfft", batch, 6, bits=32)
        assert_close(run_refined(text, [value])[0], value)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [("data", None, None), (None, None, "data")])
def test_on_a_mesh(graph, sharding):
    value, x = signal("rfft", 4, 6, 8, bits=32), floats(4, 6, 8)
    spectrum = gd.fft.rfftn(gd.shard(x, sharding), axes=(1, 2))
    ys = [spectrum, gd.fft.irfftn(spectrum, axes=(1, 2)), gd.fft.fft(spectrum, axis=0)]
    found = gd.Session(graph, mesh=gd.Mesh(data=2)).run(ys, {x: value})
    expected = [scipy.fft.rfft2(value), value, scipy.fft.rfftn(value)]
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("call", "kind", "reason"),
    [
        (lambda x: gd.fft.rfft(x * 1j), TypeError, "must be float32 or float64, not complex64"),
        (lambda x: gd.fft.fft(x > 0), TypeError, "must be complex, float32 or float64"),
        (lambda x: gd.fft.fft(x, n=-1), ValueError, "fft needs a length of 1 or more on axis 1"),
        (lambda x: gd.fft.irfft(x[:, :1]), ValueError, "irfft needs a length of 1 or more"),
        (lambda x: gd.fft.fft(x, axis=2), IndexError, "axis 2 is out of range"),
        (lambda x: gd.fft.fftn(x, axes=(1, -1)), ValueError, "twice"),
        (lambda x: gd.fft.fftn(x, s=(1, 2), axes=(0,)), ValueError, "2 lengths for 1 axes"),
        (lambda x: gd.fft.rfftn(x[0, 0]), ValueError, "rfft needs an axis"),
        (lambda x: gd.fft.fft(x, norm="unit"), ValueError, "norm: expected 'backward' or"),
        (lambda x: gd.fft.fftfreq(0), ValueError, "n must be 1 or more"),
        (lambda x: gd.fft.fftfreq(4, dtype=gd.int32), ValueError, "must be a float"),
    ],
)
def test_bad_calls_name_the_op_and_the_line(graph, call, kind, reason):
    line = call.__code__.co_firstlineno
    with pytest.raises(gd.ValidationError, match=f":{line}: Fft.*{reason}") as caught:
        call(floats(2, 4))
    assert isinstance(caught.value, kind)


def test_an_empty_signal_fails_the_run(backend):
    line = next_line() + 1
    with pytest.raises(gd.InvalidArgumentError, match=f":{line}: Fft: fft needs a length of 1"):
        run(backend, lambda x: gd.fft.fft(x), np.zeros((2, 0)))

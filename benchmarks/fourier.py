"""Fourier transforms, and the gradient of a spectrogram, on arrays that are on the device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import graphdsl as gd
from benchmarks.timing import compare

Function = Callable[[Any, Any], Any]
"""Takes a namespace of the array API standard, and an array of it."""
WINDOW = np.hanning(512).astype(np.float32)


def noise(dtype: type, *shape: int) -> jax.Array:
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    return jax.device_put((real if dtype is np.float32 else real + 1j * imag).astype(dtype))


def slope_of_log_power(xp: Any, frames: Any) -> Any:
    def loss(frames: Any) -> Any:
        spectrum = xp.fft.rfft(frames * WINDOW)
        return xp.sum(xp.log1p(xp.real(spectrum) ** 2 + xp.imag(spectrum) ** 2))

    return gd.gradients(loss(frames), [frames])[0] if xp is gd else jax.grad(loss)(frames)


def measure(title: str, function: Function, value: jax.Array) -> None:
    with gd.Graph() as graph:
        x = gd.placeholder(value.dtype, value.shape)
        y = function(gd, x)
    ours = gd.Session(graph).compile([x], [y])
    peer = jax.jit(lambda x: (function(jnp, x),))
    expected = np.asarray(peer(value)[0])
    np.testing.assert_allclose(ours(value)[0], expected, atol=1e-4 * np.abs(expected).max())
    compare(
        f"{title}, {x.type} / jax.jit",
        lambda: ours(value)[0].block_until_ready(),
        lambda: peer(value)[0].block_until_ready(),
        rounds=15,
        calls=10,
    )


measure("fft", lambda xp, x: xp.fft.fft(x), noise(np.complex64, 256, 1024))
measure("ifft, ortho", lambda xp, x: xp.fft.ifft(x, norm="ortho"), noise(np.complex64, 256, 1000))
measure("fft on axis 0", lambda xp, x: xp.fft.fft(x, axis=0), noise(np.complex64, 1024, 256))
measure("rfft, padded", lambda xp, x: xp.fft.rfft(x, n=512), noise(np.float32, 1024, 400))
measure("irfft", lambda xp, x: xp.fft.irfft(x), noise(np.complex64, 1024, 257))
measure("hfft", lambda xp, x: xp.fft.hfft(x), noise(np.complex64, 1024, 257))
measure("fftn", lambda xp, x: xp.fft.fftn(x), noise(np.complex64, 64, 64, 64))
measure("irfftn", lambda xp, x: xp.fft.irfftn(x, axes=(1, 2)), noise(np.complex64, 8, 256, 129))
measure("Gradient of a spectrogram", slope_of_log_power, noise(np.float32, 1024, 512))

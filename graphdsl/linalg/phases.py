"""The sign or phase of eigenvectors and singular vectors, which their definitions leave open.

The largest element of each vector is made real and positive. Among several that are nearly as
large it is the first, so that rounding does not decide a tie such as that in `[1, -1]`.
"""

from typing import Any

from graphdsl.array import reductions
from graphdsl.array.builders import build
from graphdsl.array.complex_numbers import complex, conj, imag, real
from graphdsl.array.cumulative import cumulative_sum
from graphdsl.array.logic import where
from graphdsl.ir.nodes import Output

_NEARLY = 0.99


def phases(vectors: Any) -> Any:
    """What each column of a NumPy or JAX array is to be divided by, as a row."""
    xp, sizes = vectors.__array_namespace__(), abs(vectors)
    is_large = sizes >= _NEARLY * xp.max(sizes, axis=-2, keepdims=True)
    leading = xp.take_along_axis(vectors, xp.argmax(is_large, axis=-2, keepdims=True), axis=-2)
    return leading / abs(leading)


def turning(vectors: Output, gradient: Output) -> Output:
    """The gradient of the angle by which each complex column might be turned, as a row."""
    return imag(reductions.sum(conj(vectors) * gradient, axis=-2, keepdims=True))


def held_in_phase(vectors: Output, gradient: Output, turns: Output) -> Output:
    """The gradient of the complex columns as they were before the convention turned them.

    A change that makes a leading element imaginary turns its whole column back.
    """
    sizes = abs(vectors)
    is_large = sizes >= _NEARLY * build(reductions.Max, sizes, -2, True, allow_empty=True)
    is_leading = is_large & (cumulative_sum(where(is_large, 1, 0), axis=-2) == 1)
    return gradient - complex(0, where(is_leading, turns / where(is_leading, real(vectors), 1), 0))

"""One row of a table for a tensor that a debug op published."""

import numpy as np

from graphdsl.debug.taps import DTYPE, FIGURES, SIZES, UNHEALTHY, DebugNanCount, DebugNumericSummary
from graphdsl.formats.tensorflow_dtypes import BY_NUMBER
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType

HEADINGS = ["tensor", "debug op", "type", "min", "max", "mean", "health"]
MARK = "!"


def row(name: str, debug_op: str, value: Array) -> list[str]:
    """A count or a summary is shown as what it says of the tensor. The last cell has the mark."""
    type_ = str(TensorType(dtypes.as_dtype(value.dtype), value.shape))
    counts: dict[str, float] = {}
    figures: list[float] = []
    if debug_op == DebugNanCount.OP_NAME and value.dtype == np.int64:
        type_, counts = "", {"NaN": value.sum()}
    elif debug_op == DebugNumericSummary.OP_NAME and value.ndim == 1 and len(value) >= SIZES:
        sizes = ", ".join(f"{size:.0f}" for size in value[SIZES:])
        type_ = f"{BY_NUMBER.get(value[DTYPE], '?')}[{sizes}]"
        counts = {kind: value[place] for kind, place in UNHEALTHY.items()}
        figures = list(value[FIGURES]) if np.isfinite(value[FIGURES][0]) else []
    elif not value.dtype.hasobject:
        x = value.astype(np.float64)
        counts = {
            "NaN": np.isnan(x).sum(),
            "-inf": np.isneginf(x).sum(),
            "inf": np.isposinf(x).sum(),
        }
        if (finite := x[np.isfinite(x)]).size:
            figures = [finite.min(), finite.max(), (finite / finite.size).sum()]
    faults = ", ".join(f"{count:.0f} {kind}" for kind, count in counts.items() if count)
    cells = [f"{figure:.4g}" for figure in figures] or [""] * 3
    return [name, debug_op, type_, *cells, faults and f"{MARK} {faults}"]

"""One row of a table for a tensor that a debug op published."""

import numpy as np

from graphdsl.debug.taps import DTYPE, FIGURES, SIZES, UNHEALTHY, DebugNanCount, DebugNumericSummary
from graphdsl.debug.tfdbg.values import OpaqueTensor, Value, dtype_name
from graphdsl.ir.types.dtypes import Array

HEADINGS = ["tensor", "debug op", "type", "min", "max", "mean", "health"]
MARK = "!"
_UNINITIALISED = "uninitialised"


def row(name: str, debug_op: str, value: Value) -> list[str]:
    """A count or a summary is shown as what it says of the tensor. The last cell has the mark."""
    if isinstance(value, OpaqueTensor):
        state = "" if value.is_initialized else _UNINITIALISED
        return [name, debug_op, f"{value.dtype}{list(value.shape)}", "", "", "", state]
    type_ = f"{'string' if value.dtype.hasobject else value.dtype}{list(value.shape)}"
    counts: dict[str, float] = {}
    figures: list[float] = []
    if debug_op == DebugNanCount.OP_NAME and value.dtype == np.int64:
        type_, counts = "", {"NaN": value.sum()}
    elif debug_op == DebugNumericSummary.OP_NAME and _is_summary(value):
        sizes = ", ".join(f"{size:.0f}" for size in value[SIZES:])
        type_ = f"{dtype_name(value[DTYPE]) or '?'}[{sizes}]"
        if not value[0]:
            return [name, debug_op, type_, "", "", "", _UNINITIALISED]
        counts = {kind: value[place] for kind, place in UNHEALTHY.items()}
        figures = list(value[FIGURES]) if np.isfinite(value[FIGURES][0]) else []
    elif value.dtype.kind == "c":  # they have no order, and so no least or greatest
        counts = {"NaN": np.isnan(value).sum(), "inf": np.isinf(value).sum()}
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


def _is_summary(value: Array) -> bool:
    return value.dtype == np.float64 and value.ndim == 1 and len(value) >= SIZES

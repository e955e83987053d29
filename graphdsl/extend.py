"""What an op is declared with. Ours use the same names."""

from graphdsl.ir.dtypes import BITS, BOOL, DATA, FLOAT, INTEGER, NUMBER, NUMBER_OR_BOOL
from graphdsl.ir.fields import (
    AxesAttr,
    DTypeAttr,
    Input,
    Inputs,
    IntsAttr,
    OptionalInput,
    SideInput,
    SizeAttr,
    SizesAttr,
    default,
    result,
)
from graphdsl.ir.op import Op
from graphdsl.ir.rules import (
    Fault,
    ValueFault,
    axes_of,
    axis_of,
    broadcast,
    expect,
    require,
    same_dtype,
    same_size,
)
from graphdsl.ir.sampling import Gen
from graphdsl.ir.shapes import TensorType
from graphdsl.ir.sizes.dims import equal

__all__ = [
    "BITS",
    "BOOL",
    "DATA",
    "FLOAT",
    "INTEGER",
    "NUMBER",
    "NUMBER_OR_BOOL",
    "AxesAttr",
    "DTypeAttr",
    "Fault",
    "Gen",
    "Input",
    "Inputs",
    "IntsAttr",
    "Op",
    "OptionalInput",
    "SideInput",
    "SizeAttr",
    "SizesAttr",
    "TensorType",
    "ValueFault",
    "axes_of",
    "axis_of",
    "broadcast",
    "default",
    "equal",
    "expect",
    "require",
    "result",
    "same_dtype",
    "same_size",
]

"""What an op, or a converter for one of TensorFlow's, is declared with. Ours use the same names."""

from graphdsl.formats.graphdef.node import Node
from graphdsl.formats.graphdef.table import converter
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
    "Node",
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
    "converter",
    "default",
    "equal",
    "expect",
    "require",
    "result",
    "same_dtype",
    "same_size",
]

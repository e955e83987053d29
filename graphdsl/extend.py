"""What an op, or a converter for one of TensorFlow's, is declared with. Ours use the same names."""

from graphdsl.formats.graphdef.node import Node
from graphdsl.formats.graphdef.table import converter
from graphdsl.ir.opdef.constraints import (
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
from graphdsl.ir.opdef.fields import (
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
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.types.dtypes import BITS, BOOL, DATA, FLOAT, INTEGER, NUMBER, NUMBER_OR_BOOL
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import equal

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

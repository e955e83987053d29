"""What an op, or a converter for one of TensorFlow's, is declared with."""

from graphdsl._util.exports import declare_exports
from graphdsl.formats.importer.node import Node as Node
from graphdsl.formats.importer.table import converter as converter
from graphdsl.ir.opdef.constraints import (
    Fault as Fault,
    ValueFault as ValueFault,
    axes_of as axes_of,
    axis_of as axis_of,
    broadcast as broadcast,
    expect as expect,
    require as require,
    same_dtype as same_dtype,
    same_size as same_size,
)
from graphdsl.ir.opdef.fields import (
    AxesAttr as AxesAttr,
    DTypeAttr as DTypeAttr,
    Input as Input,
    Inputs as Inputs,
    IntsAttr as IntsAttr,
    OptionalInput as OptionalInput,
    SideInput as SideInput,
    SizeAttr as SizeAttr,
    SizesAttr as SizesAttr,
    default as default,
    result as result,
)
from graphdsl.ir.opdef.op import Op as Op
from graphdsl.ir.opdef.samples import Gen as Gen
from graphdsl.ir.types.dtypes import (
    BITS as BITS,
    BOOL as BOOL,
    COMPLEX as COMPLEX,
    DATA as DATA,
    FLOAT as FLOAT,
    INEXACT as INEXACT,
    INTEGER as INTEGER,
    NUMBER as NUMBER,
    NUMBER_OR_BOOL as NUMBER_OR_BOOL,
    NUMERIC as NUMERIC,
    NUMERIC_OR_BOOL as NUMERIC_OR_BOOL,
)
from graphdsl.ir.types.shapes import TensorType as TensorType
from graphdsl.ir.types.sizes.dims import equal as equal, unknown_size as unknown_size
from graphdsl.lower.custom.decorator import lowers as lowers
from graphdsl.lower.custom.emitter import Emitter as Emitter, HloValue as HloValue

declare_exports(globals())

"""The part of `graphdsl` that adds ops to a graph: functions, dtypes and sizes.

Converters import it as `gd`, so that they read as a user's do without importing the whole package.
"""

from graphdsl import fft as fft, linalg as linalg, nn as nn, random as random
from graphdsl._util.exports import declare_exports
from graphdsl.array.arithmetic import (
    abs as abs,
    add as add,
    clip as clip,
    divide as divide,
    floor_divide as floor_divide,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    positive as positive,
    pow as pow,
    reciprocal as reciprocal,
    remainder as remainder,
    sign as sign,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
)
from graphdsl.array.array_api import (
    can_cast as can_cast,
    e as e,
    finfo as finfo,
    iinfo as iinfo,
    inf as inf,
    isdtype as isdtype,
    nan as nan,
    newaxis as newaxis,
    pi as pi,
    result_type as result_type,
)
from graphdsl.array.callback import py_func as py_func
from graphdsl.array.casts import astype as astype, bitcast as bitcast
from graphdsl.array.complex_numbers import (
    complex as complex,
    conj as conj,
    imag as imag,
    real as real,
)
from graphdsl.array.contraction import einsum as einsum, tensordot as tensordot, vecdot as vecdot
from graphdsl.array.creation import (
    asarray as asarray,
    empty as empty,
    empty_like as empty_like,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from graphdsl.array.cumulative import (
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
)
from graphdsl.array.dynamic_slices import (
    dynamic_slice as dynamic_slice,
    dynamic_update_slice as dynamic_update_slice,
)
from graphdsl.array.exponential import (
    erf as erf,
    erfc as erfc,
    exp as exp,
    expm1 as expm1,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
)
from graphdsl.array.floats import (
    check_numerics as check_numerics,
    copysign as copysign,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    nextafter as nextafter,
    signbit as signbit,
)
from graphdsl.array.grids import eye as eye, meshgrid as meshgrid, tril as tril, triu as triu
from graphdsl.array.indexing import take as take, take_along_axis as take_along_axis
from graphdsl.array.joins import (
    concat as concat,
    split as split,
    stack as stack,
    unstack as unstack,
)
from graphdsl.array.logic import (
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    less as less,
    less_equal as less_equal,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    not_equal as not_equal,
    where as where,
)
from graphdsl.array.matrix_products import matmul as matmul
from graphdsl.array.padding import pad as pad
from graphdsl.array.permutations import flip as flip, roll as roll
from graphdsl.array.ranges import arange as arange, linspace as linspace
from graphdsl.array.reductions import (
    all as all,
    any as any,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    sum as sum,
)
from graphdsl.array.repetition import repeat as repeat, tile as tile
from graphdsl.array.reshapes import (
    broadcast_arrays as broadcast_arrays,
    broadcast_to as broadcast_to,
    expand_dims as expand_dims,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    reshape as reshape,
    squeeze as squeeze,
    transpose as transpose,
)
from graphdsl.array.rounding import ceil as ceil, floor as floor, round as round, trunc as trunc
from graphdsl.array.scatters import (
    scatter as scatter,
    scatter_add as scatter_add,
    segment_sum as segment_sum,
)
from graphdsl.array.search import (
    argmax as argmax,
    argmin as argmin,
    nonzero as nonzero,
    searchsorted as searchsorted,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from graphdsl.array.shape_tensors import as_size as as_size, shape as shape
from graphdsl.array.sharding import shard as shard
from graphdsl.array.sizes import dim as dim, ensure_shape as ensure_shape
from graphdsl.array.sorting import argsort as argsort, sort as sort, top_k as top_k
from graphdsl.array.sources import (
    constant as constant,
    identity as identity,
    placeholder as placeholder,
    stop_gradient as stop_gradient,
)
from graphdsl.array.special import digamma as digamma, erfinv as erfinv, lgamma as lgamma
from graphdsl.array.statistics import (
    count_nonzero as count_nonzero,
    logsumexp as logsumexp,
    std as std,
    var as var,
)
from graphdsl.array.trigonometry import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    cos as cos,
    cosh as cosh,
    hypot as hypot,
    sin as sin,
    sinh as sinh,
    tan as tan,
    tanh as tanh,
)
from graphdsl.control.checkpoint import checkpoint as checkpoint
from graphdsl.control.cond import cond as cond
from graphdsl.control.custom_gradient import custom_gradient as custom_gradient
from graphdsl.control.function import function as function
from graphdsl.control.scan import scan as scan
from graphdsl.control.while_loop import while_loop as while_loop
from graphdsl.dependencies import group as group
from graphdsl.ir.scope import (
    Scope as Scope,
    current_scope as current_scope,
    name_scope as name_scope,
)
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import (
    DType as DType,
    bfloat16 as bfloat16,
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    resource as resource,
    string as string,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
    variant as variant,
)
from graphdsl.ir.types.shapes import Shape as Shape
from graphdsl.ir.types.sizes.dims import (
    Dim as Dim,
    max_size as max_size,
    min_size as min_size,
)
from graphdsl.variables import Variable as Variable, variable as variable

bool = dtypes.bool_

declare_exports(globals())

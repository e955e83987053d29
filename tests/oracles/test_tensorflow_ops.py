"""Each converter of a GraphDef's ops against TensorFlow itself.

In a case, an array is always fed, a Python number or list is always a constant, `either` is tried
both ways, and a tuple is several tensors for one input.
"""

import inspect
import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from graphdefs import compare

import graphdsl as gd
from graphdsl.formats.graphdef import converters
from graphdsl.formats.importer import table

pytestmark = pytest.mark.oracle
rng = np.random.default_rng(0)
nan, inf = np.nan, np.inf
CASES = {}


class Either(NamedTuple):
    value: np.ndarray


class Case(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict
    build: object = None
    """For a graph of several ops. It is given `tf.raw_ops` and the inputs."""
    outputs: int | None = None
    """How many to compare, where the rest are scratch space."""
    backend: str = "numpy"


def add(ops, *inputs, build=None, outputs=None, backend="numpy", **attrs):
    for op in ops.split():
        CASES.setdefault(op, []).append(Case(op, inputs, attrs, build, outputs, backend))


def either(value, dtype="int32"):
    return Either(np.array(value, dtype))


def f(*shape, dtype="float32"):
    return np.asarray(rng.normal(size=shape) * 2, dtype)


def n(*shape, low=-9, high=10, dtype="int32"):
    return np.asarray(rng.integers(0 if dtype[0] == "u" else low, high, shape), dtype)


def floats(*values):
    return np.array(values, "float32")


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


def options(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


BOTH = (False, True)
ODD = floats(nan, inf, -inf, 0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7, 100, -100, 1e-6)
TIED = floats([1, 3, 3, 0, 0], [inf, -inf, inf, -inf, 2], [0, -0.0, 0, -0.0, 0])
HOLED = floats([nan, 1, 3, 2], [1, nan, 3, 0], [3, 1, 2, nan], [nan] * 4, [-inf, nan, -inf, nan])
WORDS = np.array([[b"a", b"", b"cd"], [b"e", b"a", b"g"]], object)

# Elementwise
for x in (ODD, f(2, 3, dtype="float16"), f(0, 2, dtype="float64")):
    add("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Inv", x)
    add("IsFinite IsInf IsNan Log Log1p Neg Reciprocal Round Rsqrt Sign Sin Sinh Sqrt", x)
    add("Square Tan Tanh Relu Relu6 Sigmoid Softplus Softsign Elu Selu LeakyRelu L2Loss", x)
    add("ZerosLike OnesLike Identity Snapshot DeepCopy GuaranteeConst StopGradient", x)
add("Abs Neg Sign Square Round Relu Relu6 Invert", n(9, dtype="int64"))
add("Rint", ODD)
add("L2Loss", np.array([200, 200], "float16"))
add("LeakyRelu", ODD, alpha=-1.5)
for x, y in [(ODD[:, None], ODD), (f(2, 3, dtype="float64"), f(dtype="float64"))]:
    add("Add AddV2 Sub Mul Div RealDiv DivNoNan MulNoNan FloorDiv FloorMod Mod TruncateMod", x, y)
    add("TruncateDiv Pow Atan2 Maximum Minimum SquaredDifference NextAfter Xdivy Xlogy", x, y)
    add("Xlog1py Equal NotEqual Less LessEqual Greater GreaterEqual", x, y)
for dtype in ("int64", "uint8"):
    x, y = n(9, 1, high=120, dtype=dtype), n(7, dtype=dtype) | 1
    add("AddV2 Sub Mul Div FloorDiv FloorMod TruncateDiv Maximum Less", x, y)
    add("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", x, y)
add("Mod TruncateMod", n(9), n(9) | 1)
add("Pow", n(9), n(9, low=0))
add("Equal NotEqual", WORDS, WORDS[0])
add("Equal NotEqual", f(2, 3), f(3), incompatible_shape_error=False)
add("Equal NotEqual", f(), [1.0, 2.0], incompatible_shape_error=False)
add("Equal NotEqual", [1.0, 2.0, 3.0], [1.0, 2.0], incompatible_shape_error=False)
add("LogicalAnd LogicalOr", f(4, 1) > 0, f(5) > 0)
add("LogicalNot", f(5) > 0)
add("ApproximateEqual", ODD, ODD + floats(0.5), tolerance=0.5)
add("ApproximateEqual", ODD, ODD + floats(1e-6))
add("ClipByValue", ODD, -1.0, 2.0)
add("ClipByValue", n(9), n(9), n(9))
add("ClipByValue", n(9), 3, -3)
for low, high in [(nan, 2), (-1, nan), (nan, nan), (3, -3)]:
    add("ClipByValue", ODD, *floats(low, high))
    add("ClipByValue", ODD, *(np.full_like(ODD, each) for each in (low, high)), backend="jax")
add("Div FloorDiv FloorMod Mod TruncateDiv", n(0), ints(0))
add("AddN", (f(2, 3), f(2, 3), f(2, 3)))
add("AccumulateNV2", (f(2, 3), f(2, 3)), shape=[2, 3])
for shape in [(), (3,), (3, 3)]:
    add("Select SelectV2", f(*shape) > 0, f(3, 3), f(3, 3))
add("Select SelectV2", f(2, 3) > 0, WORDS, WORDS[::-1])
for x, dtype in itertools.product((abs(f(6)), n(6, high=999), f(6) > 0), ("uint8", "bool", "half")):
    add("Cast", x, DstT=dtype)
add("Cast", ODD, DstT="bool")
add("Cast", ODD[3:], DstT="int64")
for x, dtype in [(f(3), "int32"), (f(3), "uint8"), (n(3, 2), "int64"), (f(), "int16")]:
    add("Bitcast", x, type=dtype)

# Sources
add("RandomUniform RandomStandardNormal", either([2, 0]), dtype="float16", seed=1, seed2=2)
add("RandomUniformInt", either([2, 3]), 3, 4)
add("PlaceholderWithDefault", f(2, 3), shape=[None, 3])
add("PreventGradient CheckNumerics CheckNumericsV2", f(3), message="why")
for shape in ([], [2, 0], [2, 3]):
    add("Fill", either(shape, "int64"), f())
add("Fill", either([2]), b"word")
add("ZerosLike", WORDS)
add("ZerosLike OnesLike", f(3) > 0)
for bounds in [(0, 7, 2), (5, -4, -3), (3, 3, 1)]:
    for dtype in ("int32", "int64", "float32"):
        add("Range", *(either(each, dtype) for each in bounds))
for bounds in [(0, 1, 0.1), (1, 1.3, 0.1), (0.3, -0.9, -0.3), (0, 2.1, 0.7)]:
    add("Range", *(either(each, "float32") for each in bounds), backend="jax")
for length in (1, 2, 7):
    add("LinSpace", f(), f(), either(length))

# Activations, normalisations and losses
for x in (f(2, 3, 4), f(0, 3), f(3, 0), f(5, dtype="float16")):
    add("Softmax LogSoftmax", x)
for x in (TIED, HOLED):
    add("LogSoftmax", x)
    # In float32 it is oneDNN's kernel, whose NaNs in a row with inf depend on the processor.
    add("Softmax", x.astype("float64"))
add("BiasAdd BiasAddV1", f(2, 3, 4), f(4))
for shape in [(2, 3, 4), (2, 3, 3, 3, 3)]:
    add("BiasAdd", f(*shape), f(3), data_format="NCHW")
NORMS = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
vectors = f(3), f(3), f(3), abs(f(3))
for attrs in options(is_training=BOTH, exponential_avg_factor=(1.0, 0.25)):
    add(NORMS, f(2, 4, 2, 3), *vectors, outputs=3, **attrs)
    add(NORMS, f(2, 3, 4, 2), *vectors, outputs=3, data_format="NCHW", epsilon=0.1, **attrs)
for shape, is_training in itertools.product([(0, 2, 2, 3), (2, 0, 2, 3)], BOTH):
    add(NORMS, f(*shape), *vectors, outputs=3, is_training=is_training)
add(NORMS, f(1, 1, 1, 3), *vectors[:2], f(0), f(0), outputs=3)
add("FusedBatchNormV3", f(2, 2, 2, 3, dtype="float16"), *vectors, outputs=3)
add("FusedBatchNormV3", f(2, 2, 4, 2, 3), *vectors, outputs=3, data_format="NDHWC")
add("FusedBatchNormV3", f(2, 3, 4, 2, 2), *vectors, outputs=3, data_format="NCDHW")
add("LRN", f(2, 2, 2, 7))
add("LRN", f(2, 2, 2, 7), depth_radius=1, bias=2.0, alpha=0.3, beta=0.75)
add("SoftmaxCrossEntropyWithLogits", f(3, 4), abs(f(3, 4)))
add("SoftmaxCrossEntropyWithLogits", f(3, 4), abs(f(1, 4)))
add("SparseSoftmaxCrossEntropyWithLogits", f(3, 4), ints(0, 3, 1, dtype="int64"))
add("SparseSoftmaxCrossEntropyWithLogits", floats([0, -inf, 1], [2, -inf, 0]), ints(0, 1))
levels = np.arange(-700, 700, dtype="float32").reshape(-1, 4) / 100
for attrs in [{"backend": "jax"}, {"num_bits": 3, "narrow_range": True}]:
    add("FakeQuantWithMinMaxArgs", levels, **attrs)
    add("FakeQuantWithMinMaxArgs", levels, min=0.1, max=5.2, **attrs)
    add("FakeQuantWithMinMaxVars", levels, floats(-1)[0], floats(1)[0], **attrs)
    ends = floats(-1, 0, -6.3, -4), floats(1, 6, 0.7, -1)
    add("FakeQuantWithMinMaxVarsPerChannel", levels, *ends, **attrs)
add("FakeQuantWithMinMaxVars", levels, 0.0, 0.0)
for (low, high), backend in itertools.product(floats([-1, 1], [-0.3, 2.9]), ("numpy", "jax")):
    ties = (np.arange(-200, 200, dtype="float32")[:, None] + 0.5) * ((high - low) / 255)
    x = np.concatenate([ties, np.nextafter(ties, inf), np.nextafter(ties, -inf)])
    add("FakeQuantWithMinMaxArgs", x, min=float(low), max=float(high), backend=backend)
    add("FakeQuantWithMinMaxVars", x, low, high, backend=backend)
    add("FakeQuantWithMinMaxVarsPerChannel", x, low[None], high[None], backend=backend)


# Cells
def lstm_states(ops, *inputs):
    """Past `seq_len_max`, TensorFlow writes only these two outputs."""
    names = inspect.signature(ops.BlockLSTM).parameters
    results = ops.BlockLSTM(**dict(zip(names, inputs, strict=False)))
    return [results.cs, results.h]


weights = f(5, 12), f(3), f(3), f(3), f(12)
for attrs in [{}, {"use_peephole": True, "cell_clip": 0.5, "forget_bias": 0.2}, {"cell_clip": -1}]:
    add("LSTMBlockCell", f(4, 2), f(4, 3), f(4, 3), *weights, **attrs)
    add("BlockLSTM", either(3, "int64"), f(3, 4, 2), f(4, 3), f(4, 3), *weights, **attrs)
add("BlockLSTM", either(1, "int64"), f(3, 4, 2), f(4, 3), f(4, 3), *weights, build=lstm_states)
add("GRUBlockCell", f(4, 2), f(4, 3), f(5, 6), f(5, 3), f(6), f(3))

# Reductions
for axes, keeps in [([], False), (-1, True), ([2, 0], False), ([0, 1, -1], True)]:
    for x in (f(2, 3, 4), n(2, 3, 4), f(2, 3, 0)):
        add("Sum Prod Mean Max Min EuclideanNorm", x, axes, keep_dims=keeps)
    add("All Any", f(2, 3, 2) > 0, axes, keep_dims=keeps)
for x in (TIED, HOLED, n(3, 9, high=256, dtype="uint8"), n(3, 0), f(3, 4, dtype="float16")):
    add("Sum Mean Max Min", x, 1)
for x, axis in itertools.product((TIED, HOLED, n(3, 4, dtype="uint8"), f(3, 4) > 0), (0, -1)):
    add("ArgMax ArgMin", x, axis)
add("ArgMax ArgMin", f(2, 3, 4), 1, output_type="int32")
for attrs in options(exclusive=BOTH, reverse=BOTH):
    for x, axis in [(TIED, -1), (n(3, 4, dtype="uint8"), 0), (f(2, 0), 1)]:
        add("Cumsum Cumprod", x, axis, **attrs)
for k in (0, 1, 3, 5):
    add("TopKV2", TIED, either(k))
    add("InTopKV2", n(6, 5, low=0, high=3).astype("float32"), ints(0, 4, 2, 1, 5, -1), either(k))
add("TopKV2", n(2, 3, 6, dtype="uint8"), either(2), index_type="int64")
add("InTopKV2", f(2, 0), ints(0, 1), 1)
add("InTopK", np.concatenate([HOLED, TIED[:, :4]]), n(8, low=0, high=4), k=2)
add("LowerBound UpperBound", np.sort(n(3, 12)), n(3, 5))
add("LowerBound UpperBound", np.sort(TIED), HOLED[:3], out_type="int64")
add("LowerBound UpperBound", np.sort(TIED), TIED, out_type="int64")
for reverse in BOTH:
    add("NthElement", TIED, either(1), reverse=reverse)

# Segments
UNSORTED = "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin"
for x in (f(5, 2), n(5, 2, 2), HOLED, TIED.T):
    add("SegmentSum SegmentProd SegmentMean SegmentMax SegmentMin", x, ints(1, 1, 1, 3, 3))
    add(UNSORTED, x, ints(2, -1, 0, 2, 0), either(4))
add(UNSORTED, floats(inf, -inf), ints(0, 1), 2)
add("SegmentMax SegmentMin", floats(inf, -inf, inf, inf, -inf, -inf), ints(0, 1, 2, 2, 3, 3))
add("SegmentSum SegmentProd SegmentMean SegmentMax", f(0, 2), n(0))
add(UNSORTED, f(2, 3, 2), n(2, 3, low=-2, high=3), either(3))
add("UnsortedSegmentSum UnsortedSegmentMin", f(3), ints(1)[0], either(2))
for shape in [(9,), (3, 4), ()]:
    add("Bincount", n(*shape, low=0), either(6), f(*shape))
    add("Bincount", n(*shape, low=0), either(6), n(0))
    add("DynamicPartition", f(*shape, 2), n(*shape, low=0, high=3), num_partitions=4)
add("DynamicStitch", (ints([0, 3], [1, 2]), ints(3)[0], n(0)), (f(2, 2, 3), f(3), f(0, 3)))
add("ParallelDynamicStitch", (ints(1), ints(0)), (WORDS[:1], WORDS[1:]))
for x, y in [(n(20), n(9)), (ODD, floats(nan, 0, inf, 7)), (n(3), n(0))]:
    add("ListDiff", x, y, out_idx="int64")
add("HistogramFixedWidth", ODD[1:], floats(-1, 2.5), either(7))
add("HistogramFixedWidth", n(9, 9), [-5, 7], 5, dtype="int64")
add("HistogramFixedWidth", np.arange(31, dtype="float32") / 10, [0.0, 3.0], 30, backend="jax")
for x in (n(20, high=0), floats(0, nan, 2, -0.0, nan, 2), f(0), WORDS.ravel()):
    add("Unique UniqueWithCounts", x)
for dtype in ("float16", ml_dtypes.bfloat16):
    x = np.array([0, -0.0, 1, -0.0, 0, 0], dtype)
    add("Unique UniqueWithCounts", x)
    add("ListDiff", x, x[:1])
add("UniqueWithCounts", n(9, dtype="uint8"), out_idx="int64")

# Gathers and scatters
add("Gather", f(4, 3), n(2, 2, low=0, high=4))
add("GatherV2", WORDS, ints(2, 0), 1)
for axis, shared in [(0, 0), (-1, 0), (1, 1), (3, 1), (-2, 2), (3, 2), (2, -1), (3, 3)]:
    add("GatherV2", f(2, 3, 2, 4), n(2, 3, 2, low=0, high=2), axis, batch_dims=shared)
for shape in [(2,), (4, 1), (2, 2, 3), (0, 2), (2, 0)]:
    add("GatherNd", f(2, 3, 4), either(n(*shape, low=0, high=2)))
for shape in [(5, 1), (2, 3, 2), (4, 3), (0, 2)]:
    at, new = n(*shape, low=0, high=2), f(*shape[:-1], *(2, 3, 4)[shape[-1] :])
    add("ScatterNd", at, new, either([2, 3, 4]))
    add("TensorScatterUpdate TensorScatterAdd TensorScatterSub", f(2, 3, 4), at, new)
add("ScatterNd", ints([0], [2], [0]), f(3, 2), either([4, 2]), bad_indices_policy="ERROR")
add("SparseToDense", ints([0, 1], [1, 2]), either([2, 3]), f(2), f())
add("SparseToDense", ints(3, 0), either([4]), b"on", b"off", validate_indices=False)
add("SparseToDense", 2, either([4]), n(), n())
add("SparseTensorDenseAdd", ints([0, 1], [1, 2], [0, 1]), f(3), [2, 3], f(2, 3))
add("InvertPermutation", ints(2, 0, 3, 1, dtype="int64"))
for x in (f(2, 3, 2) > 0, ODD, n(0, 2)):
    add("Where", x)
for axis in (-1, 0, 1):
    add("OneHot", n(2, 3, low=-1, high=5), either(4), f(), f(), axis=axis)
add("OneHot", n(dtype="uint8"), either(300), True, False)

# Matrices
for a, b in itertools.product(BOTH, BOTH):
    add("MatMul", f(3, 3), f(3, 3), transpose_a=a, transpose_b=b)
    add("BatchMatMul", f(2, 3, 3), f(2, 3, 3), adj_x=a, adj_y=b)
    add("BatchMatMulV2", f(2, 1, 3, 3), f(4, 3, 3), adj_x=a, adj_y=b)
add("MatMul", n(2, 0), n(0, 3))
add("BatchMatMulV3", n(2, 9, high=99, dtype="int8"), n(9, 3, dtype="int8"), Tout="int32")
add("Einsum", (f(2, 1, 3, 4), f(5, 4, 2)), equation="...ij,...jk->...ki")
add("Einsum", (f(3, 3, 2),), equation="iij->ji")
add("Einsum", (f(2, 3), f(4)), equation="ab,c->c")
add("Cross", f(2, 3), f(2, 3))
add("Diag MatrixDiag", f(2, 3))
add("DiagPart", n(2, 3, 2, 3))
add("MatrixDiagPart", f(2, 3, 4))
add("MatrixSetDiag", f(2, 4, 3), f(2, 3))
for k, rows, columns in [(0, -1, -1), (1, -1, -1), (-2, -1, 5), (1, 5, -1), ([-1, -1], 4, 3)]:
    add("MatrixDiagV2 MatrixDiagV3", either(f(2, 3), "float32"), k, rows, columns, f())
for k, length in [(0, 3), (2, 2), ([-1], 2)]:
    add("MatrixDiagPartV2 MatrixDiagPartV3", f(2, 3, 4), k, f())
    add("MatrixSetDiagV2 MatrixSetDiagV3", f(2, 3, 4), f(2, length), k)
add("MatrixDiagPartV3", f(3, 4), 1, f(), align="LEFT_RIGHT")
for below, above in [(0, -1), (-1, 0), (1, 2)]:
    add("MatrixBandPart", HOLED, either(below, "int64"), either(above, "int64"))

# Shapes
for x in (f(), f(2, 0, 3), WORDS):
    add("Shape Size Rank", x)
    add("Shape Size", x, out_type="int64")
add("ShapeN", (f(2, 3), f()))
add("EnsureShape", f(2, 3), shape=[None, 3])
for old, new in [((2, 6), [3, -1]), ((1,), []), ((), [-1]), ((0, 4), [-1, 2]), ((0, 4), [2, 0])]:
    add("Reshape", f(*old), either(new))
add("Reshape", f(0, 4), either([0, 2, -1]))
add("Reshape", WORDS, either([3, 2], "int64"))
for axis in (0, -1, [-2]):
    add("ExpandDims", f(2, 3), axis)
for axes in ([], [-1], [0, 2], [2, -1]):
    add("Squeeze", [[[1.0], [2.0]]], axis=axes)
add("Squeeze", f(1, 2, 1), axis=[-1, 0])
add("Squeeze", f(2, 0))
add("Transpose ConjugateTranspose", f(2, 3, 4), [2, 0, 1])
add("BroadcastTo", f(3, 1), either([2, 3, 4]))
add("BroadcastArgs", either([2, 1, 0]), either([3, 1]))
for x, multiples in [(f(2, 3), [2, 1]), (f(2, 3), [0, 3]), (f(), []), (WORDS, [2, 2])]:
    add("Tile", x, either(multiples))
for axis in (0, -1):
    add("Pack", (f(2, 3), f(2, 3)), axis=axis)
    add("Unpack", f(2, 3, 2), num=2, axis=axis)
    add("ConcatV2", (f(2, 3), f(2, 3)), axis)
    add("Split", axis, f(4, 6), num_split=2)
    for sizes in ([1, 0, 3], [2, -1, 1]):
        add("SplitV", f(4, 4), either(sizes), axis, num_split=3)
add("Concat", 1, (n(2, 0), n(2, 3), n(2, 1)))
add("ParallelConcat", ([[1.0, 2.0]], [[3.0, 4.0]]), shape=[2, 2])
add("Pad", f(2, 3), either([[1, 0], [2, 3]]))
add("Pad", f(), either(np.zeros((0, 2))))
add("PadV2", n(0, 3), either([[1, 1], [0, 2]], "int64"), n())
add("MirrorPad", f(3, 4), either([[2, 0], [1, 3]]), mode="REFLECT")
add("MirrorPad", f(3, 4), either([[0, 3], [4, 1]]), mode="SYMMETRIC")
add("Reverse", f(2, 3, 4), [True, False, True])
add("ReverseV2", f(2, 3, 4), [-1, 0])
for time, batch in [(1, 0), (0, 2), (2, 1)]:
    add("ReverseSequence", f(3, 3, 3), ints(2, 0, 3), seq_dim=time, batch_dim=batch)
add("Roll", f(3, 4), either([1, -6, 3]), [0, -1, 1])
add("Roll", f(3), either(-(2**31)), 0)
add("Roll", f(3, 4), ints(1, -6), [0, 1])
add("Roll", f(3, 0), either(2), 1)

# Slices
for begin, sizes in [([1, 0], [2, -1]), ([3, 2], [-1, 0]), ([0, 1], [3, 3])]:
    add("Slice", f(3, 4), either(begin), either(sizes))
    add("Slice", f(3, 4), either(begin), sizes)


def add_strided_slice():
    length, shape = rng.integers(1, 5), rng.permutation([2, 3, 4, 5])
    kinds = rng.choice(["range", "range", "new_axis", "shrink_axis"], length).tolist()
    if rng.random() < 0.5:
        kinds[rng.integers(length)] = "ellipsis"
    is_index = np.array(kinds) == "shrink_axis"
    masks = {f"{name}_mask": int(rng.integers(2**length)) for name in ("begin", "end")}
    for name in ("ellipsis", "new_axis", "shrink_axis"):
        masks[f"{name}_mask"] = sum(2**i for i, kind in enumerate(kinds) if kind == name)
    begin = np.where(is_index, n(length, low=-2, high=2), n(length, low=-6, high=7))
    steps = np.where(is_index, 1, rng.choice([1, 1, 2, -1, -3], length)).tolist()
    add("StridedSlice", f(*shape), either(begin), either(n(length, low=-6, high=7)), steps, **masks)


for _ in range(40):
    add_strided_slice()
add("StridedSlice", WORDS, either([0, -1]), either([2**31 - 1, -(2**31)]), [1, -1])

# Blocks
for attrs in options(data_format=("NHWC", "NCHW"), block_size=[2]):
    add("DepthToSpace SpaceToDepth", f(2, 4, 2, 8), **attrs)
add("SpaceToBatch", f(2, 3, 4, 2), either([[1, 0], [0, 2]]), block_size=2)
add("BatchToSpace", f(8, 3, 2, 2), either([[1, 0], [1, 2]]), block_size=2)
add("SpaceToBatchND", f(2, 5, 2, 3), [3], either([[1, 3]]))
add("SpaceToBatchND BatchToSpaceND", f(6, 3, 4, 3), [2, 1, 3], either([[0, 1], [1, 1], [2, 1]]))

# Windows
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 1, 2, 0, 0]}
for padding, layout in itertools.product(
    [{"padding": "SAME"}, {"padding": "VALID"}, EXPLICIT], [{}, {"data_format": "NCHW"}]
):
    x, attrs, strides = f(2, 7, 6, 4), padding | layout, [1, 2, 2, 1]
    for steps in [{"strides": strides}, {"strides": [1] * 4, "dilations": [1, 2, 1, 1]}]:
        add("Conv2D", x, f(3, 2, 4, 3), **steps, **attrs)
        add("Conv2D", x, f(3, 2, 2, 6), **steps, **attrs)
    kernel = either(f(3, 2, 4, 2), "float32")
    add("DepthwiseConv2dNative", x, kernel, strides=strides, **attrs)
    add("MaxPool", x, ksize=[1, 2, 3, 1], strides=strides, **attrs)
    height, width = {"SAME": (4, 3), "VALID": (3, 3), "EXPLICIT": (3, 4)}[padding["padding"]]
    back = either(x.shape), kernel
    add("Conv2DBackpropInput", *back, f(2, height, width, 2), strides=strides, **attrs)
    add(
        "DepthwiseConv2dNativeBackpropInput",
        *back,
        f(2, height, width, 8),
        strides=strides,
        **attrs,
    )
    if padding is not EXPLICIT:
        add("AvgPool", x, ksize=[1, 2, 3, 1], strides=strides, **attrs)
        add("MaxPoolV2", x, [1, 2, 3, 1], strides, **attrs)
        x, attrs = f(2, 4, 5, 3, 2), padding | {"strides": [1, 2, 1, 2, 1]}
        attrs |= {"data_format": "NCDHW"} if layout else {}
        add("Conv3D", x, f(2, 3, 1, 2, 3), **attrs)
        add("MaxPool3D AvgPool3D", x, ksize=[1, 2, 3, 1, 1], **attrs)
        y = f(2, 2, 5 if padding["padding"] == "SAME" else 3, 2, 3)
        add("Conv3DBackpropInputV2", either(x.shape), f(2, 3, 1, 2, 3), y, **attrs)
add(
    "Conv2DBackpropInput",
    either([5, 4]),
    f(3, 2, 4, 2),
    f(2, 3, 2, 2),
    strides=strides,
    padding="SAME",
)
add("MaxPool", HOLED[None, :, :, None], ksize=[1, 2, 1, 1], strides=[1] * 4, padding="SAME")
add("MaxPool", n(1, 4, 4, 2, dtype="uint8"), ksize=[1, 3, 3, 1], strides=strides, padding="SAME")
for attrs in options(padding=("SAME", "VALID"), include_batch_in_index=BOTH):
    x = n(2, 5, 4, 3, high=-6).astype("float32")
    add("MaxPoolWithArgmax", x, ksize=[1, 3, 2, 1], strides=strides, **attrs)
for padding, backend in [("SAME", "numpy"), ("VALID", "jax")]:
    x = floats(nan, -inf, 1, 2, inf)[n(2, 6, 7, 3, low=0, high=5)]
    attrs = {"ksize": [1, 3, 2, 1], "strides": strides, "padding": padding}
    add("MaxPoolWithArgmax", x, backend=backend, **attrs)
large = 2**60 + n(1, 4, 4, 2, dtype="int64")
add("MaxPoolWithArgmax", large, ksize=[1, 2, 2, 1], strides=strides, padding="SAME")

# Images
for attrs in [{}, {"align_corners": True}, {"half_pixel_centers": True}]:
    for old, new in [((14, 1), [1, 3]), ((26, 10), [22, 82])]:
        add(
            "ResizeNearestNeighbor ResizeBilinear",
            f(1, *old, 2),
            either(new),
            backend="jax",
            **attrs,
        )
    add("ResizeNearestNeighbor ResizeBilinear", n(2, 3, 4, 1, dtype="uint8"), [5, 3], **attrs)
for attrs in options(padding=("SAME", "VALID"), rates=([1, 1, 1, 1], [1, 2, 3, 1])):
    add("ExtractImagePatches", f(2, 7, 6, 2), ksizes=[1, 3, 2, 1], strides=[1, 2, 3, 1], **attrs)
add("ResizeBilinear", TIED[None, :, :, None], either([3, 5]))
add("RGBToHSV HSVToRGB", n(40, 3, low=0, high=5).astype("float32") / 4)
add("RGBToHSV HSVToRGB", f(2, 5, 3, dtype="float64"))
add("AdjustContrastv2", f(2, 3, 4, 3), f())


# Lists
def array_ops(ops, rows, at, grows=False):
    size = 1 if grows else 4
    handle, flow = ops.TensorArrayV3(
        size=size, dtype=rows.dtype, dynamic_size=grows, clear_after_read=False
    )
    flow = ops.TensorArrayScatterV3(handle=handle, indices=at, value=rows, flow_in=flow)
    flow = ops.TensorArrayWriteV3(handle=handle, index=3, value=rows[0] * 2, flow_in=flow)
    state = {"handle": handle, "flow_in": flow, "dtype": rows.dtype}
    return [
        ops.TensorArrayReadV3(index=at[0], **state),
        ops.TensorArrayGatherV3(indices=[3, 0], **state),
        *ops.TensorArrayConcatV3(**state),
        ops.TensorArraySizeV3(handle=handle, flow_in=flow),
    ]


def list_ops(ops, rows, at):
    typed = {"element_shape": [2, 3], "element_dtype": rows.dtype}
    reserved = ops.TensorListReserve(num_elements=4, **typed)
    lists = [
        ops.TensorListScatterIntoExistingList(input_handle=reserved, tensor=rows, indices=at),
        ops.TensorListSetItem(input_handle=reserved, index=at[0], item=rows[1]),
        ops.TensorListSetItem(
            input_handle=reserved, index=at[0] + 4, item=rows[1], resize_if_index_out_of_bounds=True
        ),
        ops.TensorListFromTensor(tensor=rows, element_shape=[2, 3]),
        ops.EmptyTensorList(max_num_elements=-1, **typed),
    ]
    results = []
    for items in (ops.TensorListPushBack(input_handle=each, tensor=rows[0]) for each in lists):
        rest, last = ops.TensorListPopBack(input_handle=items, **typed)
        results += [last, ops.TensorListLength(input_handle=rest)]
        results += [
            ops.TensorListStack(input_handle=rest, **typed),
            ops.TensorListGetItem(input_handle=items, index=0, **typed),
            ops.TensorListGather(input_handle=items, indices=[0, 0], **typed),
            *ops.TensorListConcatV2(input_handle=items, leading_dims=np.zeros(0, "int64"), **typed),
        ]
    return results


def split_ops(ops, joined):
    handle, flow = ops.TensorArrayV3(size=3, dtype=joined.dtype)
    flow = ops.TensorArraySplitV3(handle=handle, value=joined, lengths=[2, 2, 2], flow_in=flow)
    item = ops.TensorArrayReadV3(handle=handle, index=1, flow_in=flow, dtype=joined.dtype)
    with item.graph.control_dependencies([item]):
        closed = ops.TensorArrayCloseV3(handle=handle)
    with item.graph.control_dependencies(
        [closed, ops.NoOp(), ops.Assert(condition=True, data=[item])]
    ):
        return ops.Identity(input=item)


add("TensorArraySplitV3", f(6, 3), build=split_ops)
add("TensorArrayV3", f(3, 2, 3), either([2, 0, 1]), build=array_ops)
add("TensorArrayV3", f(3, 2, 3), either([2, 0, 1]), build=array_ops, grows=True)
add("TensorListReserve", f(3, 2, 3), either([2, 0, 1]), build=list_ops)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def built(tf, case, is_open=False, feeds_all=False):
    """TensorFlow's graph, its feeds and its fetches. With `is_open`, sizes are None."""
    feeds = {}

    def tensor(x):
        if isinstance(x, Either) and not feeds_all:
            return tf.constant(x.value)
        if type(x) is tuple:
            return list(map(tensor, x))
        if not isinstance(x, Either | np.ndarray | np.generic):
            return x
        value = np.asarray(x.value if isinstance(x, Either) else x)
        shape = [None] * value.ndim if is_open and not isinstance(x, Either) else value.shape
        fed = tf.compat.v1.placeholder(value.dtype, shape)
        feeds[fed.name] = value
        return fed

    with tf.Graph().as_default() as graph:
        inputs = list(map(tensor, case.inputs))
        if case.build:
            results = case.build(tf.raw_ops, *inputs, **case.attrs)
        else:
            names = inspect.signature(getattr(tf.raw_ops, case.op)).parameters
            results = getattr(tf.raw_ops, case.op)(
                **dict(zip(names, inputs, strict=False)), **case.attrs
            )
    return graph, feeds, [x.name for x in tf.nest.flatten(results)[: case.outputs]]


def by_tensorflow(tf, case):
    graph, feeds, fetches = built(tf, case, feeds_all=True)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        return [
            np.asarray(x, object if isinstance(x, bytes) else None)
            for x in session.run(fetches, feeds)
        ]


def with_channels_first(tf, case):
    """TensorFlow's CPU kernels lack this layout, so the case is stated and run in the other."""

    def moved(items, each=1):
        return [*items[:each], *items[-each:], *items[each:-each]]

    attrs, inputs = dict(case.attrs), list(case.inputs)
    del attrs["data_format"]
    expected = by_tensorflow(tf, case._replace(attrs=attrs))
    attrs = {
        name: moved(value, 2 if name == "explicit_paddings" else 1)
        if type(value) is list
        else value
        for name, value in case.attrs.items()
    }
    image = 2 if "Backprop" in case.op else 0
    for i, x in enumerate(inputs):
        if i == image:
            inputs[i] = np.moveaxis(x, -1, 1)
        elif np.ndim(x.value if isinstance(x, Either) else x) == 1:
            inputs[i] = either(moved(x.value)) if isinstance(x, Either) else moved(x)
    return case._replace(inputs=inputs, attrs=attrs), [np.moveaxis(expected[0], -1, 1)]


def with_expected(tf, case):
    has_windows = any(word in case.op for word in ("Conv", "Pool", "Depth"))
    if has_windows and case.attrs.get("data_format", "").startswith("NC"):
        return with_channels_first(tf, case)
    return case, by_tensorflow(tf, case)


def by_graphdsl(tf, case, path, is_open=False, feeds_all=False):
    graph, feeds, fetches = built(tf, case, is_open, feeds_all)
    message = graph.as_graph_def()
    for node in message.node if is_open else ():  # as `strip_default_attrs` leaves them
        for attr in graph.op_def_for_type(node.op).attr:
            if attr.HasField("default_value") and node.attr[attr.name] == attr.default_value:
                del node.attr[attr.name]
    path.write_bytes(message.SerializeToString())
    with gd.Session(gd.load(path, list(feeds), fetches), case.backend) as session:
        return list(map(np.asarray, session.run(fetches, feeds)))


def variants(case):
    has_either = any(isinstance(each, Either) for each in case.inputs)
    half_way = [{"is_open": True}] if has_either and case.backend == "numpy" else []
    return [{}, *half_way, {"is_open": True, "feeds_all": True}]


@pytest.mark.parametrize("op", CASES)
def test_op_gives_what_tensorflow_gives(tf, tmp_path, op):
    for case, expected in (with_expected(tf, each) for each in CASES[op]):
        for variant in variants(case):
            print(case, variant)
            results = by_graphdsl(tf, case, tmp_path / "graph.pb", **variant)
            for pair in zip(results, expected, strict=True):
                compare(*pair)


def cases(ops, *inputs, **attrs):
    return [Case(op, inputs, attrs) for op in ops.split()]


def op_of(case):
    return case.op


SEGMENTS = "SegmentSum SegmentProd SegmentMean SegmentMax SegmentMin"
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1] * 4, "padding": "SAME"}
BAD_VALUES = [
    *cases("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod", ints(1, 2), either([1, 0])),
    *cases("Pow", ints(2), ints(-1)),
    *cases("InvertPermutation", ints(0, 0, 1)),
    *cases("InvertPermutation", ints(0, 5, 1)),
    *cases(SEGMENTS, f(3), ints(1, 0, 1)),
    *cases("Bincount", ints(1, 1), 3, f(3)),
    *cases("Bincount", ints(1, 1), 3, f(1)),
    *cases("HistogramFixedWidth", floats(nan, 1), floats(0, 2), 3),
    *cases("HistogramFixedWidth", f(3), floats(1, 1), 3),
    *cases("HistogramFixedWidth", f(3), floats(0, inf), 3),
    *(
        Case("Range", tuple(np.array(bounds, dtype)), {})
        for bounds in [(0, 3, 0), (1, 0, 2), (0, 1, -2)]
        for dtype in ("int32", "float32")
    ),
    *cases("LinSpace", f(), f(), np.int32(0)),
    *cases("SparseToDense", ints(3, 0), [4], f(2), f()),
    *cases("SparseToDense", ints(1, 1), [4], f(2), f()),
    *cases("ReverseSequence", f(1, 3), ints(-1), seq_dim=1),
    *cases("MatrixBandPart", f(2, 2), either(3), either(0)),
    *cases("BlockLSTM", either(4, "int64"), f(3, 4, 2), f(4, 3), f(4, 3), *weights),
    *cases("BlockLSTM", either(-1, "int64"), f(3, 4, 2), f(4, 3), f(4, 3), *weights),
    *cases("TopKV2", f(40_000), 1, index_type="int16"),
    *cases("MaxPoolWithArgmax", f(0, 4, 4, 1), **WINDOW),
    *cases("FakeQuantWithMinMaxArgs", f(3), min=1.0, max=0.0),
    *cases("FakeQuantWithMinMaxArgs", f(3), num_bits=17),
]
BAD_SHAPES = [
    *cases("BiasAdd", f(2, 3), f(1)),
    *cases("BiasAdd", f(2, 1), f(3)),
    *cases("Select", f(1) > 0, f(3), f(3)),
    *cases("Select", f(3) > 0, f(3), f(1)),
    *cases("ClipByValue", f(2, 3), f(1, 3), f(1, 3)),
    *cases("Cross ApproximateEqual", f(2, 3), f(1, 3)),
    *cases("BatchMatMul", f(1, 2, 2), f(3, 2, 2)),
    *cases("Einsum", (f(2, 1), f(3, 2)), equation="ij,jk->ik"),
    *cases("InTopKV2", f(3, 3), ints(1), 1),
    *cases("SparseSoftmaxCrossEntropyWithLogits", f(3, 3), ints(1)),
    *cases("ReverseSequence", f(2, 3), ints(1), seq_dim=1),
    *cases("FakeQuantWithMinMaxVarsPerChannel", f(3), floats(-1), floats(1)),
    *cases("TensorScatterAdd TensorScatterUpdate", f(4, 2), ints([0], [1]), f(1, 2)),
    *cases("SparseToDense", ints(0, 1), [4], f(1), f()),
    *cases("SparseTensorDenseAdd", ints([0, 1]), f(1), ints(2, 4), f(2, 3)),
    *cases("MatrixDiagPartV3", f(2, 2), 2, f()),
    *cases(SEGMENTS, f(1), ints(0, 1)),
    Case("FusedBatchNormV3", (f(1, 2, 2, 3), f(1), *vectors[1:]), {}, outputs=3),
]


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("case", [*BAD_VALUES, *BAD_SHAPES], ids=op_of)
def test_op_raises_where_tensorflow_raises(tf, tmp_path, case, backend):
    with pytest.raises((tf.errors.OpError, ValueError)) as raised:
        by_tensorflow(tf, case)
    assert "No OpKernel" not in str(raised.value)
    # With sizes in it, TensorFlow would not even write a graph whose shapes clash.
    is_open = any(case is each for each in BAD_SHAPES)
    with pytest.raises(gd.GraphError):
        by_graphdsl(tf, case._replace(backend=backend), tmp_path / "graph.pb", is_open)


def halves(*values):
    return np.array(values, "float16")


def in_64_bits(x):
    if type(x) is tuple:
        return tuple(map(in_64_bits, x))
    is_narrow = isinstance(x, np.ndarray) and x.itemsize < 4
    return x.astype("float64" if x.dtype.kind == "f" else "int64") if is_narrow else x


MANY, ONE_SEGMENT = np.full(70_000, 0.5, "float16"), np.zeros(70_000, "int32")


@pytest.mark.parametrize(
    "case",
    [
        *cases("SegmentSum SegmentMean", MANY, ONE_SEGMENT),
        *cases("SegmentMean", np.full(200, 100, "int8"), ONE_SEGMENT[:200]),
        *cases("SegmentProd", halves(300, 300, 0.01), ints(0, 0, 0)),
        *cases("UnsortedSegmentProd", halves(300, 300, 0.01), ints(0, 0, 0), 1),
        *cases("Sum Mean Cumsum", MANY, 0),
        *cases("EuclideanNorm", halves(300, 400), 0),
        *cases("EuclideanNorm", ints(300, 400, dtype="int16"), 0),
        *cases("L2Loss", halves(300, 1)),
        *cases("AddN", (halves(6e4), halves(6e4), halves(-6e4))),
        *cases("LeakyRelu", halves(-0.001, 1), alpha=1e5),
        *cases("SoftmaxCrossEntropyWithLogits", halves([6e4, -6e4]), halves([0.75, 0.25])),
        *cases("SparseSoftmaxCrossEntropyWithLogits", MANY[None], ints(69_999)),
    ],
    ids=op_of,
)
def test_narrow_op_gives_what_tensorflow_gives_in_64_bits(tf, tmp_path, case):
    expected = by_tensorflow(tf, case._replace(inputs=in_64_bits(case.inputs)))
    dtype = np.asarray(case.inputs[0]).dtype
    for variant in variants(case):
        results = by_graphdsl(tf, case, tmp_path / "graph.pb", **variant)
        for result, wide in zip(results, expected, strict=True):
            compare(result, wide.astype(dtype))


def test_range_of_16_bit_floats_counts_in_32(tf, tmp_path):
    case = Case("Range", tuple(np.array([-300, 300, 1], ml_dtypes.bfloat16)), {})
    (wide,) = by_tensorflow(tf, case._replace(inputs=(-300.0, 300.0, 1.0)))
    compare(*by_graphdsl(tf, case, tmp_path / "graph.pb"), wide.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("case", cases("TopKV2 NthElement", HOLED, 3), ids=op_of)
def test_nan_ranks_as_the_largest(tf, tmp_path, case, backend):
    """TensorFlow's order is undefined with a NaN, so it is given an infinity in its place."""
    stand_in = np.where(np.isnan(HOLED), inf, HOLED)
    values, *indices = by_tensorflow(tf, case._replace(inputs=(stand_in, 3)))
    results = by_graphdsl(tf, case._replace(backend=backend), tmp_path / "graph.pb")
    for pair in zip(results, [np.where(values == inf, nan, values), *indices], strict=True):
        compare(*pair)


def test_position_that_would_wrap_around_raises(tf, tmp_path):
    case = Case("ArgMax", (np.arange(40_000.0), 0), {"output_type": "int16"})
    with pytest.raises(gd.InvalidArgumentError, match="too long for indices of int16"):
        by_graphdsl(tf, case, tmp_path / "graph.pb")


@pytest.mark.parametrize("shift", [2**31 + 1, -(2**40) - 1, 2**63 - 1, -(2**63)])
def test_roll_takes_a_shift_beyond_int32_whole(tf, tmp_path, shift):
    """TensorFlow's own kernel would overflow, so it is given the shift without whole turns."""
    x = np.arange(7.0)
    (expected,) = by_tensorflow(tf, Case("Roll", (x, shift % 7, 0), {}))
    case = Case("Roll", (x, np.int64(shift), 0), {})
    compare(*by_graphdsl(tf, case, tmp_path / "graph.pb"), expected)


@pytest.mark.parametrize(
    ("old", "new", "inputs", "attrs"),
    [
        ("Placeholder", "PlaceholderV2", (f(2),), {}),
        ("Const", "HostConst", ([1.0, 2.0],), {}),
        ("TopKV2", "TopK", (TIED, 2), {"k": 2}),
    ],
)
def test_op_that_tensorflow_no_longer_writes(tf, tmp_path, old, new, inputs, attrs):
    case = Case(old if attrs else "Neg", inputs, {})
    graph, feeds, fetches = built(tf, case)
    message = graph.as_graph_def()
    (node,) = (each for each in message.node if each.op == old)
    node.op = new
    for name, value in attrs.items():
        node.attr[name].i = value
        node.input.pop()
    (path := tmp_path / "graph.pb").write_bytes(message.SerializeToString())
    with gd.Session(gd.load(path, list(feeds), fetches), "numpy") as session:
        for pair in zip(session.run(fetches, feeds), by_tensorflow(tf, case), strict=True):
            compare(*pair)


def test_every_converter_has_a_case(tf):
    covered = {*CASES, "PlaceholderV2", "HostConst", "TopK"}
    for case in (each for cases in CASES.values() for each in cases if each.build):
        covered.update(op.type for op in built(tf, case)[0].get_operations())
    modules = {op: entry.convert.__module__ for op, entry in table.entries["tensorflow"].items()}
    assert {op for op in modules if modules[op].startswith(converters.__name__)} - covered == set()

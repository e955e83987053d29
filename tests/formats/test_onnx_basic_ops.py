"""ONNX's elementwise, reducing, shape and slicing ops, compared with onnxruntime.

ONNX's node tests have static shapes and the newest opset. These have symbolic sizes and older ones.
"""

from typing import NamedTuple

import numpy as np
import pytest

import graphdsl as gd

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.oracle

END = 2**63 - 1
INF, NAN = np.inf, np.nan


class Fed(NamedTuple):
    """An input whose sizes are all symbolic, but for that of a vector of integers."""

    value: np.ndarray


class Op:
    """A node. An input is a Fed, another Op, None, or the value of a constant."""

    def __init__(self, op_type, *inputs, outputs=1, **attrs):
        self.type, self.inputs, self.outputs, self.attrs = op_type, inputs, outputs, attrs


def fed(value, dtype=None):
    return Fed(np.array(value, dtype))


def floats(*shape):
    return Fed(np.random.default_rng(0).normal(size=shape).astype("f4"))


def ints(*values):
    return np.array(values, np.int64)


def model_of(root, opset):
    """The model and its feeds. The axes of the first input are a, b, c and d."""
    helper, nodes, inputs, constants, feeds, names = onnx.helper, [], [], [], {}, {}

    def name_of(x):
        if x is None or id(x) in names:
            return names.get(id(x), "")
        name = names[id(x)] = f"t{len(names)}"
        if isinstance(x, Op):
            outputs = [name, *(f"{name}_{i}" for i in range(1, x.outputs))]
            nodes.append(helper.make_node(x.type, list(map(name_of, x.inputs)), outputs, **x.attrs))
        elif isinstance(x, Fed):
            value, suffix = x.value, str(len(feeds) or "")
            is_static = feeds and value.dtype.kind == "i" and value.ndim == 1
            shape = value.shape if is_static else [n + suffix for n in "abcd"[: value.ndim]]
            number = helper.np_dtype_to_tensor_dtype(value.dtype)
            inputs.append(helper.make_tensor_value_info(name, number, shape))
            feeds[name] = value
        else:
            array = np.array(x, np.float32 if isinstance(x, float) else None)
            constants.append(onnx.numpy_helper.from_array(array, name))
        return name

    name_of(root)
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=9), feeds


@pytest.fixture
def load(tmp_path):
    def load(root, opset=18):
        model, feeds = model_of(root, opset)
        onnx.save(model, tmp_path / "model.onnx")
        graph = gd.load(tmp_path / "model.onnx")
        return graph, [graph.output(each.name) for each in model.graph.output], feeds

    return load


def run(graph, outputs, feeds):
    with gd.Session(graph, "numpy") as session:
        return session.run(outputs, feeds)


X, EMPTY, ROW = floats(2, 3, 4), floats(2, 0, 4), floats(5)
EDGES = fed([-INF, -100, -2.5, -0.5, 0, 0.5, 1.5, 100, INF, NAN], "f4")
WHOLE = fed([[-7, 7, 0], [5, -8, 5]], "i4")
WORDS = fed([["a", "b"], ["c", "d"]], object)
SHAPE = Op("Shape", X)
A, B, C = (Op("Gather", SHAPE, [axis]) for axis in range(3))
LENGTH = Op("Gather", SHAPE, 1)
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

CASES = [
    *(
        (13, Op(name, EDGES))
        for name in ["Erf", "Floor", "IsNaN", "Relu", "Round", "Softplus", "Tanh"]
    ),
    *(
        (13, Op("IsInf", EDGES, detect_positive=p, detect_negative=n))
        for p in (0, 1)
        for n in (0, 1)
    ),
    *((20, Op("Gelu", X, approximate=way)) for way in ("none", "tanh")),
    *((13, Op(name, X, floats(4), 0.5)) for name in ("Max", "Mean", "Min", "Sum")),
    *((13, Op("Mod", WHOLE, np.int32([2, -3, 4]), fmod=fmod)) for fmod in (0, 1)),
    (13, Op("Mod", X, -0.3, fmod=1)),
    (13, Op("Div", WHOLE, fed([2, -3, 4], "i4"))),
    (13, Op("Div", EDGES, 0.0)),
    (13, Op("Pow", X, 3)),
    (13, Op("Pow", fed([-1, 1], "f4"), 2**24 + 1)),
    (13, Op("Pow", WHOLE, 2)),
    (13, Op("Pow", fed([2, 9, 2**24 + 1], "i4"), np.float32([-1, 0.5, 1]))),
    (11, Op("BitShift", fed([1, 200], "u1"), np.uint8(3), direction="LEFT")),
    (11, Op("Clip", X, None, 0.5)),
    (13, Op("Clip", WHOLE, np.int32(3), np.int32(1))),
    (13, Op("Cast", EDGES, to=onnx.TensorProto.BOOL)),
    (13, Op("Cast", Op("Mul", X, 5.0), to=onnx.TensorProto.INT8)),
    (15, Op("CastLike", WHOLE, X)),
    (
        11,
        Op("Gemm", floats(3, 2), floats(4, 3), floats(1), transA=1, transB=1, alpha=2.0, beta=0.5),
    ),
    (13, Op("Gemm", floats(2, 3), floats(3, 4), np.float32([NAN]), beta=0.0)),
    (13, Op("MatMul", EMPTY, floats(4))),
    (12, Op("Einsum", X, X, equation="...ij, ...kj -> ...ik")),
    (12, Op("Einsum", floats(2, 3), equation="ba")),
    # Reductions
    *((11, Op(f"Reduce{name}", X, axes=[-1, 0], keepdims=0)) for name in REDUCTIONS),
    *((18, Op(f"Reduce{name}", WHOLE, [1])) for name in REDUCTIONS),
    *((18, Op(f"Reduce{name}", X, ints(), noop_with_empty_axes=1)) for name in REDUCTIONS),
    *((18, Op(f"Reduce{name}", EMPTY, [1])) for name in REDUCTIONS if name != "Mean"),
    (11, Op("ReduceLogSum", Op("Abs", X))),
    (13, Op("ReduceSum", X, ints())),
    (13, Op("ReduceSum", X, [1, -2])),
    (13, Op("ReduceLogSumExp", Op("Mul", X, 500.0), axes=[1])),
    (20, Op("ReduceMin", Op("Less", X, 1.0), [1])),
    (11, Op("ArgMin", X, axis=-1, keepdims=0)),
    (13, Op("ArgMax", WHOLE, axis=1, select_last_index=1)),
    *((14, Op("CumSum", x, -2, exclusive=1, reverse=1)) for x in (X, EMPTY, WHOLE)),
    *(
        (opset, Op(name, X, **axis))
        for name in ("Hardmax", "LogSoftmax", "Softmax")
        for opset in (11, 13)
        for axis in ({}, {"axis": -3})
    ),
    *((opset, Op("Softmax", EMPTY, axis=1)) for opset in (11, 13)),
    # Shapes
    (15, Op("Shape", X, start=-9, end=-1)),
    *((13, Op("Size", x)) for x in (X, EMPTY, floats())),
    *((13, Op("Reshape", X, shape)) for shape in ([0, -1], fed([0, -1, 2]), fed([4, 0, 2]))),
    *((14, Op("Reshape", EMPTY, shape, allowzero=1)) for shape in ([0, 7], fed([0, 7]))),
    *((13, Op("Flatten", x, axis=axis)) for x in (X, EMPTY) for axis in (-1, 0, 3)),
    (11, Op("Squeeze", Op("Unsqueeze", X, axes=[-1, 0]), axes=[0])),
    (13, Op("Squeeze", Op("Unsqueeze", X, [3, 1]))),
    (13, Op("Transpose", X)),
    (13, Op("Concat", X, EMPTY, X, axis=-2)),
    (13, Op("Expand", floats(3, 1), fed([2, 1, 4]))),
    (13, Op("Expand", floats(1, 3), [0, 1])),
    (13, Op("Expand", floats(3, 1), Op("Concat", A, [1], C, axis=0))),
    (13, Op("Tile", X, fed([2, 0, 1]))),
    (13, Op("ConstantOfShape", ints())),
    (13, Op("EyeLike", WHOLE, k=-1, dtype=onnx.TensorProto.DOUBLE)),
    *((14, Op("Trilu", X, k, upper=u)) for k in (None, -1, 2**40, fed(1)) for u in (0, 1)),
    *((11, Op("Range", *ends)) for ends in [(LENGTH, -2, -2), (fed(1), 8, fed(3)), (5, 1, 1)]),
    *((11, Op("Range", start, 2.0, 0.3)) for start in (0.5, 3.0, fed(-1, "f4"))),
    # Parts and padding
    (11, Op("Gather", X, fed([[-1, 0]]), axis=-2)),
    (13, Op("Gather", WORDS, -1, axis=1)),
    *(
        (13, Op("Slice", x, wrap([start]), wrap([end]), [1], [step]))
        for x in (X, EMPTY)
        for wrap in (list, fed)
        for start, end, step in [
            (1, END, 1),
            (-9, -1, 2),
            (2, 1, 1),
            (-1, -END - 1, -1),
            (END, 0, -2),
            (-2, -9, -1),
            (-9, -9, -1),
            (-END, -END, -1),
        ]
    ),
    (11, Op("Slice", X, np.int32([1, -2]), np.int32([2**31 - 1, 9]))),
    (13, Op("Slice", X, Op("Neg", A), B, [-1])),
    (11, Op("Split", X, axis=-1, split=[1, 0, 3], outputs=3)),
    (13, Op("Split", X, axis=2, outputs=2)),
    (13, Op("Split", X, fed([2, 1]), axis=1, outputs=2)),
    (18, Op("Split", ROW, num_outputs=3, outputs=3)),
    *(
        (19, Op("Pad", X, wrap(pads), None, [-1, 1], mode=mode))
        for mode in ("constant", "edge", "reflect", "wrap")
        for wrap in (list, fed)
        for pads in ([2, 0, 1, 2], [-1, 1, 2, -1])
    ),
    (11, Op("Pad", EMPTY, [0, 1, 0, 0, 1, 0], 7.0)),
    (13, Op("Pad", X, Op("Concat", [0, 0], Op("Sub", A, B), [0, 0], A, axis=0))),
    (13, Op("Pad", Op("Less", X, 0.0), [1, 0, 0, 0, 0, 1])),
]


@pytest.mark.parametrize(("opset", "root"), CASES, ids=lambda x: getattr(x, "type", None))
def test_an_op_agrees_with_onnxruntime(load, opset, root):
    model, feeds = model_of(root, opset)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for found, wanted in zip(run(*load(root, opset)), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)
        else:
            encoded = wanted.astype("S").astype(object) if wanted.dtype == object else wanted
            np.testing.assert_array_equal(found, encoded, strict=True)


def expanded_as_by_pytorch(x, shape):
    """PyTorch writes -1 for a size that stays, and the model replaces it with 1."""
    one = onnx.numpy_helper.from_array(ints(1))
    ones = Op("ConstantOfShape", Op("Shape", shape), value=one)
    return Op("Expand", x, Op("Where", Op("Equal", shape, Op("Mul", ones, -1)), ones, shape))


@pytest.mark.parametrize(
    ("root", "shape"),
    [
        (Op("Reshape", X, Op("Concat", Op("Mul", A, B), [-1], axis=0)), "[a*b, c]"),
        (Op("Reshape", X, Op("Concat", [0, 0, 2], Op("Div", C, 2), axis=0)), "[a, b, 2, c // 2]"),
        (expanded_as_by_pytorch(np.ones((1, 7)), Op("Concat", A, [-1], axis=0)), "[a, 7]"),
        (Op("ConstantOfShape", Op("Slice", SHAPE, [1], [END])), "[b, c]"),
        (Op("Slice", X, [0, 0], [END, 2**31 - 1]), "[a, b, c]"),
        (Op("Slice", X, [-1], [-END], [1], [-1]), "[a, b, c]"),
        (Op("Range", 0, LENGTH, 1), "[b]"),
        (Op("Range", 0.0, Op("Cast", LENGTH, to=onnx.TensorProto.FLOAT), 1.0), "[b]"),
        (
            Op("Pad", X, Op("Concat", A, [0, 0, 0, 1, 2], axis=0), mode="edge"),
            "[2*a, b + 1, c + 2]",
        ),
        (Op("Pad", X, [0, -1, 0, 0, 0, 0]), "[a, b - 1, c]"),
        (Op("Tile", X, Op("Concat", [1, 2], A, axis=0)), "[a, 2*b, a*c]"),
        (Op("Split", X, axis=1, num_outputs=2, outputs=2), "[a, (b + 1) // 2, c]"),
        (Op("CumSum", X, 1, exclusive=1), "[a, b, c]"),
    ],
)
def test_sizes_stay_exact(load, root, shape):
    _, outputs, _ = load(root)
    assert str(outputs[0].shape) == shape


@pytest.mark.parametrize(
    "root",
    [
        Op("Div", WHOLE, fed([1, 0, 1], "i4")),
        Op("Mod", WHOLE, np.int32(0)),
        Op("ConstantOfShape", Op("Div", A, Op("Sub", B, 3))),
        Op("Gather", X, fed([2])),
        Op("Gather", X, -3),
        Op("ReduceMean", Op("Cast", EMPTY, to=onnx.TensorProto.INT32)),
        Op("Reshape", X, fed([-1, -1, 24])),
        Op("Reshape", EMPTY, fed([-1, 0])),
        Op("Squeeze", floats(1, 2)),
        Op("Expand", X, [5]),
        Op("Gemm", floats(1, 2), floats(2, 3), floats(2, 3)),
        Op("Range", 0.0, 1.0, fed(0, "f4")),
        Op("Split", X, [1, 1], axis=1, outputs=2),
        Op("Split", ROW, num_outputs=4, outputs=4),
        Op("Pad", ROW, [-3, -3]),
        Op("Pad", EMPTY, [0, 1, 0, 0, 0, 0], mode="edge"),
    ],
    ids=lambda x: x.type,
)
def test_a_run_that_has_no_answer_fails(load, root):
    loaded = load(root)
    with pytest.raises(gd.InvalidArgumentError):
        run(*loaded)


@pytest.mark.parametrize(
    ("root", "reason"),
    [
        (Op("Cast", X, to=onnx.TensorProto.STRING), "to or from strings"),
        (Op("ReduceSum", X, fed([1])), "must be known when the graph is loaded"),
        (Op("Slice", X, [0], [1], [0], [0]), "a step cannot be 0"),
        (Op("Slice", X, [0, 0], [1, 1], [0, -3]), "name one twice"),
        (Op("Pad", ROW, [1, 1], mode="mirror"), "mode='mirror' is not supported"),
        (Op("Reshape", ROW, [5, 0]), "stands for an axis"),
        (Op("Gemm", WHOLE, WHOLE, transB=1, alpha=0.5), "not supported for integers"),
    ],
)
def test_what_cannot_be_converted_is_refused(load, root, reason):
    with pytest.raises(gd.LoadError, match=reason):
        load(root)


def test_gradients_flow_through_padding_and_slices(load):
    padded = Op("Pad", ROW, [2, 1], mode="reflect")
    graph, (y,), feeds = load(Op("ReduceSum", Op("Slice", padded, fed([1]), [END])))
    with graph:
        slopes = gd.gradients(y, [graph.output(next(iter(feeds)))])
    np.testing.assert_array_equal(run(graph, slopes, feeds)[0], [1, 2, 1, 2, 1])

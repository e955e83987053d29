"""ONNX's window, normalising, quantised and image ops, with random attributes and symbolic sizes.

Each model is loaded once and run at two sizes. The oracle is onnxruntime, or ONNX's reference
where onnxruntime lacks a case or departs from the specification.
"""

import os
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

import graphdsl as gd

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
reference = pytest.importorskip("onnx.reference")
pytestmark = pytest.mark.oracle

DRAWS = int(os.environ.get("GRAPHDSL_ONNX_DRAWS", "8"))
SPATIAL = ["h", "w", "d"]


@dataclass
class Fed:
    """An input whose sizes may be names. Its values are normal, or even from `low` to `high`."""

    shape: list
    dtype: type = np.float32
    low: float | None = None
    high: float | None = None

    def drawn(self, rng, sizes):
        shape = [sizes.get(size, size) for size in self.shape]
        if self.low is None:
            return rng.normal(size=shape).astype(self.dtype)
        return rng.uniform(self.low, self.high, shape).astype(self.dtype)


@dataclass
class Case:
    op: str
    opset: int
    inputs: list
    attrs: dict = field(default_factory=dict)
    outputs: int = 1
    by_reference: bool = False

    def model(self):
        helper, pairs = onnx.helper, [(f"x{at}", x) for at, x in enumerate(self.inputs)]
        names = ["" if x is None else name for name, x in pairs]
        outputs = [f"y{at}" for at in range(self.outputs)]
        fed = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape
            )
            for name, x in pairs
            if isinstance(x, Fed)
        ]
        stored = [
            onnx.numpy_helper.from_array(np.asarray(x), name)
            for name, x in pairs
            if isinstance(x, np.ndarray | np.generic)
        ]
        node = helper.make_node(self.op, names, outputs, **self.attrs)
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph([node], "case", fed, results, stored)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def loaded(self, folder):
        onnx.save(self.model(), folder / "model.onnx")
        return gd.load(folder / "model.onnx")

    def oracle(self):
        if self.by_reference:
            return reference.ReferenceEvaluator(self.model())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.model().SerializeToString(), options)

    def feeds(self, rng, sizes):
        fed = ((at, x) for at, x in enumerate(self.inputs) if isinstance(x, Fed))
        return {f"x{at}": x.drawn(rng, sizes) for at, x in fed}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.1, shape).astype(np.float32)


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def fed_codes(shape, dtype):
    return Fed(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def image(rank, channels=2):
    return Fed(["n", channels, *SPATIAL[:rank]])


def sliding(rng, rank, may_dilate=True):
    """Attributes with no stride longer than the window, where SAME padding would be negative."""
    window = ints(rng, 1, 3, rank)
    attrs = {"kernel_shape": window, "strides": ints(rng, 1, 3, rank)}
    if kind := pick(rng, None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"):
        strides = np.minimum(attrs["strides"], window).tolist()
        return attrs | {"auto_pad": kind, "strides": strides}
    attrs["pads"] = [int(rng.integers(size)) for size in window * 2]
    return attrs | ({"dilations": ints(rng, 1, 2, rank)} if may_dilate else {})


def conv(rng):
    rank, groups = pick(rng, 1, 2, 3), pick(rng, 1, 2, 4)
    attrs = sliding(rng, rank) | {"group": groups}
    kernel = floats(rng, 3 * groups, 4 // groups, *attrs["kernel_shape"])
    bias = pick(rng, [], [floats(rng, 3 * groups)])
    return Case("Conv", pick(rng, 11, 22), [image(rank, 4), kernel, *bias], attrs)


def conv_transpose(rng):
    rank, groups = pick(rng, 1, 2, 3), pick(rng, 1, 2, 4)
    attrs = sliding(rng, rank) | {"group": groups}
    attrs["output_padding"] = [int(rng.integers(stride)) for stride in attrs["strides"]]
    inputs = [image(rank, 4), floats(rng, 4, 3, *attrs["kernel_shape"]), floats(rng, 3 * groups)]
    if "pads" in attrs and rng.random() < 0.4:
        inputs[0] = Fed(["n", 4, *[5] * rank])
        reach = (np.array(attrs["kernel_shape"]) - 1) * attrs["dilations"] + 1
        full = 4 * np.array(attrs["strides"]) + reach
        attrs["output_shape"] = (full - ints(rng, 0, 3, rank)).tolist()
        del attrs["pads"]
    return Case("ConvTranspose", pick(rng, 11, 22), inputs, attrs)


def pool(rng, op, opset, is_new):
    rank = pick(rng, 1, 2, 3)
    attrs = sliding(rng, rank, is_new and rng.random() < 0.5)
    if "pads" in attrs and (is_new or op != "LpPool"):
        attrs["ceil_mode"] = pick(rng, 0, 1)
    return Case(op, opset, [image(rank)], attrs)


def max_pool(rng):
    case = pool(rng, "MaxPool", pick(rng, 12, 22), True)
    case.outputs, case.attrs["storage_order"] = pick(rng, 1, 2), pick(rng, 0, 1)
    if rng.random() < 0.4:  # with ties
        case.inputs = [Fed(case.inputs[0].shape, np.int8, -3, 3)]
    return case


def average_pool(rng):
    opset = pick(rng, 11, 19, 22)
    case = pool(rng, "AveragePool", opset, opset >= 19)
    if not (case.attrs.get("ceil_mode") and "dilations" in case.attrs):
        case.attrs["count_include_pad"] = pick(rng, 0, 1)
    return case


def lp_pool(rng):
    opset = pick(rng, 11, 18)
    case = pool(rng, "LpPool", opset, opset >= 18)
    case.attrs["p"] = pick(rng, 1, 2, 3)
    return case


def global_pool(rng):
    op = pick(rng, "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    return Case(op, 11, [image(pick(rng, 1, 2, 3))], {"p": 3} if "Lp" in op else {})


def max_unpool(rng):
    places = Fed(["n", 2, "h", "w"], np.int64, 0, 40)
    attrs = {"kernel_shape": ints(rng, 2, 3, 2), "strides": ints(rng, 1, 2, 2)}
    return Case("MaxUnpool", 11, [image(2), places], attrs | {"pads": ints(rng, 0, 1, 4)})


def columns_to_image(rng):
    sizes, window = np.array(ints(rng, 5, 8, 2)), np.array(ints(rng, 1, 3, 2))
    strides, dilations, pads = ints(rng, 1, 3, 2), ints(rng, 1, 2, 2), ints(rng, 0, 2, 4)
    counts = (sizes + pads[:2] + pads[2:] - (window - 1) * dilations - 1) // strides + 1
    x = Fed(["n", 2 * int(window.prod()), int(counts.prod())])
    attrs = {"strides": strides, "dilations": dilations, "pads": pads}
    return Case("Col2Im", 18, [x, sizes, window], attrs)


def depth_and_space(rng):
    if rng.random() < 0.3:
        return Case("SpaceToDepth", 13, [Fed(["n", 3, 4, 6])], {"blocksize": 2})
    attrs = {"blocksize": pick(rng, 2, 3), "mode": pick(rng, "DCR", "CRD")}
    return Case("DepthToSpace", pick(rng, 11, 13), [image(2, 36)], attrs)


def batch_normalization(rng):
    inputs = [image(pick(rng, 1, 2), 3), *floats(rng, 3, 3), scales(rng, 3)]
    if rng.random() < 0.5:
        return Case("BatchNormalization", pick(rng, 11, 14, 15), inputs, {"epsilon": 0.01})
    attrs = {"training_mode": 1, "momentum": 0.7}
    return Case("BatchNormalization", 15, inputs, attrs, 3, by_reference=True)


def layer_normalization(rng):
    axis = pick(rng, 2, 3, -1, -2)
    inputs = [Fed(["n", "h", 3, 4]), *floats(rng, pick(rng, 1, 2), *[0, 0, 3, 4][axis:])]
    return Case("LayerNormalization", 17, inputs, {"axis": axis}, pick(rng, 1, 1, 3))


def other_normalization(rng):
    response = {"size": pick(rng, 1, 3, 5), "alpha": 0.5, "beta": 0.6, "bias": 2.0}
    return pick(
        rng,
        Case("InstanceNormalization", 11, [image(pick(rng, 1, 2, 3)), *floats(rng, 2, 2)]),
        Case("LRN", 13, [image(2, 4)], response),
        Case("LpNormalization", 11, [image(2)], {"p": pick(rng, 1, 2), "axis": pick(rng, 1, -1)}),
        Case("Dropout", 13, [image(2), np.float32(0.3), np.False_], outputs=2),
    )


def quantize(rng):
    dtype, block = pick(rng, np.uint8, np.int8, np.int16), pick(rng, 2, 3)
    opset, attrs, shape, x = pick(
        rng,
        (11, {}, (), ["n", "h"]),
        (13, {"axis": pick(rng, 1, -2)}, (7,), ["n", 7, "h"]),
        (21, {"axis": 1, "block_size": block}, (2, -(-7 // block)), [2, 7]),
    )
    opset = 21 if dtype == np.int16 else opset
    parameters = [scales(rng, *shape), codes(rng, dtype, *shape)]
    if rng.random() < 0.5:
        return Case("QuantizeLinear", opset, [Fed(x), *parameters], attrs)
    return Case("DequantizeLinear", opset, [fed_codes(x, dtype), *parameters], attrs)


def dynamic_quantize(rng):
    low, high = pick(rng, (0, 0), (-1, 2), (1, 2), (-2, -1))
    return Case("DynamicQuantizeLinear", 11, [Fed(["n", "h"], np.float32, low, high)], outputs=3)


def integer_matmul(rng):
    columns = pick(rng, (), (3,))
    a, b = fed_codes(["n", "h", 900], np.uint8), codes(rng, np.uint8, 900, 3)
    a_zero, b_zero = codes(rng, np.uint8), codes(rng, np.uint8, *columns)
    if rng.random() < 0.5:
        return Case("MatMulInteger", 11, [a, b, a_zero, b_zero])
    inputs = [a, scales(rng), a_zero, b, scales(rng, *columns), b_zero]
    return Case("QLinearMatMul", pick(rng, 11, 21), [*inputs, np.float32(99), np.uint8(128)])


def integer_conv(rng):
    rank, groups = pick(rng, 1, 2), pick(rng, 1, 2)
    attrs = sliding(rng, rank) | {"group": groups}
    x = fed_codes(image(rank, 400).shape, np.uint8)
    w = codes(rng, np.uint8, 4, 400 // groups, *attrs["kernel_shape"])
    x_zero, w_zero = codes(rng, np.uint8), codes(rng, np.uint8)
    if rng.random() < 0.5:
        return Case("ConvInteger", 11, [x, w, x_zero, w_zero], attrs)
    inputs = [x, scales(rng), x_zero, w, scales(rng, *pick(rng, (), (4,))), w_zero]
    bias = codes(rng, np.int16, 4).astype(np.int32)
    return Case("QLinearConv", 11, [*inputs, np.float32(99), np.uint8(128), bias], attrs)


def resize(rng):
    opset, mode = pick(rng, 11, 13, 19), pick(rng, "nearest", "linear", "cubic")
    transforms = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    transforms += ["half_pixel_symmetric"] * (opset == 19)
    transforms += ["tf_half_pixel_for_nn"] * (opset == 11 and mode == "nearest")
    attrs = {"mode": mode, "coordinate_transformation_mode": pick(rng, *transforms)}
    if mode == "nearest":
        attrs["nearest_mode"] = pick(
            rng, "floor", "ceil", "round_prefer_ceil", "round_prefer_floor"
        )
    if mode == "cubic":
        attrs |= {"cubic_coeff_a": pick(rng, -0.5, -0.75), "exclude_outside": pick(rng, 0, 1)}
    if opset == 19 and mode != "nearest":
        attrs["antialias"] = pick(rng, 0, 1)
    nothing = np.zeros(0, np.float32) if opset == 11 else None
    # With other scales than these, an oracle's rounding would decide which pixel is nearest.
    factors = [0.5, 2, 4] if mode == "nearest" else [0.5, 0.75, 0.6, 1 / 3, 1.5, 2, 3]
    if mode == "nearest" or rng.random() < 0.5:
        chosen = np.array([1, 1, pick(rng, *factors), pick(rng, *factors)], np.float32)
        inputs = [image(2), nothing, chosen]
    elif opset == 19:
        attrs["axes"] = pick(rng, [2, 3], [3, 2])
        attrs["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
        inputs = [image(2), None, None, np.array(ints(rng, 2, 12, 2))]
    else:
        inputs = [Fed([1, 2, "h", "w"]), nothing, nothing, np.array([1, 2, *ints(rng, 1, 12, 2)])]
    return Case("Resize", opset, inputs, attrs)


def crop_and_resize(rng):
    attrs = {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [2, 3]}
    attrs |= {"mode": pick(rng, "nearest", "linear", "cubic"), "extrapolation_value": 7.0}
    inputs = [image(2), Fed([4], np.float32, -0.2, 1.2), None, np.array(ints(rng, 1, 9, 2))]
    return Case("Resize", 19, inputs, attrs, by_reference=True)


def upsample(rng):
    factors = np.array([1, 1, pick(rng, 2, 3), pick(rng, 1.5, 2)], np.float32)
    op, opset = pick(rng, ("Upsample", 9), ("Resize", 10))
    return Case(op, opset, [image(2), factors], {"mode": pick(rng, "nearest", "linear")})


def grid_sample(rng):
    opset, mode = pick(rng, 16, 20), pick(rng, "linear", "nearest", "cubic")
    rank = 2 if opset == 16 or mode == "cubic" else pick(rng, 2, 3)
    attrs = {
        "mode": "bi" + mode if opset == 16 and mode != "nearest" else mode,
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, 0, 1),
    }
    grid = Fed(["n", "w", *[2] * (rank - 1), rank], np.float32, -3, 3)
    return Case("GridSample", opset, [image(rank), grid], attrs)


def roi_align(rng, ratio=None):
    opset = pick(rng, 11, 16)
    attrs = {"mode": pick(rng, "avg", "max"), "sampling_ratio": ratio or pick(rng, 0, 1, 2)}
    attrs |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    if opset == 16:
        attrs["coordinate_transformation_mode"] = pick(rng, "half_pixel", "output_half_pixel")
    boxes = np.sort(rng.uniform(-4, 20, (5, 2, 2)), axis=1).reshape(5, 4).astype(np.float32)
    return Case("RoiAlign", opset, [Fed([2, 3, "h", "w"]), boxes, Fed([5], np.int64, 0, 2)], attrs)


def fixed_roi_align(rng):
    return roi_align(rng, 2)


def deformable_conv(rng):
    groups, parts, dilation = ints(rng, 1, 2, 3)
    attrs = {"group": groups, "offset_group": parts, "dilations": [dilation, 1]}
    attrs |= {"pads": [dilation, 1, dilation, 0], "strides": [1, 2]}
    inputs = [
        Fed(["n", 4, "h", 6]),
        floats(rng, 2, 4 // groups, 3, 2),
        Fed(["n", parts * 12, "h", 3]),
    ]
    inputs += pick(rng, [], [floats(rng, 2), Fed(["n", parts * 6, "h", 3])])
    return Case("DeformConv", 19, inputs, attrs)


MAKERS = [
    conv, conv_transpose, max_pool, average_pool, lp_pool, global_pool, max_unpool,
    columns_to_image, depth_and_space, batch_normalization, layer_normalization,
    other_normalization, quantize, dynamic_quantize, integer_matmul, integer_conv, resize,
    crop_and_resize, upsample, grid_sample, roi_align, deformable_conv,
]  # fmt: skip


def drawn(make, seed):
    rng = np.random.default_rng([zlib.crc32(make.__name__.encode()), seed])
    return make(rng), rng


def compare(case, rng, folder, backend="numpy"):
    graph, oracle = case.loaded(folder), case.oracle()
    names = [f"y{at}" for at in range(case.outputs)]
    with gd.Session(graph, backend) as session:
        for batch in (1, 2):
            sizes = {"n": batch, **dict(zip(SPATIAL, ints(rng, 5, 9, 3), strict=True))}
            feeds = case.feeds(rng, sizes)
            results = zip(names, session.run(names, feeds), oracle.run(None, feeds), strict=True)
            for name, found, wanted in results:
                assert graph.output(name).shape.evaluate(sizes) == wanted.shape, case
                assert found.dtype == wanted.dtype, case
                slack = 1e-4 if found.dtype.kind == "f" else 0
                np.testing.assert_allclose(found, wanted, slack, slack, err_msg=str(case))


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("make", MAKERS)
def test_agrees_with_the_oracle(make, seed, tmp_path):
    compare(*drawn(make, seed), tmp_path)


@pytest.mark.parametrize("make", [conv_transpose, max_pool, integer_conv, resize])
def test_agrees_when_compiled(make, tmp_path):
    compare(*drawn(make, 0), tmp_path, "jax")


@pytest.mark.parametrize(
    "make", [conv, conv_transpose, average_pool, lp_pool, resize, grid_sample, fixed_roi_align]
)
def test_gradient_matches_a_difference(make, tmp_path):
    case, rng = drawn(make, 1)
    graph, feeds = case.loaded(tmp_path), case.feeds(rng, {"n": 1, "h": 5, "w": 6, "d": 5})
    with graph:
        total = gd.sum(gd.astype(graph.output("y0"), gd.float64) ** 2)
        (slope,) = gd.gradients(total, [graph.output("x0")])
    step = 1e-3 * floats(rng, *feeds["x0"].shape)
    with gd.Session(graph, "numpy") as session:
        low, high = (session.run(total, feeds | {"x0": feeds["x0"] + by}) for by in (-step, step))
        assert 2 * np.sum(session.run(slope, feeds) * step) == pytest.approx(high - low, rel=0.02)


@pytest.mark.parametrize("kind", ["NOTSET", "SAME_UPPER"])
def test_output_shape_crops_an_input_of_any_size(kind, tmp_path):
    rng, attrs = np.random.default_rng(0), {"strides": [2], "output_shape": [10], "auto_pad": kind}
    compare(Case("ConvTranspose", 11, [image(1), floats(rng, 2, 3, 3)], attrs), rng, tmp_path)


def test_packed_blocks_agree_with_the_reference(tmp_path):
    from graphdsl.formats.onnx.converters.packed_blocks import FORMATS

    rng = np.random.default_rng(0)
    for name, (numbers, length, _) in FORMATS.items():
        attrs = {"format": name, "shape": [3, 2 * numbers], "output_dtype": 1}
        case = Case("DequantizePacked", 29, [fed_codes([6 * length], np.uint8)], attrs)
        case.by_reference, feeds = True, case.feeds(rng, {})
        with np.errstate(all="ignore"), gd.Session(case.loaded(tmp_path), "numpy") as session:
            found, (wanted,) = session.run("y0", feeds), case.oracle().run(None, feeds)
        np.testing.assert_array_equal(found, wanted, name)


def test_dropout_in_training_scales_what_its_mask_keeps(tmp_path):
    case = Case("Dropout", 13, [Fed(["n"]), np.float32(0.75), np.True_], outputs=2)
    with gd.Session(case.loaded(tmp_path), "numpy", seed=0) as session:
        y, kept = session.run(["y0", "y1"], {"x0": np.ones(4000, np.float32)})
    np.testing.assert_array_equal(y, 4 * kept)
    assert kept.mean() == pytest.approx(0.25, abs=0.03)


GAPS = {"strides": [2], "auto_pad": "SAME_UPPER"}
OVERHANG = {"dilations": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Resize", 13, [Fed(["n"]), None, np.float32([0.7])]), "rounding decides"),
        (Case("Resize", 13, [Fed([10]), None, np.float32([0.7])]), "rounding decides"),
        (
            Case("Resize", 13, [Fed([4], np.uint8), None, np.float32([2])], {"mode": "linear"}),
            "blend of uint8",
        ),
        (Case("AveragePool", 19, [image(1)], OVERHANG | {"kernel_shape": [2]}), "runtimes differ"),
        (Case("ConvTranspose", 11, [image(1), np.ones((2, 1, 1), "f")], GAPS), "runtimes differ"),
        (Case("MaxPool", 12, [image(1)], {"kernel_shape": [2], "auto_pad": "SAME"}), "auto_pad"),
        (Case("MaxPool", 12, [image(1)], {"kernel_shape": [2], "strides": [0]}), "strides"),
    ],
)
def test_what_has_no_sure_answer_is_refused(case, reason, tmp_path):
    with pytest.raises(gd.LoadError, match=reason):
        case.loaded(tmp_path)

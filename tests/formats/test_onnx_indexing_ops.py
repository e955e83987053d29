"""ONNX's indexing, recurrent, sequence and control ops against onnxruntime, at symbolic sizes."""

import numpy as np
import pytest

import graphdsl as gd

pytestmark = pytest.mark.oracle
onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(values, *shape):
    array = np.array(values, np.int64)
    return array.reshape(shape) if shape else array


class Fixed:
    """An input that is stored in the model."""

    def __init__(self, value):
        self.value = np.asarray(value)


def single(op, inputs, outputs=1, opset=21, **attrs):
    """A model of one node, and its feeds. An input is an array, a pair with its shape, or None."""
    helper, feeds, declared, stored = onnx.helper, {}, [], []
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, Fixed):
            stored.append(onnx.numpy_helper.from_array(x.value, name))
        elif x is not None:
            array, sizes = x if isinstance(x, tuple) else (x, None)
            shape = [int(n) if n.isdigit() else n for n in sizes.split()] if sizes else array.shape
            dtype, feeds[name] = helper.np_dtype_to_tensor_dtype(array.dtype), array
            declared.append(helper.make_tensor_value_info(name, dtype, shape))
    results = [onnx.ValueInfoProto(name=f"y{i}") for i in range(outputs)]
    node = helper.make_node(op, names, [each.name for each in results], **attrs)
    graph = helper.make_graph([node], "g", declared, results, stored)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def written(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def by_onnxruntime(model, feeds):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


@pytest.fixture
def load(tmp_path):
    def load(model):
        onnx.save(model, tmp_path / "model.onnx")
        graph = gd.load(tmp_path / "model.onnx")
        return graph, [graph.output(each.name) for each in model.graph.output]

    return load


@pytest.fixture
def run(load):
    def run(model, feeds, backend="numpy", seed=0):
        graph, outputs = load(model)
        with gd.Session(graph, backend, seed=seed) as session:
            return session.run(outputs, feeds)

    return run


@pytest.fixture
def agrees(run):
    def agrees(model, feeds, backend="numpy", wanted=None):
        wanted = wanted or by_onnxruntime(model, feeds)
        for x, y in zip(run(model, feeds, backend), wanted, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4, strict=True)
        return True

    return agrees


CUBE, GRID = (floats(3, 4, 2), "a b c"), (floats(3, 4), "a b")
TIES = np.array([[2, 1, 2, 0], [5, 5, 5, 5], [2, 1, 2, 0]], np.float32), "a b"
REPEATS = ints([[2, -1, 0], [-2, 3, 3]]), "p q"
LENGTHS = ints([3, 0, 1, 2]), "b"


def case(op, *inputs, **attrs):
    return pytest.param(op, inputs, attrs, id="-".join([op, *map(str, attrs.values())]))


EXACT = [
    case("GatherElements", GRID, REPEATS, axis=1),
    case("GatherElements", GRID, (ints([[-3], [2], [2], [0]]), "p 1"), axis=0),
    case("GatherElements", GRID, (ints([[-4], [2], [2]]), "a q"), axis=-1),
    case("GatherElements", GRID, (ints([], 3, 0), "a q"), axis=1),
    case("GatherND", CUBE, (ints([[-1, 3], [0, -4], [0, 0]]), "p 2")),
    case("GatherND", CUBE, (ints([], 0, 3), "p 3")),
    case("GatherND", CUBE, (ints([1, -1, 0, 0, 2, 3], 3, 2, 1), "p q 1"), batch_dims=1),
    case("ScatterND", CUBE, (ints([[-1], [0]]), "p 1"), (floats(2, 4, 2), "p b c")),
    case("ScatterND", CUBE, (ints([[-1, 2], [0, -1]]), "p 2"), (floats(2, 2), "p c")),
    case("ScatterND", GRID, (ints([], 0, 2), "p 2"), (floats(0), "p")),
    case("ScatterElements", GRID, (ints([[2, -1], [0, 1]]), "p q"), (floats(2, 2), "p q"), axis=1),
    *(
        each
        for way in ("add", "mul", "max", "min")
        for each in (
            case("ScatterElements", GRID, REPEATS, (floats(2, 3), "p q"), axis=-1, reduction=way),
            case("ScatterND", GRID, (ints([2, 0, -1], 3, 1), "a 1"), TIES, reduction=way),
            case("ScatterND", GRID, (ints([], 0, 1), "p 1"), (floats(0, 4), "p b"), reduction=way),
        )
    ),
    case("ScatterElements", np.arange(3) > 1, ints([0, 0]), np.arange(2) < 1, reduction="add"),
    case("ScatterElements", ints([5, -7]), ints([0, 0, 1]), ints([-9, 2, 0]), reduction="min"),
    case("TensorScatter", CUBE, (floats(3, 2, 2), "a s c"), (ints([0, 2, 1]), "a"), opset=24),
    case("TensorScatter", CUBE, floats(3, 2, 2), ints([3, 6, 1]), mode="circular", opset=24),
    case("OneHot", (ints([[-1, 5], [-4, 2]]), "a b"), Fixed(3), floats(2), axis=1),
    case("ReverseSequence", CUBE, LENGTHS),
    case("ReverseSequence", CUBE, (ints([4, 0, 2]), "a"), batch_axis=0, time_axis=1),
    case("TopK", TIES, Fixed([3]), outputs=2),
    case("TopK", TIES, Fixed([2]), outputs=2, axis=0, largest=0),
    case("Compress", CUBE, Fixed([False, True, True]), axis=1),
    case("Det", (floats(2, 4, 4), "b n n")),
    case("Det", (TIES[0][:, :3], "n n")),
    case("DFT", (floats(2, 7, 2), "b n 2")),
    case("DFT", (floats(2, 7, 3, 1), "b n m 1"), Fixed(10), Fixed(1), onesided=1),
    case("DFT", (floats(2, 7, 2), "b n 2"), Fixed(4), inverse=1, opset=17),
    case("STFT", (floats(2, 30, 1), "b n 1"), Fixed(4), floats(8)),
    case("MelWeightMatrix", *map(Fixed, (20, 400, 16000, np.float32(60), np.float32(7600)))),
    case("RMSNormalization", CUBE, (floats(2), "c"), opset=23),
    case(
        "RotaryEmbedding",
        (floats(2, 3, 5, 4), "b 3 s 4"),
        *[(floats(2, 5, 2), "b s 2")] * 2,
        opset=23,
    ),
    case(
        "Attention",
        (floats(2, 4, 3, 8), "b 4 s 8"),
        *[(floats(2, 2, 5, 8), "b 2 t 8")] * 2,
        is_causal=1,
        opset=23,
    ),
]
DECIDED_BY_DATA = [
    case("NonZero", TIES),
    case("NonZero", (floats(0, 2), "a b")),
    case("TopK", TIES, ints([2]), outputs=2),
    case("OneHot", (floats(5) * 2, "n"), np.array([3.5], np.float32), floats(2)),
    case("Compress", CUBE, (np.arange(3) != 1, "m"), axis=-2),
    case("Compress", CUBE, (np.arange(7) > 7, "m")),
    case("Unique", TIES, outputs=4),
    *(case("Unique", TIES, outputs=4, axis=i, sorted=s) for i in (0, -1) for s in (0, 1)),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), EXACT + DECIDED_BY_DATA)
def test_an_op_agrees(agrees, op, inputs, attrs):
    assert agrees(*single(op, inputs, **attrs))


@pytest.mark.parametrize(("op", "inputs", "attrs"), EXACT)
def test_sizes_follow_from_the_inputs(load, op, inputs, attrs):
    _, outputs = load(single(op, inputs, **attrs)[0])
    assert not any("?" in str(y.shape) for y in outputs)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        case("GatherElements", GRID, (ints([[4]]), "p q"), axis=1),
        case("GatherElements", (floats(1, 4), "a b"), REPEATS, axis=1),
        case("GatherND", GRID, ints([[0, -5]])),
        case("ScatterND", GRID, ints([[0, 4]]), floats(1)),
        case("ScatterND", GRID, ints([[0], [1]]), (floats(1, 4), "p b")),
        case("ScatterElements", GRID, ints([[4]]), floats(1, 1), axis=1, reduction="max"),
        case("TensorScatter", CUBE, floats(3, 2, 2), ints([3, 0, 0]), opset=24),
        case("ReverseSequence", CUBE, ints([1, 1, -1, 1])),
        case("TopK", GRID, Fixed([5]), outputs=2, largest=0),
        case("Compress", GRID, np.ones(4, bool), axis=0),
        case("STFT", (floats(1, 3, 1), "b n 1"), Fixed(2), floats(8)),
    ],
)
def test_what_is_out_of_range_fails_the_run(run, op, inputs, attrs):
    with pytest.raises(gd.InvalidArgumentError):
        run(*single(op, inputs, **attrs))


@pytest.mark.parametrize("way", ["none", "add", "mul", "max", "min", "mean"])
def test_a_scatter_has_a_gradient(load, way):
    inputs = [GRID, (ints([2, 0, -1], 3, 1), "a 1"), (floats(4, 3).T, "a b")]
    model, feeds = single("ScatterND", inputs, opset=29, reduction=way)
    graph, (y,) = load(model)
    with graph:
        total = gd.sum(y * y)
        (slope,) = gd.gradients(total, [graph.output("x2")])
    with gd.Session(graph, "numpy") as session:
        up, down = (session.run(total, feeds | {"x2": feeds["x2"] + h}) for h in (0.01, -0.01))
        assert session.run(slope, feeds).sum() == pytest.approx((up - down) / 0.02, abs=0.01)


def test_random_values_follow_the_session_and_their_distribution(run):
    like = [(floats(100, 100), "a b")]
    normal = single("RandomNormalLike", like, mean=3.0, scale=2.0, seed=1.0)
    (first,), (again,), (other,) = (run(*normal, seed=seed) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.1)
    (even,) = run(*single("RandomUniform", [], shape=[9999], low=-1.0, high=3.0, dtype=11))
    assert even.dtype == np.float64
    assert (even.min(), even.mean(), even.max()) == pytest.approx((-1, 1, 3), abs=0.1)
    logits = np.array([[0, -np.inf, np.log(3)]], np.float32), "b n"
    (drawn,) = run(*single("Multinomial", [logits], sample_size=9999))
    assert np.bincount(drawn[0]) / 9999 == pytest.approx([0.25, 0, 0.75], abs=0.02)


def recurrent_inputs(op, ways):
    wide = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = [floats(ways, wide, 5), floats(ways, wide, 2), floats(ways, 2 * wide)]
    lengths, first = (LENGTHS[0].astype(np.int32), "b"), floats(ways, 4, 2)
    inputs = [(floats(3, 4, 5), "t b 5"), *weights, lengths, (first, f"{ways} b 2")]
    return [*inputs, (first[:, ::-1], f"{ways} b 2"), floats(ways, 6)] if op == "LSTM" else inputs


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "given", "attrs"),
    [
        ("RNN", 3, {}),
        ("RNN", 6, {"clip": 0.5, "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 6, {"clip": 0.8}),
        ("GRU", 6, {"linear_before_reset": 1}),
        ("GRU", 4, {"activations": ["Softsign", "Elu"], "activation_alpha": [0.5]}),
        ("LSTM", 8, {}),
        ("LSTM", 8, {"clip": 0.4, "input_forget": 1}),
        (
            "LSTM",
            5,
            {
                "activations": ["HardSigmoid", "Relu", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_a_recurrent_layer_agrees(agrees, op, given, attrs, direction):
    ways = 2 if direction == "bidirectional" else 1
    attrs = {name: x * ways if isinstance(x, list) else x for name, x in attrs.items()}
    inputs, outputs = recurrent_inputs(op, ways)[:given], 3 if op == "LSTM" else 2
    assert agrees(*single(op, inputs, outputs, hidden_size=2, direction=direction, **attrs))


def test_a_recurrent_layer_takes_the_batch_first(agrees):
    """onnxruntime lacks this layout, so its results for the other are turned."""
    inputs, attrs = recurrent_inputs("LSTM", 2), {"hidden_size": 2, "direction": "bidirectional"}
    y, h, c = by_onnxruntime(*single("LSTM", inputs, 3, **attrs))
    for i, shape in ((0, "b t 5"), (5, "b 2 2"), (6, "b 2 2")):
        inputs[i] = inputs[i][0].swapaxes(0, 1), shape
    wanted = [np.moveaxis(y, 2, 0), h.swapaxes(0, 1), c.swapaxes(0, 1)]
    assert agrees(*single("LSTM", inputs, 3, layout=1, **attrs), "jax", wanted)


LOOP = """(int64 count, bool go, float[n] x) => (float[?] last, float[?, ?] rows) {{
    last, rows = Loop({inputs}, x) <body = b (int64 i, bool on, float[?] old)
        => (bool more, float[?] new, float[?] row)
        <int64 two = {{2}}, int64[1] one = {{1}}, int64 seven = {{7}}> {{ {body} }}>
}}"""
ADD = "new = Add(old, x) row = Mul(new, old)"
GROW = "new = Concat<axis = 0>(old, x) row = ReduceSum(new)"
WINDOW = "at = Reshape(i, one) end = Add(at, one) row = Slice(x, at, end) new = Add(old, row)"
LOOPS = {
    "counted": ('count, ""', f"more = Identity(on) {ADD}"),
    "with a condition": ("count, go", f"more = Identity(on) {ADD}"),
    "stopped early": ("count, go", f"more = Less(i, two) {ADD}"),
    "with no count": ('"", go', f"more = Less(i, two) {ADD}"),
    "growing": ('count, ""', f"more = Identity(on) {GROW}"),
    "growing to a size": ('"", go', f"{GROW} size = Size(new) more = Less(size, seven)"),
    "with rows sized in each turn": ("count, go", f"more = Less(i, two) {WINDOW}"),
    "around a branch": (
        "count, go",
        """more = Identity(on) early = Less(i, two) row = Neg(old)
        new = If(early) <then_branch = t () => (float[?] a) { a = Add(old, x) },
                         else_branch = e () => (float[?] c) { c = Mul(old, x) }>""",
    ),
    "around a loop": (
        'count, ""',
        """more = Identity(on) row = Neg(old)
        new = Loop(i, "", old) <body = c (int64 j, bool k, float[?] p) => (bool l, float[?] q) {
            l = Identity(k) q = Add(p, x) }>""",
    ),
}


@pytest.mark.parametrize("kind", LOOPS)
@pytest.mark.parametrize(("count", "go"), [(4, True), (0, True), (-1, False), (2, False)])
def test_a_loop_agrees(run, kind, count, go):
    model = written(LOOP.format(inputs=LOOPS[kind][0], body=LOOPS[kind][1]))
    feeds = {"count": np.array(count), "go": np.array(go), "x": floats(3)}
    (last, rows), (wanted_last, wanted_rows) = run(model, feeds), by_onnxruntime(model, feeds)
    np.testing.assert_allclose(last, wanted_last, rtol=1e-5, strict=True)
    assert len(rows) == len(wanted_rows)
    if len(rows):  # with no turns, onnxruntime does not know a row's sizes
        np.testing.assert_allclose(rows, wanted_rows, rtol=1e-5, strict=True)


def test_a_verdict_on_static_sizes_is_taken_anew_as_they_grow(agrees):
    text = LOOP.format(inputs="count, yes", body=LOOPS["growing to a size"][1])
    text = text.replace("float[n]", "float[2]").replace(" rows) {", " rows) <bool yes = {1}> {")
    assert agrees(written(text), {"count": np.array(9), "go": np.array(True), "x": floats(2)})


def test_rows_that_differ_in_shape_fail_the_run(run):
    body = "more = Identity(on) new = Neg(old) end = Reshape(i, one) row = Slice(x, one, end)"
    model = written(LOOP.format(inputs="count, go", body=body))
    with pytest.raises(gd.InvalidArgumentError, match="has 0 elements"):
        run(model, {"count": np.array(3), "go": np.array(True), "x": floats(3)})


def test_a_loop_counted_by_a_size_is_exact_and_has_a_gradient(load):
    text = LOOP.format(inputs='size, ""', body=LOOPS["counted"][1])
    graph, (last, rows) = load(written(text.replace("last, rows =", "size = Size(x) last, rows =")))
    with graph:
        (slope,) = gd.gradients(gd.sum(last), [graph.output("x")])
    assert rows.shape == (gd.dim("n"), gd.dim("n"))
    assert gd.Session(graph, "numpy").run(slope, {"x": floats(2)}).tolist() == [3, 3]


BRANCH = """(bool[1] which, float[n] x) => (float[?] y) <int64[1] zero = {{0}}> {{
    y = If(which) <then_branch = t () => (a) {{ a = Neg(x) }}, else_branch = e () => (b) {{ {} }}>
}}"""


@pytest.mark.parametrize("which", [True, False])
def test_branches_may_differ_in_size(agrees, which):
    model = written(BRANCH.format("b = Concat<axis = 0>(x, x)"))
    assert agrees(model, {"which": np.array([which]), "x": floats(3)})


def test_branches_that_differ_in_rank_need_a_constant(load):
    with pytest.raises(gd.LoadError, match=r"(?s)ranks differ.*'which': VALUE"):
        load(written(BRANCH.format("b = Unsqueeze(x, zero)")))


def test_a_scan_takes_any_axis_and_direction(agrees):
    model = written("""(float[m] s, float[m, n] x, float[n, m] z) => (last, up, down) {
        last, up, down = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [0, -1],
            scan_output_directions = [0, 1],
            body = b (float[m] old, float[m] p, float[m] q) => (new, u, d) {
                new = Add(old, p) u = Mul(new, q) d = Sub(new, s) }>
    }""")
    assert agrees(model, {"s": floats(2), "x": floats(2, 3), "z": floats(3, 2)})


def test_sequences_agree(agrees):
    model = written("""(float[n, 5] x, int64 at) => (joined, length, chosen, mapped, looped)
        <int64 two = {2}, int64 back = {-1}, int64[2] cuts = {1, 4}> {
        parts = SplitToSequence<axis = 1>(x, two)
        longer = SequenceInsert(parts, x, back)
        shorter = SequenceErase(longer, two)
        joined = ConcatFromSequence<axis = -1>(longer)
        length = SequenceLength(shorter)
        columns = SplitToSequence<axis = -1, keepdims = 0>(x)
        chosen = SequenceAt(columns, at)
        uneven = SplitToSequence<axis = 1>(x, cuts)
        negated = SequenceMap(uneven) <body = m (float[?, ?] p) => (float[?, ?] q) { q = Neg(p) }>
        mapped = ConcatFromSequence<axis = 1>(negated)
        none = SequenceEmpty()
        some = Loop(two, "", none) <body = b (int64 i, bool on, seq(float[?]) old)
            => (bool more, seq(float[?]) new) {
            more = Identity(on) column = SequenceAt(columns, i) new = SequenceInsert(old, column) }>
        looped = ConcatFromSequence<axis = 0, new_axis = 1>(some)
    }""")
    assert agrees(model, {"x": floats(3, 5), "at": np.array(-2)})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[n] x) => (y) { s = SplitToSequence(x) y = SequenceLength(s) }", "the size n"),
        ("(float[999999] x) => (y) { s = SplitToSequence(x) y = SequenceLength(s) }", "at most"),
        ("(float[2] x, int64[p, k] i) => (y) { y = GatherND(x, i) }", "last size"),
        ('(float[1, 1, 1] x) => (y) { y = RNN<activations = ["Gelu"]>(x, x, x) }', "Gelu"),
        ('(float[1, 1, 1] x) => (y) { y = RNN<activations = ["Affine"]>(x, x, x) }', "too few"),
    ],
)
def test_what_cannot_be_converted_is_refused(load, text, reason):
    with pytest.raises(gd.LoadError, match=reason):
        load(written(text))

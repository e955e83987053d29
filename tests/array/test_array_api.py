"""The Python array API standard, 2024.12, and libraries that are written against it."""

import inspect
import operator
import pickle

import array_api_extra as xpx
import array_api_strict as strict
import einops
import einops.array_api
import numpy as np
import pytest
from helpers import assert_same, floats, run

import graphdsl as gd

NOT_IN_THE_STANDARD = {"ArrayAPIStrictFlags", "Device", "__version__"}
NOT_IN_THE_STANDARD |= {f"{verb}_array_api_strict_flags" for verb in ("get", "set", "reset")}
LATER_THAN_2024 = {"broadcast_shapes", "isin"}
NAMES = sorted(set(strict.__all__) - NOT_IN_THE_STANDARD - LATER_THAN_2024)
NAMES += [f"fft.{name}" for name in strict.fft.__all__]


@pytest.mark.parametrize("name", NAMES)
def test_we_take_every_call_that_the_standard_allows(name):
    assert_takes_the_same(*map(operator.attrgetter(name), (strict, gd)))


@pytest.mark.parametrize(
    "name", ["capabilities", "default_device", "default_dtypes", "devices", "dtypes"]
)
def test_the_inspection_object_takes_them_too(name):
    assert_takes_the_same(
        *(getattr(type(xp.__array_namespace_info__()), name) for xp in (strict, gd))
    )


@pytest.mark.parametrize("name", ["__array_namespace__", "__dlpack__", "to_device"])
def test_methods_with_options_take_them_too(name):
    with gd.Eager():
        ours = [gd.Output, type(gd.ones(1))]
    wanted = [*inspect.signature(getattr(strict.ones(1), name)).parameters]
    for kind in ours:
        assert [*inspect.signature(getattr(kind, name)).parameters] == ["self", *wanted]


def assert_takes_the_same(theirs, ours):
    if not inspect.isfunction(theirs):
        assert not isinstance(theirs, float) or repr(ours) == repr(theirs)
        return
    wanted, have = (list(inspect.signature(f).parameters.values()) for f in (theirs, ours))
    assert [(p.name, p.kind) for p in have[: len(wanted)]] == [(p.name, p.kind) for p in wanted]
    for mine, standard in zip(have, wanted, strict=False):
        if isinstance(standard.default, int | float | str | None):
            assert mine.default == standard.default
    assert all(extra.default is not extra.empty for extra in have[len(wanted) :])


def test_outputs_have_the_standards_attributes(graph):
    x = floats(2, 2)
    public = {name for name in dir(strict.ones(1)) if not name.startswith("_")}
    assert public <= set(dir(x)) and x.__array_namespace__() is gd
    assert x.device == gd.__array_namespace_info__().default_device() and x.to_device(x.device) is x


def test_outputs_have_the_standards_operators():
    """Python makes `x += y` of `x = x + y`."""
    theirs = {name for name, f in vars(type(strict.ones(1))).items() if inspect.isfunction(f)}
    special = {name for name in theirs if name.startswith("__")}
    in_place = {name for name in special if name.replace("__i", "__r") in special - {name}}
    assert special - in_place - {"__buffer__", "__release_buffer__"} <= set(dir(gd.Output))


def test_a_graphs_tensor_cannot_be_changed_or_exported(graph):
    x = floats(2)
    with pytest.raises(gd.ValidationError, match="cannot be changed in place"):
        x[0] = 1
    with pytest.raises(BufferError, match="no value until a session runs it"):
        np.from_dlpack(x)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 4), (0, 0, 0)])
def test_an_empty_mask_fits_any_axis(backend, shape):
    mask = np.zeros(shape, bool)
    for found in run(backend, lambda x, fed: [x[fed], x[mask]], X, mask):
        assert_same(found, X[mask])


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x + x[..., :2], {ValueError}),
        (lambda x: gd.sin(x > 0), {TypeError}),
        (lambda x: gd.sum(x, axis=3), {IndexError, ValueError}),
        (lambda x: x[2], {IndexError, ValueError}),
        (lambda x: x[gd.argmax(x) + 2], {IndexError, ValueError}),
        (lambda x: x[x[0] > 0], {IndexError, ValueError}),
        (lambda x: gd.scatter_add(x, [2], x[:1]), {IndexError, ValueError}),
    ],
)
def test_errors_are_pythons_own_too_while_building_and_in_a_run(backend, function, kinds):
    with pytest.raises((gd.ValidationError, gd.InvalidArgumentError)) as caught:
        run(backend, function, X)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, str(caught.value))
    assert {k for k in (IndexError, TypeError, ValueError) if isinstance(copy, k)} == kinds


def test_deferred_faults_keep_their_kinds():
    with gd.Graph(defer_errors=True) as graph:
        gd.sin(floats(2) > 0), floats(2) + floats(3)
    with pytest.raises(gd.ValidationError, match="2 faults") as caught:
        gd.validate(graph)
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, ValueError)


def test_a_device_leads_back_to_its_graph():
    with gd.Graph() as graph, graph.scope.with_device(1):
        x = floats(2)
    zeros = gd.zeros(2, device=x.device)
    assert (zeros.op.env, zeros.op.device, zeros.device) == (graph, 1, x.device)


DTYPES = list(gd.__array_namespace_info__().dtypes())


@pytest.mark.parametrize("a", DTYPES)
def test_facts_of_dtypes_are_the_standards(a):
    ours, theirs = getattr(gd, a), getattr(strict, a)
    for kind in (
        "bool",
        "signed integer",
        "unsigned integer",
        "integral",
        "real floating",
        "complex floating",
        "numeric",
    ):
        assert gd.isdtype(ours, kind) == strict.isdtype(theirs, kind)
    if a != "bool":
        info = "finfo" if gd.isdtype(ours, ("real floating", "complex floating")) else "iinfo"
        mine, standard = getattr(gd, info)(ours), getattr(strict, info)(theirs)
        assert (mine.bits, mine.min, mine.max) == (standard.bits, standard.min, standard.max)
    for b in DTYPES:
        assert gd.can_cast(ours, b) == strict.can_cast(theirs, getattr(strict, b))
        try:
            common = strict.result_type(theirs, getattr(strict, b))
        except TypeError:
            with pytest.raises(gd.ValidationError, match="no common dtype"):
                gd.result_type(ours, b)
        else:
            assert getattr(strict, gd.result_type(ours, b).name) == common


X = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)


def test_einops_builds_graphs_on_symbolic_sizes(backend):
    def function(library, x):
        return [
            library.rearrange(x, "b h (w two) -> (b two) w h", two=2),
            library.reduce(x, "b (h two) w -> b h", "max", two=2),
            library.repeat(x, "b h w -> b (h three) w", three=3),
            library.pack([x, x[..., 0]], "b h *")[0],
        ]

    results = run(backend, lambda x: function(einops.array_api, x), X)
    for actual, expected in zip(results, function(einops, X), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: xpx.cov(x[0]),
        lambda x: xpx.kron(x[0], x[1]),
        lambda x: xpx.sinc(x),
        lambda x: xpx.atleast_nd(x, ndim=5),
        lambda x: xpx.deg2rad(x),
        lambda x: xpx.nan_to_num(x / (x - x[0])),
        lambda x: xpx.one_hot(x.__array_namespace__().argmax(x, axis=1), 4),
        lambda x: xpx.nansum(x / (x - x[0]) * 0, axis=0),
        lambda x: xpx.partition(x, 2)[..., 2],
    ],
)
def test_array_api_extra_builds_graphs(graph, function):
    x = floats(*X.shape)
    with np.errstate(all="ignore"):
        expected = function(X)
    np.testing.assert_allclose(
        gd.Session(graph).run(function(x), {x: X}), expected, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: xpx.at(x)[0, ..., 1:].add(2, copy=True),
        lambda x: xpx.isclose(x, x[::-1, ...], atol=0.5),
        lambda x: xpx.pad(x, 1),
        lambda x: xpx.create_diagonal(x[0, ...]),
        lambda x: xpx.apply_where(x > 0, x, lambda x: 1 / x, fill_value=0.0),
    ],
)
def test_its_helpers_that_assign_work_in_eager_mode(function):
    with gd.Eager():
        x = gd.asarray(X)
        assert_same(function(x).as_tensor(), function(X))
    assert_same(x.as_tensor(), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda i: gd.nn.dropout(i, 0.5),
        lambda i: gd.nn.BatchNormLayer(2)(i[None], training=True),
        lambda i: gd.variable([1.0, 2.0]).assign(i),
        lambda i: gd.variable([1.0, 2.0]).assign_add(i),
        lambda i: gd.optimizers.global_norm([i]),
        lambda i: gd.optimizers.Adam(beta1="a"),
        lambda i: gd.gradients(i, [i]),
    ],
)
def test_a_wrong_dtype_is_a_type_error_outside_the_standard_too(graph, call):
    with pytest.raises(TypeError) as caught:
        call(gd.placeholder(gd.int32, [2]))
    assert isinstance(caught.value, gd.ValidationError)


def test_bad_feeds_and_rows_are_pythons_own_errors_too(graph, backend):
    i, session = gd.placeholder(gd.int32, [1]), gd.Session(graph, backend)
    added = gd.variable([1.0, 2.0]).scatter_add(i, [1.0])
    for value, kind in [([2], IndexError), ([0, 0], ValueError), (["a"], TypeError)]:
        with pytest.raises(kind) as caught:
            session.run(added, {i: value})
        assert isinstance(caught.value, gd.InvalidArgumentError)

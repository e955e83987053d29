"""The Python array API standard, 2024.12, and libraries that are written against it."""

import inspect

import array_api_extra as xpx
import array_api_strict as strict
import einops
import einops.array_api
import numpy as np
import pytest
from helpers import floats, run

import graphdsl as gd

NOT_IN_THE_MAIN_NAMESPACE = {"ArrayAPIStrictFlags", "Device", "__version__", "fft", "linalg"}
NOT_IN_THE_MAIN_NAMESPACE |= {f"{verb}_array_api_strict_flags" for verb in ("get", "set", "reset")}
LATER_THAN_2024 = {"broadcast_shapes", "isin"}
NAMES = sorted(set(strict.__all__) - NOT_IN_THE_MAIN_NAMESPACE - LATER_THAN_2024)


@pytest.mark.parametrize("name", NAMES)
def test_we_take_every_call_that_the_standard_allows(name):
    theirs, ours = getattr(strict, name), getattr(gd, name)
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

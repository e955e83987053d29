"""The standard's functions against array-api-strict, but for the elementwise ones and linalg."""

import functools
import inspect
import operator
import warnings
import zlib

import array_api_strict as strict
import numpy as np
import pytest
from helpers import assert_same, run
from hypothesis import settings
from standard_calls import FUNCTIONS, MEMBERS, Draw

import graphdsl as gd

NAMED_ERRORS = (IndexError, OverflowError, TypeError, ValueError)
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
"""Each of array-api-strict's default dtypes, and ours."""
GIVE_INDICES = {"argmax", "argmin", "argsort", "count_nonzero", "nonzero", "searchsorted"}
HAVE_DEFAULTS = {
    "arange", "asarray", "empty", "eye", "full", "linspace", "ones", "zeros", "fft.fftfreq",
    "fft.rfftfreq", "sum", "prod", "cumulative_sum", "cumulative_prod",
}  # fmt: skip
ROUND = {"linspace", "mean", "std", "var", *(name for name in FUNCTIONS if "fft." in name)}
ROUND |= {"prod", "cumulative_prod"}
ANY_ZERO = {"max", "min", "sort", "sum", "cumulative_sum", *ROUND}
"""The standard leaves open the sign of a zero from these."""
NEED_NO_RUN = {"can_cast", "finfo", "iinfo", "isdtype", "result_type", "from_dlpack"}


def converted(value, xp, array):
    """Arguments with `array` of each NumPy array, and the dtypes of the library `xp`."""
    if isinstance(value, dict):
        return {name: converted(each, xp, array) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(converted(each, xp, array) for each in value)
    if isinstance(value, np.dtype):
        return getattr(xp, value.name)
    return array(value) if isinstance(value, np.ndarray) else value


def plain(value):
    """A result of either library, in NumPy's and Python's terms."""
    if isinstance(value, dict):
        return sorted((name, plain(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, gd.Output):
        return value.as_tensor()
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    if hasattr(value, "max") and hasattr(value, "bits"):
        fields = ["bits", "min", "max", "dtype", "eps", "smallest_normal"]
        return [plain(getattr(value, field, None)) for field in fields]
    is_dtype = isinstance(value, type(gd.int8) | type(strict.int8))
    return repr(value).rpartition(".")[2] if is_dtype else repr(value)


def applied(name, xp, call, array):
    """The result of a call in the library `xp`."""
    function = MEMBERS[name][0] if name in MEMBERS else operator.attrgetter(name)(xp)
    args, kwargs = converted(call, xp, array)
    return function(*args, **kwargs)


@functools.cache
def cases(name, count):
    """Calls, each with what array-api-strict returns or raises."""
    draw, found = MEMBERS[name][1] if name in MEMBERS else FUNCTIONS[name], []
    for number in range(count):
        call = draw(g := Draw([zlib.crc32(name.encode()), number]))
        with warnings.catch_warnings(), strict.ArrayAPIStrictFlags(api_version="2024.12"):
            warnings.simplefilter("ignore")
            try:
                theirs = applied(name, strict, call, functools.partial(strict.asarray, copy=True))
                if not g.has_slipped:  # or else the standard leaves the result open
                    found.append((call, plain(theirs)))
            except NAMED_ERRORS as error:
                found.append((call, error))
    assert sum(not isinstance(theirs, Exception) for _, theirs in found) >= count / 8
    return found


def wanted_dtype(name, call, position, theirs):
    args, kwargs = call
    is_index = name in GIVE_INDICES or (name.startswith("unique") and position)
    given = args[0].dtype if args and isinstance(args[0], np.ndarray) else None
    has_none = given is None or (name != "asarray" and given.kind in "iu" and given.itemsize < 8)
    is_default = name in HAVE_DEFAULTS and kwargs.get("dtype") is None and has_none
    return NARROWED.get(theirs.name, theirs) if is_index or is_default else theirs


def with_one_nan(results, at):
    """The results of a `unique_` function, with -1 for each inverse index that leads to a NaN."""
    changed = list(results)
    changed[at] = np.where(np.isnan(results[0][results[at]]), -1, results[at])
    return changed


def assert_agrees(name, call, ours, theirs, position=0):
    where = f"{name} of {call}"
    if isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), where
        if name in ("unique_all", "unique_inverse"):  # a NaN may point to any NaN
            at = -2 if name == "unique_all" else -1
            ours, theirs = (with_one_nan(each, at) for each in (ours, theirs))
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_agrees(name, call, *pair, i)
        return
    if not isinstance(theirs, np.ndarray):
        assert ours == theirs, where
        return
    with np.errstate(all="ignore"):
        expected = theirs.astype(wanted_dtype(name, call, position, theirs.dtype))
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape), where
    if name.startswith("empty"):
        return
    if name == "unique_values":  # in any order
        ours, expected = np.sort(ours), np.sort(expected)
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(ours, expected, where)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = 8 * np.finfo(expected.dtype).eps * scale * (name in ROUND)
    for mine, standard in [(ours.real, expected.real), (ours.imag, expected.imag)]:
        np.testing.assert_allclose(mine, standard, rtol=0, atol=tolerance, err_msg=where)
        if name not in ANY_ZERO and not name.startswith("unique"):
            assert (np.signbit(mine) == np.signbit(standard))[standard == 0].all(), where


def assert_same_kind(name, call, ours, theirs):
    """graphdsl may accept more than the standard does, but its errors are of the same kinds."""
    assert isinstance(theirs, Exception), f"{name} of {call} raised {ours}"
    kinds = tuple(kind for kind in NAMED_ERRORS if isinstance(theirs, kind))
    assert isinstance(ours, kinds), f"{name} of {call} raised {ours!r}, not {theirs!r}"


@pytest.mark.parametrize("share", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*FUNCTIONS, *MEMBERS])
def test_in_eager_mode(name, share):
    for call, theirs in cases(name, share * settings().max_examples):
        try:
            with gd.Eager():
                ours = plain(applied(name, gd, call, gd.asarray))
        except (gd.ValidationError, gd.InvalidArgumentError) as error:
            assert_same_kind(name, call, error, theirs)
        else:
            if not isinstance(theirs, Exception):
                assert_agrees(name, call, ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*sorted(FUNCTIONS.keys() - NEED_NO_RUN), "x[key]"])
def test_compiled(name):
    drawn = cases(name, settings().max_examples)
    valid = [case for case in drawn if not isinstance(case[1], Exception)]
    feeds = {}

    def fed(value):
        x = gd.placeholder(value.dtype, value.shape)
        feeds[x] = value
        return x

    with gd.Graph() as graph:
        fetches = [applied(name, gd, call, fed) for call, _ in valid]
    for ours, (call, theirs) in zip(gd.Session(graph).run(fetches, feeds), valid, strict=True):
        arrays = list(map(np.asarray, ours)) if isinstance(ours, list | tuple) else np.asarray(ours)
        assert_agrees(name, call, arrays, theirs)


def test_every_such_function_has_calls():
    elsewhere = ("_elementwise_functions", "_linear_algebra_functions", "_flags", "_info")
    functions = {
        name
        for name in strict.__all__
        if inspect.isfunction(f := getattr(strict, name)) and not f.__module__.endswith(elsewhere)
    }
    functions |= {f"fft.{name}" for name in strict.fft.__all__}
    assert functions - {"broadcast_shapes", "isin"} == FUNCTIONS.keys()  # those two came in 2025


def test_the_mean_of_complex_numbers_keeps_their_parts_apart(backend):
    """As the standard says. NumPy, and so array-api-strict, gives NaN for both."""
    x = np.array([[1 + 2j, complex(np.nan, 4)], [1 + 2j, complex(3, -np.inf)]])
    found = run(backend, lambda x: gd.mean(x, axis=1), x)
    assert_same(found.real, [np.nan, 2])
    assert_same(found.imag, [3, -np.inf])


def test_inspection():
    ours, theirs = gd.__array_namespace_info__(), strict.__array_namespace_info__()
    most = ours.capabilities()["max dimensions"]
    assert ours.capabilities() == theirs.capabilities() | {"max dimensions": most}
    with gd.Eager(), pytest.raises(ValueError, match=f"at most {most} axes, not {most + 1}"):
        gd.ones([1] * most)[None]
    defaults = {kind: NARROWED[plain(dtype)] for kind, dtype in theirs.default_dtypes().items()}
    assert ours.default_dtypes() == defaults
    assert ours.default_device() in ours.devices()

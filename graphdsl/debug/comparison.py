"""Finds the first op whose result differs between two runs."""

import functools
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from graphdsl._util import trees
from graphdsl.debug.noise import Noise
from graphdsl.debug.recordings import Record, fetched, recorded
from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.check.diagnostics import typed_call
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import fetch_of
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.feeds import keys_of
from graphdsl.runtime.session import Session
from graphdsl.variables import ReadVariable

Other: TypeAlias = Session | Mapping[str, Any]

_FLOATS = {  # the default rtol, the relative size of the last bit, and the least normal number
    "float64": (1e-9, 2.0**-52, 2.0**-1022),
    "float32": (1e-4, 2.0**-23, 2.0**-126),
    "float16": (1e-2, 2.0**-10, 2.0**-14),
    "bfloat16": (5e-2, 2.0**-7, 2.0**-126),
}
_NOISE_TRIALS, _NOISE_MARGIN = 2, 8


@attrs.frozen(eq=False, repr=False)
class Difference:
    """A tensor that two runs disagree on. It prints as an error does, with the op's source line."""

    tensor: Output
    a: Array
    b: Array
    differs: Array | None
    """Which elements are outside the tolerance, or None if the shapes differ."""
    call: int = 0
    """For an op in a region, how many calls came before."""
    note: str = ""

    @property
    def op(self) -> Operation:
        return self.tensor.op

    @property
    def reason(self) -> str:
        """By how much the two differ."""
        if self.differs is None:
            return f"its shape is {list(self.a.shape)} against {list(self.b.shape)}"
        places, by = np.flatnonzero(self.differs), ""
        at = places[0]
        if not (self.a.dtype.hasobject or self.b.dtype.hasobject):
            a, b = (x.ravel()[places] for x in (self.a, self.b))
            wide = np.float64 if _rules(a, b) else object  # which holds any integer
            with np.errstate(all="ignore"):
                gaps = np.abs(a.astype(wide) - b.astype(wide)).astype(np.float64)
            at, by = places[gaps.argmax()], f", by up to {gaps.max():.3g}"
        index = list(map(int, np.unravel_index(at, self.a.shape)))
        example = f"at {index} it has {self.a.flat[at]!s:.60} against {self.b.flat[at]!s:.60}"
        return f"{len(places):,} of {self.a.size:,} elements differ{by}: {example}"

    def __repr__(self) -> str:
        op = self.op
        turn = f"in call {self.call + 1} of its region, " * bool(op.env.depth)
        notes = [typed_call(op, op.signature), *filter(None, [self.note])]
        return str(op.location.diagnostic(label(self.tensor), turn + self.reason, notes))


def compare(
    a: Session,
    b: Other,
    fetches: Any,
    feeds: Mapping[Any, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    timeout: float | None = None,
) -> Difference | None:
    """What `first_difference` finds, with the `.op`, its values `.a` and `.b`, and the `.reason`.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     y = gd.sum(gd.square(x))
    >>> gd.debug.compare(gd.Session(graph, "numpy"), {"Square": [1, 5]}, y, {x: [1, 2]}).reason
    '1 of 2 elements differ, by up to 1: at [1] it has 4.0 against 5'
    """
    _check(a, b, rtol, atol)
    ends = [fetch_of(a.graph, each).name for each in trees.flatten(fetches)]
    keys = (key if isinstance(key, str) else fetch_of(a.graph, key).name for key in keys_of(feeds))
    given = dict(zip(keys, feeds.values() if feeds else (), strict=True))
    ours = recorded(a, ends, given, timeout)
    if isinstance(b, Session):
        theirs = _by_name(recorded(b, ends, given, timeout))
    else:
        theirs = _named_in(b, ours)
    if (found := _first(ours, theirs, rtol, atol)) or not isinstance(b, Session):
        return found and _in_graph_of(a, found)
    # XLA fuses less in a program that shows every tensor, so the real ones get the last word.
    ends_of_a, ends_of_b = (fetched(each, ends, given, timeout) for each in (a, b))
    real = {x.name: value for x, value in ends_of_a}
    ours = [Record(x, real.get(x.name, value)) for x, value in ours]
    found = _first(ours, _by_name(ends_of_b), rtol, atol)
    note = "it differs only when the tensors before it are not looked at, as fast_math can cause"
    return found and _in_graph_of(a, attrs.evolve(found, note=note))


def first_difference(
    a: Session,
    b: Other,
    fetches: Any,
    feeds: Mapping[Any, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    timeout: float | None = None,
) -> Operation | None:
    """The first op of the session `a` whose result is not that of the same name in `b`, or None.

    `b` is a session, or maps names of tensors to another runtime's arrays. Each session makes a dry
    run of `fetches` on `feeds`, which go by their names. Constants, variables and feeds are passed
    over. Floats may differ by `atol + rtol * abs(b)`, whose defaults let two right backends agree.
    `compare` also says by how much the results differ.

    >>> def session(scale):
    ...     with gd.Graph() as graph:
    ...         gd.sum(gd.exp(gd.placeholder(gd.float32, ["n"], name="x")) * scale)
    ...     return gd.Session(graph, "numpy")
    >>> gd.debug.first_difference(session(2.0), session(2.1), "Sum", {"x": [1, 2]})
    <Multiply 'Multiply'>
    """
    found = compare(a, b, fetches, feeds, rtol, atol, timeout=timeout)
    return None if found is None else found.op


def _check(a: object, b: object, *tolerances: object) -> None:
    if not isinstance(a, Session) or not isinstance(b, Session | Mapping):
        kinds = f"{type(a).__name__} and {type(b).__name__}"
        reason = f"a Session is compared with another, or with a dict of arrays, not {kinds}"
        raise InvalidArgumentError(here(reason))
    for each in tolerances:
        if each is not None and not (isinstance(each, numbers.Real) and float(each) >= 0):
            raise InvalidArgumentError(here(f"a tolerance is a number from 0 up, not {each!r}"))


def _computes(operation: Operation) -> bool:
    return not operation.is_a(Const, Source, ReadVariable)


def _by_name(records: Sequence[Record]) -> dict[str, list[Array]]:
    found = defaultdict(list)
    for x, value in records:
        found[x.name].append(value)
    return found


def _named_in(arrays: Mapping[str, Any], ours: Sequence[Record]) -> dict[str, list[Array]]:
    """The arrays for our tensors. An alias comes first, as wherever a tensor is named."""
    found, keys = {}, set(arrays)
    for x in (x for x, _ in ours if _computes(x.op) and not x.op.env.depth):
        aliases = x.op.env.aliases
        names = [*aliases.of(x), *(n for n in (x.name, label(x)) if n not in aliases.tensors)]
        for name in [each for each in names if each in keys][:1]:
            array = np.asarray(arrays[name])
            is_text = array.dtype.kind in "SU"
            encoded = np.char.encode(array) if array.dtype.kind == "U" else array
            found[x.name] = [encoded.astype(object) if is_text else array]
    if not found:
        reason = f"none of the {len(keys):,} arrays is named after a tensor that the run computes"
        raise InvalidArgumentError(here(reason, hint=f"they start with {list(arrays)[:3]}"))
    return found


def _in_graph_of(session: Session, found: Difference) -> Difference:
    """A session with passes runs a copy, whose ops have the names of those that they replace."""
    op, graph = found.op, session.graph
    outputs = graph.operation(op.name).outputs if op.name in graph else ()
    if op.env.root is graph or found.tensor.index >= len(outputs):
        return found
    return attrs.evolve(found, tensor=outputs[found.tensor.index])


def _first(
    ours: Sequence[Record],
    theirs: Mapping[str, list[Array]],
    rtol: float | None,
    atol: float | None,
) -> Difference | None:
    pairs = list(_paired(ours, theirs))
    steps = {x: rules[1] for x, value in ours if (rules := _rules(value))}
    steps |= {ours[i].tensor: r[1] for i, _, b in pairs if (r := _rules(ours[i].value, b))}
    trials = [Noise(ours, steps, seed) for seed in range(_NOISE_TRIALS)]

    def noise_at(position: int) -> Array:
        return np.max([each.at(position) for each in trials], axis=0)  # type: ignore[no-any-return]

    for position, call, b in pairs:
        x, a = ours[position]
        if a.shape != b.shape:
            return Difference(x, a, b, None, call)
        with np.errstate(all="ignore"):
            differs = _outside(a, b, rtol, atol, functools.partial(noise_at, position))
        if differs.any():
            return Difference(x, a, b, differs, call)
    return None


def _paired(
    ours: Sequence[Record], theirs: Mapping[str, list[Array]]
) -> Iterator[tuple[int, int, Array]]:
    """The position of each record that has a counterpart, the number of its call, and that."""
    calls: Counter[str] = Counter()
    for position, (x, _) in enumerate(ours):
        call, others = calls[x.name], theirs.get(x.name, [])
        calls[x.name] += 1
        if _computes(x.op) and call < len(others):
            yield position, call, others[call]


def _rules(*arrays: Array) -> tuple[float, float, float] | None:
    """The row of `_FLOATS` for the coarsest float among some arrays."""
    return max((_FLOATS[x.dtype.name] for x in arrays if x.dtype.name in _FLOATS), default=None)


def _outside(
    a: Array, b: Array, rtol: float | None, atol: float | None, noise: Callable[[], Array]
) -> Array:
    """Which elements are outside the tolerance. NaNs are equal, and only floats have any."""
    rules = _rules(a, b)
    if rules is None or a.dtype.hasobject or b.dtype.hasobject:
        return np.asarray(a != b)
    a, b = a.astype(np.float64), b.astype(np.float64)
    rtol = rules[0] if rtol is None else rtol
    if atol is not None:
        return np.asarray(~np.isclose(a, b, rtol, atol, equal_nan=True))
    allowed = rules[2] + rtol * _typical(b)
    if np.allclose(a, b, rtol, allowed, equal_nan=True):
        return np.zeros(a.shape, bool)
    moved = noise()
    wider = allowed + _NOISE_MARGIN * (moved + _typical(moved))
    return np.asarray(~np.isclose(a, b, rtol, wider, equal_nan=True))


def _typical(x: Array) -> float:
    """The median size of the finite elements that are not zero, which no outlier moves."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0

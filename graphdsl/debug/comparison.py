"""Finds the first op whose result differs between two runs."""

import functools
import numbers
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import attrs
import numpy as np

from graphdsl._util import trees
from graphdsl.debug.noise import Noise, widest
from graphdsl.debug.recordings import Record, fetched, recorded
from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import Deadline
from graphdsl.ir.check.diagnostics import typed_call
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import fetch_of
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Const, ImplicitInput, Source
from graphdsl.ir.traversal import nested
from graphdsl.ir.types.dtypes import Array
from graphdsl.runtime.feeds import keys_of
from graphdsl.runtime.session import Session
from graphdsl.variables import ReadVariable

Other: TypeAlias = Session | Mapping[Any, Any]

_FLOATS = {  # the default rtol, the relative size of the last bit, and the least normal number
    "float64": (1e-9, 2.0**-52, 2.0**-1022),
    "float32": (1e-4, 2.0**-23, 2.0**-126),
    "float16": (1e-2, 2.0**-10, 2.0**-14),
    "bfloat16": (5e-2, 2.0**-7, 2.0**-126),
}
_FLOATS |= {"complex64": _FLOATS["float32"], "complex128": _FLOATS["float64"]}
_NOISE_MARGIN = 8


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
        if not {self.a.dtype.kind, self.b.dtype.kind} & set("Ob"):
            a, b = (x.ravel()[places] for x in (self.a, self.b))
            a, b = (widest(x) if _rules(a, b) else x.astype(object) for x in (a, b))
            with np.errstate(all="ignore"):
                gaps = np.abs(a - b).astype(np.float64)
            at, most = places[gaps.argmax()], gaps.max()
            by = "" if np.isnan(most) else f", by up to {most:.3g}"
        values = f"{self.a.flat[at]!s:.60} against {self.b.flat[at]!s:.60}"
        if not self.a.ndim:
            return f"it is {values}"
        index = list(map(int, np.unravel_index(at, self.a.shape)))
        return f"{len(places):,} of {self.a.size:,} elements differ{by}: at {index} it has {values}"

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
    deadline = Deadline(lambda: False, timeout)
    ours = recorded(a, ends, given, timeout)
    if not isinstance(b, Session):
        # A constant has no record, and is compared only if it is fetched.
        constants = (fetch_of(a.graph, name) for name in ends)
        ours += [Record(x, x.op.attrs["value"]) for x in constants if _is_constant(x)]
        found = _first(ours, _named_in(b, ours, ends), ends, rtol, atol, deadline)
        return found and _in_graph_of(a, found)
    theirs = _by_name(recorded(b, ends, given, _left(deadline)))
    if found := _first(ours, theirs, (), rtol, atol, deadline):
        return _in_graph_of(a, attrs.evolve(found, note=_unlike(found.op, b)))
    # XLA fuses less in a program that shows every tensor, so the real ones get the last word.
    ends_of_a, ends_of_b = (fetched(each, ends, given, _left(deadline)) for each in (a, b))
    real = {x.name: value for x, value in ends_of_a}
    ours = [Record(x, real.get(x.name, value)) for x, value in ours]
    seen = {x.name for x, _ in ours}
    ours += [each for each in ends_of_a if each.tensor.name not in seen]
    found = _first(ours, _by_name(ends_of_b), real, rtol, atol, deadline)
    if found and _computes(found.op) and found.tensor.name in theirs:
        note = (
            "it differs only when the tensors before it are not looked at, as fast_math can cause"
        )
        found = attrs.evolve(found, note=note)
    return found and _in_graph_of(a, found)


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
    over, unless they are fetched.
    Floats may differ by `atol + rtol * abs(b)`, whose defaults let two right backends agree.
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
    return not operation.is_a(Const, ImplicitInput, Source, ReadVariable)


def _by_name(records: Sequence[Record]) -> dict[str, list[Array]]:
    found = defaultdict(list)
    for x, value in records:
        found[x.name].append(value)
    return found


def _is_constant(x: Output | Operation) -> TypeGuard[Output]:
    return isinstance(x, Output) and x.op.is_a(Const)


def _left(deadline: Deadline) -> float | None:
    deadline.check()
    if deadline.timeout is None:
        return None
    return max(deadline.started + deadline.timeout - time.monotonic(), 0)


def _unlike(operation: Operation, b: Session) -> str:
    """A note if the op of this name in `b` is another one, as when automatic names have shifted."""
    other = next((op for op in nested(b.graph.operations) if op.name == operation.name), operation)
    outlines = [(op.type, [x.name for x in op.inputs]) for op in (operation, other)]
    if outlines[0] == outlines[1]:
        return ""
    return f"the other graph's {typed_call(other, other.signature)}"


def _named_in(
    arrays: Mapping[Any, Any], ours: Sequence[Record], ends: Container[str]
) -> dict[str, list[Array]]:
    """The arrays for our tensors. An alias comes first, as wherever a tensor is named."""
    keys = {key.name if isinstance(key, Output) else key: key for key in arrays}
    found, unused = {}, dict(keys)
    for x in (x for x, _ in ours if not x.op.env.depth):
        aliases = x.op.env.aliases
        names = [*aliases.of(x), *(n for n in (x.name, label(x)) if n not in aliases.tensors)]
        names = [name for name in names if unused.pop(name, None) is not None]
        if names and (_computes(x.op) or x.name in ends):
            found[x.name] = [_as_array(names[0], arrays[keys[names[0]]])]
    listed = ", ".join(map(repr, list(unused)[:3])) + ", ..." * (len(unused) > 3)
    if not found:
        reason = "no array is named after a tensor that the run computes outside a region"
        raise InvalidArgumentError(here(reason, hint=listed and f"their names are {listed}"))
    if unused:
        reason = f"the run computes no tensor for {len(unused):,} of the arrays: {listed}"
        warnings.warn(reason, stacklevel=3)
    return found


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgumentError(here(f"the value for {name!r} is not an array")) from None
    encoded = np.char.encode(array) if array.dtype.kind == "U" else array
    return encoded.astype(object) if array.dtype.kind in "SU" else array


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
    ends: Container[str],
    rtol: float | None,
    atol: float | None,
    deadline: Deadline,
) -> Difference | None:
    """The first difference among the computed tensors, and any others that are in `ends`."""
    pairs = list(_paired(ours, theirs, ends))
    steps = {x: rules[1] for x, value in ours if (rules := _rules(value))}
    steps |= {ours[i].tensor: r[1] for i, _, b in pairs if (r := _rules(ours[i].value, b))}
    noise = Noise(ours, {position: b for position, _, b in pairs}, steps, deadline.check)
    for position, call, b in pairs:
        deadline.check()
        x, a = ours[position]
        if a.shape != b.shape:
            return Difference(x, a, b, None, call)
        with np.errstate(all="ignore"):
            differs = _outside(a, b, rtol, atol, functools.partial(noise.at, position))
        if differs.any():
            return Difference(x, a, b, differs, call)
    return None


def _paired(
    ours: Sequence[Record], theirs: Mapping[str, list[Array]], ends: Container[str]
) -> Iterator[tuple[int, int, Array]]:
    """The position of each record that has a counterpart, the number of its call, and that."""
    calls: Counter[str] = Counter()
    for position, (x, _) in enumerate(ours):
        call, others = calls[x.name], theirs.get(x.name, [])
        calls[x.name] += 1
        if (_computes(x.op) or x.name in ends) and call < len(others):
            yield position, call, others[call]


def _rules(*arrays: Array) -> tuple[float, float, float] | None:
    """The row of `_FLOATS` for the coarsest float among some arrays."""
    return max((_FLOATS[x.dtype.name] for x in arrays if x.dtype.name in _FLOATS), default=None)


def _outside(
    a: Array, b: Array, rtol: float | None, atol: float | None, noise: Callable[[], Array]
) -> Array:
    """Which elements are outside the tolerance. NaNs are equal, and only floats have any."""
    rules = _rules(a, b)
    if rules is None or not _rules(a) or b.dtype.hasobject:
        return np.asarray(a != b)
    a, b, relative = widest(a), widest(b), rules[0] if rtol is None else rtol
    allowed = rules[2] + relative * _typical(b) if atol is None else atol
    differs = np.asarray(~np.isclose(a, b, relative, allowed, equal_nan=True))
    if rtol is not None or atol is not None or not differs.any():
        return differs
    moved = noise()
    wider = allowed + _NOISE_MARGIN * (moved + _typical(moved))
    return np.asarray(~np.isclose(a, b, relative, wider, equal_nan=True))


def _typical(x: Array) -> float:
    """The median size of the finite elements that are not zero, which no outlier moves."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0

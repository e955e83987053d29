"""`watch`, which adds debug ops to a session's runs by the names of tensors."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs

from graphdsl.debug.probes import AddProbes, probes
from graphdsl.debug.taps import DebugIdentity, DebugNanCount, DebugNumericSummary, DebugOp
from graphdsl.errors import InvalidArgumentError, NotFoundError
from graphdsl.host.op import outlives_run
from graphdsl.ir.check.inference import infer
from graphdsl.ir.locations import here
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Spec, spec_of
from graphdsl.ir.regions import Region
from graphdsl.ir.scope import foreign
from graphdsl.ir.traversal import nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.session import Session, with_pass

_DEBUG_OPS: dict[str, type[DebugOp]] = {
    each.OP_NAME: each for each in (DebugIdentity, DebugNanCount, DebugNumericSummary)
}
_CALL = re.compile(r"\s*(\w+)\s*(?:\((.*)\))?\s*")
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_NOT_OPTIONS = ("device_name", "tensor_name", "debug_urls")


@attrs.frozen
class _ByName:
    """A watch that applies `debug_ops` to each tensor whose name matches one of `patterns`."""

    patterns: tuple[str, ...]
    debug_ops: tuple[tuple[type[DebugOp], tuple[tuple[str, Any], ...]], ...]

    @functools.cached_property
    def _expression(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.patterns)))

    def matches(self, x: Output) -> bool:
        return any(map(self._expression.match, (x.op.name, x.name)))

    def __call__(self, x: Output) -> Iterable[Spec]:
        if not self.matches(x):
            return ()
        return (spec_of(op, dict(attrs, tensor_name=x.name)) for op, attrs in self.debug_ops)


def watch(
    session: Session,
    patterns: str | Output | Operation | Sequence[str | Output | Operation],
    urls: str | Sequence[str],
    debug_ops: str | Sequence[str] = ("DebugIdentity",),
    gated: bool = False,
) -> AbstractContextManager[None]:
    """A context manager in which the session's runs publish the tensors that match `patterns`.

    A pattern is a tensor, an operation, or a name with `*`, `?` and `[...]`, where `*` also matches
    `/`. One that matches nothing raises NotFoundError. Each of `urls` is `file://FOLDER` or
    `grpc://HOST:PORT`. The graph is not changed.

    `debug_ops` says what is published: "DebugIdentity" for the value, "DebugNanCount" or
    "DebugNumericSummary". A debug op may have options, as in
    `"DebugNumericSummary(mute_if_healthy=true;upper_bound=1e4)"`. With `gated`, a tensor goes to a
    gRPC server only while the server asks for it.

    >>> with gd.Graph() as graph:
    ...     x = gd.placeholder(gd.float32, ["n"])
    ...     total = gd.sum(gd.square(x))
    >>> session = gd.Session(graph, "numpy")
    >>> with gd.debug.watch(session, "Squ*", "file://dump"):
    ...     session.run(total, {x: [1, 2]})
    array(5., dtype=float32)
    >>> [(each.name, each.value) for each in gd.debug.read_dump("dump")]
    [('Square:0', array([1., 4.], dtype=float32))]
    """
    if not isinstance(session, Session):
        raise InvalidArgumentError(here(f"watch() takes a Session first, not {session!r}"))
    common = {"debug_urls": tuple(_listed(urls, "URL", str)), "gated_grpc": bool(gated)}
    chosen = tuple(_debug_op(text, common) for text in _listed(debug_ops, "debug op", str))
    names = tuple(
        _pattern(each, session) for each in _listed(patterns, "pattern", str, Output, Operation, Op)
    )
    tensors = _watchable(session.graph.operations)
    by_name = {name: x for x in tensors for name in (x.op.name, x.name)}
    for name in names:
        own = _ByName((name,), chosen)
        _check_matches(own, [by_name[name]] if name in by_name else tensors, session)
    return with_pass(session, AddProbes(_ByName(names, chosen)))


def _watchable(operations: Sequence[Operation]) -> list[Output]:
    """Every tensor of the operations and their regions, except those in a dataset's function."""
    found, seen = list(operations), set[Region]()
    for operation in found:
        for region in () if outlives_run(operation) else operation.spec.regions:
            found += () if region in seen else region.operations
            seen.add(region)
    return [x for operation in found for x in operation.outputs]


def _listed(given: Any, what: str, *kinds: type) -> Sequence[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    if not items or not all(isinstance(item, kinds) for item in items):
        raise InvalidArgumentError(here(f"a watch needs a {what} or a list of them, not {given!r}"))
    return items


def _pattern(item: str | Output | Operation | Op, session: Session) -> str:
    if isinstance(item, str):
        return item
    operation = item if isinstance(item, Operation) else item.op
    if operation.env.root is not session.graph:
        raise InvalidArgumentError(here(foreign(operation)))
    return item.name if isinstance(item, Output) else operation.name


def _debug_op(
    text: str, common: dict[str, Any]
) -> tuple[type[DebugOp], tuple[tuple[str, Any], ...]]:
    match = _CALL.fullmatch(text)
    if not match or match[1] not in _DEBUG_OPS:
        raise InvalidArgumentError(here(f"a debug op is one of {list(_DEBUG_OPS)}, not {text!r}"))
    op_class = _DEBUG_OPS[match[1]]
    attrs = {field.name: field.default for field in op_class.schema.attrs} | common
    options = [name for name in attrs if name not in _NOT_OPTIONS]
    for option in filter(str.strip, (match[2] or "").split(";")):
        name, _, value = map(str.strip, option.partition("="))
        if name not in options:
            hint = f"write name=value, with ';' between options; they are {', '.join(options)}"
            raise InvalidArgumentError(here(f"{name!r} is not an option", match[1], hint))
        is_bool = isinstance(attrs[name], bool)
        try:
            attrs[name] = _TRUTHS[value.lower()] if is_bool else float(value)
        except (KeyError, ValueError):
            reason = (
                f"the option {name} is {'true or false' if is_bool else 'a number'}, not {value!r}"
            )
            raise InvalidArgumentError(here(reason, match[1])) from None
    example = spec_of(op_class, attrs | {"tensor_name": "x"})
    if fault := infer(example, (TensorType(dtypes.float32, ()),)).fault:
        raise InvalidArgumentError(here(fault.reason, hint=fault.hint))
    return op_class, tuple(attrs.items())


def _check_matches(own: _ByName, tensors: Sequence[Output], session: Session) -> None:
    (pattern,), matched = own.patterns, list(filter(own.matches, tensors))
    if any(probes(x, own) for x in matched):
        return
    if matched:
        names = " or ".join(op_class.OP_NAME for op_class, _ in own.debug_ops)
        reason = f"{pattern!r} matches no tensor that {names} accepts"
        raise InvalidArgumentError(here(f"{reason}; {label(matched[0])!r} is {matched[0].type}"))
    known = {x.name if ":" in pattern else x.op.name for x in tensors}
    scopes = {name[: m.end()] + "*" for name in known for m in re.finditer("/", name)}
    hint = suggestion(pattern, sorted(known | scopes))
    everything = (x for op in nested(session.graph.operations) for x in op.outputs)
    if any(map(own.matches, everything)):
        hint = "a dataset's function is outside the run: give it a DebugIdentity op"
    hint = hint or f"the graph has {', '.join(map(repr, sorted(scopes or known)[:5])) or 'none'}"
    raise NotFoundError(here(f"no tensor's name matches {pattern!r}", hint=hint))

"""`lower`, which writes a block as a whole StableHLO module."""

import functools
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import attrs

from graphdsl.array.sharding import sharding_of
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.nodes import Output
from graphdsl.ir.traversal import Block, Bodies
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.lower import failures, syntax
from graphdsl.lower.convention import Convention
from graphdsl.lower.custom.fragments import Fragment
from graphdsl.lower.effects import Check, HostCall, HostHandle, State
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import is_host_handle
from graphdsl.lower.target import Target
from graphdsl.lower.values import OPAQUE, TextBlock, Value

LoweringType: TypeAlias = Callable[[Target, Specialiser, Bodies], Lowering]

OP_LOCATION = re.compile(r' loc\("([^"\n]*)"\(#site\d+\)\)')
"""What follows each statement that an op wrote. Its group is the op's name."""
_LOCATIONS = re.compile(rf"^#site.*\n|{OP_LOCATION.pattern}", re.MULTILINE)


@attrs.frozen
class Module:
    """The text of a module, with all that a caller needs to run its `main`."""

    text: str
    convention: Convention
    weights: Sequence[Array]
    checks: Sequence[Check]
    """The status word numbers them from 1."""
    host_calls: Sequence[HostCall]
    switches: Sequence[Callable[[], bool]]
    sizes: Mapping[str, Size] = attrs.field(factory=dict)
    """Each name in the results' types, in terms of the arguments' sizes and of earlier names."""
    fragments: Sequence[Fragment] = ()
    """The parts of the text that users' rules wrote, which nothing has verified yet."""

    @functools.cached_property
    def op_names(self) -> list[str]:
        """The ops that wrote statements, in the order of the text."""
        return list(dict.fromkeys(OP_LOCATION.findall(self.text)))

    @property
    def fingerprint(self) -> str:
        """The same for modules that differ only in the names and the lines of their ops."""
        body = _LOCATIONS.sub("", self.text)
        return hashlib.sha256(body.encode()).hexdigest()


def lower(
    block: Block,
    specialiser: Specialiser,
    target: Target,
    bodies: Bodies | None = None,
    kept: Collection[Output] = (),
    is_waiting_loop: bool = False,
    lowering: LoweringType = Lowering,
) -> Module:
    """Writes a block as a module. Its parameters are the arguments, but for host handles.

    The old values of the variables in `kept` stay, for a step that is undone. A waiting loop can be
    left between turns, and undoes a turn by itself. `lowering` decides how sizes are represented.
    """
    b = lowering(target, specialiser, bodies or {})
    b.has_waiting_loop = is_waiting_loop
    b.start_token()
    handles = filter(is_host_handle, block.parameters)
    values: dict[Output, Value] = {
        x: HostHandle("", x.type, position=i) for i, x in enumerate(handles)
    }
    inputs = [x for x in block.parameters if x not in values]
    arguments = [_argument(b, x, position, values) for position, x in enumerate(inputs)]
    arguments += b.own_arguments
    b.kept = {values[x] for x in inputs if x in kept}
    results = b.main(block, [values[x] for x in block.parameters])
    written = {
        position: b.state[values[x]]
        for position, x in enumerate(inputs)
        if x.dtype.referent and b.state[values[x]] is not arguments[position]
    }
    if target.standalone:
        b.loc = "unknown"
        results = failures.results(b, results)
    if b.resumed:
        b.tell_news()
    returned = (x.name for x in (*results, *written.values(), *b.left))
    weights = b.weights.read_by([*b.lines, *returned])
    held = [] if is_waiting_loop else [i for i in written if inputs[i] in kept]
    if any(fragment.targets for fragment in b.fragments):
        held = list(written)  # a custom call may abort the program, which would lose the variables
    convention = Convention(
        [x.type for x in arguments],
        [x.type for x in weights],
        [
            b.shardings.get(x)
            for x in (*map(values.__getitem__, inputs), *b.own_arguments, *weights)
        ],
        len(b.switches),
        bool(b.host_calls or b.resumed),
        list(written),
        [x.type for x in results],
        has_status=b.may_have_failed and not target.standalone,
        kept=held,
        resumed=[x.type for x in b.resumed],
    )
    taken = arguments + convention.after_arguments(weights, b.switches, b.resumed, b.run_number)
    given = convention.gives(written.values(), results, b.left, b.state.get(State.STATUS))
    text = module_text(b, taken, [x for x in given if x])
    arrays = [b.weights.arrays[x] for x in weights]
    switches = list(b.switches.values())
    return Module(text, convention, arrays, b.checks, b.host_calls, switches, {}, b.fragments)


def module_text(b: Lowering, taken: Sequence[Value], given: Sequence[Value]) -> str:
    """The module whose `main` is what `b` has written, from `taken` to `given`."""
    lines = [
        *(f"#site{i} = {syntax.location(location)}" for location, i in b.locations.items()),
        f"module @graph {_attributes(b) if b.target.standalone else ''}{{",
        *TextBlock(list(taken), b.lines, list(given)).as_function("public @main"),
        *b.functions,
        "}\n",
    ]
    return "\n".join(lines)


def _attributes(b: Lowering) -> str:
    """An exported module's lists, which say what each check is, and each weight that it takes."""
    checks = [f"{number}: {check.description}" for number, check in enumerate(b.checks, 1)]
    lists = [
        f"graphdsl.{name} = [\n" + ",\n".join(f"  {syntax.string(x)}" for x in items) + "\n]"
        for name, items in {"checks": checks, "weights": b.target.weight_names}.items()
        if items
    ]
    return f"attributes {{{', '.join(lists)}}} " if lists else ""


def _argument(b: Lowering, x: Output, position: int, values: dict[Output, Value]) -> Value:
    """An argument of `main`. A variable's value goes into the state, under its handle."""
    type_ = b.argument_type(x)
    held = TensorType(x.dtype.referent or x.dtype, type_.shape)
    argument = values[x] = Value(f"%arg{position}", held, origins=OPAQUE, varies=True)
    if x.dtype.referent:
        values[x] = Value("", type_)
        b.state[values[x]] = argument
    if x.dtype.referent or sharding_of(x) is not None:
        b.shardings[values[x]] = sharding_of(x)
    return argument

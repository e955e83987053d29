"""Operations at given sizes as a StableHLO module."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence

import attrs

from graphdsl.array.sharding import sharding_of
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.mesh import Sharding
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower import failures, syntax
from graphdsl.lower.builder import OPAQUE, STATUS, Block, Check, Value
from graphdsl.lower.control_flow import HostCall
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.target import Target
from graphdsl.taps.probes import Watches

_LOCATIONS = re.compile(r'^#site.*\n| loc\("[^"\n]*"\(#site\d+\)\)', re.MULTILINE)


@attrs.frozen
class Module:
    """The text of a module, with what a caller must know of its `main`.

    `main` takes the arguments, the weights and, if it has host calls, the switches and a number
    for the run. It gives the new value of each variable that it writes, the results and, if there
    are checks, the status word, in which the first check has the number 1.
    """

    text: str
    arguments: Sequence[TensorType]
    weights: Sequence[Array]
    shardings: Sequence[Sharding | None]
    """How each argument, then each weight, is split over the mesh."""
    written: Sequence[int]
    """The positions of those variables among the arguments."""
    results: Sequence[TensorType]
    checks: Sequence[Check]
    host_calls: Sequence[HostCall]
    switches: Sequence[Callable[[], bool]]

    @property
    def fingerprint(self) -> str:
        """The same for modules that differ only in the names and the lines of their ops."""
        body = _LOCATIONS.sub("", self.text)
        return hashlib.sha256(body.encode()).hexdigest()


def lower(
    operations: Iterable[Operation],
    specialiser: Specialiser,
    arguments: Sequence[Output],
    results: Sequence[Output],
    target: Target,
    handles: Sequence[Output] = (),
    watches: Watches = (),
) -> Module:
    """`handles` are inputs that stay on the host, for the module's host calls."""
    walk = Lowering(target, specialiser, watches)
    if target.has_feeds:
        walk.state[syntax.TOKEN] = walk.generic("after_all", [], [syntax.TOKEN], "")[0]
    given, values = [], {x: Value(str(position), x.type) for position, x in enumerate(handles)}
    for position, x in enumerate(arguments):
        type_ = specialiser.inputs[x]
        held = TensorType(x.dtype.referent or x.dtype, type_.shape)
        given.append(Value(f"%arg{position}", held, origins=OPAQUE, varies=True))
        values[x] = Value("", type_) if x.dtype.referent else given[-1]
        if x.dtype.referent:
            walk.state[values[x]] = given[-1]
        if x.dtype.referent or sharding_of(x) is not None:
            walk.shardings[values[x]] = sharding_of(x)
    walk.run(operations, values)
    written = {
        position: walk.state[values[x]]
        for position, x in enumerate(arguments)
        if x.dtype.referent and walk.state[values[x]] is not given[position]
    }
    returned = [*written.values(), *(values[x] for x in results)]
    checks = walk.checks if STATUS in walk.state else []
    if target.standalone:
        walk.loc = "unknown"
        returned = failures.results(walk, returned)
    elif checks:
        returned.append(walk.state[STATUS])
    extras = [value for _, value in walk.weights.values()]
    shardings = [walk.shardings.get(x) for x in (*(values[x] for x in arguments), *extras)]
    extras += [*walk.switches, walk.run_number] if walk.host_calls else []
    lines = [
        *(f"#site{i} = {syntax.location(location)}" for location, i in walk.locations.items()),
        f"module @graph {failures.listing(walk) if target.standalone else ''}{{",
        *Block(given + extras, walk.lines, returned).as_function("public @main"),
        *walk.functions,
        "}\n",
    ]
    return Module(
        "\n".join(lines),
        [x.type for x in given],
        [array for array, _ in walk.weights.values()],
        shardings,
        list(written),
        [x.type for x in returned],
        checks,
        walk.host_calls,
        list(walk.switches.values()),
    )

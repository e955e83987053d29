"""`while_loop`, and what every loop shares: a state that keeps its types."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from graphdsl._util import trees
from graphdsl.control import tracing
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault, ValueFault, require, same_type
from graphdsl.ir.opdef.fields import SideInputs, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import Scope, scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import NUMBER, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.random import keys

_KEEP = "to collect values, use scan, or write into a buffer with gd.dynamic_update_slice"


def _changes(position: int, before: object, after: object) -> str:
    return (
        f"a loop's state keeps its type, but item {position} starts as {before} and becomes {after}"
    )


def check_state(state: Sequence[Output], results: Sequence[Output]) -> None:
    require(
        len(state) == len(results),
        f"the state has {len(state)} tensors, but becomes {len(results)}",
    )
    for position, (old, new) in enumerate(zip(state, results, strict=True)):
        same_type(
            old.type,
            new.type,
            f"{_changes(position, old.type, new.type)} at {new.op.location}",
            _KEEP,
        )


def kept(state: Sequence[Array], results: Sequence[Array]) -> Sequence[Array]:
    """The next state, from the start of `results`. Raises ValueFault if a shape has changed."""
    for position, (old, new) in enumerate(zip(state, results, strict=False)):
        if old.shape != new.shape:
            raise ValueFault(_changes(position, list(old.shape), list(new.shape)))
    return results[: len(state)]


class While(RegionOp):
    """A loop that replaces `state` with the results of `body` while `keep_going` returns true."""

    state: SideInputs
    keep_going_inputs: SideInputs
    body_inputs: SideInputs
    keep_going: RegionAttr
    body: RegionAttr
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {
            "keep_going": self.state + self.keep_going_inputs,
            "body": self.state + self.body_inputs,
        }

    def carried(self) -> Sequence[Output]:
        return self.state

    def check(self) -> None:
        super().check()
        require(len(self.keep_going.results) == 1, "keep_going must give one bool scalar")
        if fault := tracing.predicate_fault(
            self.keep_going.results[0].type, "what keep_going gives"
        ):
            raise fault
        check_state(self.state, self.body.results)

    def infer(self) -> list[TensorType]:
        return [x.type for x in self.state]

    def reference(
        self,
        state: Sequence[Array],
        keep_going_inputs: Sequence[Array],
        body_inputs: Sequence[Array],
        keep_going: RegionCall,
        body: RegionCall,
    ) -> Sequence[Array]:
        while True:
            (go,) = keep_going(*state, *keep_going_inputs)
            if go.ndim:
                raise ValueFault(f"keep_going must give a scalar, not shape {list(go.shape)}")
            if not go:
                return state
            state = kept(state, body(*state, *body_inputs))

    @classmethod
    def sample(cls, g: Gen) -> Self:
        state = [g.tensor(dtypes.int32, (), within=(0, 3)), g.tensor(NUMBER)]
        types = [x.type for x in state]
        test = g.region(types, lambda left, x: [left > 0])
        body = g.region(types, lambda left, x: [left - 1, g.changed(x)])
        return cls(state, [], list(body.captured), test, body)


def _check_structure(state: Any, returned: Any, op_name: str) -> None:
    if (old := trees.outline(state)) != (new := trees.outline(returned)):
        raise validation_error(
            f"a loop's state keeps its structure, but {old} becomes {new}", op_name
        )


def next_state(
    trace: tracing.Trace, state: Any, returned: Any, start: Sequence[Output]
) -> list[Output]:
    _check_structure(state, returned, trace.region.name)
    return trace.tensors(returned, [x.dtype for x in start])


def next_eager_state(scope: Scope, state: Any, returned: Any, op_name: str) -> Any:
    """The state after an eager iteration, which must obey the same rules as a graph's loop."""
    _check_structure(state, returned, op_name)
    start = trees.leaves(state)
    results = tracing.tensors(scope, returned, op_name, [x.dtype for x in start])
    try:
        check_state(start, results)
    except Fault as fault:
        raise validation_error(fault.reason, op_name, fault.hint) from None
    return tracing.like(state, results)


def carried_key(
    scope: Scope, traces: Sequence[tracing.Trace], results: list[Output]
) -> list[Output]:
    """The initial random key to add to a loop's state, if any of its regions draws numbers.

    The key for the next iteration is split off in the last region, and appended to `results`.
    """
    if all(trace.region.random_key is None for trace in traces):
        return []
    for trace in traces:
        keys.key_of(trace.scope)
    results.append(keys.split(traces[-1].scope))
    return [keys.split(scope)]


def while_loop(
    keep_going: Callable[..., Any], body: Callable[..., Any], state: Sequence[Any]
) -> tuple[Any, ...]:
    """Runs `state = body(*state)` while `keep_going(*state)` is true, and returns the last state.

    `state` is a tuple or list, and the result is a tuple. `keep_going` returns a bool scalar. Both
    functions are traced once, and may use outer tensors. ValidationError is raised if `body`
    changes the state's structure, dtypes or shapes; to collect values, use `scan`.

    >>> with gd.Graph() as graph:
    ...     power, count = gd.while_loop(lambda x, n: x < 100, lambda x, n: (2 * x, n + 1), (1, 0))
    >>> gd.Session(graph, "numpy").run([power, count])
    [array(128, dtype=int32), array(7, dtype=int32)]
    """
    if not isinstance(state, list | tuple):
        raise misuse(
            f"the state is a tuple, not {state!r}", While.OP_NAME, "for one tensor, write (x,)"
        )
    state = tuple(state)
    for role, function in (("keep_going", keep_going), ("body", body)):
        tracing.check_call(
            function, role, While.OP_NAME, *(f"state[{i}]" for i in range(len(state)))
        )
    scope = scope_for(trees.leaves(state))

    def step(*old: Any) -> tuple[Any, ...]:
        new = body(*old)
        return tuple(new) if isinstance(new, list | tuple) else () if new is None else (new,)

    start = tracing.tensors(scope, state, While.OP_NAME)
    if isinstance(scope.env, Eager):
        with scope.unnamed:
            state = tracing.like(state, start)
            while tracing.truth(tracing.lifted(scope, keep_going(*state)), "what keep_going gives"):
                state = next_eager_state(scope, state, step(*state), While.OP_NAME)
        return tuple(state)
    op, types = tracing.Named(scope, While), [("state", x.type) for x in start]
    test, body_trace = op.trace("keep_going", types), op.trace("body", types)
    verdict = test.tensors(test.call(keep_going, *tracing.like(state, test.parameters)))
    returned = body_trace.call(step, *tracing.like(state, body_trace.parameters))
    results = next_state(body_trace, state, returned, start)
    return tuple(tracing.like(state, finish(op, start, test, verdict, body_trace, results)))


def finish(
    op: tracing.Named,
    start: list[Output],
    test: tracing.Trace,
    verdict: list[Output],
    body_trace: tracing.Trace,
    results: list[Output],
) -> tuple[Output, ...]:
    """Closes the test and the body, and adds the op."""
    state = start + carried_key(op.scope, [test, body_trace], results)
    tracing.hoist_from_loop(test, body_trace)
    test.close(verdict)
    body_trace.close(results)
    captures = test.captures(op.scope), body_trace.captures(op.scope)
    return op.add(While(state, *captures, test.region, body_trace.region))

"""`while_loop`, the loop that a test ends."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from graphdsl._util import trees
from graphdsl.control import loop_state, tracing
from graphdsl.ir.eager import Eager
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import ValueFault, require
from graphdsl.ir.opdef.fields import OptionalSizeAttr, SideInputs, default, result
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.reference import RegionCall
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.scope import scope_for
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import NUMBER, Array
from graphdsl.ir.types.shapes import SizeLike, TensorType


class While(RegionOp):
    """A loop that replaces `state` with the results of `body` while `keep_going` returns true.

    A size that is None in a parameter of `body` may change, up to `max_size` if that is given.
    """

    state: SideInputs
    keep_going_inputs: SideInputs
    body_inputs: SideInputs
    keep_going: RegionAttr
    body: RegionAttr
    max_size: OptionalSizeAttr = default(None)
    results: tuple[Output, ...] = result()

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {
            "keep_going": self.state + self.keep_going_inputs,
            "body": self.state + self.body_inputs,
        }

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        state = loop_state.parameter_types(self.state, self.body)
        return {
            name: [*state, *(x.type for x in inputs[len(state) :])]
            for name, inputs in self.arguments().items()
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
        loop_state.check_state(self.state, self.body, self.body.results, self.max_size)

    def infer(self) -> list[TensorType]:
        return loop_state.final_types(self.state, self.body, self.max_size)

    def checks_values(self) -> bool:
        return self.max_size is not None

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
            state = loop_state.kept(state, body(*state, *body_inputs), self.body, self.max_size)

    @classmethod
    def sample(cls, g: Gen) -> Self:
        state = [g.tensor(dtypes.int32, (), within=(0, 3)), g.tensor(NUMBER)]
        types = [x.type for x in state]
        test = g.region(types, lambda left, x: [left > 0])
        body = g.region(types, lambda left, x: [left - 1, g.changed(x)])
        return cls(state, [], list(body.captured), test, body)


def while_loop(
    keep_going: Callable[..., Any],
    body: Callable[..., Any],
    state: Sequence[Any],
    *,
    max_size: SizeLike | None = None,
) -> tuple[Any, ...]:
    """Runs `state = body(*state)` while `keep_going(*state)` is true, and returns the last state.

    `state` is a tuple or list, and the result is a tuple. `keep_going` returns a bool scalar. Both
    functions may use outer tensors. ValidationError is raised if `body` changes the state's
    structure, dtypes or ranks.

    The functions are traced once, and again if `body` changes a size. The run then decides that
    size, and fails if it passes `max_size`. Only with some bound is such a loop one program.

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
                state = loop_state.next_eager_state(
                    scope, state, step(*state), While.OP_NAME, max_size
                )
        return tuple(state)
    op = tracing.Named(scope, While)

    def traced(types: Sequence[TensorType]) -> tuple[list[Output], list[Output]]:
        named = [("state", type_) for type_ in types]
        test, turn = op.trace("keep_going", named), op.trace("body", named)
        verdict = test.tensors(test.call(keep_going, *tracing.like(state, test.parameters)))
        returned = turn.call(step, *tracing.like(state, turn.parameters))
        return loop_state.next_state(turn, state, returned, start), verdict

    results, verdict = loop_state.settled(op, start, traced, max_size is not None)
    test, turn = op.traces
    return tuple(tracing.like(state, finish(op, start, test, verdict, turn, results, max_size)))


def finish(
    op: tracing.Named,
    start: list[Output],
    test: tracing.Trace,
    verdict: list[Output],
    body_trace: tracing.Trace,
    results: list[Output],
    max_size: SizeLike | None = None,
) -> tuple[Output, ...]:
    """Closes the test and the body, and adds the op."""
    state = start + loop_state.carried_key(op.scope, [test, body_trace], results)
    tracing.hoist_from_loop(test, body_trace)
    test.close(verdict)
    body_trace.close(results)
    captures = test.captures(op.scope), body_trace.captures(op.scope)
    return op.add(While(state, *captures, test.region, body_trace.region, max_size))

"""Rules for a program's ends of the queues.

A module for export has StableHLO's own ops, ordered by a token. JAX no longer runs those, so in a
session each is a call to the host.
"""

from collections.abc import Sequence

from graphdsl.ir.opdef.op import Op
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.effects import State
from graphdsl.lower.failures import spoiled
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import lowers
from graphdsl.lower.syntax import TOKEN
from graphdsl.lower.values import Value
from graphdsl.queues.infeed import InfeedDequeue, InfeedDequeueTuple
from graphdsl.queues.outfeed import OutfeedEnqueue, OutfeedEnqueueTuple


@lowers(InfeedDequeue, InfeedDequeueTuple, even_if_empty=True, uses_token=True)
def _infeed(b: Lowering, op: Op, out: TensorType) -> Sequence[Value]:
    if not b.target.standalone:
        return b.by_kernel([])
    types = [*op.op.signature.results, TOKEN]
    *results, b.state[State.TOKEN] = b.generic("infeed", [b.state[State.TOKEN]], types, "")
    return results


@lowers(OutfeedEnqueue, OutfeedEnqueueTuple, uses_token=True)
def _outfeed(b: Lowering, op: Op, out: None, given: Value | Sequence[Value]) -> Sequence[Value]:
    operands = [given] if isinstance(given, Value) else given
    if not b.target.standalone:
        return b.by_kernel(operands)
    (b.state[State.TOKEN],) = b.generic(
        "outfeed", [*spoiled(b, operands), b.state[State.TOKEN]], [TOKEN], ""
    )
    return []

"""Rules for the debug ops: the device computes, and only what is published reaches the host."""

from collections.abc import Sequence
from typing import Any

from graphdsl.ir.dtypes import Array
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.builder import RULES, Value, lowers
from graphdsl.lower.walk import Walk
from graphdsl.taps.copies import Copy
from graphdsl.taps.probes import DebugIdentity, DebugNanCount, DebugNumericSummary, Probe

RULES[Copy] = lambda b, op, out, x: x  # nothing can change a value inside a program


@lowers(DebugIdentity, DebugNanCount, DebugNumericSummary, even_if_empty=True)
def probe(b: Walk, op: Probe, out: TensorType, x: Value) -> Sequence[Value]:
    signature, at = op.op.signature, b.blamed[0]

    def publish(operands: Sequence[Array], run: Any) -> Sequence[Array]:
        op.publish(run, at, operands[0])
        return ()

    if signature.spec.effects != "none" and op.is_gated:
        # Behind the gate it is computed again, so that a closed one spares the work.
        b.branch(
            b.switch(op.is_live), lambda: b.on_host(publish, b.expand(signature, [x]), []), list
        )
    results = b.expand(signature, [x])
    if signature.spec.effects != "none" and not op.is_gated:
        b.on_host(publish, results, [])
    return results

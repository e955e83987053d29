"""Rules for the parts of complex numbers, and for the primitives that are formulas on those."""

from collections.abc import Sequence

from graphdsl.array.complex_formulas import FORMULAS, on_parts
from graphdsl.array.complex_numbers import Complex, Imag, Real
from graphdsl.ir.check.inference import infer
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.fields import Inputs, result
from graphdsl.ir.opdef.op import Op, registry
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.builder import Builder
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.registry import COMPLEX_RULES, lowers
from graphdsl.lower.rules.arithmetic import ANY_ORIGIN
from graphdsl.lower.values import Value


@lowers(Complex)
def _complex(b: Builder, op: Op, out: TensorType, *parts: Value) -> Value:
    return b.complex(*(b.broadcast(x, out.shape) for x in parts))


@lowers(Real, Imag)
def _part(b: Builder, op: Op, out: TensorType, x: Value) -> Value:
    part = b.real(x) if isinstance(op, Real) else b.imag(x)
    # One part may be a constant although the number varies, so only the origins carry over.
    part.origins = x.origins if x.origins is not None else ANY_ORIGIN
    return part


class _OnParts(Op, family=True):  # a family stays out of the registry
    """Stands for a primitive on complex operands, and expands into its formula."""

    operands: Inputs
    op_name: str
    y: Output = result()

    def expand(self, scope: Scope) -> Output:
        return on_parts(registry[self.op_name], *self.operands)


def _by_formula(b: Lowering, op: Op, out: TensorType, *xs: Value) -> Sequence[Value]:
    operands = [b.broadcast(x, out.shape) for x in xs]
    spec = spec_of(_OnParts, {"op_name": op.OP_NAME}, (len(xs),))
    return b.expand(infer(spec, tuple(x.type for x in operands)), operands)


COMPLEX_RULES.update({each: _by_formula for each in FORMULAS if not each.defines("expand")})

"""Rules for matrix products."""

from graphdsl.array.linear import MatMul
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.builder import Builder, Value, lowers


@lowers(MatMul)
def _matmul(b: Builder, op: MatMul, out: TensorType, x: Value, y: Value) -> Value:
    options = []
    if len(x.shape) > 1 and len(y.shape) > 2:
        batch = out.shape[:-2]
        x, y = b.broadcast(x, (*batch, *x.shape[-2:])), b.broadcast(y, (*batch, *y.shape[-2:]))
        options.append("batching_dims = {0} x {0}".format(list(range(len(batch)))))
    options.append(f"contracting_dims = [{len(x.shape) - 1}] x [{max(len(y.shape) - 2, 0)}]")
    if b.target.precision:
        options.append(f"precision = [{b.target.precision}, {b.target.precision}]")
    return b.call("dot_general", [x, y], out, ", ".join(options))

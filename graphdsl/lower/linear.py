"""Rules for matrix products and convolutions."""

from graphdsl.array.linear import MatMul
from graphdsl.ir.shapes import TensorType
from graphdsl.lower.builder import Builder, Value, function_type, lowers
from graphdsl.nn.convolution import Conv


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


@lowers(Conv)
def _conv(b: Builder, op: Conv, out: TensorType, x: Value, kernel: Value) -> Value:
    if 0 in x.shape:
        return b.constant(0, out)
    axes = op.axes
    window = (
        f"stride = {[each.stride for each in axes]}, pad = {[list(each.widths) for each in axes]}, "
        f"rhs_dilate = {[each.dilation for each in axes]}"
    )
    spatial = ", ".join(map(str, range(len(axes))))
    settings = f"batch_group_count = 1 : i64, feature_group_count = {op.groups} : i64"
    if b.target.precision:
        settings += ", precision_config = [{0}, {0}]".format(
            f"#stablehlo<precision {b.target.precision}>"
        )
    return b.emit(
        f"convolution({x.name}, {kernel.name}) "
        f"dim_numbers = [b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f], "
        f"window = {{{window}}} {{{settings}}} : {function_type([x, kernel], [out])}",
        out,
    )

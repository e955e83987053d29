"""Range, whose length is exact wherever its ends follow from shapes and constants."""

from graphdsl import _namespace as gd
from graphdsl.array.casts import Cast
from graphdsl.formats.importer.common import checked, is_float, size, widened
from graphdsl.formats.importer.node import Node
from graphdsl.formats.onnx.converters.conventions import converter, scalar
from graphdsl.ir.known_values import passed_on_from
from graphdsl.ir.nodes import Output
from graphdsl.ir.types.sizes.dims import Size


@converter("Range")
def range_(node: Node, *inputs: Output) -> Output:
    start, limit, delta = map(scalar, inputs)
    dtype = start.dtype
    if dtype in (gd.float16, gd.bfloat16):
        node.choice("stash_type", 1)
    node.attr("stash_type", None)
    first, last, step = (_whole(node, x) for x in (start, limit, delta))
    if first is not None and last is not None and isinstance(step, int):
        numbers = gd.arange(first, last, step, dtype=dtype)
        if is_float(start):
            most = int(2 / gd.finfo(dtype).eps)
            for end in (first, last):
                if not isinstance(end, int):
                    reason = f"{dtype} would round the size {end}"
                    numbers = checked(numbers, abs(end) <= most, reason)
        return numbers
    if not is_float(start):
        return gd.arange(start, limit, delta)
    start, limit, delta = map(widened, (start, limit, delta))
    steps = gd.ceil((limit - start) / delta)
    steps = checked(steps, gd.isfinite(steps), "a range needs finite ends and a step other than 0")
    count = size(node, gd.astype(gd.maximum(steps, 0), gd.int64))
    return gd.astype(start + gd.arange(count, dtype=start.dtype) * delta, dtype)


def _whole(node: Node, x: Output) -> Size | None:
    """The value of a scalar, if it is a known integer or size, even one that is held as a float."""
    if not is_float(x):
        return node.known_sizes(x)[0]
    if node.is_constant(x):
        value = float(node.constant(x))
        return int(value) if value.is_integer() and abs(value) < 2**53 else None
    while (before := passed_on_from(x)) is not None:
        x = before
    source = x.op.inputs[0] if x.op.is_a(Cast) else x
    return node.known_sizes(source)[0] if gd.isdtype(source.dtype, "integral") else None

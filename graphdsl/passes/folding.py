"""Computes the tensors that follow from constants alone, where that is cheap enough."""

import math
from collections.abc import Collection, Sequence

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import infer
from graphdsl.ir.check.refinement import borrowed_requirements
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const, Source
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.reference import evaluate
from graphdsl.ir.traversal import predecessors, size_sources
from graphdsl.ir.types import conversion
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import name_of, substituted, to_poly
from graphdsl.passes.flops import flops_of

_SMALL = 2**16  # elements; folding may make a constant this large from smaller ones
_MOST_FOLDED = 2**27  # elements
_MOST_FLOPS = 10**10


def folded(
    operations: Sequence[Operation], kept: Collection[Operation], sized_by_data: bool
) -> dict[Operation, Sequence[Array]]:
    """The results of those ops of one block that fold, and that are `kept` or needed by the rest.

    The others' arrays are freed on the way. Ops that are sized by data fold only if asked to.
    """
    known: dict[Output, Array] = {}
    done: set[Operation] = set()
    sizes: dict[str, int] = {}
    found: dict[Operation, Sequence[Array]] = {}
    needs = {op: [*predecessors(op), *(x.op for x in size_sources(op))] for op in operations}
    last = {each: op for op in operations for each in (op, *needs[op])}
    for operation in operations:
        is_ready = done.issuperset((*(x.op for x in operation.inputs), *operation.control_inputs))
        is_ready &= sized_by_data or not operation.signature.unnamed
        results = _results(operation, known, sizes) if is_ready else None
        if results is not None and (len(results) == 1 or operation not in kept):
            done.add(operation)
            known.update(zip(operation.outputs, results, strict=True))
            for x, array in zip(operation.outputs, results, strict=True):
                names = map(name_of, x.shape if x.rank and operation.signature.unnamed else ())
                sizes.update((n, size) for n, size in zip(names, array.shape, strict=False) if n)
        for each in dict.fromkeys((operation, *needs[operation])):
            if each in done and (operation not in done or each in kept):
                found[each] = [known[x] for x in each.outputs]
            if each in done and last[each] is operation:
                for x in each.outputs:
                    del known[x]
    return found


def _results(
    operation: Operation, known: dict[Output, Array], sizes: dict[str, int]
) -> Sequence[Array] | None:
    """The op's results as arrays, or None if folding is impossible or too costly."""
    spec = operation.spec
    if spec.is_a(Const):
        return [spec.attrs["value"]]
    if spec.effects != "none" or spec.regions or spec.is_a(Source) or spec.op_class.NAMES_SIZES:
        return None
    if not spec.symbols <= sizes.keys() or borrowed_requirements(operation):
        return None
    operands = [known[x] for x in operation.inputs]
    types = (TensorType(x.dtype, known[x].shape) for x in operation.inputs)
    try:
        signature = infer(spec.with_sizes(lambda size: substituted(size, sizes)), tuple(types))
        is_worth_it = not signature.fault and _is_cheap(signature, operands)
        return evaluate(operation, signature, operands) if is_worth_it else None
    except (GraphError, ZeroDivisionError):  # the run reports it
        return None


def _is_cheap(signature: Signature, operands: Sequence[Array]) -> bool:
    if not all(type_.dtype in DATA and type_.shape.rank is not None for type_ in signature.results):
        return False
    held = sum(conversion.compact(array).size for array in operands)
    read = sum(array.size for array in operands)
    made = signature.op.result_size(*operands)
    if made is None:
        ends = ([to_poly(size).bounds[1] for size in type_.shape] for type_ in signature.results)
        made = sum(math.prod(map(float, each)) if all(each) else 0 for each in ends)
    if not max(made, read) <= min(max(held, _SMALL), _MOST_FOLDED):
        return False
    return read <= _SMALL or to_poly(flops_of(signature, {}) or 0).bounds[1] <= _MOST_FLOPS

"""Guesses the types of a faulty op's results, so that building can go on."""

from collections.abc import Iterator, Sequence
from typing import Any

from graphdsl.ir.check.error_recovery import valid_signature, with_any_dtypes, with_any_shapes
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.signature import Signature, spec_of
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType


def best_guess(signature: Signature) -> Signature:
    """A signature with likely result types for a faulty op.

    The user's code may go on to read `x.dtype` and `x.shape[0]`, so it needs some types. Validation
    does not trust the guess.
    """
    spec, operands = signature.spec, signature.operands
    if spec.regions:
        return Signature(spec, operands, tuple(signature.op.infer()), unnamed=True)  # type: ignore[arg-type]
    guess = with_any_dtypes(signature) or next(filter(None, _repairs(signature)), None)
    declared = [field for field in spec.op_class.schema.outputs if field.annotation is Output]
    results: Sequence[TensorType] = (
        guess.results if guess else [TensorType(dtypes.UNKNOWN, None)] * len(declared)
    )
    if guess and (fixed := with_any_shapes(signature)) and fixed.results == results and operands:
        # The attributes alone gave these sizes, as in a reshape, and may be what is wrong.
        results = [
            TensorType(t.dtype, [None] * len(t.shape)) if t.shape.rank else t for t in results
        ]
    kinds = [type_.dtype for type_ in operands]
    likely = next(
        (dtype for dtype in kinds if dtype in dtypes.INEXACT), [*kinds, dtypes.float32][0]
    )
    types = (TensorType(likely if t.dtype is dtypes.UNKNOWN else t.dtype, t.shape) for t in results)
    return Signature(spec, operands, tuple(types), unnamed=True)


def _repairs(signature: Signature) -> Iterator[Signature | None]:
    """Signatures of the op with one thing changed: clashing sizes, an attribute, or all shapes."""
    spec, operands = signature.spec, signature.operands
    assert signature.fault is not None
    blamed = {(x.op.position, axis % len(x.shape)) for x, axis in signature.fault.sizes}
    freed = (
        TensorType(t.dtype, [None if (i, a) in blamed else n for a, n in enumerate(t.shape)])
        if t.shape.rank
        else t
        for i, t in enumerate(operands)
    )
    yield valid_signature(spec, freed)
    for field in spec.op_class.schema.attrs:
        others: list[Any] = [-1] if field.name == "axis" else []
        for other in others + ([field.default] if field.has_default else []):
            attrs = {**spec.attrs, field.name: spec.op_class.schema.converters[field.name](other)}
            yield valid_signature(spec_of(spec.op_class, attrs, spec.arity), iter(operands))
    yield with_any_shapes(signature)

"""Works out the types that a faulty op's results might have, so that validation can go on."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from graphdsl.ir.check import unknown_rank
from graphdsl.ir.check.inference import infer
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.signature import Signature, Spec
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import is_unnamed

Possible: TypeAlias = tuple[TensorType, ...]
"""The types that a tensor may have once the faults before it are mended, one for each rank."""

_RANKS = range(7)
_MOST_COMBINATIONS = 400


def valid_signature(spec: Spec, operands: Iterator[TensorType]) -> Signature | None:
    """The op's signature at these operand types, or None if it has a fault there."""
    attempt = infer(spec, tuple(operands))
    return None if attempt.fault else attempt


def with_any_dtypes(signature: Signature) -> Signature | None:
    """The op's signature with its operands' dtypes unknown, or None if that is faulty too."""
    return valid_signature(
        signature.spec, (TensorType(dtypes.UNKNOWN, t.shape) for t in signature.operands)
    )


def with_any_shapes(signature: Signature) -> Signature | None:
    """The op's signature with its operands' ranks unknown, or None if that is faulty too."""
    return valid_signature(signature.spec, (TensorType(t.dtype, None) for t in signature.operands))


def after_fault(signature: Signature, outputs: Sequence[Output]) -> list[Possible]:
    """The types that each output of a faulty op might have, however the fault is mended."""
    if (kept := with_any_dtypes(signature)) and len(kept.results) == len(outputs):
        return [(TensorType(dtypes.UNKNOWN, type_.shape),) for type_ in kept.results]
    kept = with_any_shapes(signature)
    known = kept and len(kept.results) == len(outputs)
    return [
        tuple(
            TensorType(
                kept.results[x.index].dtype if kept and known else dtypes.UNKNOWN,
                unknown_rank.any_shape(0, rank),
            )
            for rank in dict.fromkeys([x.rank or 0, *_RANKS, (x.rank or 0) + 1])
        )
        for x in outputs
    ]


def downstream(spec: Spec, operands: tuple[Possible, ...]) -> Signature | list[Possible]:
    """The types that an op's results might have, given uncertain operands.

    If the op fails on every combination of their types, this returns a faulty signature instead.
    """
    return (_remembered if spec.shared else _downstream)(spec, operands)


def _downstream(spec: Spec, operands: tuple[Possible, ...]) -> Signature | list[Possible]:
    if math.prod(map(len, operands)) > _MOST_COMBINATIONS:
        operands = tuple(
            each if len(each) == 1 else (TensorType(each[0].dtype, None),) for each in operands
        )
    choices = ([_own_blanks(type_, i) for type_ in each] for i, each in enumerate(operands))
    attempts = [infer(spec, types) for types in itertools.product(*choices)]
    passed = [attempt.results for attempt in attempts if not attempt.fault]
    return [_by_rank(types) for types in zip(*passed, strict=False)] if passed else attempts[0]


_remembered = functools.lru_cache(maxsize=1024)(_downstream)


def _own_blanks(type_: TensorType, position: int) -> TensorType:
    """`type_` with its unknown sizes renamed for one operand, so that no two are taken as equal."""
    if not type_.shape.rank:
        return type_
    pairs = zip(type_.shape, unknown_rank.any_shape(position, len(type_.shape)), strict=True)
    return TensorType(type_.dtype, [blank if is_unnamed(size) else size for size, blank in pairs])


def _by_rank(types: Sequence[TensorType]) -> Possible:
    """Merges types into one for each rank, which keeps the sizes that they all share."""
    groups: dict[int | None, list[TensorType]] = {}
    for type_ in types:
        groups.setdefault(type_.shape.rank, []).append(type_)
    dtype = unknown_rank.shared_dtype(types)
    return tuple(
        _own_blanks(TensorType(dtype, unknown_rank.shared_shape(each)), 0)
        for each in groups.values()
    )

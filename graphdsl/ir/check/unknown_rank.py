"""Types an op whose operands have incomplete types: an unknown rank or an unknown dtype.

The op's rules are tried on the types that the operands might have, and whatever all the results
share is kept. No rule therefore has to handle an incomplete type.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import DType
from graphdsl.ir.types.shapes import MAX_RANK, Shape, TensorType
from graphdsl.ir.types.sizes.dims import Size

T = TypeVar("T")

_COMMON_DTYPES = (dtypes.float32, dtypes.int32, dtypes.bool_)
_DTYPES = (*_COMMON_DTYPES, dtypes.float64, dtypes.int64, dtypes.uint8, dtypes.string)
_MOST_MIXED = 3  # operands whose ranks or dtypes are varied one by one
_MIXED_RANKS = 6
_LOW_RANKS = 8
_HIGH_RANKS = (_LOW_RANKS, 12, 16, MAX_RANK - 1)  # enough to show whether a result goes on growing


def is_incomplete(type_: TensorType) -> bool:
    """Whether the type's rank or dtype is unknown."""
    return type_.shape.rank is None or type_.dtype is dtypes.UNKNOWN


def conclude(signature: Signature, infer: Callable[[tuple[TensorType, ...]], Signature]) -> None:
    """Fills in the signature's results, or its fault if no completion of its operands is valid."""
    operands = signature.operands
    unranked = [i for i, type_ in enumerate(operands) if type_.shape.rank is None]
    untyped = [i for i, type_ in enumerate(operands) if type_.dtype is dtypes.UNKNOWN]
    passed: list[Signature] = []
    kinds = list(_choices(_DTYPES, _COMMON_DTYPES, len(untyped)))
    first_fault = None
    for ranks in _ranks(signature, unranked, passed):
        shapes = {i: any_shape(i, rank) for i, rank in zip(unranked, ranks, strict=True)}
        accepted = []
        for choice in kinds:
            chosen = dict(zip(untyped, choice, strict=True))
            types = [
                TensorType(chosen.get(i, t.dtype), shapes.get(i, t.shape))
                for i, t in enumerate(operands)
            ]
            attempt = infer(tuple(types))
            first_fault = first_fault or attempt.fault
            if not attempt.fault:
                passed.append(attempt)
                accepted.append(choice)
        kinds = accepted[:1] or kinds
        if len({len(each.results) for each in passed}) > 1:
            signature.fault = Fault("the number of its results depends on a rank that is unknown")
            return
        # Several unknown ranks have too many combinations to try, so no shape comes of them.
        varied = len({tuple(t.shape.rank for t in each.results) for each in passed}) > 1
        if varied or (passed and len(unranked) > 1):
            break
    if not passed:
        signature.fault = first_fault
        return
    # If only one dtype passed, a cast that the user's fix brings in could still change the result.
    tried = {tuple(each.operands[i].dtype for i in untyped) for each in passed}
    signature.results = tuple(
        TensorType(
            shared_dtype(types) if not untyped or len(tried) > 1 else dtypes.UNKNOWN,
            shared_shape(types) if len(unranked) < 2 else None,
        )
        for types in zip(*(each.results for each in passed), strict=True)
    )


def _ranks(
    signature: Signature, unranked: Sequence[int], passed: Sequence[Signature]
) -> Iterator[tuple[int, ...]]:
    """Yields ranks to try for the operands. The likeliest goes first: its fault is reported."""
    count = len(unranked)
    likely = max((type_.shape.rank or 0 for type_ in signature.operands), default=0) or 2
    yield from _choices([likely, *range(_LOW_RANKS)], range(_MIXED_RANKS), count)
    if count > _MOST_MIXED:  # too many to vary each, so those of one input list go together
        field_of = [i for i, n in enumerate(signature.spec.arity) for _ in range(n)] or range(
            len(signature.operands)
        )
        fields = sorted({field_of[position] for position in unranked})
        for ranks in _choices([], range(_MIXED_RANKS), len(fields)):
            yield tuple(ranks[fields.index(field_of[position])] for position in unranked)
    if count:
        high = _HIGH_RANKS if passed else range(_LOW_RANKS, MAX_RANK + 1)
        yield from ((rank,) * count for rank in high)


def _choices(alike: Iterable[T], mixed: Iterable[T], count: int) -> Iterable[tuple[T, ...]]:
    """Ways to choose for `count` operands: all alike, and, for a few operands, each differently."""
    differently = itertools.product(mixed, repeat=count) if count <= _MOST_MIXED else ()
    return dict.fromkeys([*((choice,) * count for choice in alike), *differently])


@functools.lru_cache(maxsize=256)
def any_shape(position: int, rank: int) -> Shape:
    """A shape of unknown sizes, the same on each call for one operand position and rank."""
    return Shape([None] * rank)


def shared_dtype(types: Sequence[TensorType]) -> DType:
    """The dtype that all the types have, or the unknown dtype."""
    return types[0].dtype if len({type_.dtype for type_ in types}) == 1 else dtypes.UNKNOWN


def shared_shape(types: Sequence[TensorType]) -> list[Size | None] | None:
    """The sizes that all the types agree on, with None for others. None if the ranks differ."""
    ranks = {type_.shape.rank for type_ in types}
    if len(ranks) > 1 or None in ranks:
        return None
    axes = zip(*(type_.shape for type_ in types), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]

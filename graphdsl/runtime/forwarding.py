"""Hands a fed array back as it is, where the fetch is a copy that forwards it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphdsl.ir.nodes import Output
from graphdsl.ir.types.dtypes import Array
from graphdsl.taps.copies import Copying


class Forwarded(NamedTuple):
    """A result that is the caller's own array already."""

    array: Array


class Chain(NamedTuple):
    """The copies from the feed at one position to the output at another."""

    feed: int
    ops: Sequence[Copying]
    output: int


def copies_of_feeds(outputs: Sequence[Output], feeds: Sequence[Output]) -> list[Chain]:
    found, positions = [], {x: position for position, x in enumerate(feeds)}
    for position, fetched in enumerate(outputs):
        x, ops = fetched, []
        while x not in positions and isinstance(op := x.op.signature.op, Copying):
            x = x.op.inputs[0]
            ops.append(op)
        if ops and x in positions:
            found.append(Chain(positions[x], ops, position))
    return found


def forwarded(chains: Sequence[Chain], fed: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    results = list(results)
    for feed, ops, output in chains:
        if isinstance(fed[feed], np.ndarray) and all(op.forwards() for op in ops):
            results[output] = Forwarded(fed[feed])
    return results

"""Buckets, which decides when a segment is compiled for ranges of sizes, and for which."""

import bisect
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from graphdsl.errors import InvalidArgumentError
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation
from graphdsl.ir.traversal import declared_symbols, running
from graphdsl.ir.types.sizes.dims import Dim
from graphdsl.lower.bounds import LONGEST_AXIS
from graphdsl.lower.padded.capacities import Varying
from graphdsl.runtime.partition import Segment

Option: TypeAlias = Mapping[str, Sequence[int]] | Literal[False] | None
Sizes: TypeAlias = Mapping[Varying, int]

_MOST_EXACT = 2  # a loop over data often has two shapes: that of its last batch, and the others'


def default_range(size: int) -> range:
    """The sizes that share a capacity with this one.

    Capacities double up to 32, where a compile costs far more than the padding. From there they
    waste at most a third of a capacity, and from 512 at most a fifth.
    """
    if size <= 2:
        return range(size, size + 1)
    below = 1 << ((size - 1).bit_length() - 1)
    step = below // (1 if below < 32 else 2 if below < 512 else 4)
    last = -(-size // step) * step
    return range(last - step + 1, last + 1) if last <= LONGEST_AXIS else range(size, size + 1)


class Buckets:
    """A session's `buckets`, and the sizes at which each segment is compiled exactly.

    The ranges for some sizes never change, so that the same feeds give the same bits.
    """

    def __init__(self, option: Option, graph: Graph) -> None:
        self.is_on = option is not False
        self._steps = _checked(option, graph) if self.is_on and option is not None else {}
        self._exact: dict[Hashable, list[Sizes]] = {}
        self._lock = threading.Lock()

    def unlisted(self, sizes: Sizes) -> Sizes:
        return {name: value for name, value in sizes.items() if name not in self._steps}

    def ranges(self, segment: Segment, sizes: Sizes) -> dict[Varying, range]:
        """A range that holds each of the sizes. It is of one value where there is no padding."""
        own = self.unlisted(sizes)
        with self._lock:  # plans are dropped and made again, and the tensors stay the same
            exact = self._exact.setdefault((*segment.results, None, *segment.parameters), [])
            if own not in exact and len(exact) < _MOST_EXACT:
                exact.append(own)
        stays_exact = own in exact or first_write(segment)

        def range_of(name: Varying, value: int) -> range:
            if name in self._steps:
                return _listed_range(self._steps[name], value)
            is_steady = stays_exact or all(each.get(name) == value for each in exact)
            return range(value, value + 1) if is_steady else default_range(value)

        return {name: range_of(name, value) for name, value in sizes.items()}


def first_write(segment: Segment) -> Operation | None:
    return next((op for op in running(segment.operations) if op.spec.effects == "writes"), None)


def sizes_of(segment: Segment, specialiser: Specialiser) -> dict[Varying, int]:
    """The value of each size that the segment depends on. `specialiser` has seen no op as yet."""
    read = {x for op in segment.operations for x in op.inputs}
    given = [x for x in segment.parameters if x in read and x.rank is not None]
    names, values = declared_symbols(given), specialiser.sizes.values
    names.update(*(op.spec.symbols for op in segment.operations))
    found: dict[Varying, int] = {name: values[name] for name in sorted(names & values.keys())}
    for x in given:
        for size, actual in zip(x.shape, specialiser.inputs[x].shape, strict=True):
            if isinstance(size, Dim) and not size.poly.symbols <= values.keys():
                found[size] = int(actual)
    return found


def _listed_range(steps: Sequence[int], size: int) -> range:
    at = bisect.bisect_left(steps, size)
    if at < len(steps):
        return range(steps[at - 1] + 1 if at else 0, steps[at] + 1)
    beyond = default_range(size)
    return range(max(beyond.start, steps[-1] + 1), beyond.stop)


def _checked(option: Any, graph: Graph) -> dict[Varying, list[int]]:
    def is_list(steps: Any) -> bool:
        is_sequence = isinstance(steps, list | tuple | range) and len(steps) > 0
        return is_sequence and all(type(n) is int and 0 < n <= LONGEST_AXIS for n in steps)

    if not isinstance(option, Mapping) or not all(map(is_list, option.values())):
        wanted = "None, False, or a dict from names of sizes to lists of integers above 0"
        raise InvalidArgumentError(here(f"buckets is {wanted}, not {option!r:.200}"))
    names = graph.size_names.declared
    for name in (str(each) for each in option if str(each) not in names):
        reason = f"buckets has {name!r}, but the graph has no size of that name"
        raise InvalidArgumentError(here(reason, hint=suggestion(name, names)))
    return {str(name): sorted(set(steps)) for name, steps in option.items()}

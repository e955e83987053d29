"""Walks from op to op, in time that is linear in what it reaches and with no recursion."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from graphdsl.ir.nodes import Operation

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that any number of steps lead to."""
    found = set(starts)
    pending = list(found)
    while pending:
        pending += (new := set(neighbours(pending.pop())) - found)
        found |= new
    return found


def needs_of(operation: Operation) -> list[Operation]:
    """The op behind each input, and then the control inputs."""
    return [*(x.op for x in operation.inputs), *operation.control_inputs]

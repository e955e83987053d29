"""The errors that graphdsl raises."""

import functools
from collections.abc import Iterable
from typing import Any, Self, TypeAlias

import attrs

Builtins: TypeAlias = tuple[type[Exception], ...]
"""Some of Python's own error classes, such as ValueError."""


@attrs.frozen
class Diagnostic:
    """One fault, with the op that has it and the source line that made the op.

    `message` starts with a headline, which the source line, the op's types and a hint may follow.
    `str()` puts `file:line` in front. Errors list these in their `diagnostics`.
    """

    op_name: str
    message: str
    file: str
    line: int
    column: int = 0
    """From 1 up in a file that was loaded. It is 0 where it is not known, as `line` may be."""
    also: Builtins = attrs.field(default=(), eq=False, repr=False)
    """What NumPy and the array API standard raise for such a fault."""

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return f"{place}: {self.message}" if place else self.message

    @property
    def headline(self) -> str:
        """The first line of the message, without the source and the notes."""
        return self.message.partition("\n")[0]


class GraphError(Exception):
    """The base class of graphdsl's errors.

    `diagnostics` lists a Diagnostic for each fault, and is empty if the error has only a message.

    >>> try:
    ...     with gd.Graph():
    ...         gd.zeros((2,)) + gd.zeros((3,))
    ... except gd.GraphError as error:
    ...     print(type(error).__name__, error.diagnostics[0].op_name)
    ValidationError Add
    """

    def __init__(self, problem: str | Iterable[Diagnostic]) -> None:
        self.diagnostics = [] if isinstance(problem, str) else list(problem)
        text = problem if isinstance(problem, str) else "\n\n".join(map(str, self.diagnostics))
        if len(self.diagnostics) > 1:
            text = f"{len(self.diagnostics)} faults\n\n{text}"
        super().__init__(text)


class _Refusal(GraphError):
    """An error that the caller's arguments cause, and that code for any array library can catch.

    It is an instance of each of Python's classes that its diagnostics list in `also`.
    """

    def __new__(cls, problem: str | Iterable[Diagnostic] = "") -> Self:
        # `__init__` reads the diagnostics next, so an iterator must not be used up here.
        listed = problem if isinstance(problem, list | tuple) else ()
        kinds = {kind for each in listed for kind in each.also if not issubclass(cls, kind)}
        bases: list[Any] = [cls, *sorted(kinds, key=str)]
        return super().__new__(_joined(*bases) if kinds else cls)


@functools.cache
def _joined(own: type[GraphError], *builtins: type[Exception]) -> Any:
    """A subclass of them all. It keeps the name of `own`, so that a traceback reads the same."""

    def reduce(error: GraphError) -> tuple[Any, ...]:
        return own, (error.diagnostics,), vars(error)

    members = {"__module__": own.__module__, "__doc__": own.__doc__, "__reduce__": reduce}
    return type(own.__name__, (own, *builtins), members)


class ValidationError(_Refusal):
    """A graph, or an op being added to one, can never be valid, whatever is fed.

    Shapes that cannot match and wrong dtypes are the usual causes. The error is raised as the op is
    built or, in a graph that defers errors, by `validate` or a run.
    """


class MisuseError(ValidationError, TypeError):
    """A call that Python itself would refuse, such as `bool()` of a value not yet computed.

    This error is also a TypeError, which is how NumPy and others learn that a conversion does not
    apply.
    """


class InvalidArgumentError(_Refusal):
    """An argument, a feed or a value met during a run is not acceptable.

    Examples are a missing feed, a feed of the wrong shape, and an index that is out of range.
    """


class OutOfRangeError(GraphError):
    """A sequence, such as a dataset, was read past its end."""


class FailedPreconditionError(GraphError):
    """Something was used in a state that does not allow it, such as a closed session."""


class DeadlineExceededError(GraphError):
    """A run, or the rendering of a picture, took longer than its timeout."""


class CancelledError(GraphError):
    """A run was interrupted, or its session was closed while it ran."""


class ResourceExhaustedError(GraphError):
    """There is not enough memory on the host or a device, or not enough space on a disk."""


class UnavailableError(GraphError):
    """Something outside graphdsl cannot be used, such as a platform, a port or Graphviz."""


class NotFoundError(GraphError):
    """No op, output or device has the given name or number."""


class UnimplementedError(GraphError):
    """The request makes sense but is not supported, such as saving an op that calls Python."""


class LoadError(GraphError):
    """A file or a text cannot be read: it is missing or malformed, or needs an unsupported op."""


class InternalError(GraphError):
    """A bug in graphdsl itself or in the definition of an op, such as a rule that crashes."""

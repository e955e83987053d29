"""The errors that graphdsl raises."""

from collections.abc import Iterable

import attrs


@attrs.frozen
class Diagnostic:
    """One fault, with the op that has it and the line that made the op."""

    op_name: str
    message: str
    file: str
    line: int
    column: int = 0
    """From 1 up in a file that was loaded. It is 0 where it is not known, as `line` may be."""

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return f"{place}: {self.message}" if place else self.message

    @property
    def headline(self) -> str:
        """The first line of the message, without the source and the notes."""
        return self.message.partition("\n")[0]


class GraphError(Exception):
    """The base of every error. `diagnostics` holds the faults that it places in the source."""

    def __init__(self, problem: str | Iterable[Diagnostic]) -> None:
        self.diagnostics = [] if isinstance(problem, str) else list(problem)
        text = problem if isinstance(problem, str) else "\n\n".join(map(str, self.diagnostics))
        if len(self.diagnostics) > 1:
            text = f"{len(self.diagnostics)} faults\n\n{text}"
        super().__init__(text)


class ValidationError(GraphError):
    """A graph, or an op being added to one, can never be valid."""


class MisuseError(ValidationError, TypeError):
    """A call that Python itself would refuse, such as `bool()` of a value not yet computed.

    It is also a TypeError, which is how NumPy and others learn that a conversion does not apply.
    """


class InvalidArgumentError(GraphError):
    """A feed, or a value met during a run, is not acceptable."""


class OutOfRangeError(GraphError):
    """A sequence was read past its end."""


class FailedPreconditionError(GraphError):
    """Something was used in a state that does not allow it, such as a closed session."""


class DeadlineExceededError(GraphError):
    """A run took longer than its timeout."""


class CancelledError(GraphError):
    """A run was interrupted, or its session closed."""


class ResourceExhaustedError(GraphError):
    """There is not enough memory or space."""


class UnavailableError(GraphError):
    """A platform or service cannot be reached."""


class NotFoundError(GraphError):
    """No op, output or device has the given name or number."""


class UnimplementedError(GraphError):
    """The request makes sense, but is not supported here."""


class LoadError(GraphError):
    """A file cannot be read as what it should hold."""


class InternalError(GraphError):
    """A fault in graphdsl itself, or in the definition of an op."""

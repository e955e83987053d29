"""What a session's devices are to an op that keeps variables and runs programs of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from graphdsl.host.context import Cancellation
    from graphdsl.ir.mesh import Mesh
    from graphdsl.ir.nodes import Operation, Output
    from graphdsl.ir.types.dtypes import Array


class Machine(Protocol):
    mesh: Mesh | None
    devices: int
    process: int
    processes: int

    def embedding_budget(self) -> int:
        """In bytes, for all the devices of this process."""

    def exchange(self, own: bytes) -> list[bytes]:
        """What each process gives, in order."""

    def program(
        self, inputs: Sequence[Output], ends: Sequence[Output | Operation]
    ) -> Callable[[Sequence[Any], Cancellation], Sequence[Any]]:
        """A part of a private graph, whose variables the session keeps. It gives device arrays."""

    def uninterrupted(self) -> AbstractContextManager[object]:
        """A block after which Ctrl-C takes effect."""

    def forget(self, variables: Sequence[Operation]) -> None: ...

    def on_host(self, value: Any) -> Array: ...

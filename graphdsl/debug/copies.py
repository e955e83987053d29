"""The copies that stand between a tensor and the debug ops that read it."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdsl.debug import urls
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import Input, result
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.samples import Gen
from graphdsl.ir.scope import Scope
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType


class Copying(Op, family=True):
    """An op that copies its input only while a debug op is going to read it."""

    BROADCASTS = True

    input: Input
    tensor_name: str = ""
    debug_ops_spec: Sequence[str] = ()
    output: Output = result()

    @functools.cached_property
    def entries(self) -> list[tuple[str, urls.Key | None, bool]]:
        found = []
        for entry in self.debug_ops_spec:
            fields = entry.split(";")
            reason = f"an entry of debug_ops_spec is 'op;url;gated', not {entry!r}"
            hint = "one is 'DebugIdentity;grpc://localhost:3333;1'"
            require(len(fields) == 3 and fields[0].isidentifier(), reason, hint=hint)
            urls.check_url(fields[1])
            key = urls.key_of(self.tensor_name, fields[0]) if self.tensor_name else None
            found.append((fields[1], key, fields[2] == "1"))
        return found

    def aliases_input(self) -> bool:
        return not any(urls.is_live(*entry) for entry in self.entries)

    def infer(self) -> TensorType:
        self.aliases_input()  # called to parse and check the entries
        return self.input.type

    def reference(self, input: Array) -> Array:
        return input if self.aliases_input() else np.array(input)

    def vjp(self, scope: Scope, dy: Output) -> Any:
        return dy

    @classmethod
    def sample(cls, g: Gen) -> Self:
        entry = f"DebugIdentity;grpc://127.0.0.1:1;{g.integer(0, 1)}"
        return cls(g.tensor(DATA), "x:0", [entry] * g.integer(0, 1))


class Copy(Copying):
    """Returns its input on the same device, copied only if an op in `debug_ops_spec` is live."""

    STAYS_WITH_INPUT = True


class CopyHost(Copying):
    """`Copy`, with its input and output in the host's memory."""

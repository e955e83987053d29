"""Fragment, which keeps what a user's rule wrote, so that a later failure can be traced to it."""

import re
from collections.abc import Callable, Sequence

import attrs

from graphdsl.errors import Diagnostic
from graphdsl.ir.check import diagnostics
from graphdsl.ir.locations import Location
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.signature import Signature
from graphdsl.lower.values import TextBlock


@attrs.frozen
class UserRule:
    """A function that was given to `lowers`, and the line at which it was."""

    function: Callable[..., object]
    location: Location


@attrs.frozen
class RuleUse:
    """One call of a user's rule."""

    rule: UserRule
    signature: Signature
    """The op that the rule is for, at the sizes of this call."""
    place: tuple[Operation, Signature]
    """The op in the graph, which may be a composite that expands into the rule's."""

    def diagnostic(self, what: str, *notes: str) -> Diagnostic:
        """Says at the op's line that the rule did `what`."""
        operation, name = self.place[0], self.signature.spec.op_class.OP_NAME
        first = diagnostics.typed_call(*self.place), f"the rule is at {self.rule.location}"
        reason = f"the lowering rule of {name} {what}"
        return operation.location.diagnostic(operation.name, reason, [*first, *notes])


@attrs.frozen
class Fragment:
    """The statements of one call of a user's rule."""

    use: RuleUse
    block: TextBlock
    targets: Sequence[str]
    """The names in its custom calls."""
    attributes: Sequence[tuple[str, str]]
    """The name of each attribute that it gave, after that of the StableHLO op."""

    @property
    def text(self) -> str:
        """A module that has these statements alone."""
        function = "\n".join(self.block.as_function("public @main"))
        sites = sorted(set(re.findall(r"#site\d+", function)))
        return "\n".join([*(f"{site} = loc(unknown)" for site in sites), "module {", function, "}"])

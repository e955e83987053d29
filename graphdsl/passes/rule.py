"""Rule, a pattern and what replaces it, and `rewrite`, which applies rules to a graph."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphdsl._util import trees
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import caller, misuse
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.op import Op
from graphdsl.passes import explanation
from graphdsl.passes.editor import edit_of, edited
from graphdsl.passes.patterns import Pattern
from graphdsl.passes.rewriter import Rewriter, by_root


class Rule:
    """Says that the ops which `pattern` builds may be replaced by those which `replacement` builds.

    Both are ordinary graph code, and take the same parameters, as does the condition `where`.
    Positional parameters match tensors. Keyword-only ones match an op's attribute, or a constant
    that is one number. Commutative ops match either way round, and a number matches a constant of
    that value. `approximate` says that the two sides agree only within rounding, on finite and
    well-scaled values. `name` is for messages, and is by default the pattern's.

    >>> rule = gd.Rule(lambda x: 1 / (1 + gd.exp(-x)), gd.nn.sigmoid, approximate=True)
    >>> with gd.Graph() as graph:
    ...     y = 1 / (gd.exp(-gd.placeholder(gd.float32, ["n"])) + 1)
    >>> gd.rewrite(graph, [rule], [y]).output(y.name)
    <Sigmoid 'Divide:0' float32[n]>
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        where: Callable[..., Any] | None = None,
        approximate: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        self.pattern, self.replacement, self.where = pattern, replacement, where
        self.approximate = approximate
        own = getattr(pattern, "__name__", "")
        self.name = name or (own if own.isidentifier() else f"at {caller()}")
        functions = {"pattern": pattern, "replacement": replacement}
        functions |= {} if where is None else {"where": where}
        for role, function in functions.items():
            if not callable(function):
                raise misuse(f"{role} must be a function, not {function!r:.60}", "Rule")
        self.traced = traced = Pattern(pattern, f"the rule {self.name}")
        for role, function in functions.items():
            try:
                inspect.signature(function).bind(*traced.tensors, **dict.fromkeys(traced.keywords))
            except TypeError as error:
                wanted = inspect.signature(pattern)
                reason = f"{role} must take the pattern's parameters, {wanted}: {error}"
                raise misuse(reason, f"the rule {self.name}") from None

    def explain(self, output: Output) -> str:
        """Says whether the rule would replace a tensor of a graph, and if not, where that fails.

        >>> rule = gd.Rule(lambda x: gd.log(gd.exp(x)), lambda x: x, name="cancel")
        >>> with gd.Graph():
        ...     print(rule.explain(gd.log(gd.tanh(gd.ones(3)))))
        the rule cancel does not replace 'Log': the pattern has Exp where 'Tanh' is Tanh(Full), ...
        """
        x = output.as_output() if isinstance(output, Op) else output
        if not isinstance(x, Output) or not isinstance(x.op.env, Graph):
            raise misuse(f"explain() takes a tensor of a graph, not {output!r:.60}")
        return explanation.explained(self, x.as_node())

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


Rules: TypeAlias = "Rule | Sequence[Rules]"


def listed(rules: Rules) -> list[Rule]:
    """The rules in some nested lists. Raises MisuseError if anything else is there."""
    found = trees.flatten(rules)
    for rule in found:
        if not isinstance(rule, Rule):
            raise misuse(f"expected a Rule or a list of them, not {rule!r:.60}")
    return list(found)


def rewrite(graph: Graph, rules: Rules, outputs: Sequence[Any]) -> Graph:
    """Returns a new graph in which none of `rules` matches any more, in regions too.

    Ops are tried in order, and at each op the rules are. `outputs` lists the tensors, operations or
    names that must stay, and placeholders and effects stay too. A replaced tensor keeps its name,
    scope and source line.

    A match never takes in a tensor that is read elsewhere or is an output, and never drops a
    requirement, a check or a control input. A replacement of another type is a ValidationError, and
    so are rules that never settle. `graph` itself is left unchanged.

    >>> with gd.Graph() as graph:
    ...     y = gd.exp(gd.placeholder(gd.float32, ["n"], name="x") ** 2)
    >>> print(gd.rewrite(graph, [gd.Rule(lambda x: x**2, gd.square)], [y]))
    graphdsl 1
    x: float32[n] = Placeholder()
    Pow: float32[n] = Square(x)
    Exp: float32[n] = Exp(Pow)
    end graph
    """
    index = by_root(listed(rules))
    edit = edit_of(graph, outputs, "rewrite")
    return edited(edit, lambda each: Rewriter(each).settle(index), is_rewrite=True)

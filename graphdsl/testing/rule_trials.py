"""`check_rule`, which tries a rule on graphs that are built around its pattern."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
from hypothesis import settings

from graphdsl.array.floats import check_numerics
from graphdsl.array.sources import Identity, constant, identity
from graphdsl.ir.locations import misuse
from graphdsl.ir.nodes import Output
from graphdsl.ir.traversal import needed
from graphdsl.ir.types.dtypes import FLOAT, INTEGER, NUMBER, Array, float32
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.passes.rule import Rule, Rules, listed, rewrite
from graphdsl.testing import pass_trials
from graphdsl.testing.case import Case
from graphdsl.testing.rule_arguments import Arguments, Dice, Search

_LEAST_EXAMPLES = 150


def check_rule(rule: Rules, max_examples: int | None = None, *, seed: int | None = None) -> None:
    """Asserts that a rule, or each of a list, never changes what a graph does.

    It finds the dtypes, ranks, sizes and attributes at which the rule fires, and draws graphs at
    each. Their feeds have NaNs, infinities, signed zeros, integer limits and empty axes, and
    results must be exactly equal. An `approximate` rule gets finite, well-scaled values and a
    tolerance.

    A failure is an AssertionError with the smallest case, as Python that can be pasted into a test.
    A rule that never fires fails too. Without a `seed`, the Hypothesis profile says whether the
    cases are the same each time.

    >>> gd.testing.check_rule(gd.Rule(lambda x: x - x, gd.zeros_like))
    Traceback (most recent call last):
    AssertionError: the rule at ... is wrong: the output 'Subtract' is 0.0 ...
    """
    __tracebackhide__ = True
    if max_examples is not None and not (type(max_examples) is int and max_examples > 0):
        raise misuse(f"max_examples is an integer from 1 up, not {max_examples!r}")
    if not (rules := listed(rule)):
        raise misuse("there is no rule to check")
    count = max_examples or max(settings().max_examples, _LEAST_EXAMPLES)
    for each in rules:
        _check(each, count, random.Random(0 if seed is None and settings().derandomize else seed))


def _check(rule: Rule, count: int, rng: random.Random) -> None:
    __tracebackhide__ = True
    search = Search(rule, rng)
    search.run()
    if not search.found:
        why = "its pattern refused every operand"
        if search.built is not None:
            why = f"for instance, {rule.explain(search.built)}"
        hint = "if it needs particular ops around its pattern, test it with assert_same_results"
        raise AssertionError(f"the rule {rule.name} never fired: {why}\nhint: {hint}")
    tally = pass_trials.hold(
        _cases(rule, search, rng),
        lambda graph, outputs: rewrite(graph, [rule], outputs),
        approximate=rule.approximate,
        max_examples=count,
        heading=f"the rule {rule.name} is wrong: ",
    )
    reason = "never gave results to compare: each graph failed, or its result was not finite"
    assert tally.compared, f"the rule {rule.name} {reason}"


def _cases(rule: Rule, search: Search, rng: random.Random) -> Iterator[Case]:
    """Goes round the dtypes and ranks, from float32, so that each has a case before any has two."""
    kinds = list(search.found.values())
    rng.shuffle(kinds)
    kinds.sort(key=lambda some: all(x.dtype is not float32 for x in some[0].operands))
    for lap in itertools.count():
        for some in kinds:
            arguments = rng.choice(some)
            try:
                yield _case(
                    rule,
                    arguments,
                    search.numbers,
                    Dice(rng),
                    is_plain=lap == 0 and len(kinds) > 20,
                )
            except Exception:  # the pattern may need static sizes, or distinct operands
                yield _case(rule, arguments, search.numbers, Dice(rng), is_plain=True)


def _case(
    rule: Rule, arguments: Arguments, numbers: Sequence[float], g: Dice, is_plain: bool
) -> Case:
    """The pattern on new inputs. Unless `is_plain`, with named sizes and other ops around it."""

    def is_chosen(chance: float) -> bool:
        return not is_plain and g.rng.random() < chance

    sizes: dict[int, Size] = {}
    is_symbolic, tensors = is_chosen(0.5), list[Output]()
    with g.graph:
        for dtype, shape, is_constant in arguments.operands:
            within = (0, 1) if dtype in INTEGER and g.rng.random() < 0.3 else None  # an index
            is_tame = is_constant and (rule.approximate or g.flag())
            value = g.array(dtype, shape, (1, 4) if is_tame else within, wide=not rule.approximate)
            if numbers and dtype in NUMBER and g.rng.random() < 0.3:
                value = _with_one_of(numbers, value, g.rng)
            for size in shape:
                if size not in sizes or is_chosen(0.1):
                    sizes[size] = g.size_of(size) if is_symbolic else size
            x = constant(value) if is_constant else g.placeholder(value, [sizes[n] for n in shape])
            twins = [each for each in tensors if each.type is x.type]
            x = twins[0] if twins and is_chosen(0.1) else x
            tensors.append(check_numerics(x, "") if dtype in FLOAT and is_chosen(0.05) else x)
        g.graph.defer_errors = False
        result = rule.pattern(*tensors, **arguments.values).as_output()
        # An output keeps its name through an Identity, so dropping that one would change nothing.
        fetches = [identity(result) if is_chosen(0.2) or result.op.is_a(Identity) else result]
        if (inner := _inner(result, tensors)) and is_chosen(0.15):
            shared = g.choice(inner)
            fetches.append(identity(shared) if g.flag() else shared)
    return attrs.evolve(g.case(fetches), expected={})


def _with_one_of(numbers: Sequence[float], value: Array, rng: random.Random) -> Array:
    """`value` with one of the rule's own numbers as every other element, if its dtype holds it."""
    with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        value = np.array(value)
        value.flat[::2] = np.array(rng.choice(numbers), value.dtype)
    return value


def _inner(result: Output, tensors: Sequence[Output]) -> list[Output]:
    return [x for op in needed([result], tensors) if op is not result.op for x in op.outputs]

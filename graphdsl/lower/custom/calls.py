"""Calls a user's rule, and holds what it returns to the op's types."""

import traceback
from collections.abc import Sequence

from graphdsl.errors import InternalError, UnimplementedError
from graphdsl.ir.locations import is_users
from graphdsl.lower.builder import Builder
from graphdsl.lower.custom.emitter import Emitter, HloValue
from graphdsl.lower.custom.fragments import Fragment, RuleUse
from graphdsl.lower.values import OPAQUE, TextBlock, Value


def call_rule(b: Builder, use: RuleUse, operands: Sequence[Value]) -> tuple[list[Value], Fragment]:
    """Writes the rule's statements at static sizes, and returns the op's results.

    Barriers on both sides keep XLA from merging the rule's arithmetic with that of other ops.
    """
    signature, emitter = use.signature, Emitter(b)
    given = [x if x.origins == OPAQUE else b.sealed(x) for x in operands]

    def build(*values: HloValue) -> object:
        grouped = signature.spec.op_class.schema.grouped(values, signature.spec.arity)
        return use.rule.function(emitter, signature.op, *grouped)

    start = len(b.lines)
    try:
        results = emitter._call(build, given)
    except NotImplementedError as error:
        what = f"does not cover this use: {error}".removesuffix(": ")
        raise UnimplementedError([use.diagnostic(what, *_raised_at(error))]) from error
    except Exception as error:
        what = f"failed with {type(error).__name__}: {error}"
        raise InternalError([use.diagnostic(what, *_raised_at(error))]) from error
    if (types := tuple(x.type for x in results)) != signature.results:
        found, wanted = (", ".join(map(str, each)) for each in (types, signature.results))
        raise InternalError([use.diagnostic(f"returns ({found}), but the op gives ({wanted})")])
    block = TextBlock(list({x.name: x for x in given}.values()), b.lines[start:], results)
    fragment = Fragment(use, block, emitter._targets, emitter._attributes)
    return list(map(b.sealed, results)), fragment


def _raised_at(error: Exception) -> list[str]:
    """A note with the last of the user's lines on the way to an error."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users(each.filename)]
    return [f"it stopped at {each.filename}:{each.lineno}" for each in frames[-1:]]

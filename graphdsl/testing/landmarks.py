"""The integers near which an op's rules are likely to change their behaviour."""

import inspect
from collections.abc import Iterator
from types import CodeType

from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.types.sizes.dims import to_poly
from graphdsl.testing import mutation
from graphdsl.testing.replays import MOST_ELEMENTS


def landmarks(signature: Signature) -> list[int]:
    """The integers in the result sizes, the requirements, the attributes and the rules' code."""
    spec = signature.spec
    found = {*_in_sizes(signature), *mutation.integers((spec, [])), *_in_code(spec.op_class)}
    return sorted({abs(each) for each in found if 1 < abs(each) < MOST_ELEMENTS})


def _in_sizes(signature: Signature) -> Iterator[int]:
    polys = [to_poly(size) for t in signature.results if t.shape.rank for size in t.shape]
    polys += [poly for need in signature.requirements for poly, _ in need.condition.clause]
    polys += signature.spec.sizes
    seen = set()
    while polys:
        if (poly := polys.pop()) in seen:
            continue
        seen.add(poly)
        for monomial, coefficient in poly.terms:
            yield coefficient
            yield poly.offset // coefficient  # where `4*n - 1000` changes sign
            for atom in monomial:
                polys += [*atom.args, *(atom.limits.ends if atom.limits else ())]


def _in_code(op_class: type[Op]) -> set[int]:
    """A test such as `isinstance(n, int) and n > 5000` leaves no trace in any expression."""
    values: list[object] = []
    for base in op_class.__mro__[: op_class.__mro__.index(Op)]:
        for name, member in vars(base).items():
            values.append(member)
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and name not in ("__init__", "sample"):
                values.append(function.__code__)
                values += map(function.__globals__.get, function.__code__.co_names)
    found = set()
    while values:
        value = values.pop()
        if inspect.isfunction(value):  # a helper that a rule calls
            values.append(value.__code__)
        elif isinstance(value, CodeType):
            values += value.co_consts
        elif type(value) is int:
            found.add(value)
    return found

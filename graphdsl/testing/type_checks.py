"""Holds the inferred types and requirements of a valid case to its expected values."""

from graphdsl.errors import GraphError, ValidationError
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.graph import validate
from graphdsl.ir.nodes import Output
from graphdsl.ir.opdef.constraints import Fault
from graphdsl.ir.opdef.signature import Signature
from graphdsl.ir.traversal import declared_symbols
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.bindings import Bindings
from graphdsl.ir.types.sizes.dims import symbols_in, to_poly
from graphdsl.ir.types.sizes.notation import clause_text
from graphdsl.testing.case import Case


def check_accepted(case: Case) -> None:
    """Asserts that the rules accept a case that NumPy does, and give it NumPy's types."""
    assert case.expected is not None
    try:
        validate(case.graph)
    except ValidationError as error:
        faulty = (op.signature for op in case.graph.operations if op.signature.fault)
        cause = next(map(_error_in_expansion, faulty), None)
        reason = f"not complete: NumPy accepts this, but the rules say {error}"
        raise AssertionError(reason) from cause
    _check_types(case, case.expected)
    _check_requirements(case)


def _error_in_expansion(signature: Signature) -> BaseException | None:
    """Runs a faulty `expand` again, since a stored fault has lost the user's traceback."""
    if "in its expansion" not in str(signature.fault):
        return None
    try:
        expansion(signature)
    except Fault as fault:
        return origin(fault)
    return None


def origin(fault: Fault) -> BaseException:
    """The error whose traceback goes through the user's `expand`."""
    hidden = fault.__context__ if fault.__suppress_context__ else None
    return hidden if isinstance(hidden, GraphError) else fault


def _check_types(case: Case, expected: dict[Output, Array]) -> None:
    sizes = dict(case.dims)
    for x, value in expected.items():
        actual = f"{value.dtype}{list(value.shape)}"
        unsound = f"not sound: the rule gives {x.name} the type {x.type}, but NumPy gives {actual}"
        assert value.dtype == x.dtype.dtype and x.rank in (None, value.ndim), unsound
        undeclared = any(each.rank is None for each in x.op.inputs or [x])
        if undeclared or _is_sized_by_data(x.op.signature):
            for size, length in zip(x.shape if x.rank else (), value.shape, strict=False):
                for name in symbols_in(size):
                    sizes.setdefault(name, length)
        else:
            known = x.rank is not None and declared_symbols([x]) <= sizes.keys()
            assert known, f"not precise: {x.name} is {x.type}, though data decides nothing"
        assert x.rank is None or x.shape.evaluate(sizes) == value.shape, unsound
        for symbol in solver.limited_symbols(map(to_poly, x.shape if x.rank else ())):
            for clause in solver.limit_clauses(symbol):
                is_decided = solver.symbols_of((clause,)) <= sizes.keys()
                holds = not is_decided or solver.satisfies(sizes, (clause,))
                assert holds, f"{unsound}, though its bounds say {clause_text(clause)}"


def _check_requirements(case: Case) -> None:
    sizes = Bindings(case.dims)
    for operation in case.graph.operations:
        for need in operation.signature.requirements:
            strict = (
                f"not complete: NumPy accepts this, but {operation.name} requires {need.condition}"
            )
            assert not sizes.rules_out(need.condition), strict


def _is_sized_by_data(signature: Signature) -> bool:
    inner = signature.body.operations if signature.body else ()
    own = signature.spec.op_class.SIZED_BY_DATA
    return own or any(_is_sized_by_data(operation.signature) for operation in inner)

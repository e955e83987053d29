"""Plays one script, and holds the op's type rules to its reference there. Nothing is compiled."""

import random
import time
from collections.abc import Sequence

import attrs
import numpy as np

from graphdsl.errors import GraphError
from graphdsl.ir.check.inference import expansion
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.opdef.constraints import Fault, ValueFault
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.opdef.signature import Signature, Spec
from graphdsl.ir.operands import prepare
from graphdsl.ir.types.dtypes import Array
from graphdsl.testing import mutation, type_checks
from graphdsl.testing.allowance import TooCostly, allowance
from graphdsl.testing.blame import blamed, describe
from graphdsl.testing.case import Case
from graphdsl.testing.draws import by_reference
from graphdsl.testing.replays import STATIC, Player, Script, afford


@attrs.define
class Trial:
    """What came of a script."""

    script: Script
    """The draws that the sample took, which may be fewer or more than it was given."""
    use: mutation.Use | None = None
    signature: Signature | None = None
    case: Case | None = None
    error: Exception | None = None
    """The failure, with a note that shows the op."""
    is_costly: bool = False
    seconds: float = 0.0


def attempt(op_class: type[Op], script: Script, rng: random.Random | None = None) -> Trial:
    """Checks the use with its sizes as the script declares them, and then as integers."""
    g, trial = Player(script, rng, dense=op_class.SIZED_BY_DATA), Trial(script)
    try:
        with allowance():
            start = time.monotonic()
            try:
                _play(g, op_class, trial)
            finally:
                trial.seconds = time.monotonic() - start
    except TooCostly:
        trial.is_costly = True
    except Exception as error:
        trial.error = error
    trial.script = g.played
    return trial


def _play(g: Player, op_class: type[Op], trial: Trial) -> None:
    try:
        with blamed(g.dims):
            spec, inputs = prepare(g.graph.scope, op_class.sample(g))
    except (GraphError, MemoryError):
        if any(op.signature.fault for op in g.graph.operations):
            return
        raise
    except Exception:  # a sample may count on small sizes, and is not what is being tested
        return
    if any(op.signature.fault for op in g.graph.operations):
        return
    operands = [g.values[x] for x in inputs]
    use: mutation.Use = spec.with_sizes(g.value_of), operands
    trial.use = use
    if edit := trial.script.edit:
        edited = mutation.with_integer(use, edit.place, edit.value, edit.with_equals)
        if edited is None:
            return
        use = edited
        for x in use[1]:
            afford(x.shape)
        g = Player(Script(form=trial.script.form))
        spec, inputs = use[0], _declared(g, use[1])
    operation = _added(g, spec, inputs)
    trial.signature = operation.signature
    for y in () if operation.signature.fault else operation.outputs:
        afford(y.shape.evaluate(g.dims) if y.rank else ())
    try:
        outcome = _by_reference(g, operation, use)
    except ValueFault:  # the elements are at fault, and they say nothing of types
        return
    _judge(trial, g, operation, outcome)
    if trial.script.form != STATIC and not spec.regions:  # a run applies the rules to integers
        g, trial.case = Player(Script()), None
        _judge(trial, g, _added(g, use[0], _declared(g, use[1])), outcome)


def _declared(g: Player, operands: Sequence[Array]) -> tuple[Output, ...]:
    return tuple(map(g.holding, operands))


def _added(g: Player, spec: Spec, inputs: tuple[Output, ...]) -> Operation:
    with blamed(g.dims):
        return g.graph.scope.apply(spec, inputs)


def _by_reference(
    g: Player, operation: Operation, use: mutation.Use
) -> Sequence[Array] | Exception:
    """The reference's results, or the error with which it refuses."""
    if operation.is_a(Placeholder) and not operation.signature.fault:
        return [g.values[x] for x in g.evaluate(operation)]
    spec, operands = use

    def outcome_on(arrays: Sequence[Array]) -> Sequence[Array] | Exception:
        try:
            return by_reference(spec, arrays, g.value_of)
        except (ValueFault, MemoryError):
            raise
        except Exception as error:
            return error

    outcome = outcome_on(operands)
    if isinstance(outcome, Exception) and not operation.signature.fault:
        # A few of NumPy's functions, such as `view`, refuse an array only for its strides.
        return outcome_on([np.array(x, order="C") for x in operands])
    return outcome


def _judge(
    trial: Trial, g: Player, operation: Operation, outcome: Sequence[Array] | Exception
) -> None:
    is_static = g.played.form == STATIC
    signature, is_valid = operation.signature, not isinstance(outcome, Exception)
    try:
        if not isinstance(outcome, Exception):
            g.record(operation, outcome)
        case = trial.case = g.case(operation.outputs, is_valid)
        if isinstance(outcome, Exception):
            if is_static and not signature.fault:
                refusal = "not complete: NumPy refuses this, but the rules accept it"
                raise AssertionError(refusal) from outcome
            return
        type_checks.check_accepted(case)
        if is_static:
            _check_expansion(signature, outcome)
    except Exception as error:
        error.add_note(f"The smallest case is {describe(signature, g.dims)}")
        raise


def _check_expansion(signature: Signature, results: Sequence[Array]) -> None:
    """Holds an expansion's types to the reference, where `infer` gives the op types of its own."""
    if not (signature.op.defines("infer") and signature.op.defines("expand")):
        return
    try:
        built = expansion(signature).results
    except Fault as fault:
        reason = f"not complete: NumPy accepts this, but the rules say {fault}"
        raise AssertionError(reason) from type_checks.origin(fault)
    for y, value in zip(built, results, strict=True):
        fits = y.dtype.dtype == value.dtype and y.shape.is_compatible_with(value.shape)
        actual = f"{value.dtype}{list(value.shape)}"
        assert fits, f"not sound: the expansion gives {y.type}, but NumPy gives {actual}"

"""An exception in a user's rule comes with the smallest case, and with the user's traceback."""

import traceback

import pytest
from hypothesis import given, settings

import graphdsl as gd
from graphdsl.extend import FLOAT, Input, Op, expect, result
from graphdsl.testing import check_op, graphs, op_cases


def broken_in(rule, least=3, raises=KeyError):
    """An op of which one rule raises from a length of `least` up."""

    def fail_in(name, length):
        if name == rule and isinstance(length, int) and length >= least:
            raise raises("the user's own mistake")

    class Scale(Op):
        x: Input
        factor: int = 2
        y: gd.Output = result()

        def check(self):
            expect(self.x, FLOAT, min_rank=1)
            fail_in("check", self.x.shape[0])

        def infer(self):
            fail_in("infer", self.x.shape[0])
            return self.x.type

        def expand(self, scope):
            fail_in("expand", self.x.shape[0])
            return self.x * self.factor

        def reference(self, x):
            fail_in("reference", len(x))
            return x * x.dtype.type(self.factor)

        def vjp(self, scope, dy):
            fail_in("vjp", self.x.shape[0])
            return dy * self.factor

        @classmethod
        def sample(cls, g):
            return cls(g.tensor(FLOAT, min_rank=1), g.integer(5, 9))

    return Scale


def report(raised):
    """The notes, and the whole of what Python prints."""
    return "\n".join(raised.value.__notes__), "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("least", [3, 20])
@pytest.mark.parametrize("rule", ["check", "infer", "reference"])
def test_a_rule_that_raises_while_a_case_is_drawn(rule, least):
    with pytest.raises((KeyError, AssertionError, gd.errors.InternalError)) as raised:
        check_op(broken_in(rule, least), 30)
    notes, printed = report(raised)
    assert f"Scale(x: float32[{least}], factor=5)" in notes
    assert f", in {rule}\n" in printed and ", in fail_in\n" in printed


@pytest.mark.parametrize("rule", ["expand", pytest.param("vjp", marks=pytest.mark.slow)])
def test_a_rule_that_raises_later(rule):
    with pytest.raises((KeyError, gd.errors.GraphError)) as raised:
        check_op(broken_in(rule), 30)
    notes, printed = report(raised)
    assert "Scale" in notes and "factor=5" in notes
    assert f", in {rule}\n" in printed and ", in fail_in\n" in printed


@pytest.mark.parametrize("has_infer", [True, False])
def test_an_invalid_op_in_an_expansion(has_infer):
    op_class = broken_in("expand", raises=lambda _: gd.reshape(gd.zeros([2]), [3]))
    if not has_infer:
        del op_class.infer
        op_class = type("Scale", (op_class,), {})
    with pytest.raises(AssertionError, match="in its expansion") as raised:
        check_op(op_class, 30)
    notes, printed = report(raised)
    assert "Scale" in notes and "factor=5" in notes
    assert ", in expand\n" in printed and ", in fail_in\n" in printed


@pytest.mark.parametrize("rule", ["infer", "reference"])
@pytest.mark.parametrize("strategy", [op_cases, lambda op: graphs(1, [op])], ids=["op", "graph"])
def test_the_strategies_name_the_op(strategy, rule):
    @settings(max_examples=200)
    @given(strategy(broken_in(rule)))
    def draw(case):
        pass

    with pytest.raises((KeyError, gd.errors.InternalError)) as raised:
        draw()
    assert "Scale(x: float32[3], factor=5)" in report(raised)[0]


def test_a_rule_that_raises_on_a_symbolic_size():
    class Capped(broken_in(None)):
        def check(self):
            min(self.x.shape[0], 16)

    with pytest.raises(gd.errors.ValidationError, match="min_size") as raised:
        check_op(Capped)
    assert "Capped(x: float32[n], factor=5), where n = " in report(raised)[0]

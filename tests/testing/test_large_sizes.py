"""`check_op` finds type rules that are wrong only at large sizes, and stays cheap doing so."""

import itertools
import signal
import sys

import hypothesis.core
import numpy as np
import pytest
from hypothesis import find, settings

import graphdsl as gd
from graphdsl import ops
from graphdsl.extend import FLOAT, Input, Op, TensorType, equal, expect, require, result, same_dtype
from graphdsl.testing import allowance, check_op, large_sizes, op_cases, shapes

DEFAULT_EXAMPLES = settings.get_profile("default").max_examples


class Rows(Op):
    """A correct op that copies its operand. Each subclass breaks one thing."""

    x: Input
    y: gd.Output = result()

    def rows(self, n):
        return n

    def infer(self):
        n, *rest = expect(self.x, FLOAT, min_rank=1).shape
        return TensorType(self.x.dtype, [self.rows(n), *rest])

    def reference(self, x):
        return x[:]

    @classmethod
    def sample(cls, g):
        return cls(g.tensor(FLOAT, min_rank=1))


def with_rule(rows, base=Rows):
    return type("Faulty", (base,), {"rows": lambda self, n: rows(n)})


def is_multiple_of_64(n):
    """1 at 64, 128 and so on, and 0 elsewhere."""
    return n // 64 - gd.max_size(n - 1, 0) // 64


def is_static(n):
    return isinstance(n, int)


RULES = {
    "capped": (lambda n: gd.min_size(n, 16), 17),
    "capped if static": (lambda n: min(n, 16) if is_static(n) else n, 17),
    "capped if symbolic": (lambda n: n if is_static(n) else gd.min_size(n, 16), 17),
    "multiples": (lambda n: n + is_multiple_of_64(n), 64),
    "multiples if static": (lambda n: n + (is_static(n) and n > 0 and n % 64 == 0), 64),
    "multiples if symbolic": (lambda n: n if is_static(n) else n + is_multiple_of_64(n), 64),
}


@pytest.fixture
def failure(monkeypatch):
    """Gives the error that `check_op` raises, and the case that it shrinks to."""
    found, shrink = [], large_sizes.shrink
    monkeypatch.setattr(large_sizes, "shrink", lambda *a: found.append(shrink(*a)) or found[-1])

    def of(op_class, verdict, max_examples=None):
        with pytest.raises(AssertionError, match=verdict) as raised:
            check_op(op_class, max_examples)
        return raised.value, found[-1].case

    return of


def fed_shapes(case):
    return [value.shape for value in case.feeds.values()]


@pytest.mark.parametrize("name", RULES)
def test_a_rule_that_is_wrong_at_large_sizes_shrinks_to_the_least(name, failure):
    rule, least = RULES[name]
    error, case = failure(with_rule(rule), "not sound")
    assert fed_shapes(case) == [(least,)]
    assert len(case.graph) == 2
    assert error.__notes__[-1].endswith(repr(case))
    assert len("".join(error.__notes__[:-1])) < 100


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_every_seed_finds_it(name, failure, monkeypatch):
    rule, least = RULES[name]
    # Only the search at large sizes depends on the seed here, so the small cases are left out.
    monkeypatch.setattr("graphdsl.testing.properties._hold", lambda *args: None)
    for seed in range(20):
        monkeypatch.setattr(hypothesis.core, "global_force_seed", seed)
        monkeypatch.setattr(large_sizes, "settings", _seeded)
        _, case = failure(with_rule(rule), "not sound", DEFAULT_EXAMPLES)
        assert (fed_shapes(case), len(case.graph)) == ([(least,)], 2)


def _seeded(**options):
    return settings(**options, derandomize=False)


@pytest.mark.parametrize(
    ("rule", "least"),
    [
        (lambda n: n if is_static(n) else gd.min_size(n, int("70001")), 70_002),
        (lambda n: n + (is_static(n) and n == 777), 777),
    ],
    ids=["in the expression", "in the code"],
)
def test_sizes_around_the_rules_own_integers_are_tried(rule, least, failure):
    class Vector(Rows):
        rows = staticmethod(rule)

        @classmethod
        def sample(cls, g):
            return cls(g.tensor(FLOAT, [g.size()]))

    _, case = failure(Vector, "not sound", 30)
    assert fed_shapes(case) == [(least,)]
    assert [value.strides for value in case.feeds.values()] == [(0,)]


def test_an_axis_that_no_size_gave_grows_too(failure):
    class Fixed(Rows):
        @classmethod
        def sample(cls, g):
            return cls(g.tensor(FLOAT, [3]))

    _, case = failure(with_rule(RULES["capped"][0], Fixed), "not sound")
    assert fed_shapes(case) == [(17,)]


class Dot(Op):
    a: Input
    b: Input
    y: gd.Output = result()

    def check(self):
        require(self.a.rank == self.b.rank == 1, "it takes vectors")
        self.check_lengths(self.a.shape[0], self.b.shape[0])

    def check_lengths(self, n, m):
        require(equal(n, m), "the lengths differ")

    def infer(self):
        return TensorType(same_dtype(FLOAT, self.a, self.b), ())

    def reference(self, a, b):
        return np.vdot(a, b).astype(a.dtype)

    @classmethod
    def sample(cls, g):
        a = g.tensor(gd.float32, [g.size()])
        return cls(a, g.tensor(a.dtype, g.alike(a.shape)))


def test_related_axes_grow_together(failure):
    class Strict(Dot):
        def check_lengths(self, n, m):
            super().check_lengths(n, m)
            require(m <= 40, "it is too long")

    _, case = failure(Strict, "not complete: NumPy accepts")
    assert fed_shapes(case) == [(41,), (41,)]


def test_a_requirement_that_lapses_at_large_sizes_is_found(failure):
    class Lenient(Dot):
        def check_lengths(self, n, m):
            require(equal(n, m) | (n > 20), "the lengths differ")

    error, case = failure(Lenient, "not complete: NumPy refuses")
    assert fed_shapes(case)[0] == (21,)
    assert isinstance(error.__cause__, ValueError)


def test_an_expansion_is_held_to_the_reference(failure):
    class Cut(Rows):
        def expand(self, scope):
            return self.x[:200]

    _, case = failure(Cut, "the expansion gives", 20)
    assert fed_shapes(case) == [(201,)]


@pytest.mark.parametrize("greed", ["time", "memory"])
@pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")
def test_a_greedy_reference_is_stopped(greed, monkeypatch):
    import resource

    monkeypatch.setattr(allowance, "MOST_SECONDS", 0.02 if greed == "time" else 60)
    entered, finished = [], []

    class Greedy(Rows):
        def reference(self, x):
            if len(x) > 40:
                entered.append(len(x))
                if greed == "time":
                    for _ in itertools.count():
                        pass
                np.empty(2 * allowance.MOST_BYTES, np.uint8)
                finished.append(len(x))
            return x[:]

    def state():
        return signal.getsignal(signal.SIGALRM), resource.getrlimit(resource.RLIMIT_DATA)

    before = state()
    check_op(Greedy)
    assert entered and not finished
    assert state() == before


def test_an_op_that_is_never_cheap_gets_a_warning():
    class Huge(Rows):
        def reference(self, x):
            if len(x) > 7:
                raise MemoryError
            return x[:]

        @classmethod
        def sample(cls, g):
            return cls(g.tensor(FLOAT, [g.size()]))

    with pytest.warns(UserWarning, match="Huge was not checked at large sizes"):
        large_sizes.hold(Huge, 2)


def test_a_sample_may_count_on_small_sizes():
    seen = []

    class Table(Rows):
        @classmethod
        def sample(cls, g):
            seen.append(g.value_of(g.size()))
            return cls(g.tensor(FLOAT, [list(range(8))[seen[-1]]]))

    with pytest.warns(UserWarning, match="Table was not checked at large sizes"):
        check_op(Table)
    assert max(seen) > 7


def test_the_public_strategies_give_long_axes():
    search = settings(max_examples=1000, derandomize=True)
    shape = find(shapes(symbolic=False), lambda shape: max(shape, default=0) > 40, settings=search)
    assert list(shape) == [41]
    case = find(op_cases(ops.MatMul), lambda case: max(fed_shapes(case)[0]) > 40, settings=search)
    assert fed_shapes(case)[0] == (41,)

"""Random programs that change sizes in every way, each run by plain NumPy as the judge.

A program is built once, with named sizes, and is then tried at several points within their bounds.
At a point, NumPy refuses some steps. Each tensor that it does compute must have the size that the
graph inferred, whatever the other steps require.
"""

import operator
import random

import numpy as np

import graphdsl as gd
from graphdsl.ir.types.sizes import solver
from graphdsl.ir.types.sizes.dims import name_of, to_poly

MOST_ELEMENTS = 400


class NumPy:
    """What the steps need of `gd`, on arrays."""

    concat, prod, max = np.concat, np.prod, np.max
    minimum, maximum, where, stack, arange = np.minimum, np.maximum, np.where, np.stack, np.arange
    split, tile, pad, count_nonzero = np.split, np.tile, np.pad, np.count_nonzero
    constant, unique_values = np.int64, np.unique

    def sum(x):
        return np.sum(x, dtype=x.dtype)

    def shape(x):
        return np.array(x.shape, np.int64)

    def reshape(x, shape):
        if min(shape) < -1:
            raise ValueError("NumPy would read it as -1")
        return np.reshape(x, shape)

    def ones(shape, dtype):
        return np.ones(shape, np.int32)

    def top_k(x, k):
        if not 0 <= k <= x.shape[-1]:
            raise ValueError("there are not k elements")
        return (np.sort(x)[..., ::-1][..., :k],)

    def as_size(t):
        if t < 0:
            raise ValueError("no size is negative")
        return int(t)

    def ensure_shape(x, shape):
        if not isinstance(shape[0], str) and tuple(shape) != x.shape:
            raise ValueError("the shape differs")
        return x

    def cond(pred, if_true, if_false):
        return if_true() if pred else if_false()

    def while_loop(keep_going, body, state):
        while keep_going(*state):
            state = body(*state)
            if state[1].size > MOST_ELEMENTS:
                raise OverflowError
        return state


def number(r, count, depth):
    """Draws an integer scalar that is computed from the shapes of the first `count` tensors."""
    i, axis, value = r.randrange(count), r.choice([0, -1]), r.choice([0, 1, 1, 2, 2, 3, 4, -1])
    if depth == 0 or r.random() < 0.45:
        return r.choice(
            [
                *[lambda xp, t: xp.shape(t[i])[axis]] * 5,
                *[lambda xp, t: xp.constant(value)] * 3,
                lambda xp, t: xp.prod(xp.shape(t[i])),
                lambda xp, t: xp.count_nonzero(t[i] > 1),
            ]
        )
    a, b = number(r, count, depth - 1), number(r, count, depth - 1)
    join = r.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    return r.choice(
        [
            *[lambda xp, t: join(a(xp, t), b(xp, t))] * 5,
            lambda xp, t: xp.minimum(a(xp, t), b(xp, t)),
            lambda xp, t: xp.maximum(a(xp, t), b(xp, t)),
            lambda xp, t: xp.sum(xp.stack([a(xp, t), b(xp, t)])),
            lambda xp, t: xp.where(a(xp, t) < 0, b(xp, t), a(xp, t)),
        ]
    )


def step(r, count, depth=0):
    """Draws a function from the first `count` tensors, which are vectors, to another."""
    i, j = (max(r.randrange(count), r.randrange(count)) for _ in range(2))
    a, b = (number(r, count, r.choice([0, 1, 1, 2])) for _ in range(2))
    c = r.choice([1, 2, 2, 3, 4, 6])
    start, stop = (r.choice([None, None, 0, 1, 2, -1, -2, 5, 2**63 - 1]) for _ in range(2))
    stride, name = r.choice([1, 1, 2, 3, -1, -2]), f"kept{count}"
    steps = [
        lambda xp, t: t[i][start:stop:stride],
        lambda xp, t: t[i][: a(xp, t)],
        lambda xp, t: t[i][a(xp, t) : b(xp, t) : stride],
        lambda xp, t: t[i][: t[j].shape[0]],
        lambda xp, t: t[i] + t[j],
        lambda xp, t: t[i] + t[j],
        lambda xp, t: t[i] + xp.ones([c + 2], dtype=gd.int32)[: t[i].shape[0]],
        lambda xp, t: xp.concat([t[i], t[j]]),
        lambda xp, t: t[j] + t[i] @ t[j],
        lambda xp, t: t[j] + xp.max(t[i]),
        lambda xp, t: t[j] + t[i][c - 2],
        lambda xp, t: xp.split(t[i], c)[0],
        lambda xp, t: xp.reshape(t[i], xp.stack([xp.constant(-1), a(xp, t)]))[:, 0],
        lambda xp, t: xp.reshape(t[i][:, None] + t[j], xp.shape(t[i]) * xp.shape(t[j])),
        lambda xp, t: xp.reshape(t[i], [xp.maximum(a(xp, t), 0)]),
        lambda xp, t: xp.pad(t[i], [(a(xp, t), c % 2)]),
        lambda xp, t: xp.tile(t[i], [xp.as_size(a(xp, t))]),
        lambda xp, t: xp.top_k(t[i], a(xp, t))[0],
        lambda xp, t: xp.arange(a(xp, t), b(xp, t), stride, dtype=np.int32),
        lambda xp, t: xp.ones([a(xp, t)], dtype=gd.int32),
        lambda xp, t: xp.ensure_shape(t[i], t[j].shape),
        lambda xp, t: t[i][t[i] > 1],
        lambda xp, t: xp.unique_values(t[i]),
    ]
    if depth:
        return r.choice(steps)
    first, second = step(r, count, 1), step(r, count, 1)
    turn = step(r, count + 1, 1)

    def loop(xp, t):
        state = (xp.constant(0), t[i])
        return xp.while_loop(lambda k, x: k < c - 1, lambda k, x: (k + 1, turn(xp, [*t, x])), state)

    def branches(xp, t, if_false):
        return xp.cond(xp.sum(t[i]) > 3, lambda: first(xp, t), lambda: if_false(xp, t))

    steps += [
        lambda xp, t: xp.ensure_shape(t[i][t[i] > 0], [name]),
        lambda xp, t: branches(xp, all_computed(t), second),
        lambda xp, t: branches(xp, all_computed(t), lambda xp, t: t[j]),
        lambda xp, t: loop(xp, all_computed(t))[1],
    ]
    return r.choice(steps)


def all_computed(tensors):
    """A graph computes what a region captures even if the region does not run."""
    if any(type(x) is Refused for x in tensors):
        raise ValueError("an operand was refused")
    return tensors


class Refused:
    """Stands for a tensor that NumPy could not compute. So cannot any step that reads it."""

    def _refuse(self, *_, **__):
        raise ValueError("an operand was refused")

    __getattr__ = __getitem__ = __add__ = __radd__ = __gt__ = __matmul__ = __rmatmul__ = _refuse


class Program:
    def __init__(self, seed):
        self.r = r = random.Random(seed)
        self.bounds, self.steps, self.tensors = {}, [], []
        with gd.Graph() as self.graph:
            for name in "nmk"[: r.randint(1, 3)]:
                multiple, low = r.choice([1, 1, 1, 2, 3]), r.choice([0, 0, 0, 1, 2])
                high = r.choice([None, None, low + 2, 4, 6])
                self.bounds[name] = [n for n in range(low, (high or 9) + 1) if n % multiple == 0]
                size = gd.dim(name, low, high, multiple)
                self.tensors.append(gd.placeholder(gd.int32, [size], name))
            self.inputs = list(self.tensors)
            for _ in range(r.choice([2, 3, 3, 4, 4, 5, 7])):
                function, error = step(r, len(self.tensors)), None
                try:
                    self.tensors.append(function(gd, self.tensors))
                except gd.ValidationError as refusal:
                    error = refusal
                self.steps.append((function, error))

    def feeds(self):
        """An array for each input, at sizes that are often equal, 0, 1 or the ends of bounds."""
        r, same = self.r, self.r.randint(0, 6)
        sizes = [
            r.choice(
                [each[0], each[-1], r.choice(each), *[n for n in (1, same, same) if n in each]]
            )
            for each in self.bounds.values()
        ]
        return [np.array([r.randint(0, 3) for _ in range(n)], np.int32) for n in sizes]

    def by_numpy(self, arrays):
        values = list(arrays)

        def sizes():
            return named_sizes(p for p in zip(self.tensors, values, strict=False) if is_array(p[1]))

        for function, error in self.steps:
            try:
                with np.errstate(all="ignore"):
                    value = np.asarray(function(NumPy, values), np.int32)
            except (ValueError, IndexError, OverflowError):
                value = None
            if error is None:
                is_taken = value is not None and value.size <= MOST_ELEMENTS
                is_taken = is_taken and keeps_its_state(self.tensors[len(values)].op, sizes())
                values.append(value if is_taken else Refused())
            elif value is not None:  # a region is refused whether or not it would run
                assert is_in_region(error), f"NumPy takes what the graph refuses: {error}"
        return values

    def check(self, points=4, backend="numpy"):
        """Returns how many sizes it compared."""
        compared = 0
        with gd.Session(self.graph, backend) as session:
            for point in range(points):
                arrays = self.feeds()
                values = self.by_numpy(arrays)
                pairs = [p for p in zip(self.tensors, values, strict=True) if is_array(p[1])]
                compared += check_sizes(pairs)
                if point < 2:
                    self.check_run(session, dict(zip(self.inputs, arrays, strict=True)), *pairs[-1])
        return compared

    def check_run(self, session, feeds, y, expected):
        np.testing.assert_array_equal(session.run(y, feeds), expected, strict=True)
        sizes = {name: len(value) for name, value in zip(self.bounds, feeds.values(), strict=True)}
        for need in gd.requirements([y]):
            assert need.holds(sizes), f"it ran at {sizes}, but requires {need}"


def is_array(value):
    return type(value) is np.ndarray


def is_in_region(error):
    return any(each in str(error) for each in ("Cond", "While"))


def keeps_its_state(op, sizes):
    """False if a loop may require its state to keep a size that NumPy's lets change."""
    needs = tuple(need.condition.clause for need in op.signature.requirements if op.type == "While")
    return solver.symbols_of(needs) <= sizes.keys() and solver.satisfies(sizes, needs)


def named_sizes(pairs):
    sizes = {}
    for x, value in pairs:
        if name := name_of(x.shape[0]):
            sizes.setdefault(name, len(value))
    return sizes


def check_sizes(pairs):
    """Each tensor has its inferred size, within that size's bounds, and its facts hold."""
    sizes, compared = named_sizes(pairs), 0
    for x, value in pairs:
        (size,) = x.shape.evaluate(sizes)
        assert size in (None, len(value)), f"{x} has {len(value)} elements at {sizes}"
        compared += size is not None
        limited = solver.limited_symbols([to_poly(x.shape[0])])
        bounds = [clause for each in limited for clause in solver.limit_clauses(each)]
        for clause in [*bounds, *x.op.facts.clauses]:
            if solver.symbols_of((clause,)) <= sizes.keys():
                assert solver.satisfies(sizes, (clause,)), f"{x} breaks a fact at {sizes}"
    return compared

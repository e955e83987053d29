"""Building, `gradients` and `summarize` with 400 named sizes, against the same with 40."""

import functools
import gc
from collections.abc import Callable

import graphdsl as gd
from benchmarks.timing import report, seconds
from tests.support.large_graphs import forget

Model = Callable[[list[gd.Output]], gd.Output]


def joined(xs: list[gd.Output]) -> gd.Output:
    """One concat, and layers on its long size."""
    y = gd.concat([gd.tanh(x) for x in xs])
    for _ in range(4):
        y = gd.nn.softmax(y @ gd.ones((8, 8))) + y
    return gd.mean(y[1:] * y[:-1])


def equated(xs: list[gd.Output]) -> gd.Output:
    """A chain in which each op requires one more size to equal the first."""
    y = xs[0]
    for x in xs[1:]:
        y = gd.tanh(y @ (y.T @ x))
    return gd.sum(y)


def timed(model: Model, count: int, round_: int) -> dict[str, float]:
    forget()
    with gd.Graph() as graph:
        xs: list[gd.Output] = []
        ys: list[gd.Output] = []

        def build() -> None:  # with new names, of which nothing is remembered
            xs.extend(
                gd.placeholder(gd.float32, (f"n{round_}_{count}_{i}", 8)) for i in range(count)
            )
            ys.append(model(xs))

        times = {"building": seconds(build)}
        times["gradients"] = seconds(functools.partial(gd.gradients, ys[0], xs))
    return times | {"summarize": seconds(lambda: str(gd.summarize(graph)))}


gc.disable()
for model in (joined, equated):
    rounds = [(timed(model, 400, round_), timed(model, 40, round_)) for round_ in range(5)]
    for job in rounds[0][0]:
        many, few = ([each[side][job] for each in rounds] for side in (0, 1))
        report(f"{job}, {model.__name__}: 400 named sizes / 40", many, few)

"""Has Graphviz place the members of each box in rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphdsl.analysis.renderer import render

_MOST_EDGES = 300  # that Graphviz is given for a box. The longest others go straight.
_PREAMBLE = """digraph {
graph [splines=polyline nodesep=0.25 ranksep=0.4 nslimit=2 nslimit1=10 mclimit=0.5]
node [shape=box fixedsize=true height=0.5 label=""]
edge [arrowhead=none]"""
_POINTS = 72  # to an inch


class Sketch(NamedTuple):
    """A box to lay out. Graphviz sees only numbers, and none of a user's text."""

    widths: tuple[int, ...]
    edges: tuple[tuple[int, int], ...]
    first: tuple[int, ...]
    """The nodes that go in a row of their own at the top."""
    last: tuple[int, ...]


class Layout(NamedTuple):
    places: list[tuple[int, int]]
    """The row of each node, and the x of its middle."""
    routes: dict[tuple[int, int], list[int]]
    """For an edge, its x in each row that it crosses, from the top."""


def layouts(sketches: Sequence[Sketch], timeout: float | None) -> list[Layout]:
    """One run of Graphviz lays out all, and boxes that are alike only once."""
    distinct = list(dict.fromkeys(sketches))
    text = "\n".join(line for sketch in distinct for line in _dot(sketch))
    drawn = render(text, "plain", timeout).decode().replace("\\\n", "").split("stop\n")
    found = dict(zip(distinct, map(_read, drawn), strict=False))
    return [found[sketch] for sketch in sketches]


def _dot(sketch: Sketch) -> Iterator[str]:
    yield _PREAMBLE
    yield from (f"{i} [width={width / _POINTS:.2f}]" for i, width in enumerate(sketch.widths))
    for rank, nodes in {"source": sketch.first, "sink": sketch.last}.items():
        yield f"{{ rank={rank}; {' '.join(map(str, nodes))} }}" if nodes else ""
    kept = set(sorted(sketch.edges, key=lambda edge: abs(edge[1] - edge[0]))[:_MOST_EDGES])
    yield from (f"{a} -> {b}" for a, b in sketch.edges if (a, b) in kept)
    yield "}"


def _read(plain: str) -> Layout:
    """Reads Graphviz's plain format, in which y goes up."""
    lines = [line.split() for line in plain.splitlines()]
    nodes = {int(w[1]): (float(w[2]), float(w[3])) for w in lines if w[0] == "node"}
    heights = sorted({y for _, y in nodes.values()}, reverse=True)
    rows = {y: row for row, y in enumerate(heights)}
    places = [(rows[y], round(x * _POINTS)) for _, (x, y) in sorted(nodes.items())]
    routes = {}
    for words in (w for w in lines if w[0] == "edge"):
        a, b, count = map(int, words[1:4])
        top, bottom = sorted((places[a][0], places[b][0]))
        points = np.array(words[4 : 4 + 2 * count], float).reshape(-1, 2)
        xs, ys = points[points[:, 1].argsort()].T
        routes[a, b] = [round(x * _POINTS) for x in np.interp(heights[top + 1 : bottom], ys, xs)]
    return Layout(places, routes)

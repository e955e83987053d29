"""`draw`, and the Drawing that it gives: a picture, or a page to explore."""

import functools
import html
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from graphdsl.analysis import pictures
from graphdsl.analysis.differences import GraphDiff
from graphdsl.analysis.explorer.page import page
from graphdsl.analysis.marks import Marks, Times
from graphdsl.analysis.parts import Ops, Part
from graphdsl.analysis.renderer import render
from graphdsl.analysis.summary import check_depth
from graphdsl.errors import GraphError, InvalidArgumentError
from graphdsl.formats import disk
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here

_RENDERED = (".svg", ".png", ".pdf")
_MOST_NODES, _MOST_OPS = 150, 10_000  # in a notebook's SVG, and in the page for a bare graph
_NOTEBOOK_SECONDS = 10


def suffix_of(file: Path) -> str:
    """The suffix of a file that a drawing can be saved as."""
    if (suffix := file.suffix.lower()) not in (".html", ".dot", ".gv", *_RENDERED):
        reason = f"{str(file)!r} must end in .html, .dot, {', '.join(_RENDERED)}"
        raise InvalidArgumentError(here(reason))
    return suffix


def _or_text(form: Callable[["Drawing"], str | None]) -> Callable[["Drawing"], str | None]:
    """A form for a notebook, which shows text if it fails, as it does without Graphviz."""

    def shown(drawing: "Drawing") -> str | None:
        try:
            return form(drawing)
        except GraphError:
            return None

    return shown


@attrs.frozen(eq=False, repr=False)
class Drawing:
    """A picture of a graph. A notebook shows it as a page, or as SVG if it runs no scripts."""

    _part: Part
    _depth: int | None
    _marks: Marks

    @functools.cached_property
    def dot(self) -> str:
        """The picture as Graphviz's DOT text."""
        return pictures.dot_text(self._part, self._depth, self._marks)

    def svg(self, timeout: float | None = None) -> str:
        """Returns the picture as SVG text, which Graphviz's `dot` program renders.

        A missing `dot` is an UnavailableError. Taking more than `timeout` seconds is a
        DeadlineExceededError.
        """
        return render(self.dot, "svg", timeout).decode()

    def html(self, timeout: float | None = None, title: str = "Graph") -> str:
        """Returns a page on which to explore the graph, which needs no network. See `svg`."""
        return page(self._part, self._depth, self._marks, str(title), timeout)

    def save(self, path: disk.PathLike, timeout: float | None = None) -> None:
        """Writes `path`, whose suffix is `.html`, `.svg`, `.png`, `.pdf`, `.dot` or `.gv`.

        The last two need no Graphviz. The others do, with `timeout` as in `svg`. A picture that is
        too large for a PNG is an InvalidArgumentError.
        """
        file = disk.as_path(path)
        if (suffix := suffix_of(file)) in _RENDERED:
            disk.write_bytes(file, render(self.dot, suffix[1:], timeout))
        else:
            disk.write_text(file, self.html(timeout, file.stem) if suffix == ".html" else self.dot)

    @_or_text
    def _repr_html_(self) -> str | None:
        look = "width: 100%; height: 640px; border: 1px solid #d5dae1"
        content = html.escape(self.html(_NOTEBOOK_SECONDS))
        return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{content}"></iframe>'

    @_or_text
    def _repr_svg_(self) -> str | None:
        """The picture at its depth, or else at the greatest that stays legible."""
        depths = (d for d in (3, 2, 1) if self._depth is None or d < self._depth)
        for depth in self._depth, *depths:
            if len(pictures.folded(self._part.shown, depth)) <= _MOST_NODES:
                return attrs.evolve(self, depth=depth).svg(_NOTEBOOK_SECONDS)
        return None

    def __repr__(self) -> str:
        return f"<Drawing of {len(self._part.shown):,} ops>"

    def __str__(self) -> str:
        return self.dot


def draw(
    graph: Graph,
    depth: int | None = None,
    *,
    only: Ops | None = None,
    dims: Mapping[str, int] | None = None,
    diff: GraphDiff | None = None,
    profile: Times | None = None,
) -> Drawing:
    """Returns a picture of the graph, with scopes as boxes, types on edges and faulty ops in red.

    Names are shown to `depth` parts, so at 1 each top-level scope is folded into one node. None
    shows every op in a picture, and starts a page folded. `only` lists the ops to show, and `dims`
    gives values to sizes. A `diff` that leads to this graph, or a `profile`, colours it.

    The result has Graphviz's text as `.dot`, and the methods `svg()`, `html()` and `save(path)`,
    which need Graphviz; a notebook displays it.

    >>> with gd.Graph() as graph, gd.name_scope("layer"):
    ...     y = gd.exp(gd.placeholder(gd.float32, ("n", 3)))
    >>> "2 ops" in gd.draw(graph, depth=1).dot
    True
    """
    check_depth(depth)
    part = Part.of(as_graph(graph, "draw"), only, dims)
    return Drawing(part, depth, Marks.of(part.graph, diff, profile))


def _in_notebook(form: Callable[[Drawing], str | None]) -> Callable[[Graph], str | None]:
    return lambda graph: form(draw(graph)) if len(graph) <= _MOST_OPS else None


Graph._repr_html_ = _in_notebook(Drawing._repr_html_)
Graph._repr_svg_ = _in_notebook(Drawing._repr_svg_)

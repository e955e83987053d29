"""Puts a graph's data, and the scripts that show it, into one HTML file."""

import base64
import hashlib
import html
import importlib.resources
import json
import string

from graphdsl.analysis.explorer import panes
from graphdsl.analysis.explorer.boxes import Nest
from graphdsl.analysis.explorer.details import Details
from graphdsl.analysis.explorer.diagram import diagram
from graphdsl.analysis.marks import Marks
from graphdsl.analysis.parts import Part
from graphdsl.ir.locations import printable
from graphdsl.ir.text.printer import Writer

_SCRIPTS = ("model.js", "diagram.js", "panes.js", "details.js", "main.js")


def page(part: Part, depth: int | None, marks: Marks, title: str, timeout: float | None) -> str:
    """A page that starts with scopes open to `depth`. `timeout` is for Graphviz."""
    numbers = {op: number for number, op in enumerate(part.shown)}
    writer, nest = Writer(), Nest(part)
    texts = {"dump": panes.dump(part, writer)}  # first, as it gives long sizes their short names
    boxes = diagram(nest, numbers, writer, timeout)
    ops = list(map(Details(part.graph, numbers, marks, writer).of, part.shown))
    texts |= {"source": [*panes.source(part, writer)], "stablehlo": [*panes.stablehlo(part)]}
    data = {
        "depth": depth,
        "ops": ops,
        "boxes": boxes,
        "readers": {numbers[a]: numbers[b] for a, b in nest.readers.items() if a in numbers},
        "removed": list(map(printable, marks.removed)),
        "sizes": writer.short_sizes,
        "panes": {
            name: [[text, *(numbers[op] for op in owners)] for text, owners in lines]
            for name, lines in texts.items()
        },
    }
    script = "\n".join(map(_resource, _SCRIPTS))
    return string.Template(_resource("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_resource("page.css"),
        # With no "<" in it, no text of a user's can end the element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")

"""The commands that show a graph, or a part of one."""

from pathlib import Path
from typing import Annotated

import typer

from graphdsl.analysis import drawings
from graphdsl.analysis.differences import diff_graphs
from graphdsl.analysis.listings import listing
from graphdsl.analysis.parts import at_sizes, find_ops
from graphdsl.analysis.summary import summarize
from graphdsl.cli import arrays, reports, terminal
from graphdsl.cli.options import Depth, Dims, File, Inputs, Json, Out, Outputs, part_of
from graphdsl.cli.terminal import Exit, patiently, reporting, say, say_json
from graphdsl.errors import NotFoundError
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import here
from graphdsl.ir.nodes import Operation

Texts = list[str] | None
Names = Annotated[Texts, typer.Option("--name", metavar="PATTERN", help="Only ops of this name.")]
Scopes = Annotated[Texts, typer.Option("--scope", metavar="PATTERN", help="Only ops in it.")]
Types = Annotated[Texts, typer.Option("--type", metavar="PATTERN", help="Only ops of this type.")]
Around = Annotated[Texts, typer.Option(metavar="NAME", help="Only ops within --steps of this.")]
Steps = Annotated[int, typer.Option(min=0, help="How far --around goes, back and on.")]


def _chosen(
    graph: Graph, names: Texts, scopes: Texts, types: Texts, around: Texts, steps: int
) -> list[Operation] | None:
    if steps != 1 and not around:
        raise typer.BadParameter("it needs --around", param_hint="--steps")
    if not (names or scopes or types or around):
        return None
    if found := find_ops(graph, names, scope=scopes, type=types, around=around, steps=steps):
        return found
    raise NotFoundError(here("no op meets all the conditions"))


def show(
    file: File,
    inputs: Inputs = None,
    outputs: Outputs = None,
    names: Names = None,
    scopes: Scopes = None,
    types: Types = None,
    around: Around = None,
    steps: Steps = 1,
    dim: Dims = None,
    fold: Annotated[bool, typer.Option("--fold", help="Print a layer that repeats once.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Print totals by scope.")] = False,
    depth: Depth = 1,
    as_json: Json = False,
) -> None:
    """Print a graph, or a part of it, with its types and without large constants."""
    dims = arrays.sizes("--dim", dim or [])
    if summary and (names or scopes or types or around or fold):
        problem = "it covers all ops; cut the graph with --input and --output"
        raise typer.BadParameter(problem, param_hint="--summary")
    if fold and as_json:
        raise typer.BadParameter("JSON lists every op", param_hint="--fold")
    with reporting(file, as_json):
        graph = at_sizes(part_of(file, inputs, outputs), dims)
        only = _chosen(graph, names, scopes, types, around, steps)
        if summary:
            totals = summarize(graph, depth)
            say_json(reports.summary(totals)) if as_json else say(str(totals))
        elif as_json:
            listed = graph.operations if only is None else only
            say_json({"ops": list(map(reports.operation, listed))})
        else:
            is_whole = only is None and not fold
            say(str(graph) if is_whole else listing(graph, only, fold=fold), terminal.GRAPH)


def draw(
    file: File,
    depth: Depth = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    names: Names = None,
    scopes: Scopes = None,
    types: Types = None,
    around: Around = None,
    steps: Steps = 1,
    dim: Dims = None,
    old: Annotated[
        Path | None,
        typer.Option("--diff", metavar="OLD", help="Colour what is new since.", readable=False),
    ] = None,
    out: Out = None,
) -> None:
    """Write a graph as a page to explore in .html, or as .dot, .svg, .png or .pdf; or print DOT."""
    dims = arrays.sizes("--dim", dim or [])
    with reporting(file):
        graph = part_of(file, inputs, outputs)
        changes = diff_graphs(part_of(old, inputs, outputs), graph) if old else None
        only = _chosen(graph, names, scopes, types, around, steps)
        picture = drawings.draw(graph, depth, only=only, dims=dims, diff=changes)
        patiently("Drawing", lambda: picture.save(out)) if out else say(picture.dot)


def diff(
    old: File, new: File, inputs: Inputs = None, outputs: Outputs = None, as_json: Json = False
) -> None:
    """List the ops that were added, removed and changed."""
    with reporting(old, as_json):
        found = diff_graphs(part_of(old, inputs, outputs), part_of(new, inputs, outputs))
        say_json(reports.difference(found)) if as_json else say(str(found), terminal.DIFF)
    raise typer.Exit(Exit.DIFFERENCES if found else 0)

"""The commands that run a graph to find an op: a slow one, or a wrong one."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from graphdsl.analysis.drawings import draw, suffix_of
from graphdsl.cli import arrays, reports
from graphdsl.cli.options import (
    Backend,
    Checkpoint,
    Depth,
    Feeds,
    File,
    Inputs,
    Json,
    Outputs,
    Timeout,
    ends_of,
    for_running,
    steps_of,
)
from graphdsl.cli.terminal import Exit, patiently, reporting, say, say_json
from graphdsl.data.iterators import MakeIterator
from graphdsl.debug import comparison
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import Location, attributed_to
from graphdsl.ir.lookup import fetches_of
from graphdsl.profiling import profiler
from graphdsl.runtime.session import Session

Tolerance = Annotated[float | None, typer.Option(min=0, help="By default it goes by dtype.")]


def _session(graph: Graph, backend: Backend, checkpoint: Path | None, seed: int = 0) -> Session:
    session = Session(graph, backend, seed=seed)
    if checkpoint:
        session.restore(checkpoint)
    if starts := [op for op in graph.operations if op.is_a(MakeIterator)]:
        session.run(starts)
    return session


def _fetches(graph: Graph, outputs: list[str] | None) -> list[str]:
    steps = (name for name in steps_of(graph) if not graph.operation(name).is_a(MakeIterator))
    return outputs or [*ends_of(graph), *steps]


def profile(
    file: File,
    feed: Feeds = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    rows: Annotated[int, typer.Option(min=0, help="How many of the slowest to list.")] = 15,
    depth: Depth = 1,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Also draw the graph, coloured by time.")
    ] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="How many runs to time.")] = None,
    backend: Backend = "jax",
    timeout: Timeout = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
) -> None:
    """Time a run of a graph by op, by type and by scope."""
    with reporting(file, as_json):
        if out:
            suffix_of(out)
        feeds = arrays.feeds(feed or [])
        graph = for_running(file, inputs or list(feeds), outputs)
        fetches = _fetches(graph, outputs)
        found = patiently(
            "Compiling and timing",
            lambda: profiler.profile(
                _session(graph, backend, checkpoint), fetches, feeds, runs=runs, timeout=timeout
            ),
        )
        if out:
            patiently("Drawing", lambda: draw(graph, profile=found).save(out))
        say_json(reports.profile(found)) if as_json else say(found.table(rows, depth))


def compare(
    file: File,
    other: Annotated[
        Path | None,
        typer.Argument(
            help="Another graph, or an .npz of tensors by name. With none, the other backend.",
            readable=False,
        ),
    ] = None,
    feed: Feeds = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    backend: Backend = "jax",
    seed: Annotated[int, typer.Option(help="Seeds the random ops of both runs.")] = 0,
    timeout: Timeout = None,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
) -> None:
    """Find the first op whose result differs between two graphs, backends or runtimes."""
    with reporting(file, as_json):
        feeds = arrays.feeds(feed or [])
        graph = for_running(file, inputs or list(feeds), outputs)
        fetches = _fetches(graph, outputs)

        def counterpart() -> comparison.Other:
            if other is None:
                return _session(graph, "numpy" if backend == "jax" else "jax", checkpoint, seed)
            if other.suffix.lower() == ".npz":
                return arrays.archive(other)
            second = for_running(other, inputs or list(feeds), outputs)
            with attributed_to(Location(str(other))):
                fetches_of(second, [*fetches, *feeds])
            return _session(second, backend, checkpoint, seed)

        def work() -> comparison.Difference | None:
            a, b = _session(graph, backend, checkpoint, seed), counterpart()
            return comparison.compare(a, b, fetches, feeds, rtol, atol, timeout=timeout)

        with warnings.catch_warnings(record=True) as caught:
            found = patiently("Comparing", work)
        for each in caught:
            say(f"warning: {each.message}", stream=sys.stderr)
        if as_json:
            say_json(reports.first_difference(found))
        else:
            say("no op differs" if found is None else str(found))
    raise typer.Exit(0 if found is None else Exit.DIFFERENCES)

"""The commands that check, run, lower and convert a graph, each a thin layer over the library."""

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from graphdsl.analysis.requirements import requirements
from graphdsl.cli import arrays
from graphdsl.cli.options import (
    Axes,
    Backend,
    Checkpoint,
    Dims,
    Feeds,
    File,
    Inputs,
    Json,
    Out,
    Outputs,
    Seed,
    Timeout,
    ends_of,
    for_running,
    mesh_of,
    part_of,
    steps_of,
)
from graphdsl.cli.terminal import Exit, patiently, reporting, say, say_json
from graphdsl.formats import disk
from graphdsl.formats.files import IMPORTERS, save
from graphdsl.ir.graph import Graph, validate
from graphdsl.ir.lookup import fetches_of
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.traversal import declared_symbols, needed
from graphdsl.lower.export import Weights, weights_of
from graphdsl.passes import simplification
from graphdsl.runtime.dump import VARIABLE
from graphdsl.runtime.export import to_stablehlo
from graphdsl.runtime.precision import Precision
from graphdsl.runtime.session import Session
from graphdsl.tpu.report import compile_for

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def options(
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import a module that defines ops."),
    ] = None,
) -> None:
    """Check, inspect, run and convert graphdsl's graphs.

    Exit codes: 1 for faults or differences, 2 for wrong usage, 3 for a file that cannot be read,
    and 4 for work that failed.
    """
    sys.path += [os.getcwd()] if modules else []
    for module in modules or ():
        try:
            importlib.import_module(module)
        except (ImportError, ValueError, TypeError) as error:
            raise typer.BadParameter(str(error), param_hint="--import") from None


@app.command()
def check(
    file: File,
    inputs: Inputs = None,
    outputs: Outputs = None,
    mesh: Axes = None,
    as_json: Json = False,
) -> None:
    """Report every fault in a graph, or else what it requires of the sizes of its inputs."""
    with reporting(file, as_json):
        validate(graph := part_of(file, inputs, outputs), mesh_of(mesh))
        needs = requirements(graph)
        if as_json:
            listed = [{"requires": str(n), "ops": [op.name for op in n.ops]} for n in needs]
            say_json({"ok": True, "diagnostics": [], "requirements": listed})
            return
        say(f"{file}: {len(graph):,} ops, no faults")
        for need in needs:
            others = f" and {len(need.ops) - 1:,} more" if need.ops[1:] else ""
            say(f"requires {need}, for {need.ops[0].name}{others}")


@app.command()
def run(
    file: File,
    feed: Feeds = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    out: Out = None,
    backend: Backend = "jax",
    timeout: Timeout = None,
    checkpoint: Checkpoint = None,
    seed: Seed = None,
    dump: Annotated[
        Path | None, typer.Option(help="Write each stage of the run under this folder.")
    ] = None,
    allow_debug_urls: Annotated[
        bool, typer.Option("--allow-debug-urls", help="Let the graph's debug ops publish.")
    ] = False,
) -> None:
    """Run a graph, and print its results or write them as .npz or .npy."""
    with reporting(file):
        feeds = arrays.feeds(feed or [])
        graph = for_running(file, inputs or list(feeds), outputs)
        fetches = {name: name for name in outputs or ends_of(graph)}
        if out:
            ends = fetches_of(graph, list(fetches))
            arrays.check_destination(out, sum(isinstance(x, Output) for x in ends))
        if dump:
            os.environ[VARIABLE] = str(dump)

        def work() -> Any:
            session = Session(graph, backend, seed=seed, allow_debug_urls=allow_debug_urls)
            if checkpoint:
                session.restore(checkpoint)
            return session.run(fetches, feeds, timeout)

        fetched = patiently("Compiling and running", work)
        results = {name: value for name, value in fetched.items() if value is not None}
        if out:
            arrays.write(out, results)
        for name, value in results.items():
            heading = f"{name}: {graph.output(name).dtype}{list(np.shape(value))}"
            say(heading if out else f"{heading}\n{value}")


@app.command()
def lower(
    file: File,
    dim: Dims = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    out: Out = None,
    version: Annotated[
        str | None, typer.Option(help="The version of StableHLO for an artifact, if not 1.0.0.")
    ] = None,
    precision: Precision | None = None,
    status: Annotated[
        bool, typer.Option("--status", help="Add a last result: 0, or the check that failed.")
    ] = False,
    weights: Annotated[
        Weights, typer.Option(help="Keep large constants, take them as arguments, or omit them.")
    ] = "inline",
    weights_out: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Write the weights that it takes.")
    ] = None,
) -> None:
    """Print a graph as a self-contained StableHLO module. An --out of .mlirbc is an artifact."""
    dims = arrays.sizes("--dim", dim or [])
    is_artifact = out and out.suffix.lower() == ".mlirbc"
    if version and not is_artifact:
        raise typer.BadParameter("text has none; give an --out of .mlirbc", param_hint="--version")
    if out and out.suffix.lower() in (".gdsl", ".safetensors", *IMPORTERS):
        raise typer.BadParameter("that is the name of a graph; try .mlir", param_hint="--out")
    if weights_out and (weights != "arguments" or weights_out.suffix != ".npz"):
        problem = "it must end in .npz, and needs --weights arguments"
        raise typer.BadParameter(problem, param_hint="--weights-out")
    with reporting(file):
        graph = for_running(file, inputs, outputs)
        results = [graph.output(name) for name in outputs or ends_of(graph)]
        arguments = _arguments(graph, inputs, results)
        export = functools.partial(
            to_stablehlo,
            arguments,
            results,
            dims,
            precision=precision,
            status=status,
            weights=weights,
        )
        if out and is_artifact:
            artifact: Any = patiently("Lowering", lambda: export(version=version or "1.0.0"))
            disk.write_bytes(out, artifact)
        else:
            text = patiently("Lowering", export)
            disk.write_text(out, text) if out else say(text)
        if weights_out:
            taken = weights_of(needed(results, arguments))
            arrays.write(weights_out, {op.name: op.attrs["value"] for op in taken})


def _arguments(
    graph: Graph, inputs: list[str] | None, ends: Sequence[Output | Operation]
) -> list[Output]:
    """The inputs that are given no value, then the placeholders."""
    given = arrays.inputs(inputs or [])
    names = [n for n in given if isinstance(given, list) or isinstance(given[n], tuple)]
    arguments = list(map(graph.output, names))
    arguments += [op.outputs[0] for op in needed(ends, arguments) if op.is_a(Placeholder)]
    return arguments


@app.command("compile")
def compile_(
    file: File,
    target: Annotated[str, typer.Option(help="A TPU's generation and topology, such as v5e:2x2.")],
    dim: Dims = None,
    mesh: Axes = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    precision: Precision | None = None,
    as_json: Json = False,
) -> None:
    """Compile for a TPU without one, and report what each device needs."""
    dims = arrays.sizes("--dim", dim or [])
    with reporting(file, as_json):
        graph, grid = for_running(file, inputs, outputs), mesh_of(mesh)
        ends = fetches_of(graph, outputs or ends_of(graph) + steps_of(graph))
        arguments = _arguments(graph, inputs, ends)
        if missing := sorted(declared_symbols(arguments) - dims.keys()):
            raise typer.BadParameter(f"give a value for {', '.join(missing)}", param_hint="--dim")
        report = patiently(
            "Compiling",
            lambda: compile_for(target, arguments, ends, dims, grid, precision=precision),
        )
        say_json(attrs.asdict(report)) if as_json else say(str(report))
    raise typer.Exit(0 if report.fits else Exit.FAULTS)


@app.command()
def convert(
    source: File,
    destination: File,
    inputs: Inputs = None,
    outputs: Outputs = None,
    simplify: Annotated[
        bool, typer.Option("--simplify", help="Drop dead ops, share equal ones and fold constants.")
    ] = False,
    retype: Annotated[
        bool, typer.Option("--retype", help="Infer result types afresh, whatever is written.")
    ] = False,
) -> None:
    """Save a graph, or a part of it, in the format of the new name."""
    with reporting(source):
        graph = part_of(source, inputs, outputs, check_types=not retype)
        if simplify:
            graph = simplification.simplify(graph, outputs or ends_of(graph) + steps_of(graph))
        save(graph, destination)

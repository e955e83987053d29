"""The commands, each a thin layer over the library."""

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import attrs
import numpy as np
import typer

from graphdsl.analysis import pictures
from graphdsl.analysis.differences import diff_graphs
from graphdsl.analysis.requirements import requirements
from graphdsl.analysis.summary import summarize
from graphdsl.cli import arrays, reports, terminal
from graphdsl.cli.terminal import Exit, patiently, reporting, say, say_json
from graphdsl.formats import disk
from graphdsl.formats.files import IMPORTERS, load, save
from graphdsl.ir.graph import Graph, validate
from graphdsl.ir.lookup import fetches_of
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import Operation, Output, label
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.traversal import declared_symbols, needed, sinks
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

File = Annotated[
    Path,
    typer.Argument(
        help="A .gdsl, .safetensors or .onnx file, or TensorFlow's .pb or .pbtxt.", readable=False
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, errors included.")]
Depth = Annotated[int | None, typer.Option(min=0, help="How many levels of scopes to show.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME[=TYPE]",
        help="Cut the graph here: x, 'x=float32[n, 8]' or 'axes=[1]'.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", "--fetch", metavar="NAME", help="A result. The default is all that no op reads."
    ),
]
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=SIZE", help="A size's value.")]
Axes = Annotated[list[str] | None, typer.Option(metavar="AXIS=SIZE", help="One axis of a mesh.")]
Out = Annotated[Path | None, typer.Option("--out", "-o", help="Write to this file.")]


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


def _part(
    file: Path, inputs: list[str] | None, outputs: list[str] | None, check_types: bool = True
) -> Graph:
    return load(file, arrays.inputs(inputs) if inputs else None, outputs, check_types=check_types)


def _for_running(file: Path, inputs: list[str] | None, outputs: list[str] | None) -> Graph:
    """Our own files are cut only for new types, since a cut may rename a tensor."""
    is_cut = file.suffix.lower() in IMPORTERS or any("=" in each for each in inputs or ())
    return _part(file, inputs, outputs) if is_cut else load(file)


def _ends(graph: Graph) -> list[str]:
    return list(map(label, list(graph.results)))


def _mesh(axes: list[str] | None) -> Mesh | None:
    return Mesh(**arrays.sizes("--mesh", axes)) if axes else None


def _steps(graph: Graph) -> list[str]:
    """The ends that give no result, such as a training step."""
    return [op.name for op in sinks(graph) if not op.outputs]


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
        validate(graph := _part(file, inputs, outputs), _mesh(mesh))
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
def show(
    file: File,
    inputs: Inputs = None,
    outputs: Outputs = None,
    summary: Annotated[bool, typer.Option("--summary", help="Print totals by scope.")] = False,
    depth: Depth = 1,
    as_json: Json = False,
) -> None:
    """Print a graph with its types, without large constants."""
    with reporting(file, as_json):
        graph = _part(file, inputs, outputs)
        if summary:
            totals = summarize(graph, depth)
            say_json(reports.summary(totals)) if as_json else say(str(totals))
        elif as_json:
            say_json({"ops": list(map(reports.operation, graph.operations))})
        else:
            say(str(graph), terminal.GRAPH)


@app.command()
def run(
    file: File,
    feed: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="A .npy file or JSON. FILE.npz alone feeds all that it holds.",
        ),
    ] = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    out: Out = None,
    backend: Literal["jax", "numpy"] = "jax",
    timeout: Annotated[float | None, typer.Option(min=0, help="In seconds.")] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Restore this checkpoint first.", readable=False),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Seeds the random ops, unless a checkpoint has their state.")
    ] = None,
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
        graph = _for_running(file, inputs or list(feeds), outputs)
        fetches = {name: name for name in outputs or _ends(graph)}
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
) -> None:
    """Print a graph as a self-contained StableHLO module. An --out of .mlirbc is an artifact."""
    dims = arrays.sizes("--dim", dim or [])
    is_artifact = out and out.suffix.lower() == ".mlirbc"
    if version and not is_artifact:
        raise typer.BadParameter("text has none; give an --out of .mlirbc", param_hint="--version")
    if out and out.suffix.lower() in (".gdsl", ".safetensors", *IMPORTERS):
        raise typer.BadParameter("that is the name of a graph; try .mlir", param_hint="--out")
    with reporting(file):
        graph = _for_running(file, inputs, outputs)
        results = [graph.output(name) for name in outputs or _ends(graph)]
        arguments = _arguments(graph, inputs, results)
        export = functools.partial(
            to_stablehlo, arguments, results, dims, precision=precision, status=status
        )
        if out and is_artifact:
            artifact: Any = patiently("Lowering", lambda: export(version=version or "1.0.0"))
            disk.write_bytes(out, artifact)
        else:
            text = patiently("Lowering", export)
            disk.write_text(out, text) if out else say(text)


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
        graph, grid = _for_running(file, inputs, outputs), _mesh(mesh)
        ends = fetches_of(graph, outputs or _ends(graph) + _steps(graph))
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
def diff(
    old: File, new: File, inputs: Inputs = None, outputs: Outputs = None, as_json: Json = False
) -> None:
    """List the ops that were added, removed and changed."""
    with reporting(old, as_json):
        found = diff_graphs(_part(old, inputs, outputs), _part(new, inputs, outputs))
        say_json(reports.difference(found)) if as_json else say(str(found), terminal.DIFF)
    raise typer.Exit(Exit.DIFFERENCES if found else 0)


@app.command()
def draw(
    file: File, depth: Depth = None, inputs: Inputs = None, outputs: Outputs = None, out: Out = None
) -> None:
    """Print a graph as DOT, or write it as .dot, .svg, .png or .pdf."""
    with reporting(file):
        picture = pictures.draw(_part(file, inputs, outputs), depth)
        patiently("Drawing", lambda: picture.save(out)) if out else say(picture.dot)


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
        graph = _part(source, inputs, outputs, check_types=not retype)
        if simplify:
            graph = simplification.simplify(graph, outputs or _ends(graph) + _steps(graph))
        save(graph, destination)

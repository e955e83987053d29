"""The options that several commands share, and the graphs that they choose."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from graphdsl.cli import arrays
from graphdsl.formats.files import IMPORTERS, load
from graphdsl.ir.graph import Graph
from graphdsl.ir.mesh import Mesh
from graphdsl.ir.nodes import label
from graphdsl.ir.traversal import sinks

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
Feeds = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="A .npy file or JSON. FILE.npz alone feeds all that it holds."
    ),
]
Backend = Literal["jax", "numpy"]
Timeout = Annotated[float | None, typer.Option(min=0, help="In seconds.")]
Checkpoint = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Restore this checkpoint first.", readable=False)
]
Seed = Annotated[
    int | None, typer.Option(help="Seeds the random ops, unless a checkpoint has their state.")
]


def part_of(
    file: Path, inputs: list[str] | None, outputs: list[str] | None, check_types: bool = True
) -> Graph:
    return load(file, arrays.inputs(inputs) if inputs else None, outputs, check_types=check_types)


def for_running(file: Path, inputs: list[str] | None, outputs: list[str] | None) -> Graph:
    """Our own files are cut only for new types, since a cut may rename a tensor."""
    is_cut = file.suffix.lower() in IMPORTERS or any("=" in each for each in inputs or ())
    return part_of(file, inputs, outputs) if is_cut else load(file)


def ends_of(graph: Graph) -> list[str]:
    return list(map(label, list(graph.results)))


def mesh_of(axes: list[str] | None) -> Mesh | None:
    return Mesh(**arrays.sizes("--mesh", axes)) if axes else None


def steps_of(graph: Graph) -> list[str]:
    """The ends that give no result, such as a training step."""
    return [op.name for op in sinks(graph) if not op.outputs]

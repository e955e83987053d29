"""Writes down each stage that a program goes through, for people to read."""

import itertools
import os
from pathlib import Path

from graphdsl.formats import disk
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.graph import Graph
from graphdsl.ir.types.sizes.dims import Dim, Size
from graphdsl.passes import copies
from graphdsl.passes.expansion import expanded
from graphdsl.passes.extraction import part_of
from graphdsl.runtime.partition import Segment

VARIABLE = "GRAPHDSL_DUMP"


class Stages:
    """A numbered folder for one program, under the one that the environment variable names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @staticmethod
    def if_wanted(segment: Segment, specialiser: Specialiser) -> "Stages | None":
        """Starts the folder, with the graphs: as built, expanded, and specialised."""
        root = os.environ.get(VARIABLE)
        graph = segment.operations[0].env if root and segment.operations else None
        if not root or not isinstance(graph, Graph):
            return None
        # A plan's passes may have added ops that are in no graph.
        if not (ends := [op for op in segment.operations if op.name in graph]):
            return None
        stages = Stages(_new_folder(Path(root)))
        built = part_of(graph, segment.parameters, ends, copies.new_copier())
        stages.write("1-built.gdsl", f"{built}\n")
        stages.write("2-expanded.gdsl", f"{expanded(built)}\n")
        types = {x: (type_.dtype, type_.shape) for x, type_ in specialiser.inputs.items()}
        specialised = part_of(graph, types, ends, _AtSizes(specialiser))
        stages.write("3-specialised.gdsl", f"{expanded(specialised)}\n")
        return stages

    @staticmethod
    def of_passes() -> "Stages | None":
        """Starts an empty folder, for the graph after each pass of a pipeline."""
        root = os.environ.get(VARIABLE)
        return Stages(_new_folder(Path(root))) if root else None

    def write(self, name: str, text: str) -> None:
        disk.write_text(self._folder / name, text)


class _AtSizes(copies.Copier):
    def __init__(self, specialiser: Specialiser) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._bound = specialiser.sizes

    def size(self, old: Dim) -> Size:
        try:
            value = self._bound.resolve(old)
            return super().size(old) if value is None else value
        except ZeroDivisionError:  # the run reports it
            return old


def _new_folder(root: Path) -> Path:
    with disk.writing(root):
        root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(len(os.listdir(root)) + 1):
            try:
                (folder := root / f"{number:04}").mkdir()
                break
            except FileExistsError:
                continue
    return folder

"""The dataset that applies a function to each element."""

import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from graphdsl.data.recipes import (
    Cursor,
    DatasetOp,
    Element,
    Over,
    Reads,
    Recipe,
    check_components,
    component,
)
from graphdsl.host.context import RunContext
from graphdsl.host.kernels import Runner
from graphdsl.host.undo import INTERRUPTIONS, UndoLog
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.constraints import require
from graphdsl.ir.opdef.fields import SideInputs
from graphdsl.ir.regions import RegionAttr, RegionOp
from graphdsl.ir.types.dtypes import DATA, Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size
from graphdsl.random.keys import KEY, digest


class _Mapping(Over):
    def __init__(self, source: Cursor, function: Callable[[Element, RunContext], Element]) -> None:
        super().__init__(source)
        self._function = function
        self._pending: Element | None = None

    def next(self, run: RunContext) -> Element | None:
        element, self._pending = self._pending or self.source.next(run), None
        # Items that the function dequeues become part of the element, so the run cannot undo that.
        own = attrs.evolve(run, undo_log=UndoLog(), is_dry=False)
        try:
            return element and self._function(element, own)
        except INTERRUPTIONS:
            own.undo_log.roll_back()
            self._pending = element
            raise


class _MapInputs(Reads, family=True):
    other_arguments: SideInputs
    f: RegionAttr


class MapDataset(DatasetOp, _MapInputs, RegionOp):
    """`f(*element, *other_arguments)` for each element, computed when the element is read.

    With `keyed`, the first of the other arguments is a random key, which is new in each call.
    """

    use_inter_op_parallelism: bool = True
    preserve_cardinality: bool = False
    keyed: bool = False

    @property
    def width(self) -> int:
        return max(len(self.f.parameters) - len(self.other_arguments), 0)

    def arguments(self) -> dict[str, Sequence[Output]]:
        return {"f": [*[self.input_dataset] * self.width, *self.other_arguments]}

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        return {"f": [*[None] * self.width, *(x.type for x in self.other_arguments)]}

    def check(self) -> None:
        Reads.check(self)
        RegionOp.check(self)
        others = self.other_arguments
        require(not any(x.dtype.referent for x in others), "f cannot write a variable")
        require(
            not self.keyed or [x.type for x in others[:1]] == [KEY], "it is keyed, but has no key"
        )
        require(bool(self.f.results), "f must give at least one tensor")
        for x in self.f.results:
            require(x.dtype in DATA, f"an element is {DATA.description}, not {x.type}")

    def total_flops(self, flops: Sequence[Size]) -> Size:
        return 0

    def recipe(
        self, run: RunContext, at: Operation, source: Recipe, given: Sequence[Array], f: Runner
    ) -> Recipe:
        calls = itertools.count()
        taken = [component(x.dtype, x.shape) for x in self.f.parameters[: self.width]]
        check_components(
            source.components, [d for d, _ in taken], [s for _, s in taken], "f is given"
        )
        others = [np.array(x) for x in given]

        def function(element: Element, run: RunContext) -> Element:
            rest = others
            if self.keyed:
                rest = [np.array(digest(f"{others[0]} {next(calls)}"), np.uint64), *others[1:]]
            return f([*element, *rest], run)

        return Recipe(
            [component(y.dtype, y.shape) for y in self.f.results],
            source.count if self.preserve_cardinality else None,
            lambda: _Mapping(source.start(), function),
        )

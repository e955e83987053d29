"""Region, a graph inside an op, and RegionOp, the base of the ops that have one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from graphdsl.ir.check.inference import infer
from graphdsl.ir.graph import Graph
from graphdsl.ir.locations import misuse, validation_error
from graphdsl.ir.names import Names
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import ImplicitInput, Parameter, Placeholder
from graphdsl.ir.opdef.constraints import Fault, same_type
from graphdsl.ir.opdef.fields import Field
from graphdsl.ir.opdef.op import Effects, Op
from graphdsl.ir.opdef.signature import Body, Spec, spec_of
from graphdsl.ir.scope import Environment, Scope
from graphdsl.ir.traversal import declared_symbols, needed
from graphdsl.ir.types.shapes import TensorType
from graphdsl.ir.types.sizes.dims import Size, is_unnamed, symbols_in
from graphdsl.ir.types.sizes.notation import UNNAMED

MOST_DEPTH = 32


def parameter_spec(type_: TensorType) -> Spec:
    """A size that is unknown in `type_` is the parameter's own, and may differ in each call."""
    sizes = type_.shape
    shape = None if sizes.rank is None else tuple(None if is_unnamed(n) else n for n in sizes)
    return spec_of(Parameter, {"dtype": type_.dtype, "shape": shape})


class Region(Graph):
    """The ops of a branch, a loop or a function, from its parameters to its results.

    It names no tensor outside itself. While it is open, one that its ops use becomes a further
    parameter, and so a further input of the op that holds it. Its names start with its own.
    """

    follows_size_tensors = False

    def __init__(self, outer: Environment, name: str, is_draft: bool = False) -> None:
        """A draft is for ops that will be copied out of it, so it takes no name from the graph."""
        super().__init__(outer.defer_errors and not is_draft)
        self.outer = outer
        if isinstance(outer, Graph):
            self.size_names, self.named_sizes = outer.size_names, outer.named_sizes
        self.root = self if is_draft else outer.root
        self.depth = outer.depth + (not is_draft)
        if self.depth > MOST_DEPTH:
            raise validation_error(f"branches, loops and functions nest at most {MOST_DEPTH} deep")
        self.name = self.root.region_names.claim(name)
        self.scope = Scope(self, Names(f"{self.name}/"))
        self._parameters: Sequence[Output] = ()
        self.captured: dict[Output, Output] = {}
        """The parameter that stands for each outer tensor."""
        self.stands_for: dict[Output, Output] = {}
        """The same, the other way round."""
        self.after: dict[Operation, None] = {}
        """Outer control inputs, which go to the op that holds the region."""
        self._results: Sequence[Output] = ()
        self.is_open = True

    def accept(self, operation: Operation) -> None:
        if not self.is_open:
            raise validation_error(
                f"the region {self.name!r} is finished, so no op can be added to it"
            )
        if operation.is_a(Placeholder, ImplicitInput):
            reason = f"a {operation.type} cannot be made inside a branch, a loop or a function"
            raise validation_error(reason, operation.name, "make it outside, and use it inside")
        super().accept(operation)

    def parameter(self, type_: TensorType, name: str) -> Output:
        return self.scope.with_name(name).apply(parameter_spec(type_), ()).outputs[0]

    def sees(self, env: Environment) -> bool:
        inner: Environment = self
        while isinstance(inner, Region) and inner.is_open:
            if (inner := inner.outer) is env:
                return True
        return not isinstance(inner, Region) and inner.sees(env)

    def capture(self, x: Output) -> Output | None:
        if x not in self.captured and self.sees(x.op.env):
            is_draft = self.root is self  # whose parameters must leave its ops their names
            name = ("" if is_draft else x.op.name.rpartition("/")[2].lstrip("_-")) or "outer"
            self.captured[x] = self.parameter(x.type, name.partition("[")[0])  # as in arrays[0]
            self.stands_for[self.captured[x]] = x
        return self.captured.get(x) if self.is_open else None

    def stands_in_for(self, x: Output) -> Output | None:
        return self.stands_for.get(x)

    def wait_for(self, operation: Operation) -> Sequence[Operation] | None:
        if not self.sees(operation.env):
            return None
        self.after[operation] = None
        return ()

    def close(self, results: Sequence[Output], parameters: Sequence[Output] | None = None) -> None:
        """Finishes the region. Its parameters, by default in the order made, move to the top."""
        if parameters is None:
            made = (op for op in self.operations if op.is_a(Parameter))
            parameters = [op.outputs[0] for op in made]
        self._parameters, self._results, self.is_open = tuple(parameters), tuple(results), False
        self._by_name = {x.op.name: x.op for x in parameters} | self._by_name
        self._consumers = 0, {}

    @property
    def parameters(self) -> Sequence[Output]:
        return self._parameters

    @property
    def results(self) -> Sequence[Output]:
        return self._results

    def pass_by_value(self, handle: Output, reads: Iterable[Operation], identity: Spec) -> None:
        """Has a parameter that is a variable's handle take its value, and its reads pass that on.

        The choice can be made only once the region has been traced, when Python code already holds
        its outputs. So this is the one place that amends operations, and only in an open region.
        """
        assert self.is_open and handle.dtype.referent
        handle.type = TensorType(handle.dtype.referent, handle.shape)
        object.__setattr__(handle.op, "signature", infer(parameter_spec(handle.type), ()))
        object.__setattr__(handle.op, "result_types", (handle.type,))
        for read in reads:
            object.__setattr__(read, "signature", infer(identity, (handle.type,)))

    def source_of(self, size: str) -> Output | None:
        output = size.rpartition(".")[0].removeprefix("?")
        is_here = output.partition(":")[0] in self
        return self.output(output) if is_here else self._size_sources.get(size)

    @property
    def own_size_names(self) -> Iterable[str]:
        """The names that its ops give to sizes, which have other values in each call."""
        return self._size_sources

    @functools.cached_property
    def symbols(self) -> set[str]:
        """The sizes that it takes from outside."""
        names = declared_symbols(self.results).union(*(op.spec.symbols for op in self.operations))
        return {name for name in names if self.source_of(name) is None}

    @functools.cached_property
    def effects(self) -> Effects:
        found = {operation.spec.effects for operation in self.operations}
        return "writes" if "writes" in found else "reads" if "reads" in found else "none"

    @functools.cached_property
    def writes_variable(self) -> bool:
        return any(operation.writes_variable for operation in self.operations)

    @functools.cached_property
    def ends(self) -> list[Output | Operation]:
        """What a call computes: the results, and every effect, whether or not they need it."""
        return [
            *self.results,
            *(op for op in self.operations if op.spec.effects == "writes"),
        ]

    @functools.cached_property
    def live(self) -> Body:
        """The region with only the operations that a call runs."""
        return Body(self.parameters, needed(self.ends, self.parameters), self.results)

    @functools.cached_property
    def is_faulty(self) -> bool:
        return any(operation.signature.fault for operation in self.operations)

    def decides(self, size: Size) -> bool:
        """Whether a size is known only once the region has run."""
        return any(map(self.decides_name, symbols_in(size)))

    def decides_name(self, name: str) -> bool:
        return self.source_of(name) is not None or name.startswith(UNNAMED)

    def __getstate__(self) -> Environment:
        if self.is_open:
            hint = "copy the graph once the branch, loop or function has been built"
            raise misuse(f"the region {self.name!r} is unfinished, so it has no copy", hint=hint)
        return self.root

    def __setstate__(self, state: Environment) -> None:
        """Leaves the region to be filled in by its graph: see `ir/snapshots.py`."""

    def __repr__(self) -> str:
        return f"<Region {self.name!r} of {len(self)} ops>"


class RegionAttr(Field[Region, Region]):
    """A finished region."""

    IS_REGION = True

    @staticmethod
    def convert(value: Any) -> Region:
        if not isinstance(value, Region) or value.is_open:
            raise TypeError(f"expected a finished region, not {value!r}")
        return value


class RegionOp(Op, family=True):
    """An op with regions. Its `reference` takes a function for each, after its inputs.

    `check` holds every rule, so that `infer` can still say what a faulty op likely gives.
    """

    HOLDS_VARIABLES: ClassVar[bool] = True

    def arguments(self) -> dict[str, Sequence[Output]]:
        """For each region, by its field's name, the input behind each of its parameters."""
        raise NotImplementedError

    def parameter_types(self) -> dict[str, Sequence[TensorType | None]]:
        """None leaves a parameter the type that it declares."""
        return {name: [x.type for x in inputs] for name, inputs in self.arguments().items()}

    def carried(self) -> Sequence[Output] | None:
        """For a loop, its first inputs: those that each call of its last region replaces."""
        return None

    def total_flops(self, flops: Sequence[Size]) -> Size | None:
        """The op's arithmetic, given that of one call of each region."""
        return None

    def check(self) -> None:
        for name, types in self.parameter_types().items():
            region: Region = getattr(self, name)
            if region.is_faulty:
                raise Fault(f"{name} has an op that is not valid")
            if len(types) != len(region.parameters):
                raise Fault(
                    f"{name} has {len(region.parameters)} parameters, but is given {len(types)}"
                )
            for x, type_ in zip(region.parameters, types, strict=True):
                same_type(
                    x.type, type_ or x.type, f"{x.op.name} is {x.type}, but it is given {type_}"
                )
            if any(x.dtype.referent for x in region.results):
                raise Fault(f"{name} cannot return a variable", hint="return its value")

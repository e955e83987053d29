"""Turns constants into variables, so that a frozen or imported model can be trained."""

import fnmatch
from collections.abc import Callable, Collection, Sequence

from graphdsl.errors import InvalidArgumentError, NotFoundError
from graphdsl.ir.graph import Graph, as_graph
from graphdsl.ir.locations import here, misuse
from graphdsl.ir.lookup import outputs_of, refuse_assumed
from graphdsl.ir.names import suggestion
from graphdsl.ir.nodes import Operation, Output
from graphdsl.ir.opdef.builtin import Const
from graphdsl.ir.opdef.signature import spec_of
from graphdsl.ir.types.dtypes import INEXACT
from graphdsl.passes import copies
from graphdsl.variables import ReadVariable, VariableOp


def unfreeze(graph: Graph, constants: Sequence[Output | str] | Callable[[Output], bool]) -> Graph:
    """Returns a new graph in which some constants are trainable variables, with the same names.

    `constants` lists tensors, names, or patterns such as "*.weight", which take the float and
    complex constants that they fit. Or it is a function that chooses among those. Each variable
    starts from its constant's value, and `Session.freeze` is the way back.

    A name or a pattern that finds nothing is a NotFoundError. A tensor that is no constant, or
    whose value was built into other ops, is an InvalidArgumentError.

    >>> with gd.Graph() as graph:
    ...     loss = gd.identity(gd.constant(3.0, name="w") ** 2, name="loss")
    >>> with gd.unfreeze(graph, ["w"]) as model:
    ...     step = gd.optimizers.SGD(0.25).minimize(model.output("loss"))
    >>> session = gd.Session(model, "numpy")
    >>> session.run(step), session.run("w")
    (None, array(1.5, dtype=float32))
    """
    fixed = (op for op in as_graph(graph, "unfreeze").operations if op.is_a(Const))
    floats = [op.outputs[0] for op in fixed if op.outputs[0].dtype in INEXACT]
    floats = [x for x in floats if x.op not in graph.built_in]
    if callable(constants):
        chosen = list(filter(constants, floats))
    elif isinstance(constants, list | tuple):
        chosen = [x for each in constants for x in _found(graph, each, floats)]
    else:
        raise misuse(f"constants is a list or a function, not {constants!r:.60}", "unfreeze")
    if not chosen:
        raise NotFoundError(here("no constant was chosen", "unfreeze"))
    refuse_assumed(chosen, graph.operations)
    copier = _Unfreezer({x.op for x in chosen})
    copier.copy_all(graph.operations)
    return copies.finish(copier, graph)


def _names(x: Output) -> list[str]:
    return [x.op.name, *x.op.env.aliases.of(x)]


def _found(graph: Graph, item: Output | str, floats: Sequence[Output]) -> list[Output]:
    if isinstance(item, str) and item not in graph.aliases.tensors and set(item) & set("*?["):
        if fitting := [x for x in floats if any(fnmatch.fnmatchcase(n, item) for n in _names(x))]:
            return fitting
        hint = suggestion(item, (name for x in floats for name in _names(x)))
        raise NotFoundError(here(f"no float constant has a name like {item!r}", hint=hint))
    (x,) = outputs_of(graph, [item])
    if not x.op.is_a(Const):
        raise InvalidArgumentError(here(f"it is a {x.op.type}, not a constant", x.op.name))
    return [x]


class _Unfreezer(copies.Copier):
    def __init__(self, chosen: Collection[Operation]) -> None:
        super().__init__(Graph(defer_errors=True).scope)
        self._chosen = chosen

    def visit(self, old: Operation) -> None:
        if old not in self._chosen:
            self.copy(old)
            return
        initial = self.scope.apply(old.spec, (), self._part(old, "initial"), old.location)
        spec = spec_of(VariableOp, {"trainable": True, "sharding": None})
        scope = self.scope.with_metadata(**old.metadata)
        variable = scope.apply(spec, initial.outputs, old.path, old.location)
        self.pass_on_aliases(old.outputs[0], variable.outputs[0])
        read = self.add(old, spec_of(ReadVariable, {}), variable.outputs, self._part(old, "read"))
        self.merge(old, read)

    def _part(self, old: Operation, name: str) -> str:
        path = f"{old.path}/{name}"
        while path in old.env:  # type: ignore[operator]
            path += "_"
        return path

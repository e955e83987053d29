"""A session's iterators, and how their places go into its checkpoints and come back."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakValueDictionary

import attrs

from graphdsl.data.positions import Position, Saved
from graphdsl.data.recipes import Recipe, dataset_in
from graphdsl.formats import disk
from graphdsl.host.context import RunContext
from graphdsl.host.op import Opaque
from graphdsl.host.resources import CheckpointFile, Request, Resource, Resources, Restoring
from graphdsl.ir.locations import caller
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.opdef.op import Op
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import executor_of
from graphdsl.runtime.plan import make_plan

PREFIX = "iterator:"  # no variable's name has a colon


class GivesCursor(Op, family=True):
    """The op whose result is an iterator that the session keeps."""


class StartsCursor(Op, family=True):
    """The op that starts the iterator of its second input on the dataset of its first."""


def stored_name(operation: Operation) -> str:
    """The name in checkpoints of the iterator that an op gives, or "" for any other op."""
    if not operation.is_a(GivesCursor):
        return ""
    container, shared = operation.attrs["container"], operation.attrs["shared_name"]
    return PREFIX + (f"{container}:{shared}" if shared else operation.name)


class Cursor(Opaque):
    """The run-time value of an iterator's handle. `name` is its name in checkpoints, if any."""

    DTYPE = dtypes.resource

    def __init__(self, made_by: Operation, name: str = "") -> None:
        self.made_by, self.name = made_by, name
        self.position: Position | None = None

    def start(self, recipe: Recipe, draws: int, run: RunContext, even_at_end: bool = False) -> None:
        """Starts a pass. The first goes on from a restored checkpoint, unless that pass had ended.

        `draws` is where the random sequence was before the dataset was made. It goes back there
        then, since a dataset that goes on has the seeds that it had.
        """
        variables, resumed = executor_of(run).variables, None
        if self.name in variables.late.names and self.position is None:
            if (saved := Saved.of(variables.late.read(self.name))) is None:
                raise variables.late.refusal(self.name, f"the place of {self.name!r} is damaged")
            if (even_at_end or not saved.has_ended) and _can_resume(self.name, saved, recipe):
                resumed = Position.resumed(recipe, saved, run)
                variables.go_back_to(draws)
        self.position = resumed or Position(recipe)
        if not run.is_dry:
            variables.late.drop(self.name)

    def __repr__(self) -> str:
        return f"<iterator {self.made_by.name!r}>"


def _can_resume(name: str, saved: Saved, recipe: Recipe) -> bool:
    if obstacle := saved.obstacle_in(recipe):
        place = caller()
        text = f"{name} cannot go on from the checkpoint: {obstacle}"
        warnings.warn_explicit(text, UserWarning, place.file, place.line)
    return obstacle is None


class Cursors(Resource):
    """The resource that has a session's named iterators."""

    def __init__(self, resources: Resources) -> None:
        self.by_name: WeakValueDictionary[str, Cursor] = WeakValueDictionary()

    def during(self, request: Request, run: RunContext) -> contextlib.AbstractContextManager[None]:
        variables = executor_of(run).variables
        run.notes[Cursors] = variables.draws  # for an initializer in this run
        if not variables.late.names or any(op.is_a(StartsCursor) for op in request.host_ops):
            return contextlib.nullcontext()
        restored = [op for op in request.host_ops if stored_name(op) in variables.late.names]
        return self._started(restored, run)

    @contextlib.contextmanager
    def _started(self, iterators: Sequence[Operation], run: RunContext) -> Iterator[None]:
        """Resumes iterators whose initializers have not run, if those need no feed."""
        executor, own = executor_of(run), attrs.evolve(run.apart(), is_dry=run.is_dry)
        makers = [
            op for op in iterators and run.resources.graph.operations if op.is_a(StartsCursor)
        ]
        with contextlib.ExitStack() as stack:
            for cursor in (self.of(each, run) for each in iterators):
                found = {
                    op.inputs[0] for op in makers if stored_name(op.inputs[1].op) == cursor.name
                }
                if len(found) != 1 or any(op.is_a(Placeholder) for op in needed(found, ())):
                    continue
                with run.holding(cursor):
                    if cursor.position is None:
                        plan, draws = (
                            make_plan((), [*found], executor.placement),
                            executor.variables.draws,
                        )
                        (box,) = executor.run(plan, (), own)
                        cursor.start(dataset_in(box), draws, own, even_at_end=True)
                        if run.is_dry:
                            stack.callback(setattr, cursor, "position", None)
            yield

    def of(self, iterator: Operation, run: RunContext) -> Cursor:
        """The session's cursor for an `IteratorV2`."""
        name = stored_name(iterator)
        if (found := self.by_name.get(name)) is None:
            found = self.by_name[name] = run.resources.get(name, lambda: Cursor(iterator, name))
        return found

    def save(self, run: RunContext) -> Mapping[str, Array]:
        positions = {name: cursor.position for name, cursor in list(self.by_name.items())}
        return {name: each.saved().as_array() for name, each in positions.items() if each}

    def restoring(self, file: CheckpointFile, partial: bool, run: RunContext) -> Restoring:
        cursors, variables = dict(self.by_name), executor_of(run).variables
        started = {name: each.position for name, each in cursors.items() if each.position}
        resumed, wanted = dict[str, Position](), dict[str, TensorType]()
        declared = set(map(stored_name, nested(run.resources.graph.operations)))
        later = declared.intersection(file.names) - started.keys()
        for name in sorted(later.union(started).intersection(file.names)):
            if (saved := Saved.of(array := file.read(name))) is None:
                raise disk.unreadable(file.path, f"the place of {name!r} is damaged")
            if name in started and _can_resume(name, saved, recipe := started[name].recipe):
                draws = variables.draws
                resumed[name] = Position.resumed(recipe, saved, run)
                variables.go_back_to(draws)
                wanted[name] = TensorType(dtypes.uint8, [array.nbytes])

        def apply(arrays: Mapping[str, Array]) -> None:
            for name, position in resumed.items():
                cursors[name].position = position

        return Restoring(wanted, apply, later, started.keys() - resumed.keys())

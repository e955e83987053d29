"""A session's iterators, and how their places go into its checkpoints and come back."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from graphdsl.data.positions import Position, Saved
from graphdsl.data.recipes import Recipe, dataset_in
from graphdsl.formats import disk
from graphdsl.host.context import RunContext
from graphdsl.host.op import Opaque
from graphdsl.host.resources import CheckpointFile, Request, Resource, Resources, Restoring
from graphdsl.ir.locations import caller
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.builtin import Placeholder
from graphdsl.ir.traversal import needed, nested
from graphdsl.ir.types import dtypes
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import TensorType
from graphdsl.runtime.executor import executor_of
from graphdsl.runtime.plan import make_plan

PREFIX = "iterator:"  # no variable's name has a colon


def stored_name(operation: Operation) -> str:
    """The name in checkpoints of the iterator that an op gives, or "" for any other op."""
    if operation.type != "IteratorV2":
        return ""
    container, shared = operation.attrs["container"], operation.attrs["shared_name"]
    return PREFIX + (f"{container}:{shared}" if shared else operation.name)


class Cursor(Opaque):
    """The run-time value of an iterator's handle. `name` is its name in checkpoints, if any."""

    DTYPE = dtypes.resource

    def __init__(self, made_by: Operation, name: str = "") -> None:
        self.made_by, self.name = made_by, name
        self.position: Position | None = None

    def start(self, recipe: Recipe, run: RunContext, even_at_end: bool = False) -> bool:
        """Starts a pass, and returns whether that goes on from a checkpoint.

        It does if one was restored before the iterator first started, unless that pass had ended.
        """
        late = executor_of(run).variables.late
        resumed = None
        if self.name in late.names and self.position is None:
            if (saved := Saved.of(late.read(self.name))) is None:
                raise late.refusal(self.name, f"the place of {self.name!r} is damaged")
            if (even_at_end or not saved.has_ended) and _can_resume(self.name, saved, recipe):
                resumed = Position.resumed(recipe, saved, run)
        self.position = resumed or Position(recipe)
        late.drop(self.name)
        return resumed is not None

    def __repr__(self) -> str:
        return f"<iterator {self.made_by.name!r}>"


def _can_resume(name: str, saved: Saved, recipe: Recipe) -> bool:
    if obstacle := saved.obstacle_in(recipe):
        place = caller()
        text = f"{name} cannot go on from the checkpoint: {obstacle}"
        warnings.warn_explicit(text, UserWarning, place.file, place.line)
    return obstacle is None


@contextlib.contextmanager
def keeping_draws(run: RunContext) -> Iterator[list[bool]]:
    """A block after which the random sequence is where it was, if true is put in the list.

    A dataset that goes on from a checkpoint has the seeds that it had then, and needs no new ones.
    """
    variables, has_resumed = executor_of(run).variables, list[bool]()
    draws = variables.draws
    try:
        yield has_resumed
    finally:
        if any(has_resumed):
            variables.draws = draws


class Cursors(Resource):
    """The resource that has a session's named iterators."""

    def __init__(self, resources: Resources) -> None:
        self.by_name: WeakValueDictionary[str, Cursor] = WeakValueDictionary()

    @contextlib.contextmanager
    def _resuming(self, request: Request, run: RunContext) -> Iterator[None]:
        with keeping_draws(run) as run.notes[Cursors]:
            if not any(op.type == "MakeIterator" for op in request.host_ops):
                for operation in filter(stored_name, request.host_ops):
                    self._start_unasked(operation, run)
            yield

    def during(self, request: Request, run: RunContext) -> contextlib.AbstractContextManager[None]:
        is_waiting = any(name.startswith(PREFIX) for name in executor_of(run).variables.late.names)
        return self._resuming(request, run) if is_waiting else contextlib.nullcontext()

    def _start_unasked(self, iterator: Operation, run: RunContext) -> None:
        """Resumes an iterator whose initializer has not run, if it has one that needs no feed."""
        executor, name = executor_of(run), stored_name(iterator)
        if name not in executor.variables.late.names or self.of(iterator, run).position:
            return
        makers = [op for op in run.resources.graph.operations if op.type == "MakeIterator"]
        datasets = {op.inputs[0] for op in makers if stored_name(op.inputs[1].op) == name}
        if len(datasets) == 1 and not any(op.is_a(Placeholder) for op in needed(datasets, ())):
            with run.holding((Cursors, name)), keeping_draws(run) as has_resumed:
                if not (cursor := self.of(iterator, run)).position:
                    has_resumed.append(True)
                    plan = make_plan((), list(datasets), executor.placement)
                    (box,) = executor.run(plan, (), run.apart())
                    cursor.start(dataset_in(box), run.apart(), even_at_end=True)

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
        cursors = dict(self.by_name)
        started = {name: each.position for name, each in cursors.items() if each.position}
        resumed, wanted = dict[str, Position](), dict[str, TensorType]()
        declared = set(map(stored_name, nested(run.resources.graph.operations)))
        later = declared.intersection(file.names) - started.keys()
        for name in sorted(later.union(started).intersection(file.names)):
            if (saved := Saved.of(array := file.read(name))) is None:
                raise disk.unreadable(file.path, f"the place of {name!r} is damaged")
            if name in started and _can_resume(name, saved, recipe := started[name].recipe):
                with keeping_draws(run) as has_resumed:
                    has_resumed.append(True)
                    resumed[name] = Position.resumed(recipe, saved, run)
                wanted[name] = TensorType(dtypes.uint8, [array.nbytes])

        def apply(arrays: Mapping[str, Array]) -> None:
            for name, position in resumed.items():
                cursors[name].position = position

        return Restoring(wanted, apply, later, started.keys() - resumed.keys())

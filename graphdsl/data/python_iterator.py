"""The Python iterator that `Session.iterate` gives."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from graphdsl._util import trees
from graphdsl.data.checkpoints import PREFIX, Cursor, Cursors
from graphdsl.host.context import RunContext
from graphdsl.ir.nodes import Output
from graphdsl.runtime.executor import executor_of
from graphdsl.runtime.session import Session, context_of
from graphdsl.runtime.transactions import transaction_of


class PythonIterator(Iterator[Any]):
    """One pass over a dataset. Unlike a generator, it goes on after an exception."""

    def __init__(
        self, session: Session, dataset: Output, structure: Any, feeds: Mapping[Any, Any] | None
    ) -> None:
        self._session, self._structure, run = session, structure, context_of(session)
        cursors = run.resources[Cursors].by_name
        names = (f"{PREFIX}{dataset.op.name}:{number}" for number in itertools.count())
        draws = executor_of(run).variables.draws
        recipe = session.run(dataset, feeds)
        with run.holding(PythonIterator):
            self._cursor = Cursor(dataset.op, next(name for name in names if name not in cursors))
            self._cursor.start(recipe, draws, run)
            cursors[self._cursor.name] = self._cursor

    def __next__(self) -> Any:
        run = context_of(self._session)
        return executor_of(run).transact(None, run, self._take)

    def _take(self, run: RunContext) -> Any:
        cursor = self._cursor
        assert cursor.position
        element = transaction_of(run).attempt(functools.partial(cursor.position.take, run), run)
        if element is None:
            cursors = run.resources[Cursors].by_name
            if cursors.get(cursor.name) is cursor:  # so that the next pass has the same name
                del cursors[cursor.name]
            raise StopIteration
        return trees.refilled(self._structure, iter(executor_of(run).placement.to_host(element)))

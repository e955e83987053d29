"""Runs one compiled module: gives it its variables, takes them back, and reads its status."""

from __future__ import annotations

import itertools
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from graphdsl.errors import FailedPreconditionError, GraphError, InternalError, InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.host.signals import DeferredSignals
from graphdsl.ir.locations import here
from graphdsl.ir.types.conversion import aligned_copy
from graphdsl.ir.types.dtypes import Array
from graphdsl.lower.effects import REPORTED, News
from graphdsl.lower.module import Module
from graphdsl.lower.padded.storage import NoPaddedFormError
from graphdsl.lower.registry import USER_RULES
from graphdsl.runtime.transactions import transaction_of
from graphdsl.runtime.transfers import from_xla_error, on_host, wait_for
from graphdsl.runtime.xla import devices, multihost
from graphdsl.runtime.xla.callbacks import Execution, StoppedError, zeros_of
from graphdsl.variables import Cell

if TYPE_CHECKING:
    from graphdsl.runtime.loops import Progress
    from graphdsl.runtime.xla.backend import XlaBackend

_POLL_SECONDS = 0.0002
_FEW_ELEMENTS = 1000  # for so few, aligning a copy costs more than it saves
_STATUS = re.compile(r"[A-Z_]+: ")  # how an error from inside a program starts


@attrs.define(eq=False)
class Weight:
    """A constant on the device, for as long as some program needs it."""

    host: Array  # held so that its address stays in use
    device: Any


@attrs.frozen(eq=False)
class Build:
    """What XLA made of a module."""

    compiled: Any
    op_names: Sequence[str]
    """The ops whose names it has. Modules that differ only in names may share a build."""
    seconds: float


class Executable:
    """A compiled module, which `call` runs.

    Its arguments are the segment's parameters at `positions`. Among the arguments, those at
    `variables` are cells. The parameters at `handles` stay on the host, for its host calls.
    `compile_again` is for when a user has replaced a rule that wrote part of the module.
    """

    def __init__(
        self,
        call: Callable[..., Sequence[Any]],
        build: Build,
        backend: XlaBackend,
        module: Module,
        positions: Sequence[int],
        variables: Sequence[int],
        handles: Sequence[int],
        weights: Sequence[Weight],
        compile_again: Callable[[], Executable],
    ) -> None:
        self._call, self._backend, self.device_lock = call, backend, backend.device_lock
        self._positions, self._variables, self._handles = positions, variables, handles
        self._convention = convention = module.convention
        self._takes_buffers = bool(convention.donated)
        self._runs_once = self._takes_buffers or convention.calls_host
        self._checks, self._switches = module.checks, module.switches
        self._host_calls = module.host_calls
        self.build, self.op_names = build, module.op_names
        self._custom_calls = [each for each in module.fragments if each.targets]
        self._rules = {x.use.signature.spec.op_class: x.use.rule for x in module.fragments}
        self._compile_again = compile_again if self._rules else None  # it holds the plan
        self._successor: Executable | None = None
        self._held, self._weights = weights, [weight.device for weight in weights]
        is_small = all(math.prod(map(int, t.shape)) < _FEW_ELEMENTS for t in convention.arguments)
        self._copied: Callable[[Array], Array] = np.ndarray.copy if is_small else aligned_copy
        self._fingerprint = None
        """What every process must agree on before it runs its part, if there are several."""
        if backend.devices.spans_processes:
            self._fingerprint = module.fingerprint, multihost.checksum(module.weights)

    def run(
        self, inputs: Sequence[Any], run: RunContext, progress: Progress | None = None
    ) -> Sequence[Any]:
        """Returns a device array for each of the segment's results, which may not be ready yet.

        `progress` is given for a loop that may wait.
        """
        if run.stopwatch:
            untimed = attrs.evolve(run, stopwatch=None)
            current = self._up_to_date() if self._is_outdated() else self
            work = partial(Executable.run, current, inputs, untimed, progress)
            return run.stopwatch.on_device(current, work)
        if self._rules and self._is_outdated():
            return Executable.run(self._up_to_date(), inputs, run, progress)
        if self._fingerprint:
            arrays = (x.value if isinstance(x, Cell) else x for x in inputs)
            multihost.meet(
                self._fingerprint, multihost.checksum(x for x in arrays if not x.dtype.hasobject)
            )
        given, convention = [], self._convention
        try:
            for position in self._positions:
                # XLA may read an array after the call has returned, when its owner may change it.
                x = inputs[position]
                given.append(self._copied(x) if type(x) is np.ndarray else x)
        except MemoryError as error:
            raise from_xla_error(error, "run") from None
        if convention.calls_host:
            handles = [inputs[position] for position in self._handles]
            return self._run_with_host_calls(given, handles, run, progress)
        if convention.written:
            with DeferredSignals():
                outputs = self._start(given, self._weights)
                self._note_writes(run)
        else:
            outputs = self._start(given, self._weights)
        if run.deadline.timeout is not None:
            while not all(each.is_ready() for each in outputs) and not _is_finishing(run):
                run.check()
                time.sleep(_POLL_SECONDS)
        if convention.has_status or convention.written or run.ledger:
            # A failure must be this run's, and must come before its items are used up.
            if outputs and not run.is_asynchronous:
                run.interruptibly(wait_for, outputs[-1])
            outputs = self._results(outputs)
        if progress:
            progress.results = outputs
        return outputs

    def _is_outdated(self) -> bool:
        return any(USER_RULES[op_class] is not rule for op_class, rule in self._rules.items())

    def _up_to_date(self) -> Executable:
        assert self._compile_again
        if self._successor is None or self._successor._is_outdated():
            try:
                self._successor = self._compile_again()
            except NoPaddedFormError:
                reason = "a new lowering rule does not fit a loop that this session has compiled"
                raise FailedPreconditionError(here(reason, hint="make a new session")) from None
        return self._successor

    def _note_writes(self, run: RunContext) -> None:
        if run.ledger and self._takes_buffers:
            run.ledger.seal()
        elif run.ledger and self._convention.written:
            run.ledger.acted()

    def _run_with_host_calls(
        self,
        given: Sequence[Any],
        handles: Sequence[Array],
        run: RunContext,
        progress: Progress | None,
    ) -> Sequence[Any]:
        convention = self._convention

        def work(number: Array) -> Sequence[Any]:
            resumed = (progress and progress.state) or map(zeros_of, convention.resumed)
            rest = convention.after_arguments(self._weights, switches, resumed, number)
            outputs = self._start(given, rest)
            if progress:
                self._take_stock(outputs, execution, progress)
            else:
                wait_for(outputs[-1])
                if not (execution.error and run.ledger and run.ledger.undoes(execution.error)):
                    self._note_writes(run)
            return self._results(outputs)

        switches = [np.array(is_on()) for is_on in self._switches]
        if run.ledger:  # which defers signals already
            loop = transaction_of(run) if progress else None
            execution = Execution(run, handles, self._host_calls, loop=loop)
            return execution.execute(work, self._backend.worker)
        with DeferredSignals() as signals:
            own = attrs.evolve(run, is_interrupted=lambda: signals.raised or run.is_interrupted())
            execution = Execution(own, handles, self._host_calls)
            return execution.execute(work, self._backend.worker)

    def _take_stock(self, outputs: Sequence[Any], execution: Execution, progress: Progress) -> None:
        """Notes where a waiting loop has returned. It has undone any turn that was stopped."""
        _, results, state, (status,) = self._convention.parts(outputs)
        failed, news = on_host(status, None).tolist()
        transaction = transaction_of(execution.run)
        transaction.rebase()
        progress.results, progress.state = results, state
        progress.has_left = not failed and bool(news & News.LEAVE)
        if not failed:
            execution.hear(news & REPORTED)
        elif not execution.error and self._convention.written:  # a check has failed
            transaction.seal()

    def _start(self, inputs: Sequence[Any], rest: Sequence[Any]) -> Sequence[Any]:
        """Hands the arguments to XLA, and stores the variables' new values at once."""
        try:
            arguments = self._with_values(inputs) if self._variables else inputs
            # Asking about JAX's guards takes time, so only a program that cannot run twice does.
            is_guarded = self._runs_once and devices.has_guards()
            call = partial(devices.unguarded, self._call) if is_guarded else self._call
            try:
                outputs = call(*arguments, *rest)
            except Exception as error:
                if self._custom_calls and _STATUS.match(str(error)):
                    raise
                # A ValueError is for an argument that is on another device, or is split otherwise.
                if not isinstance(error, ValueError) and (
                    self._runs_once or not devices.has_guards()
                ):
                    raise
                moved = map(self._backend.devices.put, arguments, self._convention.shardings)
                outputs = devices.unguarded(self._call, *moved, *rest)
            if self._custom_calls:  # if one fails, the variables must keep their old values
                for each in outputs:
                    each.block_until_ready()
        except (RuntimeError, ValueError, MemoryError) as error:
            raise self._explained(error) from error
        if self._variables:
            written = self._convention.parts(outputs)[0]
            for position, value in zip(self._convention.written, written, strict=True):
                inputs[position].value = value
        return outputs

    def _explained(self, error: Exception) -> GraphError:
        """Our error for a failed program. XLA does not say which custom call it was in."""
        general = from_xla_error(error, "run")
        if not (self._custom_calls and isinstance(general, InternalError)):
            return general
        which = "and this call or another" if self._custom_calls[1:] else "which"
        said = " ".join(str(error).split())
        return InternalError(
            each.use.diagnostic(
                f"calls {', '.join(map(repr, each.targets))}, {which} failed: {said}"
            )
            for each in self._custom_calls
        )

    def _with_values(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = list(inputs)
        for position in self._variables:
            cell = inputs[position]
            if type(cell.value) is np.ndarray:  # the device may use its memory, so it gets a copy
                splits = self._convention.shardings[position]
                cell.value = self._backend.devices.put(cell.value, splits, copy=True)
            arguments[position] = cell.value
        return arguments

    def _results(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """The segment's results. If there is a status word, it waits for that and may raise."""
        _, results, _, last = self._convention.parts(outputs)
        status = on_host(last[0], None) if last else None
        if status is None or not status[0]:
            return results
        if problem := self._checks[status[0] - 1].problem:
            raise InvalidArgumentError(problem(status))
        raise StoppedError(here("the run was stopped in the first process, which has the cause"))


class PaddedExecutable(Executable):
    """A module that takes and gives padded arrays. Its last result has all the results' true sizes.

    The host pads and cuts, since a device would compile a program for each size.
    """

    def run(
        self, inputs: Sequence[Any], run: RunContext, progress: Progress | None = None
    ) -> Sequence[Any]:
        given = list(inputs)
        for position, type_ in zip(self._positions, self._convention.arguments, strict=True):
            if (x := given[position]).shape != tuple(type_.shape):
                given[position] = zeros_of(type_)
                given[position][tuple(map(slice, x.shape))] = on_host(x, None)
        *padded, vector = super().run(given, run, progress)
        run.interruptibly(wait_for, vector)
        sizes = iter(on_host(vector, None).tolist())
        results = [_cut(x, tuple(itertools.islice(sizes, x.ndim))) for x in padded]
        if not run.is_asynchronous:
            return results
        return [self._backend.devices.put(x) if type(x) is np.ndarray else x for x in results]


def _cut(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else on_host(x, None)[tuple(map(slice, shape))].copy()


def _is_finishing(run: RunContext) -> bool:
    return run.ledger is not None and run.ledger.is_finishing

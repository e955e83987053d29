"""Runs one compiled module: gives it its variables, takes them back, and reads its status."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import RunContext
from graphdsl.ir.locations import here
from graphdsl.ir.types.conversion import aligned_copy
from graphdsl.ir.types.dtypes import Array
from graphdsl.lower.module import Module
from graphdsl.runtime.signals import DeferredSignals
from graphdsl.runtime.transfers import from_xla_error
from graphdsl.runtime.xla import multihost
from graphdsl.runtime.xla.callbacks import Execution, StoppedError
from graphdsl.variables import Cell

if TYPE_CHECKING:
    from graphdsl.runtime.xla.backend import XlaBackend

_POLL_SECONDS = 0.0002
_FEW_ELEMENTS = 1000  # for so few, aligning a copy costs more than it saves


@attrs.define(eq=False)
class Weight:
    """A constant on the device, for as long as some program needs it."""

    host: Array  # held so that its id stays in use
    device: Any


class Executable:
    """A compiled module, which `call` runs.

    Its arguments are the segment's parameters at `positions`. Among the arguments, those at
    `variables` are cells. The parameters at `handles` stay on the host, for its host calls.
    """

    def __init__(
        self,
        call: Callable[..., Sequence[Any]],
        backend: XlaBackend,
        module: Module,
        positions: Sequence[int],
        variables: Sequence[int],
        handles: Sequence[int],
        weights: Sequence[Weight],
    ) -> None:
        self._call, self._backend, self.device_lock = call, backend, backend.device_lock
        self._positions, self._variables, self._handles = positions, variables, handles
        self._convention = convention = module.convention
        self._checks, self._switches = module.checks, module.switches
        self._held, self._weights = weights, [weight.device for weight in weights]
        is_small = all(math.prod(map(int, t.shape)) < _FEW_ELEMENTS for t in convention.arguments)
        self._copied: Callable[[Array], Array] = np.ndarray.copy if is_small else aligned_copy
        self._fingerprint = None
        """What every process must agree on before it runs its part, if there are several."""
        if backend.devices.spans_processes:
            self._fingerprint = module.fingerprint, multihost.checksum(module.weights)

    def run(self, inputs: Sequence[Any], run: RunContext) -> Sequence[Any]:
        """Returns a device array for each of the segment's results, which may not be ready yet."""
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
            return self._run_with_host_calls(given, [inputs[i] for i in self._handles], run)
        if convention.written:
            with DeferredSignals():
                outputs = self._start(given, self._weights)
                run.undo_log.commit()
        else:
            outputs = self._start(given, self._weights)
        while (run.is_transaction or run.deadline.timeout is not None) and not all(
            each.is_ready() for each in outputs[len(convention.written) :]
        ):
            run.check()
            time.sleep(_POLL_SECONDS)
        return self._results(outputs) if convention.written or convention.has_status else outputs

    def _run_with_host_calls(
        self, given: Sequence[Any], handles: Sequence[Array], run: RunContext
    ) -> Sequence[Any]:
        def work(number: Array) -> Sequence[Any]:
            rest = self._convention.after_arguments(self._weights, switches, number)
            return self._results(self._start(given, rest))

        with DeferredSignals() as signals:
            switches = [np.array(is_on()) for is_on in self._switches]
            execution = Execution(
                attrs.evolve(run, is_interrupted=lambda: signals.raised or run.is_interrupted()),
                handles,
            )
            try:
                return execution.execute(work, self._backend.worker)
            finally:
                if self._convention.written and not execution.error:  # perhaps after its last call
                    run.undo_log.commit()

    def _start(self, inputs: Sequence[Any], rest: Sequence[Any]) -> Sequence[Any]:
        """Hands the arguments to XLA, and stores the variables' new values at once."""
        try:
            arguments = self._with_values(inputs) if self._variables else inputs
            try:
                outputs = self._call(*arguments, *rest)
            except ValueError:  # an argument is on another device, or is split otherwise
                moved = map(self._backend.devices.put, arguments, self._convention.shardings)
                outputs = self._call(*moved, *rest)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise from_xla_error(error, "run") from error
        if self._variables:
            written = self._convention.parts(outputs)[0]
            for position, value in zip(self._convention.written, written, strict=True):
                inputs[position].value = value
        return outputs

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
        _, results, last = self._convention.parts(outputs)
        try:
            status = np.asarray(last[0].block_until_ready()) if last else None
        except (RuntimeError, ValueError) as error:
            raise from_xla_error(error, "run") from error
        if status is None or not status[0]:
            return results
        if problem := self._checks[status[0] - 1].problem:
            raise InvalidArgumentError(problem(status))
        raise StoppedError(here("the run was stopped in the first process, which has the cause"))

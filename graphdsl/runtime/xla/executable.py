"""Runs one compiled module: gives it its variables, takes them back, and reads its status."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import attrs
import numpy as np

from graphdsl.errors import InvalidArgumentError
from graphdsl.host.context import Cancellation
from graphdsl.host.resources import HostRun
from graphdsl.ir.locations import here
from graphdsl.ir.types.conversion import aligned_copy
from graphdsl.ir.types.dtypes import Array
from graphdsl.lower.module import Module
from graphdsl.runtime.backend import from_xla_error
from graphdsl.runtime.signals import DeferredSignals
from graphdsl.runtime.xla.callbacks import Run, StoppedError, callers_context

_POLL_SECONDS = 0.0002
_FEW_ELEMENTS = 1000  # for so few, aligning a copy costs more than it saves


@attrs.define(eq=False)
class Weight:
    """A constant on the device, for as long as some program needs it."""

    host: Array  # held so that its id stays in use
    device: Any


class Executable:
    """Its arguments are the segment's inputs at `positions`. Those at `variables` are cells.

    The inputs at `handles` stay on the host.
    """

    def __init__(
        self,
        call: Callable[..., Sequence[Any]],
        put: Callable[..., Any],
        worker: Executor,
        module: Module,
        positions: Sequence[int],
        variables: Sequence[int],
        handles: Sequence[int],
        weights: Sequence[Weight],
    ) -> None:
        self._call, self._put, self._positions, self._variables = call, put, positions, variables
        self._written, self._checks = module.written, module.checks
        self._shardings = module.shardings
        self._worker, self._handles = worker, handles
        self._calls_host, self._switches = bool(module.host_calls), module.switches
        self._held, self._weights = weights, [weight.device for weight in weights]
        is_small = all(math.prod(map(int, each.shape)) < _FEW_ELEMENTS for each in module.arguments)
        self._copied: Callable[[Array], Array] = np.ndarray.copy if is_small else aligned_copy

    def run(self, inputs: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        given = []
        try:
            for position in self._positions:
                # XLA may read an array after the call has returned, when its owner may change it.
                x = inputs[position]
                given.append(self._copied(x) if type(x) is np.ndarray else x)
        except MemoryError as error:
            raise from_xla_error(error, "run") from None
        if self._calls_host:
            handles = [inputs[position] for position in self._handles]
            with DeferredSignals() as held:
                run = Run(cancellation, held, handles, context=callers_context())
                switches = [np.array(is_on()) for is_on in self._switches]
                try:
                    return run.execute(
                        lambda number: self._checked(self._start(given, [*switches, number])),
                        self._worker,
                    )
                finally:
                    if self._written and not run.error:  # perhaps after its last call
                        cancellation.wrote()
        if self._written:
            with DeferredSignals():
                results = self._start(given)
                cancellation.wrote()
        else:
            results = self._start(given)
        is_watched = cancellation.deadline or isinstance(cancellation, HostRun)
        while is_watched and not all(each.is_ready() for each in results):
            cancellation.check()
            time.sleep(_POLL_SECONDS)
        return self._checked(results) if self._checks else results

    def _start(self, inputs: Sequence[Any], extras: Sequence[Array] = ()) -> Sequence[Any]:
        try:
            arguments = self._with_values(inputs) if self._variables else inputs
            try:
                results = self._call(*arguments, *self._weights, *extras)
            except ValueError:  # an argument is on another device, or is split otherwise
                moved = map(self._put, arguments, self._shardings)
                results = self._call(*moved, *self._weights, *extras)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise from_xla_error(error, "run") from error
        if not self._written:
            return results
        for position, value in zip(self._written, results, strict=False):
            inputs[position].value = value
        return results[len(self._written) :]

    def _with_values(self, inputs: Sequence[Any]) -> list[Any]:
        arguments = list(inputs)
        for position in self._variables:
            cell = inputs[position]
            if type(cell.value) is np.ndarray:  # the device may use its memory, so it gets a copy
                cell.value = self._put(cell.value, self._shardings[position], copy=True)
            arguments[position] = cell.value
        return arguments

    def _checked(self, results: Sequence[Any]) -> Sequence[Any]:
        if not self._checks:
            return results
        try:
            status = np.asarray(results[-1].block_until_ready())
        except (RuntimeError, ValueError) as error:
            raise from_xla_error(error, "run") from error
        if status[0]:
            if problem := self._checks[status[0] - 1].problem:
                raise InvalidArgumentError(problem(status))
            raise StoppedError(
                here("the run was stopped in the first process, which has the cause")
            )
        return results[:-1]

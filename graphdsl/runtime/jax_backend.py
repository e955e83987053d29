"""Compiles segments with XLA, and runs them on one JAX device."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from graphdsl.errors import NotFoundError, UnavailableError
from graphdsl.ir.dtypes import Array
from graphdsl.ir.sites import here
from graphdsl.ir.specialise import Specialiser
from graphdsl.lower.builder import Target
from graphdsl.lower.module import Check, lower
from graphdsl.runtime import link
from graphdsl.runtime.backend import Cancellation, Program, Segment, translated
from graphdsl.runtime.stages import Stages

_POLL_SECONDS = 0.0002

# Older CPU compilers hand large reductions, with the ops before them, to a library that gets some
# wrong: its maximum skips NaN, and it takes sum(log(x) - log(2*x)) for zero.
_NO_LIBRARY_REDUCTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}


@dataclass(eq=False)
class _Weight:
    """A constant on the device, for as long as some program needs it."""

    host: Array  # held so that its id stays in use
    device: jax.Array


class JaxBackend:
    """One device, with the weights that have been sent to it."""

    def __init__(self, platform: str | None, ordinal: int, precision: str | None) -> None:
        try:
            devices = jax.local_devices(backend=platform)
        except RuntimeError as error:
            reason = f"JAX cannot use the platform {platform!r}: {str(error).splitlines()[0]}"
            raise UnavailableError(here(reason)) from None
        if ordinal >= len(devices):
            listed = ", ".join(f"{i} ({device.platform})" for i, device in enumerate(devices))
            raise NotFoundError(here(f"there is no device {ordinal}; the devices are {listed}"))
        self.device = devices[ordinal]
        self._target = Target(precision=precision)
        affected = self.device.platform == "cpu" and jax.__version_info__ < (0, 12, 1)
        self._options = _NO_LIBRARY_REDUCTIONS if affected else None
        self._sharding = jax.sharding.SingleDeviceSharding(self.device)
        self.array_type = type(jax.device_put(False, self.device))
        self._weights: WeakValueDictionary[int, _Weight] = WeakValueDictionary()

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program:
        read = {x for operation in segment.operations for x in operation.inputs}
        arguments = [x for x in segment.inputs if x in read]
        stages = Stages.if_wanted(segment, specialiser)
        module = lower(segment.operations, specialiser, arguments, segment.outputs, self._target)
        if stages:
            stages.write("4-stablehlo.mlir", module.text)
        types = [specialiser.inputs[x] for x in arguments]
        shapes = [jax.ShapeDtypeStruct(tuple(t.shape), t.dtype.dtype) for t in types]
        function = jax.jit(
            link.as_function(module), in_shardings=self._sharding, out_shardings=self._sharding
        )
        try:
            weights = [self._weight(array) for array in module.weights]
            on_device = [weight.device for weight in weights]
            with jax.enable_x64(True):
                call = function.lower(*shapes, *on_device).compile(self._options)
        except Exception as error:
            raise translated(error, "compile") from error
        if stages:
            stages.write("5-optimised.hlo", call.as_text() or "")
        wide = any(type_.dtype.bits == 64 for type_ in types)
        positions = [i for i, x in enumerate(segment.inputs) if x in read]
        return _Executable(
            self,
            functools.partial(_in_64_bits, call) if wide else call,
            positions,
            weights,
            module.checks,
        ).run

    def _weight(self, array: Array) -> _Weight:
        found = self._weights.get(id(array))
        return found or self._weights.setdefault(id(array), _Weight(array, self.put(array)))

    def put(self, value: Any) -> Any:
        return _in_64_bits(jax.device_put, value, self.device)


class _Executable:
    """One compiled module. It reads the segment's inputs that are at `positions`."""

    def __init__(
        self,
        backend: JaxBackend,
        call: Callable[..., Sequence[Any]],
        positions: Sequence[int],
        weights: Sequence[_Weight],
        checks: Sequence[Check],
    ) -> None:
        self._backend, self._call, self._positions, self._checks = backend, call, positions, checks
        self._held, self._weights = weights, [weight.device for weight in weights]

    def run(self, inputs: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        if len(self._positions) < len(inputs):
            inputs = [inputs[position] for position in self._positions]
        try:
            try:
                results = self._call(*inputs, *self._weights)
            except ValueError:  # an argument is held on another device
                results = self._call(*self._backend.put(inputs), *self._weights)
            while cancellation.deadline and not all(each.is_ready() for each in results):
                cancellation.check()
                time.sleep(_POLL_SECONDS)
            if not self._checks:
                return results
            status = np.asarray(results[-1])
        except (RuntimeError, ValueError) as error:
            raise translated(error, "run") from error
        if status[0]:
            raise self._checks[status[0] - 1].error(status)
        return results[:-1]


def _in_64_bits(function: Any, *arguments: Any) -> Any:
    with jax.enable_x64(True):  # or JAX narrows the arguments
        return function(*arguments)

"""Compiles segments with XLA, and runs them on one JAX device."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from graphdsl.errors import NotFoundError, UnavailableError
from graphdsl.ir.dtypes import Array
from graphdsl.ir.sites import here
from graphdsl.ir.specialise import Specialiser
from graphdsl.lower.builder import Target
from graphdsl.lower.module import Module, lower
from graphdsl.lower.placing import is_host_handle
from graphdsl.runtime import link
from graphdsl.runtime.backend import Program, Segment, translated
from graphdsl.runtime.executable import Executable, Weight
from graphdsl.runtime.stages import Stages

_WORK_BETWEEN_POLLS = 2 * 10**8  # some tens of milliseconds on a CPU

# Older CPU compilers hand large reductions, with the ops before them, to a library that gets some
# wrong: its maximum skips NaN, and it takes sum(log(x) - log(2*x)) for zero.
_NO_LIBRARY_REDUCTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}

# A read that a write does not depend on makes the write copy its variable, unless XLA is told to
# order the two. Its pass that merges small loops forgets that order, so a loop would see the write.
_FEWER_COPIES: dict[str, Any] = {
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
}
LARGE_VARIABLE = 2**18  # elements; copying fewer costs less than a slow loop might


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
        self.device, self.peers = (
            devices[ordinal],
            {i: each.platform for i, each in enumerate(devices)},
        )
        self._is_cpu = self.device.platform == "cpu"
        self._target = Target(False, precision, _WORK_BETWEEN_POLLS * (1 if self._is_cpu else 1000))
        # One thread for good, since a new one for each run has to fault in new memory.
        self.worker = ThreadPoolExecutor(1, "graphdsl")
        self._sharding = jax.sharding.SingleDeviceSharding(self.device)
        self.array_type = type(jax.device_put(False, self.device))
        self._weights: WeakValueDictionary[int, Weight] = WeakValueDictionary()

    def compile(self, segment: Segment, specialiser: Specialiser) -> Program:
        read = {x for operation in segment.operations for x in operation.inputs}
        arguments = [x for x in segment.inputs if x in read and not is_host_handle(x)]
        handles = [x for x in segment.inputs if x in read and is_host_handle(x)]
        stages = Stages.if_wanted(segment, specialiser)
        module = lower(
            segment.operations,
            specialiser,
            arguments,
            segment.outputs,
            self._target,
            handles,
            segment.watches,
        )
        if stages:
            stages.write("4-stablehlo.mlir", module.text)
        shapes = [jax.ShapeDtypeStruct(tuple(t.shape), t.dtype.dtype) for t in module.arguments]
        extras = [jax.ShapeDtypeStruct((), np.bool_)] * len(module.switches)
        extras += [jax.ShapeDtypeStruct((), np.int32)] if module.host_calls else []
        function = jax.jit(
            link.as_function(module),
            in_shardings=self._sharding,
            out_shardings=self._sharding,
            donate_argnums=module.written,
        )
        try:
            weights = [self._weight(array) for array in module.weights]
            on_device = [weight.device for weight in weights]
            with jax.enable_x64(True):
                call = function.lower(*shapes, *on_device, *extras).compile(self._options(module))
        except Exception as error:
            raise translated(error, "compile") from error
        if stages:
            stages.write("5-optimised.hlo", call.as_text() or "")
        positions = {x: i for i, x in enumerate(segment.inputs)}
        wide = any(type_.dtype.bits == 64 for type_ in module.arguments)
        return Executable(
            functools.partial(_in_64_bits, call) if wide else call,
            self.put,
            self.worker,
            module,
            [positions[x] for x in arguments],
            [i for i, x in enumerate(arguments) if x.dtype.referent],
            [positions[x] for x in handles],
            weights,
        ).run

    def _options(self, module: Module) -> dict[str, Any] | None:
        options: dict[str, Any] = {}
        if self._is_cpu and jax.__version_info__ < (0, 12, 1):
            options |= _NO_LIBRARY_REDUCTIONS
        written = (module.arguments[position] for position in module.written)
        if self._is_cpu and any(math.prod(map(int, t.shape)) >= LARGE_VARIABLE for t in written):
            options |= _FEWER_COPIES
        return options or None

    def _weight(self, array: Array) -> Weight:
        found = self._weights.get(id(array))
        return found or self._weights.setdefault(id(array), Weight(array, self.put(array)))

    def put(self, value: Any) -> Any:
        return _in_64_bits(jax.device_put, value, self.device)


def _in_64_bits(function: Any, *arguments: Any) -> Any:
    with jax.enable_x64(True):  # or JAX narrows the arguments
        return function(*arguments)

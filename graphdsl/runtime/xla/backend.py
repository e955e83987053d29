"""Compiles segments with XLA, and runs them on one JAX device or on a mesh."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import attrs
import jax

from graphdsl.errors import UnimplementedError
from graphdsl.host.context import Cancellation
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.mesh import Mesh, Sharding
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import Shape
from graphdsl.lower.module import Module, lower
from graphdsl.lower.registry import is_host_handle
from graphdsl.lower.target import Target
from graphdsl.runtime.backend import Program, Segment, from_xla_error
from graphdsl.runtime.dump import Stages
from graphdsl.runtime.locks import in_turn
from graphdsl.runtime.optimisations import NONE, Optimisations
from graphdsl.runtime.xla import compile_options, devices, link, memory, multihost
from graphdsl.runtime.xla.executable import Executable, Weight
from graphdsl.taps.probes import running
from graphdsl.taps.taps import Probe
from graphdsl.variables import Cell

_TURNS: dict[object, Cell] = {}
"""What the programs of all sessions take turns at, by the first of their devices."""


class JaxBackend:
    """One device or one mesh, with the weights that have been sent to it."""

    def __init__(
        self,
        platform: str | None,
        ordinal: int,
        mesh: Mesh | None,
        precision: str,
        fast_math: bool,
        optimisations: Optimisations,
    ) -> None:
        self.devices, self.peers = devices.find(platform, ordinal, mesh)
        self.platform = self.peers[ordinal]
        self.optimisations = optimisations if self.platform == "cpu" and not mesh else NONE
        # Slices beat XLA's own reductions, and not the library's.
        has_slow_extrema = compile_options.shuns_library_reductions(jax.__version_info__)
        self._target = attrs.evolve(
            Target.for_session(self.platform, precision, mesh, fast_math),
            unroll_depthwise=self.optimisations.unroll_depthwise,
            unroll_extrema=self.optimisations.unroll_extrema and has_slow_extrema,
        )
        self.runs_one_program = mesh is not None or self.platform != "cpu"
        """Then programs take turns, since XLA would hold one up in a wait that nothing cancels."""
        # One thread for good, since a new one for each run has to fault in new memory.
        self.worker = ThreadPoolExecutor(1, "graphdsl")
        self.array_type = type(jax.device_put(False, self.devices.local))
        self._weights: WeakValueDictionary[object, Weight] = WeakValueDictionary()
        self._programs: WeakValueDictionary[str, Any] = WeakValueDictionary()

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
            _with_few_constants(self._target) if segment.is_repeated else self._target,
            handles,
            segment.watches,
        )
        if self.devices.spans_processes:
            _refuse_private_state(segment)
        if stages:
            stages.write("4-stablehlo.mlir", module.text)
        try:
            weights = list(map(self._weight, module.weights, module.shardings[len(arguments) :]))
            call = self._shared(module) if segment.is_repeated else self._compiled(module)
        except Exception as error:
            raise from_xla_error(error, "compile") from error
        if stages:
            stages.write("5-optimised.hlo", call.as_text() or "")
        if self.platform == "cpu":
            call = memory.checked(call, call.memory_analysis(), self.devices.own_count)
        positions = {x: i for i, x in enumerate(segment.inputs)}
        wide = any(type_.dtype.bits == 64 for type_ in module.arguments)
        run: Program = Executable(
            functools.partial(devices.in_64_bits, call) if wide else call,
            self.devices.put,
            self.worker,
            module,
            [positions[x] for x in arguments],
            [i for i, x in enumerate(arguments) if x.dtype.referent],
            [positions[x] for x in handles],
            weights,
        ).run
        if self.devices.spans_processes:
            run = _after_meeting(run, module)
        if not self.runs_one_program:
            return run
        turn = _TURNS.setdefault(self.devices.local, Cell("device", Shape(())))
        return lambda values, stop: in_turn([turn], stop, lambda: run(values, stop))

    def _compiled(self, module: Module) -> Any:
        options = {} if self._target.fast_math else dict(compile_options.EXACT_ROUNDING)
        if self.platform == "cpu":
            options |= compile_options.for_cpu(module, self.optimisations, jax.__version_info__)
        return link.lowered(module, self.devices).compile(options)

    def _shared(self, module: Module) -> Any:
        """One program for all the modules that differ only in the names and lines of their ops."""
        if module.host_calls:
            return self._compiled(module)
        found = self._programs.get(key := module.fingerprint)
        return found or self._programs.setdefault(key, self._compiled(module))

    def _weight(self, array: Array, splits: Sharding | None) -> Weight:
        found = self._weights.get(key := (id(array), splits))
        return found or self._weights.setdefault(
            key, Weight(array, self.devices.put(array, splits))
        )


def _with_few_constants(target: Target) -> Target:
    """Even a small weight must be an argument, if other blocks are to share the program."""
    return attrs.evolve(target, largest_inline=8)


def _refuse_private_state(segment: Segment) -> None:
    """Only the first process makes a program's calls to the host."""
    for operation in running(segment.operations, segment.watches):
        op = operation.signature.op
        if operation.spec.needs_state and (not isinstance(op, Probe) or op.is_gated):
            reason = "a program over several processes can use no queue, iterator or debug gate"
            raise UnimplementedError([operation.location.diagnostic(operation.name, reason)])


def _after_meeting(run: Program, module: Module) -> Program:
    name = module.fingerprint, multihost.checksum(module.weights)

    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        arrays = (x.value if isinstance(x, Cell) else x for x in values)
        multihost.meet(name, multihost.checksum(x for x in arrays if not x.dtype.hasobject))
        return run(values, cancellation)

    return execute

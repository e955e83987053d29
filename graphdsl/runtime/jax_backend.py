"""Compiles segments with XLA, and runs them on one JAX device or on a mesh."""

import functools
import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import jax

from graphdsl.control.variables import Cell
from graphdsl.errors import UnimplementedError
from graphdsl.ir.cancellation import Cancellation
from graphdsl.ir.dtypes import Array
from graphdsl.ir.hosting import is_hosted
from graphdsl.ir.mesh import Mesh, Sharding
from graphdsl.ir.shapes import Shape
from graphdsl.ir.specialise import Specialiser
from graphdsl.lower.builder import Target
from graphdsl.lower.module import Module, lower
from graphdsl.lower.placing import is_host_handle
from graphdsl.runtime import devices, link, lockstep
from graphdsl.runtime.backend import Program, Segment, translated
from graphdsl.runtime.executable import Executable, Weight
from graphdsl.runtime.stages import Stages
from graphdsl.runtime.turns import in_turn
from graphdsl.taps.probes import Probe
from graphdsl.taps.tapping import running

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

_TURNS: dict[object, Cell] = {}
"""What the programs of all sessions take turns at, by the first of their devices."""


class JaxBackend:
    """One device or one mesh, with the weights that have been sent to it."""

    def __init__(
        self, platform: str | None, ordinal: int, mesh: Mesh | None, precision: str | None
    ) -> None:
        self.devices, self.peers = devices.find(platform, ordinal, mesh)
        self.platform: str = self.devices.local.platform
        self._target = Target.for_session(self.platform, precision, mesh)
        self.runs_one_program = mesh is not None or self.platform != "cpu"
        """Then programs take turns, since XLA would hold one up in a wait that nothing cancels."""
        # One thread for good, since a new one for each run has to fault in new memory.
        self.worker = ThreadPoolExecutor(1, "graphdsl")
        self.array_type = type(jax.device_put(False, self.devices.local))
        self._weights: WeakValueDictionary[object, Weight] = WeakValueDictionary()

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
        if self.devices.spans_processes:
            _refuse_private_state(segment)
        if stages:
            stages.write("4-stablehlo.mlir", module.text)
        try:
            weights = list(map(self._weight, module.weights, module.shardings[len(arguments) :]))
            call = link.lowered(module, self.devices).compile(self._options(module))
        except Exception as error:
            raise translated(error, "compile") from error
        if stages:
            stages.write("5-optimised.hlo", call.as_text() or "")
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

    def _options(self, module: Module) -> dict[str, Any] | None:
        if self.platform != "cpu":
            return None
        options: dict[str, Any] = {}
        if jax.__version_info__ < (0, 12, 1):
            options |= _NO_LIBRARY_REDUCTIONS
        written = (module.arguments[position] for position in module.written)
        if any(math.prod(map(int, t.shape)) >= LARGE_VARIABLE for t in written):
            options |= _FEWER_COPIES
        return options or None

    def _weight(self, array: Array, splits: Sharding | None) -> Weight:
        found = self._weights.get(key := (id(array), splits))
        return found or self._weights.setdefault(
            key, Weight(array, self.devices.put(array, splits))
        )


def _refuse_private_state(segment: Segment) -> None:
    """Only the first process makes a program's calls to the host."""
    for operation in running(segment.operations, segment.watches):
        op = operation.signature.op
        if is_hosted(operation.signature.spec) and (not isinstance(op, Probe) or op.is_gated):
            reason = "a program over several processes can use no queue, iterator or debug gate"
            raise UnimplementedError([operation.site.diagnostic(operation.name, reason)])


def _after_meeting(run: Program, module: Module) -> Program:
    body = module.text.partition("module @graph")[2]  # the files of the sites may lie elsewhere
    name = hashlib.sha256(body.encode()).hexdigest(), lockstep.checksum(module.weights)

    def execute(values: Sequence[Any], cancellation: Cancellation) -> Sequence[Any]:
        arrays = (x.value if isinstance(x, Cell) else x for x in values)
        lockstep.meet(name, lockstep.checksum(x for x in arrays if not x.dtype.hasobject))
        return run(values, cancellation)

    return execute

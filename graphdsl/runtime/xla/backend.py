"""Compiles segments with XLA, and runs them on one JAX device or on a mesh."""

import functools
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import attrs
import jax

from graphdsl.errors import UnimplementedError
from graphdsl.host.op import host_op
from graphdsl.ir.check.specialiser import Specialiser
from graphdsl.ir.mesh import Sharding
from graphdsl.ir.nodes import Operation
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import running
from graphdsl.ir.types.dtypes import Array
from graphdsl.ir.types.shapes import Shape
from graphdsl.lower.lowering import Lowering
from graphdsl.lower.module import LoweringType, Module, lower
from graphdsl.lower.padded.capacities import CapacityLowering, Ranges
from graphdsl.lower.padded.lowering import PaddedLowering
from graphdsl.lower.registry import is_host_handle
from graphdsl.lower.target import Target
from graphdsl.runtime.dump import Stages
from graphdsl.runtime.optimisations import NONE
from graphdsl.runtime.partition import Segment
from graphdsl.runtime.placement import Placement
from graphdsl.runtime.plan import Plan
from graphdsl.runtime.transfers import from_xla_error
from graphdsl.runtime.xla import code_space, compile_options, devices, link, memory, user_rules
from graphdsl.runtime.xla.executable import Build, Executable, PaddedExecutable, Weight
from graphdsl.variables import Cell

_DEVICE_LOCKS: dict[object, Cell] = {}
"""The lock that the programs of all sessions share, by the first of their devices."""


class XlaBackend:
    """One device or one mesh, with the weights that have been sent to it."""

    def __init__(self, options: Placement, ordinal: int) -> None:
        mesh = options.mesh
        self.devices, self.peers = devices.find(options.requested_platform, ordinal, mesh)
        self.platform = self.peers[ordinal]
        is_one_cpu = self.platform == "cpu" and mesh is None
        self.optimisations = options.optimisations if is_one_cpu else NONE
        # Slices beat XLA's own reductions, and not the library's.
        has_slow_extrema = compile_options.shuns_library_reductions(jax.__version_info__)
        self._target = attrs.evolve(
            Target.for_session(self.platform, options.precision, mesh, options.fast_math),
            unroll_depthwise=self.optimisations.unroll_depthwise,
            unroll_extrema=self.optimisations.unroll_extrema and has_slow_extrema,
            weights_on_left=self.optimisations.weights_on_left,
        )
        lock = _DEVICE_LOCKS.setdefault(self.devices.local, Cell("device", Shape(())))
        self.device_lock = None if is_one_cpu else lock
        """Held by each program, where XLA would otherwise queue it in a wait that nothing ends."""
        # One thread for good, since a new one for each run has to fault in new memory.
        self.worker = ThreadPoolExecutor(1, "graphdsl")
        self.array_type = type(devices.unguarded(jax.device_put, False, self.devices.local))
        self._weights: WeakValueDictionary[object, Weight] = WeakValueDictionary()
        self._programs: WeakValueDictionary[str, Build] = WeakValueDictionary()

    def compile(
        self, segment: Segment, specialiser: Specialiser, plan: Plan, ranges: Ranges | None = None
    ) -> Executable:
        """Lowers a segment at the specialiser's sizes, or for `ranges`, and has XLA compile that.

        With ranges or a padded loop, it raises NoPaddedFormError for an op that cannot be padded.
        """
        read = {x for operation in segment.operations for x in operation.inputs}
        positions = {x: i for i, x in enumerate(segment.parameters) if x in read}
        stages = Stages.if_wanted(segment, specialiser)
        target = _with_few_constants(self._target) if segment.is_repeated else self._target
        target = attrs.evolve(target, has_ledger=bool(plan.steps))
        block, bodies = Body([*positions], segment.operations, segment.results), plan.bodies
        is_padded, is_waiting = segment.padded_on is not None, segment.loop is not None
        lowering: LoweringType = PaddedLowering if is_padded else Lowering
        if ranges:
            lowering = functools.partial(CapacityLowering, ranges=ranges)
        module = lower(block, specialiser, target, bodies, segment.kept, is_waiting, lowering)
        if self.devices.spans_processes:
            _refuse_private_state(running(segment.operations, bodies))
        if stages:
            stages.write("4-stablehlo.mlir", module.text)
        user_rules.verify(module.fragments)
        arguments = [x for x in positions if not is_host_handle(x)]
        code_space.make_room()
        try:
            shardings = module.convention.shardings[len(module.convention.arguments) :]
            weights = list(map(self._weight, module.weights, shardings))
            build = self._shared(module) if segment.is_repeated else self._compiled(module)
        except Exception as error:
            user_rules.compile_each(module.fragments, self.devices.local)
            raise from_xla_error(error, "compile") from error
        call = build.compiled
        if stages:
            stages.write("5-optimised.hlo", call.as_text() or "")
        if self.platform == "cpu":
            call = memory.checked(call, call.memory_analysis(), self.devices.own_count)
        taken = *module.convention.arguments, *module.convention.resumed
        if any(type_.dtype.needs_x64 for type_ in taken):
            call = functools.partial(devices.in_64_bits, call)
        return (PaddedExecutable if is_padded or ranges else Executable)(
            call,
            build,
            self,
            module,
            [positions[x] for x in arguments] + [len(segment.parameters)] * bool(ranges),
            [i for i, x in enumerate(arguments) if x.dtype.referent],
            [i for x, i in positions.items() if is_host_handle(x)],
            weights,
            functools.partial(self.compile, segment, specialiser, plan, ranges),
        )

    def _compiled(self, module: Module) -> Build:
        options = {} if self._target.fast_math else dict(compile_options.EXACT_ROUNDING)
        if self.platform == "cpu":
            options |= compile_options.for_cpu(module, self.optimisations, jax.__version_info__)
        start = time.perf_counter()
        compiled = link.lowered(module, self.devices).compile(options)
        return Build(compiled, module.op_names, time.perf_counter() - start)

    def _shared(self, module: Module) -> Build:
        """One program for all the modules that differ only in the names and lines of their ops."""
        if module.host_calls:
            return self._compiled(module)
        found = self._programs.get(key := module.fingerprint)
        return found or self._programs.setdefault(key, self._compiled(module))

    def _weight(self, array: Array, splits: Sharding | None) -> Weight:
        key = array.ctypes.data, array.dtype, array.shape, array.strides, splits
        found = self._weights.get(key)
        return found or self._weights.setdefault(
            key, Weight(array, self.devices.put(array, splits))
        )


def _with_few_constants(target: Target) -> Target:
    """Even a small weight must be an argument, if other blocks are to share the program."""
    return attrs.evolve(target, largest_inline=8)


def _refuse_private_state(operations: Iterable[Operation]) -> None:
    """Only the first process makes a program's calls to the host."""
    for operation in operations:
        if (op := host_op(operation)) and op.differs_by_process:
            reason = "a program over several processes can use no queue, iterator or debug gate"
            raise UnimplementedError([operation.location.diagnostic(operation.name, reason)])

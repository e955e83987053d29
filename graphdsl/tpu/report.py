"""`compile_for`: the program that a session would run on a TPU, and what it would need there."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from graphdsl.embedding import tpu_programs
from graphdsl.errors import GraphError, InternalError, UnimplementedError
from graphdsl.ir.check import diagnostics
from graphdsl.ir.check.validation import prune
from graphdsl.ir.locations import here
from graphdsl.ir.lookup import distinct_inputs, fetches_of, graph_of, refuse_assumed
from graphdsl.ir.mesh import Mesh, as_mesh
from graphdsl.ir.nodes import Operation, Output, SupportsOutput
from graphdsl.ir.opdef.builtin import ImplicitInput
from graphdsl.ir.opdef.signature import Body
from graphdsl.ir.traversal import running
from graphdsl.lower.export import at_sizes
from graphdsl.lower.module import Module, lower
from graphdsl.lower.registry import is_host_handle, runs_on_device
from graphdsl.lower.target import Target
from graphdsl.runtime.precision import Precision, resolved
from graphdsl.tpu import child


@attrs.frozen
class Compiled:
    """The TPU compiler's figures for one run. Bytes and FLOPs are for each device.

    `flops` and `collectives` are None if one array is larger than a device's memory, since the
    compiler then stops early.
    """

    target: str
    devices: int
    """How many of the target's devices the program uses."""
    memory_bytes: int
    fits: bool
    argument_bytes: int
    peak_bytes: int
    flops: int | None
    collectives: Mapping[str, int] | None

    def __str__(self) -> str:
        counts = (f"{count} {kind}" for kind, count in sorted((self.collectives or {}).items()))
        rows = {
            "arguments": _size(self.argument_bytes),
            "peak memory": f"{_size(self.peak_bytes)} of {_size(self.memory_bytes)}",
            "fits": "yes" if self.fits else "no",
            "FLOPs": "unknown" if self.flops is None else f"{self.flops:.3g}",
            "collectives": "unknown" if self.collectives is None else ", ".join(counts) or "none",
        }
        each = f"each of {self.devices} devices" if self.devices > 1 else "1 device"
        lines = (f"  {name:12} {value}" for name, value in rows.items())
        return "\n".join([f"compiled for {self.target}; on {each}:", *lines])


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def compile_for(
    target: str,
    inputs: Sequence[SupportsOutput],
    outputs: Sequence[SupportsOutput | Operation],
    dims: Mapping[str, int] | None = None,
    mesh: Mesh | None = None,
    *,
    precision: Precision | None = None,
) -> Compiled:
    """Compiles `outputs` for a TPU, without needing one, and returns the compiler's figures.

    `target` is a generation and a topology, such as "v5e:2x2". `inputs` are the tensors that a run
    would feed, and `outputs` may include operations, such as a training step. `dims` maps the name
    of each symbolic size to its value. Without a `mesh`, the program is for one device. `precision`
    is as for a session. Nothing is run, and no variable gets a value.

    The result prints as a table. It has `fits`, `collectives`, and each device's `memory_bytes`,
    `argument_bytes`, `peak_bytes` and `flops`. The function needs the `tpu` extra. It raises
    InvalidArgumentError for an unknown target, NotFoundError for a mesh larger than the target, and
    UnimplementedError for an op that runs on the host or that the compiler refuses.
    """
    child.check_target(target)
    module, needed = module_for(inputs, outputs, dims, as_mesh(mesh), precision)
    programs, table_ops = [(module, needed)], list(filter(tpu_programs.is_table_op, needed))
    for operation in table_ops:
        for piece, sizes in tpu_programs.pieces(operation, mesh, dims or {}):
            programs.append(module_for(*piece, sizes, mesh, precision))
    answer = child.ask(target, mesh, [module for module, _ in programs])
    for figures, (_, operations) in zip(answer["results"], programs, strict=True):
        if "error" in figures:
            raise _blamed(figures["error"], operations)
    own, *others = (
        Compiled(target, mesh.size if mesh else 1, answer["memory_bytes"], **figures)
        for figures in answer["results"]
    )
    if not table_ops:
        return own
    return _with_tables(own, others, tpu_programs.resident_bytes(table_ops[0], mesh))


def _with_tables(own: Compiled, others: Sequence[Compiled], resident: int) -> Compiled:
    """Adds the figures of embedding tables, which stay resident and run one program at a time."""
    everything = [own, *others]
    scratch = max((each.peak_bytes - each.argument_bytes for each in others), default=0)
    peak = own.peak_bytes + resident + scratch
    is_known = all(each.flops is not None for each in everything)
    collectives = sum((Counter(each.collectives) for each in everything), Counter[str]())
    return attrs.evolve(
        own,
        fits=all(each.fits for each in everything) and peak <= own.memory_bytes,
        argument_bytes=own.argument_bytes + resident,
        peak_bytes=peak,
        flops=sum(each.flops or 0 for each in everything) if is_known else None,
        collectives=dict(collectives) if is_known else None,
    )


def module_for(
    inputs: Sequence[SupportsOutput],
    outputs: Sequence[SupportsOutput | Operation],
    dims: Mapping[str, int] | None = None,
    mesh: Mesh | None = None,
    precision: Precision | None = None,
) -> tuple[Module, list[Operation]]:
    """The module that a session would compile on a TPU, and the operations that it needs."""
    target = Target.for_session("tpu", resolved(precision), mesh, fast_math=False)
    graph = graph_of(inputs, outputs)
    fed, fetches = distinct_inputs(graph, inputs), fetches_of(graph, outputs)
    needed = prune(fetches, fed, mesh)
    refuse_assumed(fed, needed)
    supplied = {
        op: None
        for op in needed
        if op.is_a(ImplicitInput) or _only_gives_handles(op) or tpu_programs.is_table_op(op)
    }
    operations = [op for op in needed if op not in supplied]
    given = [*fed, *(x for op in supplied for x in op.outputs)]
    refused = [x.op for x in fed if not x.dtype.fits_device]
    if refused := refused or [op for op in operations if not runs_on_device(op)]:
        reason = "this op runs on the host, so it cannot be compiled for a TPU"
        hint = ["hint: list its results among the inputs, or its operands among the outputs"]
        raise UnimplementedError(op.location.diagnostic(op.name, reason, hint) for op in refused)
    sent = (x for op in supplied if tpu_programs.is_table_op(op) for x in op.inputs)
    results = [x for x in (*fetches, *sent) if isinstance(x, Output) and not x.dtype.is_opaque]
    return lower(Body(given, operations, results), at_sizes(given, dims, mesh), target), needed


def _only_gives_handles(operation: Operation) -> bool:
    """Whether every output is a host handle, such as an iterator that a loop reads by callbacks."""
    return bool(operation.outputs) and all(map(is_host_handle, operation.outputs))


def _blamed(message: str, operations: Sequence[Operation]) -> GraphError:
    """The error for a compiler's `message`, located at the op that it names, if any."""
    cause = re.split(r"\n|: %|; instruction", message)[0][:300]
    named = re.findall(r'op_name="([^"]*)"', message)
    for op in running(operations):
        if any(name == op.name or name.endswith(f"/{op.name}") for name in named):
            reason = f"the TPU compiler cannot compile this op: {cause}"
            return UnimplementedError([diagnostics.of_values(op, op.signature, reason)])
    return InternalError(here(f"the TPU compiler could not compile the graph: {cause}"))

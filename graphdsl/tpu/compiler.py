"""The child process that loads libtpu. It reads a request and prints an answer, both as JSON."""

import json
import math
import re
import sys
from collections import Counter
from typing import Any

import numpy as np
from jax.experimental import topologies

from graphdsl.ir.mesh import Mesh, ShardingAttr
from graphdsl.ir.types.shapes import TensorType
from graphdsl.lower.convention import Convention
from graphdsl.lower.effects import HostCall
from graphdsl.lower.module import Module
from graphdsl.runtime.xla import link
from graphdsl.runtime.xla.compile_options import EXACT_ROUNDING
from graphdsl.runtime.xla.devices import Grid, OneDevice

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_NEEDED = re.compile(r"(?:required[^(]*\(|Used )([0-9.]+)([KMGTP])")


def _decoded(fields: dict[str, Any]) -> Any:
    return TensorType(*fields["a type"]) if "a type" in fields else fields


def _module(given: dict[str, Any]) -> Module:
    """Rebuilds a Module from JSON. It is never run, so it has no weights and stub host calls."""
    fields, unused = given["convention"], lambda operands, run: ()
    fields["shardings"] = list(map(ShardingAttr.convert, fields["shardings"]))
    calls = [HostCall(unused, operands, results) for operands, results in given["calls"]]
    return Module(given["text"], Convention(**fields), [], [], calls, [])


def _measured(module: Module, devices: OneDevice | Grid) -> dict[str, Any]:
    lowered, fits = link.lowered(module, devices), True
    try:
        compiled = lowered.compile(EXACT_ROUNDING)
    except RuntimeError as error:
        if "hbm" not in str(error).lower() or not (needed := _NEEDED.search(str(error))):
            raise
        try:
            compiled, fits = (
                lowered.compile(EXACT_ROUNDING | {"xla_tpu_no_crash_on_oom": True}),
                False,
            )
        except RuntimeError:  # the compiler gives up if one array is larger than the memory
            return {
                "fits": False,
                "argument_bytes": _unpadded(module, devices),
                "peak_bytes": int(float(needed[1]) * 1024 ** (1 + "KMGTP".index(needed[2]))),
                "flops": None,
                "collectives": None,
            }
    memory = compiled.memory_analysis()
    return {
        "fits": fits,
        "argument_bytes": memory.argument_size_in_bytes,
        "peak_bytes": memory.peak_memory_in_bytes,
        "flops": max(int((compiled.cost_analysis() or {}).get("flops", 0)), 0),
        "collectives": Counter(_COLLECTIVE.findall(compiled.as_text())),
    }


def _unpadded(module: Module, devices: OneDevice | Grid) -> int:
    return sum(
        math.prod(devices.sharding(splits).shard_shape(tuple(t.shape))) * np.dtype(t.dtype).itemsize
        for t, splits in zip(
            module.convention.operand_types, module.convention.shardings, strict=False
        )
    )


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        found: Any = topologies.get_topology_desc(request["target"], "tpu").devices
    except RuntimeError as error:
        return {"bad_target": str(error)}
    mesh = Mesh(**request["mesh"]) if request["mesh"] else None
    facts = {"devices": len(found), "memory_bytes": found[0].device_memory_bytes_limit}
    if mesh and mesh.size > len(found):
        return facts
    devices, results = Grid(mesh, found) if mesh else OneDevice(found[0]), []
    for given in request["modules"]:
        try:
            results.append(_measured(_module(given), devices))
        except (RuntimeError, NotImplementedError) as error:
            results.append({"error": str(error)})
    return facts | {"results": results}


if __name__ == "__main__":
    print(json.dumps(answer(json.load(sys.stdin, object_hook=_decoded))))

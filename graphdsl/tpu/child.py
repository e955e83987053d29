"""Asks the TPU compiler, in a process of its own, which opens no network connection."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from graphdsl import extras
from graphdsl.errors import InternalError, InvalidArgumentError, NotFoundError
from graphdsl.ir.locations import here
from graphdsl.ir.mesh import Mesh
from graphdsl.lower.module import Module

GENERATIONS = {"v4": (3, 4096), "v5e": (2, 256), "v5p": (3, 8960), "v6e": (2, 256)}
"""For each TPU generation, the axes in its topology and the chips in its largest slice."""

_TARGET = re.compile(r"(\w+):([1-9][0-9]{0,4}(?:x[1-9][0-9]{0,4})*)")
_ENVIRONMENT = {
    # Without these, libtpu asks a cloud metadata address which machine it is on.
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    # Compiling takes no chip, so it need not wait for other users of libtpu, or leave logs.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


def check_target(target: object) -> None:
    match = _TARGET.fullmatch(target) if isinstance(target, str) else None
    sizes = list(map(int, match[2].split("x"))) if match else []
    axes, most = GENERATIONS.get(match[1] if match else "", (-1, 0))
    if len(sizes) != axes or sizes[0] % 2 or sizes[1] % 2 or math.prod(sizes) > most:
        known = ", ".join(f"{name}:2x2{'x1' * (n - 2)}" for name, (n, _) in GENERATIONS.items())
        hint = f"the known ones are {known}, and larger slices up to a pod, such as v5e:16x16"
        raise InvalidArgumentError(here(f"there is no target {target!r}", hint=hint))


def ask(target: str, mesh: Mesh | None, modules: Sequence[Module]) -> dict[str, Any]:
    """Compiles `modules` in a child process, and returns its answer.

    The answer has the target's device count and memory, and under "results" each module's figures
    or error.
    """
    if importlib.util.find_spec("libtpu") is None:
        raise extras.missing("tpu", "compiling for a TPU", "libtpu")
    request = {
        "target": target,
        "mesh": mesh and dict(mesh.axes),
        "modules": list(map(_plain, modules)),
    }
    ended = subprocess.run(
        [sys.executable, "-P", "-m", "graphdsl.tpu.compiler"],
        input=json.dumps(request, default=lambda t: {"a type": [t.dtype.name, t.shape]}),
        env=os.environ
        | _ENVIRONMENT
        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if ended.returncode:
        last = (ended.stderr.strip().splitlines() or ["nothing"])[-1][:300]
        raise InternalError(here(f"the TPU compiler ended with code {ended.returncode}: {last}"))
    answer: dict[str, Any] = json.loads(ended.stdout.splitlines()[-1])
    if cause := answer.get("bad_target"):
        raise InvalidArgumentError(here(f"the TPU compiler refuses the target {target!r}: {cause}"))
    if mesh and mesh.size > answer["devices"]:
        reason = f"{mesh} needs {mesh.size} devices, but {target} has {answer['devices']}"
        raise NotFoundError(here(reason))
    return answer


def _plain(module: Module) -> dict[str, Any]:
    """What the compiler needs of a module, for JSON."""
    calls = [
        [[t for t in c.operands if not isinstance(t, int)], c.results] for c in module.host_calls
    ]
    return {"text": module.text, "convention": attrs.asdict(module.convention), "calls": calls}

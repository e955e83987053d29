"""Keeps compiled code within Linux's limit on the memory maps of a process.

XLA's CPU backend makes three maps for each kernel, so a large model takes thousands for each shape.
At the limit, which is 65,530 by default, a compile crashes the process.
"""

import gc
from pathlib import Path

from graphdsl.errors import ResourceExhaustedError
from graphdsl.ir.locations import here
from graphdsl.runtime.cache import drop_all_programs

_LIMIT, _MAPS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")


def _share_in_use() -> float:
    try:
        return _MAPS.read_bytes().count(b"\n") / int(_LIMIT.read_bytes())
    except OSError:  # other systems have no such limit
        return 0


def make_room() -> None:
    """Frees the cached programs if one more might not fit."""
    if _share_in_use() < 0.75:
        return
    drop_all_programs()
    gc.collect()
    if _share_in_use() > 0.95:
        reason = "this process has too many memory maps left in use to compile the graph"
        raise ResourceExhaustedError(here(reason, hint="raise the system's vm.max_map_count"))

"""The time to import, in a new process."""

import compileall
import subprocess
import sys

import graphdsl
from benchmarks.timing import report


def import_time(module: str) -> float:
    code = f"from time import perf_counter as t; s = t(); import {module}; print(t() - s)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


compileall.compile_dir(graphdsl.__path__[0], quiet=1)  # as pip has done for JAX
ours, peer = zip(*((import_time("graphdsl"), import_time("jax")) for _ in range(11)), strict=True)
report("import graphdsl / import jax", ours, peer)

"""Runs the named benchmarks, or all of them, each in a process of its own."""

import argparse
import os
import subprocess
import sys

NAMES = [
    "building",
    "scaling",
    "growing",
    "naming",
    "rewriting",
    "storing",
    "loading",
    "converting",
    "discarding",
    "calling",
    "training",
    "transforming",
    "solving",
    "fourier",
    "embedding",
    "streaming",
    "flowing",
    "starting",
    "minilm",
    "varying",
    "prompting",
    "tapping",
    "exploring",
    "resnet",
    "frozen",
    "optimising",
    "importing",
    "enduring",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := set(names) - set(NAMES):
    parser.error(f"there is no benchmark called {', '.join(sorted(unknown))}")
print("Our time over the peer's: the median of paired rounds, and its quartiles.", flush=True)
for name in names:
    quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True, env=quiet)

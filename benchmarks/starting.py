"""From building a model to its first result. Each is timed in a new process, imports aside."""

import functools
import subprocess
import sys
import tempfile

import jax
import scipy.special  # noqa: F401  (the NumPy backend imports it for its first erf)

import graphdsl as gd
import graphdsl.runtime.xla.backend  # so that it is not imported while it is timed
from benchmarks import encoders
from benchmarks.timing import report, seconds
from examples.sentence_similarity import download

MODELS = {"MiniLM": download, "48 layers": encoders.deep_transformer}
ROUNDS = 9


def first_result(name: str, library: str, cache: str = "") -> float:
    model, feeds = MODELS[name](), encoders.tokens(1, 16)
    if cache:
        gd.use_compile_cache(cache)
    jax.devices()
    auto = functools.partial(encoders.in_graphdsl, backend="auto")
    make = {"jax": encoders.in_jax, "graphdsl": encoders.in_graphdsl, "auto": auto}[library]
    return seconds(lambda: make(model)(*feeds))


def in_new_process(*arguments: str) -> float:
    command = [sys.executable, "-m", "benchmarks.starting", *arguments]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(title: str, ours: list[str], peer: list[str]) -> None:
    in_new_process(*ours)  # which fills the system's caches, and ours if it is on
    times = [(in_new_process(*ours), in_new_process(*peer)) for _ in range(ROUNDS)]
    report(title, *zip(*times, strict=True))


if sys.argv[1:]:
    print(first_result(*sys.argv[1:]))
else:
    for name in MODELS:
        compare(f"{name}, from building to a result / JAX", [name, "graphdsl"], [name, "jax"])
    compare('MiniLM with backend="auto" / JAX', ["MiniLM", "auto"], ["MiniLM", "jax"])
    with tempfile.TemporaryDirectory() as folder:
        cold = ["MiniLM", "graphdsl"]
        compare("MiniLM with the compile cache / without", [*cold, folder], cold)

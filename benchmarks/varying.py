"""MiniLM on inputs whose sizes vary: from a cold start, warm, and over 2,000 shapes."""

import gc
import itertools
from collections.abc import Callable

import jax
import numpy as np
import psutil

from benchmarks import encoders
from benchmarks.timing import compare, report, seconds
from examples.sentence_similarity import download
from graphdsl.runtime.buckets import default_range

ROUNDS = 3
model = download()
lengths = np.random.default_rng(0).integers(4, 65, 300)
SENTENCES = [encoders.tokens(1, length) for length in lengths]


def encode_all(encode: encoders.Function) -> None:
    for each in SENTENCES:
        np.asarray(encode(*each))


def padded_by_hand(model: encoders.Model) -> encoders.Function:
    """JAX at the same capacities, with the mask hiding the padding."""
    encode = encoders.in_jax(model)

    def padded(*feeds: np.ndarray) -> np.ndarray:
        length = feeds[0].shape[1]
        widths = (0, 0), (0, default_range(length)[-1] - length)
        return np.asarray(encode(*(np.pad(each, widths) for each in feeds)))[:, :length]

    return padded


def cold(make: Callable[[encoders.Model], encoders.Function]) -> float:
    jax.clear_caches()
    gc.collect()
    return seconds(lambda: encode_all(make(model)))


makers = encoders.in_graphdsl, encoders.in_jax, padded_by_hand
ours, plain, by_hand = zip(*([*map(cold, makers)] for _ in range(ROUNDS)), strict=True)
title = f"300 sentences of {len(set(lengths))} lengths"
report(f"{title}, cold / jax.jit", ours, plain)
report(f"{title}, cold / JAX padded by hand", ours, by_hand)
encode, peer = encoders.in_graphdsl(model), encoders.in_onnxruntime()
compare(
    f"{title}, warm / onnxruntime", lambda: encode_all(encode), lambda: encode_all(peer), rounds=5
)

compiles: list[str] = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiles.append(event))
shapes = list(itertools.product(range(1, 17), range(1, 129)))
encode, memory = encoders.in_graphdsl(model), []
for count, number in enumerate(np.random.default_rng(0).permutation(len(shapes))[:2000], 1):
    encode(*encoders.tokens(*shapes[number]))
    if count % 500 == 0:
        gc.collect()
        memory.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
programs = compiles.count("/jax/core/compile/backend_compile_duration")
print(f"2,000 shapes make {programs} programs. After each 500: {', '.join(memory)} MB")

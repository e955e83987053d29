"""MiniLM and a deep transformer per run, against `jax.jit`, onnxruntime and `fast_math`."""

import functools

import numpy as np

from benchmarks import encoders
from benchmarks.timing import compare
from examples.sentence_similarity import download

minilm = download()
fast = encoders.in_graphdsl(minilm, fast_math=True)
for title, model, others in [
    ("MiniLM", minilm, {"onnxruntime": encoders.in_onnxruntime(), "our own with fast_math": fast}),
    ("48 layers", encoders.deep_transformer(), {}),
]:
    ours, peers = encoders.in_graphdsl(model), {"jax.jit": encoders.in_jax(model), **others}
    for shape, calls in {(1, 16): 30, (8, 128): 2}.items():
        feeds = encoders.tokens(*shape)
        for name, peer in peers.items():
            np.testing.assert_allclose(ours(*feeds), peer(*feeds), atol=1e-4)
            compare(
                f"{title} at {shape[0]} x {shape[1]} tokens / {name}",
                functools.partial(ours, *feeds),
                functools.partial(peer, *feeds),
                rounds=21,
                calls=calls,
            )

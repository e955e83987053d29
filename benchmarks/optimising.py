"""Each optimisation against a session with all the others, on a model that it is meant for."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import graphdsl as gd
from benchmarks import encoders
from benchmarks.timing import compare
from examples.sentence_similarity import download
from tests.support import keras_models


def switch(name: str, title: str, work: Callable[[Any], Callable[[], object]], rounds: int) -> None:
    compare(f"{name}: {title} / without", work(True), work({name: False}), rounds=rounds)


def first_result(model: encoders.Model, optimize: Any) -> Callable[[], object]:
    return lambda: encoders.in_graphdsl(model, optimize=optimize)(*encoders.tokens(1, 16))


def per_run(graph: gd.Graph, optimize: Any) -> Callable[[], object]:
    image = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
    return functools.partial(gd.Session(graph, optimize=optimize).run, "Identity", {"x": image})


def encoding(model: encoders.Model, shape: tuple[int, int], optimize: Any) -> Callable[[], object]:
    encode, tokens = encoders.in_graphdsl(model, optimize=optimize), encoders.tokens(*shape)
    return lambda: encode(*tokens)


deep = functools.partial(first_result, encoders.deep_transformer())
switch("reuse_blocks", "48 layers, to a first result", deep, 7)
switch(
    "quick_compile", "MiniLM, to a first result", functools.partial(first_result, download()), 11
)
long_inputs = functools.partial(encoding, encoders.deep_transformer(), (8, 128))
switch("unroll_extrema", "48 layers at 8 x 128, per run", long_inputs, 41)
short_input = functools.partial(encoding, download(), (1, 16))
switch("weights_on_left", "MiniLM at 1 x 16, per run", short_input, 101)
with tempfile.TemporaryDirectory() as folder:
    keras_models.frozen(keras_models.image_model("MobileNetV2", 224), path := Path(folder, "m.pb"))
    mobile = functools.partial(per_run, gd.load(path))
    for name in ("unroll_depthwise", "eigen_convolutions"):
        switch(name, "MobileNetV2, per run", mobile, 41)

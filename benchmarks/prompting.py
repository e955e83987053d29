"""distilgpt2 on 40 prompts and Piper on 40 sentences, from a cold start, against `buckets=False`.

Each is one round, since the peer compiles for minutes.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import graphdsl as gd
from benchmarks.timing import seconds
from examples import generate_text, speak


def compare(title: str, graph: gd.Graph, fetch: Any, cases: Sequence[dict[Any, Any]]) -> None:
    def run_all(**options: Any) -> None:
        with gd.Session(graph, **options) as session, warnings.catch_warnings(action="ignore"):
            for feeds in cases:
                session.run(fetch, feeds)

    ours, peer = seconds(run_all), seconds(lambda: run_all(buckets=False))
    print(f"{title:64} {ours / peer:6.3f}x  {ours:.0f} s vs {peer:.0f} s", flush=True)


rng = np.random.default_rng(0)
generator = generate_text.build(*generate_text.download(), 10)
prompts = [{generator.prompt: rng.integers(1000, size=n)} for n in rng.permutation(40) + 5]
compare("distilgpt2, 40 prompts / buckets=False", generator.graph, generator.tokens, prompts)
sentences = [
    speak.feeds(list(rng.integers(1, 100, n)), [0, 1, 0]) for n in rng.permutation(40) + 20
]
compare("Piper, 40 sentences / buckets=False", gd.load(speak.download()[0]), "output", sentences)

"""Scores the importer on a folder or zip of cases: python tests/support/graphdefs.py PATH [BACKEND]

A case is a folder with graph.pb or graph.pbtxt; case.json, which lists `feeds`, `fetches` and
`ops`; and io.npz, with TensorFlow's in0, in1, ... and out0, out1, ...
"""

import json
import re
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import graphdsl as gd

PUBLISHED = Path(__file__).parents[3] / "shared" / "graphdef"
LOOSE = ("dl4j__conv_4",)  # by its publishers' own tolerance


def load_case(folder):
    """The graph, its feeds, its fetches and what TensorFlow gave for those."""
    case = json.loads((folder / "case.json").read_text())
    with np.load(folder / "io.npz") as arrays:
        feeds = {name: arrays[f"in{i}"] for i, name in enumerate(case["feeds"])}
        expected = [arrays[f"out{i}"] for i in range(len(case["fetches"]))]
    graph = gd.load(next(folder.glob("graph.pb*")), case["feeds"], case["fetches"])
    return graph, feeds, case["fetches"], expected


def compare(actual, expected, tolerance=1e-4):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = 1e-2 if expected.dtype == np.float16 else tolerance
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def verdict(folder, backend="jax"):
    """ "match", "refused" with the ops that `load` named, or "wrong" with what happened."""
    try:
        graph, feeds, fetches, expected = load_case(folder)
    except gd.LoadError as error:
        ops = json.loads((folder / "case.json").read_text())["ops"]
        named = [op for op in ops if re.search(rf"(?<![\w/]){op}'? (is not|\(\d)", str(error))]
        return ("refused", named) if named else ("wrong", [str(error)])
    except gd.GraphError as error:
        return "wrong", [str(error)]
    try:
        with gd.Session(graph, backend, optimize=False) as session:
            results = session.run(fetches, feeds, timeout=60)
        for pair in zip(results, expected, strict=True):
            compare(np.asarray(pair[0]), pair[1], 1e-2 if folder.name in LOOSE else 1e-4)
    except (gd.GraphError, AssertionError) as error:
        return "wrong", [str(error)]
    return "match", []


def verdicts(path, backend="jax"):
    with tempfile.TemporaryDirectory() as unpacked:
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                archive.extractall(path := Path(unpacked))
        cases = sorted(each.parent for each in path.rglob("case.json"))
        return {folder.name: verdict(folder, backend) for folder in cases}


if __name__ == "__main__":
    found = verdicts(Path(sys.argv[1]), *sys.argv[2:])
    totals = Counter(kind for kind, _ in found.values())
    for name, (kind, details) in found.items():
        if kind == "wrong":
            print(f"{name}: {details[0]}\n")
    refused = Counter(op for kind, ops in found.values() if kind == "refused" for op in ops)
    print("refused:", ", ".join(f"{op} {count}" for op, count in refused.most_common()))
    print(
        f"{totals['match']:,} of {len(found):,} match ({totals['match'] / len(found):.1%}), "
        f"{totals['refused']} are refused, {totals['wrong']} are wrong"
    )
    sys.exit(bool(totals["wrong"]))

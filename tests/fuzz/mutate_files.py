"""Feeds mutated files to everything that reads a graph, and stops at an error that is not ours.

pip install atheris
python tests/fuzz/mutate_files.py -max_total_time=900 -timeout=30
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["graphdsl.formats", "graphdsl.array", "graphdsl.nn"]):
    import graphdsl as gd

from google.protobuf import text_format
from hypothesis import HealthCheck, given, settings

from graphdsl.formats import protos
from graphdsl.formats.graphdef import (
    reader,  # noqa: F401  (it fills the table)
)
from graphdsl.formats.importer import table
from graphdsl.testing import graphs

OPS = [getattr(gd.ops, name) for name in gd.ops.__all__ if name != "PyFunc"]
WORDS = '-1 0 1 2 -7 n 9999999999 ... None True nan ? [] , ( ) // % * :: after min( base64"AA=="'


def attempt(path):
    graph = gd.load(path)
    written = gd.dumps(graph)
    try:
        again = gd.loads(written)
    except gd.GraphError as error:
        raise AssertionError(f"its own text does not load: {error}") from None
    assert gd.dumps(again) == written and not gd.diff_graphs(graph, again)
    str(gd.summarize(graph)), gd.draw(graph)
    gd.validate(graph)


def suffix_of(data):
    if data[8:9] == b"{":
        return ".safetensors"
    return {b"#": ".pbtxt", b"\n": ".pb"}.get(data[:1], ".gdsl")


def mutated(data, most_bytes, seed):
    """Half the time, changes whole words, which gets past the syntax to the ops' rules."""
    rng, parts = random.Random(seed), re.split(rb"([\w.?/-]+)", data)
    if seed % 2 or len(parts) < 9 or suffix_of(data) not in (".gdsl", ".pbtxt"):
        return atheris.Mutate(data, most_bytes)
    at = rng.randrange(5, len(parts), 2)
    others = gd.ops.__all__ if parts[at + 1].startswith(b"(") else WORDS.split()
    others = list(table.entries["tensorflow"]) if parts[at - 2] == b"op" else others
    parts[at] = rng.choice([rng.choice(others).encode(), rng.choice(parts[1::2])])
    untyped = re.sub(rb": \S.*? = (?!Const|Place)", b" = ", b"".join(parts))
    return untyped[:most_bytes]


def one_file(data):
    path = folder / f"f{suffix_of(data)}"
    path.write_bytes(data)
    try:
        attempt(path)
    except gd.InternalError:
        raise
    except gd.GraphError:
        pass


@settings(max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(graphs(2, [op for op in OPS if op.defines("sample")] + [gd.ops.Cond, gd.ops.Scan] * 10))
def write_seeds(case):
    number = len(list(seeds.iterdir()))
    gd.save(case.graph, seeds / f"{number}.{'gdsl' if number % 10 else 'safetensors'}")


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (seeds := folder / "seeds").mkdir()
    write_seeds()
    graph_def = Path(__file__).with_name("seed.pbtxt").read_bytes()
    (seeds / "text").write_bytes(graph_def)
    (seeds / "binary").write_bytes(
        text_format.Parse(graph_def, protos.GraphDef()).SerializeToString()
    )
    words = [*WORDS.split(), *gd.ops.__all__]
    quoted = (word.replace('"', '\\"') for word in words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in quoted))
    samples = Path(__file__).parents[1] / "samples"
    atheris.Setup(
        [*sys.argv, f"-dict={folder / 'words'}", str(seeds), str(samples)],
        one_file,
        custom_mutator=mutated,
    )
    atheris.Fuzz()

"""The peak memory of a pipeline over a source, and over one ten times larger, each in a process."""

import os
import resource
import subprocess
import sys
import tempfile

import numpy as np

import graphdsl as gd

ROWS, WIDTH, BATCH = 30_000, 4096, 50  # 492 MB
# By default glibc keeps freed arrays, and the peak wanders by a fifth whatever the source.
STEADY = os.environ | {"MALLOC_MMAP_THRESHOLD_": "8192"}


class Rows:
    """Stands for a file: each row is made when it is read."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full(WIDTH, index % 2, np.float32)


def peak(job: str, count: int, folder: str) -> int:
    with gd.Graph() as graph:
        data = gd.data.from_sequence(Rows(count), gd.float32, [WIDTH])
        if job == "generator":
            rows = Rows(count)
            data = gd.data.from_generator(
                lambda: (rows[i] for i in range(count)), gd.float32, [WIDTH]
            )
        data = data.cache(f"{folder}/rows") if job == "cache" else data
        data = data.shuffle(1000).batch(BATCH, drop_remainder=True).map(lambda x: x * 2, 2)
        iterator, w = data.prefetch().make_iterator(), gd.variable(0.0)

        def turn(total: gd.Output, _: None) -> tuple[gd.Output, None]:
            mean = gd.mean(iterator.get_next())
            return w.assign_add(mean) if job in ("training", "cache") else total + mean, None

        total, _ = gd.scan(turn, 0.0, length=count // BATCH)
    session = gd.Session(graph)
    session.run(iterator.initializer)
    assert np.isclose(session.run(total), count / BATCH, rtol=1e-3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


JOBS = {
    "training": "A training loop",
    "cache": "The same, through a cache in a file",
    "evaluation": "A loop that writes nothing, and so can rewind",
    "generator": "The same over a generator, which spills",
}

if sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        print(peak(sys.argv[1], int(sys.argv[2]), scratch))
else:
    for name, title in JOBS.items():
        small, large = (
            int(
                subprocess.check_output(
                    [sys.executable, "-m", __spec__.name, name, str(count)], env=STEADY
                )
            )
            for count in (ROWS, 10 * ROWS)
        )
        change = f"{small / 1000:.0f} to {large / 1000:.0f} MB"
        print(f"{f'{title}: 10 times the rows':64} {large / small:6.3f}x  {change}", flush=True)

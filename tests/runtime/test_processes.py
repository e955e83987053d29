"""Two processes, joined by jax.distributed over 127.0.0.1."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("worker.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


def outcomes(*commands, awaited=None):
    """Each command's exit code and output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    started = [
        subprocess.Popen(
            [sys.executable, *(str(word).replace("PORT", str(port)) for word in command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for command in commands
    ]
    try:
        return [(each.communicate(timeout=90)[0], each.returncode) for each in started[:awaited]]
    finally:
        for each in started:
            each.kill()


def in_both(scene, folder):
    return outcomes(*([WORKER, scene, process, "PORT", folder] for process in (0, 1)))


def test_training_gives_the_losses_of_one_device():
    example = [EXAMPLES / "train_sharded.py", "--steps", 30]
    both = ([*example, "--processes", 2, "--process", n, "--port", "PORT"] for n in (0, 1))
    runs = [*outcomes([*example, "--no-mesh"], example), *outcomes(*both)]
    assert [code for _, code in runs] == [0] * 4, runs
    alone, *others = (np.array(re.findall(r"loss (\S+)", text), float) for text, _ in runs)
    assert len(alone) == 4 and alone[-1] < alone[0] / 2
    for losses in others:
        np.testing.assert_allclose(losses, alone, rtol=0, atol=1e-5, strict=True)


def test_feeds_errors_host_ops_checkpoints_and_one_seed(tmp_path):
    (first, code), (second, other_code) = in_both("state", tmp_path)
    assert code == other_code == 0, first + second
    assert re.search("result.*", first)[0] == re.search("result.*", second)[0]


def test_a_failure_in_one_process_is_one_in_all(tmp_path):
    for text, _ in in_both("skew", tmp_path):
        assert "finished" in text, text


def test_embedding_tables_are_those_of_one_device(tmp_path):
    for text, code in in_both("embeddings", tmp_path):
        assert code == 0, text


@pytest.mark.parametrize(
    ("dying", "how"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_the_other_fails_when_one_dies_or_freezes(tmp_path, dying, how):
    commands = [[WORKER, f"death:{dying}:{how:d}", n, "PORT", tmp_path] for n in (1 - dying, dying)]
    ((text, code),) = outcomes(*commands, awaited=1)
    assert code != 0 and re.search("has died, or cannot be reached|Terminating process", text), text


def test_the_check_for_a_devices_owner():
    ((text, code),) = outcomes([EXAMPLES / "check_device.py", "mesh", "queues", "MatMul"])
    assert code == 0 and "3 of 3 checks passed" in text

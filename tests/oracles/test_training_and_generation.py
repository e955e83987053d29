"""The digits example on held-out images, and the distilgpt2 example against transformers."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphdsl as gd

pytestmark = pytest.mark.oracle

PROMPTS = [
    "The compiler checks",
    "Once upon a time, in a village by the sea, there lived",
    "Café au lait is",
]


def test_digits_pass_97_percent_and_resume_bit_for_bit(tmp_path):
    import train_digits as example

    accuracy = example.train(20, tmp_path / "whole")
    print(f"held-out accuracy {accuracy:.4f}")
    assert accuracy > 0.97
    example.train(7, tmp_path / "resumed")
    command = [
        sys.executable,
        example.__file__,
        "--checkpoint",
        tmp_path / "resumed",
        "--seed",
        "9",
    ]
    assert f"{accuracy:.1%}" in subprocess.check_output(command, text=True)
    whole, resumed = (
        {name: x.tobytes() for name, x in load_file(tmp_path / run).items()}
        for run in ("whole", "resumed")
    )
    # Six weights, each with Adam's two moments and count of steps; and the count of epochs.
    assert whole == resumed and len(whole) == 6 * 4 + 1


def test_distilgpt2_gives_the_tokens_of_transformers(modules):
    import generate_text as example
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    generator = example.build(*example.download(), most_tokens=25)
    with gd.Session(generator.graph) as session:
        for prompt in PROMPTS:
            ids = tokenizer(prompt).input_ids
            expected = oracle.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=25)
            assert example.generate(session, generator, ids) == expected[0, len(ids) :].tolist()
    assert len(modules) == len(PROMPTS)  # one program for each length of prompt


def test_generated_text_ends_without_blank_lines():
    import generate_text as example

    printed = subprocess.check_output([sys.executable, example.__file__, PROMPTS[0]], text=True)
    assert printed.startswith(PROMPTS[0]) and printed.count("\n") == 1


def test_training_on_files_survives_being_killed_ten_times(tmp_path, request):
    import train_on_files as example

    # A shell has its background jobs ignore Ctrl-C, which the children would inherit.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    folder, random = tmp_path / "digits", np.random.default_rng(0)
    example.write_digits(folder)
    (folder / "3" / "notes.txt").write_text("not an image")
    command = [sys.executable, example.__file__, folder, "--epochs", "20", "--save-every", "7"]
    subprocess.run([*command, "--checkpoint", tmp_path / "whole"], check=True)
    path, reached = tmp_path / "broken", []
    for attempt in range(10):
        with subprocess.Popen([*command, "--checkpoint", path]) as process:
            before = path.exists() and path.stat().st_mtime_ns
            while before == (path.exists() and path.stat().st_mtime_ns):
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(random.uniform(0, 0.1))
            process.send_signal(signal.SIGINT if attempt % 3 == 2 else signal.SIGKILL)
        reached.append(int(load_file(path)["steps"]))
    subprocess.run([*command, "--checkpoint", path], check=True)
    print(f"killed after steps {reached}")
    whole, broken = (load_file(tmp_path / name) for name in ("whole", "broken"))
    assert len(set(reached)) == 10 and max(reached) < whole["steps"] == 20 * 1797 // 32
    del whole["iterator:batches"]  # the same rows may be in other pieces, as threads gave them
    assert all(x.tobytes() == broken[name].tobytes() for name, x in whole.items())

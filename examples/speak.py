"""Speaks a sentence with a Piper voice, an ONNX model of 6,000 nodes, and writes a WAV file.

    python examples/speak.py hello.wav "həlˈoʊ wˈɜːld."

The sentence is written in phonemes, as `espeak-ng --ipa` prints them. The voice is
en_US-ljspeech-medium, from rhasspy/piper-voices.
"""  # noqa: RUF002

import argparse
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import graphdsl as gd

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
START, GAP, END = "^", "_", "$"


def download() -> tuple[Path, dict[str, Any]]:
    """The model's file, and its settings."""
    config = json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes())
    return Path(hf_hub_download(VOICES, VOICE)), config


def phoneme_ids(phonemes: str, config: dict[str, Any]) -> list[int]:
    """The voice was trained with a gap after each phoneme."""
    symbols = GAP.join([START, *phonemes, END])
    return [number for symbol in symbols for number in config["phoneme_id_map"][symbol]]


def feeds(ids: list[int], scales: list[float]) -> dict[str, np.ndarray]:
    """`scales` are the noise in the sound, the slowness, and the noise in each phoneme's length."""
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(scales, np.float32),
    }


def write_wav(path: Path, sound: np.ndarray, rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((np.clip(sound, -1, 1) * 32767).astype("<i2").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the WAV file to write")
    parser.add_argument("phonemes", nargs="?", default="həlˈoʊ wˈɜːld.")  # noqa: RUF001
    parser.add_argument("--backend", choices=["numpy", "jax"], default="numpy")
    arguments = parser.parse_args()
    file, config = download()
    try:
        ids = phoneme_ids(arguments.phonemes, config)
    except KeyError as error:
        parser.error(f"the voice has no phoneme {error}")

    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    # For a single sentence, NumPy is done before XLA would have compiled.
    with gd.Session(gd.load(file), arguments.backend) as session:
        sound = session.run("output", feeds(ids, scales)).ravel()

    rate = config["audio"]["sample_rate"]
    try:
        write_wav(arguments.out, sound, rate)
    except OSError as error:
        parser.error(f"cannot write {arguments.out}: {error.strerror}")
    print(f"{arguments.out}: {len(sound) / rate:.2f} s")


if __name__ == "__main__":
    main()

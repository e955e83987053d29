"""Says what an image shows, with ResNet-18 built as one graph for any batch, height and width.

    python examples/classify_image.py photo.jpg

The first run downloads the model (47 MB) and the names of its classes from Hugging Face.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import graphdsl as gd

MODEL = "timm/resnet18.a1_in1k"
MODEL_WITH_CLASS_NAMES = "microsoft/resnet-50"  # the same ImageNet classes, which MODEL leaves out
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LONGEST_SIDE = 4  # times the shorter one


@dataclass
class Classifier:
    graph: gd.Graph
    images: gd.Output  # float32[batch, height, width, 3], normalised
    logits: gd.Output  # float32[batch, 1000]


def download() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def build(weights: dict[str, np.ndarray]) -> Classifier:
    def conv_and_norm(x: gd.Output, conv: str, norm: str, stride: int = 1) -> gd.Output:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        parts = ("running_mean", "running_var", "weight", "bias")
        # PyTorch pads both ends alike, which is not SAME when the stride is 2.
        y = gd.nn.conv(x, kernel, stride, padding=len(kernel) // 2)
        return gd.nn.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    def block(x: gd.Output, key: str) -> gd.Output:
        shrinks = f"{key}.downsample.0.weight" in weights
        y = gd.nn.relu(conv_and_norm(x, f"{key}.conv1", f"{key}.bn1", 2 if shrinks else 1))
        y = conv_and_norm(y, f"{key}.conv2", f"{key}.bn2")
        if shrinks:
            x = conv_and_norm(x, f"{key}.downsample.0", f"{key}.downsample.1", 2)
        return gd.nn.relu(x + y)

    with gd.Graph() as graph:
        images = gd.placeholder(gd.float32, ("batch", "height", "width", 3), name="images")
        with gd.name_scope("stem"):
            x = gd.nn.relu(conv_and_norm(images, "conv1", "bn1", 2))
            x = gd.nn.max_pool(x, 3, 2, padding=1)
        for key in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            with gd.name_scope(key):
                x = block(x, key)
        with gd.name_scope("head"):
            logits = gd.mean(x, axis=(1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
        return Classifier(graph, images, gd.identity(logits, name="logits"))


def read_image(path: Path, size: int) -> np.ndarray:
    """The picture upright, with its shorter side scaled to `size`. A panorama loses its ends."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    scale = size / min(image.size)
    width, height = (min(round(side * scale), LONGEST_SIDE * size) for side in image.size)
    pixels = ImageOps.fit(image.convert("RGB"), (width, height), Image.Resampling.BICUBIC)
    return (np.asarray(pixels, np.float32) / 255 - MEAN) / DEVIATION


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path)
    parser.add_argument("--size", type=int, default=224, help="of the shorter side, in pixels")
    arguments = parser.parse_args()
    if arguments.size < 1:
        parser.error("the size must be at least 1")
    try:
        pixels = read_image(arguments.image, arguments.size)
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {arguments.image}: {error}")

    model = build(download())
    best = gd.top_k(gd.nn.softmax(model.logits[0]), 5)
    with gd.Session(model.graph) as session:
        chances, classes = session.run(best, {model.images: pixels[None]})

    config = Path(hf_hub_download(MODEL_WITH_CLASS_NAMES, "config.json")).read_bytes()
    names = json.loads(config)["id2label"]
    for chance, number in zip(chances, classes, strict=True):
        print(f"{chance:6.1%}  {names[str(number)]}")


if __name__ == "__main__":
    main()

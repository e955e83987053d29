"""The ResNet-18 example against timm's own model."""

import subprocess
import sys

import numpy as np
import pytest

import graphdsl as gd
from graphdsl.runtime.xla.link import run_refined

pytestmark = pytest.mark.oracle

# In a process of its own, since PyTorch and TensorFlow do not share one reliably.
WITH_TIMM = """
import sys, numpy as np, timm, torch
model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
for path in sys.argv[1:]:
    images = torch.from_numpy(np.load(path)).permute(0, 3, 1, 2)
    np.save(path, model(images).detach().numpy())
"""


def test_logits_match_timm(tmp_path):
    import classify_image as example

    rng = np.random.default_rng(0)
    shapes = [(1, 224, 224, 3), (2, 157, 290, 3)]
    batches = {
        tmp_path / f"{i}.npy": rng.normal(size=s).astype(np.float32) for i, s in enumerate(shapes)
    }
    for path, images in batches.items():
        np.save(path, images)
    subprocess.run([sys.executable, "-c", WITH_TIMM, *batches], check=True)
    model = example.build(example.download())
    assert str(model.logits.shape) == "[batch, 1000]"
    with gd.Session(model.graph) as session:
        for path, images in batches.items():
            logits = session.run(model.logits, {model.images: images})
            print(images.shape, np.abs(logits - np.load(path)).max())
            np.testing.assert_allclose(logits, np.load(path), rtol=0, atol=1e-3, strict=True)


def test_one_exported_module_serves_every_batch_height_and_width():
    import classify_image as example

    model, rng = example.build(example.download()), np.random.default_rng(0)
    text = gd.to_stablehlo([model.images], [model.logits])
    with gd.Session(model.graph) as session:
        for shape in [(1, 224, 224, 3), (2, 157, 290, 3), (3, 31, 1, 3)]:
            images = rng.normal(size=shape).astype(np.float32)
            expected = session.run(model.logits, {model.images: images})
            (logits,) = run_refined(text, [images])
            print(shape, np.abs(logits - expected).max())
            np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4, strict=True)


def test_the_command_reads_a_picture_and_explains_a_file_that_is_none(tmp_path):
    import classify_image as example
    from PIL import Image

    rows, columns = np.indices((240, 320)) // 40
    Image.fromarray((rows + columns) % 2 == 0).save(tmp_path / "squares.png")
    (tmp_path / "text.png").write_text("not a picture")
    good, bad = (
        subprocess.run(
            [sys.executable, example.__file__, tmp_path / name],
            capture_output=True,
            text=True,
            check=False,
        )
        for name in ("squares.png", "text.png")
    )
    assert len(good.stdout.splitlines()) == 5 and "crossword" in good.stdout
    assert bad.returncode == 2 and "cannot read" in bad.stderr

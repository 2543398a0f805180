"""examples/classify_photos.py, with a pretrained model."""

import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image

from support import ROOT, run

COMMAND = [sys.executable, ROOT / "examples" / "classify_photos.py", "--model=resnet18.a1_in1k"]


@pytest.fixture
def weights():
    try:
        return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as failure:
        pytest.skip(f"needs the model's weights: {failure}")


def test_a_folder_as_people_have_them(tmp_path, weights):
    pagoda, flower = (Image.fromarray(load_sample_image(f"{n}.jpg")) for n in ("china", "flower"))
    (tmp_path / "trip").mkdir()
    pagoda.save(tmp_path / "trip" / "upright.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pagoda.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    flower.save(tmp_path / "colour.png")
    flower.convert("RGBA").save(tmp_path / "alpha.PNG")
    flower.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(flower.convert("L"), np.uint16) * 257).save(tmp_path / "deep.png")
    grey = np.asarray(flower.convert("L"), np.int32)
    deep = {
        "unit": np.float32(grey / 255),
        "float": np.float32(grey),
        "int": grey,
        "wide": grey * 257,
    }
    for name, levels in deep.items():
        Image.fromarray(levels).save(tmp_path / f"{name}.tif")
    flower.resize((300, 500)).convert("CMYK").save(tmp_path / "été [1].JPG")
    flower.convert("P").save(tmp_path / "palette.gif")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "été [1].JPG").read_bytes()[:9000])
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / ".hidden").write_text("no image")

    finished = run(*COMMAND, f"--weights={weights}", "--batch=3", tmp_path)
    labels = dict(line.split("\t", 1) for line in finished.stdout.splitlines() if "\t" in line)
    assert "The top class agrees for 12 of 12 photographs" in finished.stdout
    assert labels["turned.png"] == labels["trip/upright.png"] != labels["colour.png"]
    assert labels["alpha.PNG"] == labels["colour.png"] and "class " not in labels["colour.png"]
    assert {labels["deep.png"], *(labels[f"{name}.tif"] for name in deep)} == {labels["grey.png"]}
    skipped = [line for line in finished.stderr.splitlines() if line.startswith("skipped")]
    assert len(skipped) == 2 and "cut.jpg" in skipped[0] and "notes.txt" in skipped[1]

import cv2
import pytest
import torch

from image_support import assert_within, by_each_variant, noise
from warpsmith import image

CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1}


@pytest.mark.parametrize("source", CHANNELS)
@pytest.mark.parametrize("width", [132, 131])
def test_formats_are_opencvs(source, width, device):
    pixels = noise(37, width, CHANNELS[source])
    for target in CHANNELS.keys() - {source}:
        code = getattr(cv2, f"COLOR_{source}2{target}".upper())
        for given, levels in [(pixels, int(target == "gray")), (pixels / 255, 1e-6)]:
            expected = cv2.cvtColor(given.numpy(), code).reshape(37, width, -1)
            for found in by_each_variant(image.convert, given.to(device), source, target):
                assert_within(found, expected, levels, mean=0.02)


def test_the_same_format_is_a_copy(device):
    pixels = noise(4, 8, 1, device=device)
    found = image.convert(pixels, "gray", "gray")
    assert torch.equal(found, pixels) and found.data_ptr() != pixels.data_ptr()


@pytest.mark.parametrize("target", CHANNELS)
def test_nv12_is_opencvs(picture, target, device):
    frame = picture.reshape(-1, 640)[:300]
    expected = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2{target.upper()}_NV12"))
    for found in by_each_variant(image.convert, torch.tensor(frame, device=device), "nv12", target):
        assert_within(found, expected.reshape(200, 640, -1), 1, mean=0.1)


@pytest.mark.parametrize(
    ("matrix", "full_range", "red"),
    [
        ("bt601", False, (81, 90, 240)),
        ("bt601", True, (76, 85, 255)),
        ("bt709", False, (63, 102, 240)),
        ("bt709", True, (54, 99, 255)),
        ("bt2020", False, (74, 97, 240)),
    ],
)
def test_each_standards_red(matrix, full_range, red, device):
    y, u, v = red
    frame = torch.tensor([[y, y], [y, y], [u, v]], dtype=torch.uint8, device=device)
    found = image.convert(frame, "nv12", "rgb", matrix=matrix, full_range=full_range)
    assert_within(found, torch.tensor([255, 0, 0]).expand(2, 2, 3), 1)


def test_nv12_as_decoders_deliver_it(device):
    """A surface with padded rows, and padding between the planes."""
    surface = noise(2, 48, 64, device=device)
    y, uv = surface[:, :20, :36], surface[:, 32:42, :36]
    expected = image.convert(torch.cat([y, uv], 1), "nv12", "rgb")
    pairs = uv.unflatten(-1, (18, 2))
    for given in [
        (y, uv),
        [y, pairs],
        (y[..., None], pairs),
        (y.mT.contiguous().mT, uv.mT.contiguous().mT),
    ]:
        assert torch.equal(image.convert(given, "nv12", "rgb"), expected)
    for given in [(y[1], uv[1]), (y[1, ..., None], pairs[1])]:
        assert torch.equal(image.convert(given, "nv12", "rgb"), expected[1])

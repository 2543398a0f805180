"""Against Pillow and OpenCV."""

import cv2
import numpy as np
import pytest
import torch

from image_support import FILTERS, assert_within, by_each_variant, by_pillow, noise
from warpsmith import image

SIZES = [(224, 224), (427, 640), (97, 1000), (900, 333), (641, 961), (5, 3), (1, 1), (426, 1)]


@pytest.mark.parametrize("mode", FILTERS)
def test_antialiased_is_pillow(picture, mode, device):
    levels = {"nearest": 0, "bicubic": 2}.get(mode, 1)
    for size in SIZES:
        expected = by_pillow(picture, size, mode)
        for found in by_each_variant(
            image.resize, torch.tensor(picture, device=device), size, mode
        ):
            assert_within(found, expected, levels)


@pytest.mark.parametrize(
    ("mode", "flag"), [("bilinear", cv2.INTER_LINEAR), ("bicubic", cv2.INTER_CUBIC)]
)
def test_not_antialiased_is_opencv(picture, mode, flag, device):
    for size in SIZES:
        found = image.resize(torch.tensor(picture, device=device), size, mode, antialias=False)
        assert_within(found, cv2.resize(picture, size[::-1], interpolation=flag), 1)


@pytest.mark.parametrize("mode", ["nearest", "area"])
def test_ties_fall_as_pillows_do(mode, device):
    for width in [*range(1, 40), 100, 1920]:
        row = noise(1, width, 1)
        for size in [*range(1, 30), 224]:
            found = image.resize(row.to(device), (1, size), mode)
            assert_within(found, by_pillow(row.numpy(), (1, size), mode), int(mode == "area"))


def test_nearest_takes_pixel_centres(device):
    row = torch.arange(4, dtype=torch.uint8, device=device).view(1, 4, 1)
    assert image.resize(row, (1, 2), "nearest").flatten().tolist() == [1, 3]


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area"])
def test_each_channel_is_resized_alone(channels, mode, device):
    pixels = noise(90, 133, channels)
    for found in by_each_variant(image.resize, pixels.to(device), (31, 50), mode):
        assert_within(found, by_pillow(pixels.numpy(), (31, 50), mode), 1 + (mode == "bicubic"))


@pytest.mark.parametrize("mode", FILTERS)
def test_floats_are_pillows_and_are_not_clamped(mode, device):
    pixels = 300 * torch.randn(61, 83, 3)
    for size in [(20, 31), (100, 40), (61, 200)]:
        for found in by_each_variant(image.resize, pixels.to(device), size, mode):
            assert_within(found, by_pillow(pixels.numpy(), size, mode), 0.02)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area"])
def test_extreme_ratios(mode, device):
    for shape, size in [
        ((1500, 2000), (7, 9)),
        ((40, 9000), (20, 3)),
        ((2, 3), (700, 900)),
        ((1, 1), (9, 9)),
    ]:
        pixels = noise(*shape, 3)
        for found in by_each_variant(image.resize, pixels.to(device), size, mode):
            assert_within(found, by_pillow(pixels.numpy(), size, mode), 1 + (mode == "bicubic"))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area"])
def test_the_tensor_cores_give_pillows_very_levels(picture, mode):
    for size in SIZES[:5]:
        found = image.resize(torch.tensor(picture, device="cuda"), size, mode, variant="banded")
        assert_within(found, by_pillow(picture, size, mode), 0)


def test_a_flat_image_stays_flat(device):
    for level in (0, 1, 254, 255):
        pixels = torch.full((301, 1999, 3), level, dtype=torch.uint8, device=device)
        for found in by_each_variant(image.resize, pixels, (77, 61), "bicubic"):
            assert found.unique().tolist() == [level]


def test_a_nan_spoils_only_the_results_that_read_it(device):
    pixels = torch.ones(64, 64, 1, device=device)
    pixels[21, 42] = torch.nan
    for found in by_each_variant(image.resize, pixels, (16, 16)):
        assert found[..., 0].isnan().nonzero().tolist() == [[4, 10], [4, 11], [5, 10], [5, 11]]


def test_one_number_is_the_shorter_side(device):
    assert image.resize(noise(2, 30, 70, 3, device=device), 8).shape == (2, 8, 18, 3)
    assert image.resize(noise(70, 30, 1, device=device), np.int64(8)).shape == (18, 8, 1)


@pytest.mark.parametrize("start", range(5))
def test_any_row_pitch_and_offset(start, device):
    surface = noise(2, 50, 301, device=device)
    pixels = surface[:, 3:, start : start + 270].unflatten(-1, (90, 3))
    assert torch.equal(image.resize(pixels, (20, 33)), image.resize(pixels.contiguous(), (20, 33)))


def test_a_long_list_of_mixed_sizes(device):
    listed = [noise(5 + i % 31, 70 - i % 59, 3) for i in range(300)]
    expected = np.stack([by_pillow(each.numpy(), (12, 16)) for each in listed])
    for found in by_each_variant(image.resize, [each.to(device) for each in listed], (12, 16)):
        assert_within(found, expected, 1)

"""remap and undistort, against OpenCV."""

import cv2
import numpy as np
import pytest
import torch

from image_support import CAMERA, MATRIX, assert_within, by_each_variant, noise
from warpsmith import image

EVERY_COEFFICIENT = (
    0.2,
    -0.1,
    0.002,
    -0.003,
    0.02,
    0.1,
    0.03,
    -0.01,
    0.004,
    0.001,
    -0.002,
    0.003,
    0.03,
    -0.02,
)
LENSES = [
    *(("pinhole", EVERY_COEFFICIENT[:count]) for count in (4, 5, 8, 12, 14)),
    ("fisheye", (-0.04, 0.02, -0.01, 0.003)),
]


def maps_by_opencv(model, distortion):
    module = cv2.fisheye if model == "fisheye" else cv2
    return module.initUndistortRectifyMap(
        MATRIX, np.array(distortion), np.eye(3), MATRIX, (640, 427), cv2.CV_32FC1
    )


def test_remap_is_opencvs(picture, device):
    # Before version 5, OpenCV rounds a place to 1/32 of a pixel.
    places = np.random.default_rng(1).integers(-64, [32 * 642, 32 * 429], (300, 200, 2)) / 32
    map_x, map_y = (np.ascontiguousarray(places[..., axis], np.float32) for axis in range(2))
    expected = cv2.remap(picture, map_x, map_y, cv2.INTER_LINEAR)
    for found in by_each_variant(image.remap, torch.tensor(picture, device=device), map_x, map_y):
        assert_within(found, expected, 1, mean=0.02)


@pytest.mark.parametrize(("model", "distortion"), LENSES)
def test_lenses_are_opencvs(picture, model, distortion, device):
    camera = image.Camera(MATRIX, np.array([distortion]), model)
    pixels = torch.tensor(picture, device=device)
    maps = maps_by_opencv(model, distortion)
    for found in by_each_variant(image.undistort, pixels, camera):
        assert_within(found, image.remap(pixels, *maps), 1, mean=0.02)
        assert (
            found.cpu().float() - torch.tensor(cv2.remap(picture, *maps, cv2.INTER_LINEAR))
        ).abs().mean() < 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_place_that_is_no_number_is_outside(dtype, device):
    places = torch.tensor(
        [[torch.nan, torch.inf, -torch.inf, 3e9, -3e9, -1, 8, 7.5]], device=device
    )
    pixels = torch.full((8, 8, 3), 200, dtype=dtype, device=device)
    for maps in [(places, torch.ones_like(places)), (torch.ones_like(places), places)]:
        for found in by_each_variant(image.remap, pixels, *maps):
            assert found[0, :, 2].tolist() == [0] * 7 + [100]


def test_a_perfect_lens_changes_nothing_even_with_skew(device):
    pixels = noise(3, 40, 52, 3, device=device)
    camera = image.Camera([[50, 4, 20], [0, 60, 30], [0, 0, 1]], None)
    for found in by_each_variant(image.undistort, pixels, camera):
        assert torch.equal(found, pixels)


def test_a_calibration_at_another_size(device):
    halved = MATRIX * [[0.5], [1 / 7], [1]] + [[0, 0, 0.25 - 0.5], [0, 0, 0.5 / 7 - 0.5], [0, 0, 0]]
    pixels = noise(61, 320, 3, device=device)
    expected = image.undistort(pixels, image.Camera(halved, CAMERA.distortion))
    assert_within(image.undistort(pixels, CAMERA), expected, 1, mean=0.02)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_what_the_texture_units_cost_in_accuracy(picture):
    """docs/images.md gives these bounds."""
    pixels = torch.tensor(picture, device="cuda")
    for given, bound in [(pixels, 2), (pixels / 255, 1 / 128)]:
        found, exact = (
            image.undistort(given, CAMERA, variant=name) for name in ("texture", "exact")
        )
        error = (found.float() - exact.float()).abs()
        print(given.dtype, "largest error", float(error.max()), "mean", float(error.mean()))
        assert 0 < error.max() <= bound

"""preprocess, against torchvision and against its own steps."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import warpsmith as ws
from image_support import CAMERA, FILTERS, MATRIX, assert_within, by_each_variant, by_pillow, noise
from support import variants_may_not_fit
from warpsmith import image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def levels_of(batch):
    return (255 * batch.permute(0, 2, 3, 1)).round()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("size", "crop"), [(256, 224), (235, 224), (101, (90, 200)), ((50, 61), 33)]
)
def test_it_is_torchvisions(picture, size, crop, mode, device):
    steps = [
        transforms.Resize(size, FILTERS[mode]),
        transforms.CenterCrop(crop),
        transforms.ToTensor(),
    ]
    expected = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])(
        Image.fromarray(picture)
    )
    options = {"crop": crop, "mean": MEAN, "std": torch.tensor(STD), "mode": mode}
    level = 1.001 / 255 / min(STD)
    for found in by_each_variant(
        image.preprocess, torch.tensor(picture, device=device), size, **options
    ):
        assert_within(found, expected[None], level * (1 + (mode == "bicubic")), mean=level / 10)


@pytest.mark.parametrize("count", [1, 5, 11])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "area"}, {"mode": "bicubic"}, {"antialias": False}]
)
def test_through_a_lens_it_is_the_three_calls(count, options, device):
    frames = noise(count, 120, 320, 3, device=device)
    small = image.resize(image.undistort(frames, CAMERA), (41, 50), **options)
    expected = image.convert(small, "bgr", "rgb")
    for found in by_each_variant(
        image.preprocess, frames, (41, 50), source="bgr", camera=CAMERA, **options
    ):
        assert_within(levels_of(found), expected, 1 + ("bicubic" in options.values()), mean=0.15)


LENSES = {
    "barrel": CAMERA,
    "perfect": image.Camera(MATRIX, None, size=(427, 640)),
    "looks past the source": image.Camera(MATRIX, (0.5, 0.2, 0, 0), size=(427, 640)),
    "fisheye": image.Camera(MATRIX, (-0.05, 0.02, 0, 0), "fisheye", (427, 640)),
    "folds back": image.Camera(MATRIX, (-1.5, 0, 0.05, 0), size=(427, 640)),
    "tilted": image.Camera(MATRIX, (-0.2, *[0.01] * 11, 0.2, -0.1), size=(427, 640)),
    # Its denominator is 0 on a ring, between the places that selection tries.
    "has a pole": image.Camera(MATRIX, (-11.9, 0, 0, 0, 0, -12, 0, 0), size=(427, 640)),
}


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("lens", LENSES)
def test_composed_weights_are_the_lens_and_then_the_filter(lens):
    checked = 0
    for count, size, framing in [
        (8, (41, 50), {}),
        (43, (25, 31), {}),
        (9, (240, 320), {}),
        (12, (100, 150), {}),
        (16, 60, {"crop": (45, 37)}),
        (17, 60, {"crop": (90, 120)}),
        (33, (70, 40), {"letterbox": 114}),
    ]:
        frames = noise(count, 250, 352, 3, device="cuda")[:, 5:245, 16:336]
        frames[0], frames[1] = 255, torch.arange(320, device="cuda")[:, None] % 2 * 254
        by = partial(image.preprocess, frames, size, camera=LENSES[lens], **framing)
        with contextlib.suppress(ws.UnsupportedError):  # a lens may stretch a window too far
            found = by(variant="composed")
            assert_within(levels_of(found), levels_of(by(variant="direct")), 1, mean=0.1)
            checked += 1
    assert checked >= (7 - 2 * variants_may_not_fit() if lens in ("barrel", "perfect") else 2)


@pytest.mark.parametrize("width", [200, 202])
def test_nv12_in_every_form(width, device):
    frames = noise(2, 90, width, device=device)
    colours = {"matrix": "bt709", "full_range": True}
    expected = image.resize(image.convert(frames, "nv12", "rgb", **colours), (25, 33))
    y, uv = frames[:, :60], frames[:, 60:]
    for given in (frames, (y, uv), list(frames), [(y[0], uv[0]), frames[1]]):
        for found in by_each_variant(image.preprocess, given, (25, 33), source="nv12", **colours):
            assert_within(levels_of(found), expected, 1)
    one = image.preprocess((y[1], uv[1]), (25, 33), source="nv12", **colours)
    assert_within(levels_of(one), expected[1:], 1)


def test_a_list_of_mixed_sizes_and_channels(device):
    listed = [
        noise(90, 41, 1),
        noise(33, 170, 4),
        noise(24, 24, 3),
        noise(3, 60, 70).movedim(0, -1),
    ]
    expected = np.stack(
        [by_pillow(each[..., :3].expand(-1, -1, 3).numpy(), (20, 24)) for each in listed]
    )
    for found in by_each_variant(image.preprocess, [each.to(device) for each in listed], (20, 24)):
        assert_within(levels_of(found), expected, 1)


def test_letterbox_and_its_transform(device):
    wide, tall = noise(60, 200, 3), noise(90, 30, 3)
    listed = [wide.to(device), tall.to(device)]
    expected = np.full((2, 50, 50, 3), 114)
    expected[0, 17:32] = by_pillow(wide.numpy(), (15, 50))
    expected[1, :, 16:33] = by_pillow(tall.numpy(), (50, 17))
    for found in by_each_variant(image.preprocess, listed, 50, letterbox=114):
        assert_within(levels_of(found), expected, 1)

    _, transform = image.preprocess(listed, 50, letterbox=114, return_transform=True)
    boxes = torch.tensor([[[0.0, 17, 50, 32]], [[16, 0, 33, 50]]], device=device)
    whole = torch.tensor([[[0.0, 0, 200, 60]], [[0, 0, 30, 90]]], device=device)
    torch.testing.assert_close(transform.to_source(boxes), whole)
    torch.testing.assert_close(transform.to_source(boxes[1, 0, 2:], index=1), whole[1, 0, 2:])
    with pytest.raises(ValueError, match=r"`boxes` has shape \(3, 4\); wanted \[2, "):
        transform.to_source(torch.ones(3, 4))


def test_a_crops_transform_finds_a_bright_spot(device):
    frames = torch.zeros(2, 300, 500, 3, device=device)
    frames[:, 120:130, 300:310] = 1
    found, transform = image.preprocess(frames, 60, crop=40, mode="area", return_transform=True)
    spot = found[0, 0].nonzero().flip(1).float().mean(0) + 0.5
    assert transform.to_source(spot.expand(2, 2)).tolist() == [[305, 125]] * 2


def test_floats_are_not_divided_by_255(device):
    found = image.preprocess(torch.full((8, 8, 3), 0.75, device=device), 4, mean=0.5, std=0.125)
    torch.testing.assert_close(found, torch.full((1, 3, 4, 4), 2.0, device=device))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_one_launch_and_no_intermediate():
    listed = [noise(500 + 7 * i, 900 - i, 3, device="cuda") for i in range(100)]
    assert len(ws.explain(image.preprocess, listed, 256, crop=224).kernels) == 1
    torch.cuda.reset_peak_memory_stats()
    found = image.preprocess(
        listed, 256, crop=224, camera=image.Camera(CAMERA.matrix, CAMERA.distortion)
    )
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() > found.nbytes

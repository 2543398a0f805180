"""What the image ops' tests share."""

import contextlib

import numpy as np
import torch
from PIL import Image

import warpsmith as ws

FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
}
MATRIX = np.array([[420.0, 0, 311], [0, 415, 220], [0, 0, 1]])
CAMERA = ws.image.Camera(MATRIX, (-0.3, 0.1, 0.002, -0.001, 0.01), size=(427, 640))


def noise(*shape, device="cpu"):
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def by_pillow(array, size, mode="bilinear"):
    """Each channel alone, since Pillow would premultiply a fourth."""
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(array, -1, 0)]
    # Across and then down, since Pillow 13 turns the order round for some shapes.
    for step in [(size[1], array.shape[0]), size[::-1]]:
        planes = [plane.resize(step, FILTERS[mode]) for plane in planes]
    return np.stack(planes, -1)


def assert_within(found, expected, levels, mean=0.3):
    """`mean` bounds the average error, since a bias could hide within a level."""
    found, expected = (torch.as_tensor(each).cpu().double() for each in (found, expected))
    assert found.shape == expected.shape
    error = found - expected
    assert error.abs().max() <= levels, (error.abs() > levels).nonzero()[:9].tolist()
    assert error.numel() < 1000 or error.mean().abs() <= mean, error.mean()


def by_each_variant(op, images, *args, **options):
    """The op's own choice and then, on a GPU, every exact kernel that takes the call."""
    results = [op(images, *args, **options)]
    for variant in ws.variants(op) if results[0].is_cuda else ():
        with contextlib.suppress(ws.UnsupportedError):
            results += [op(images, *args, **options, variant=variant)] * (variant != "texture")
    return results

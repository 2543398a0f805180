"""Other libraries' images, and bad calls."""

import numpy as np
import pytest
import torch
from PIL import Image

from image_support import CAMERA, MATRIX, noise
from warpsmith import Pipeline, image


@pytest.mark.filterwarnings("error")
def test_numpy_arrays_however_they_lie(picture):
    expected = image.resize(torch.tensor(picture), 32)
    picture.flags.writeable = False
    assert torch.equal(image.resize(picture, 32), expected)
    assert torch.equal(image.resize(picture[..., ::-1], 32), expected.flip(-1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "YCbCr"])
def test_pillow_images_of_any_mode(picture, mode):
    given = Image.fromarray(picture).convert(mode)
    expected = image.preprocess(np.asarray(given.convert("RGB")), 32)
    assert torch.equal(image.preprocess(given, 32), expected)
    assert torch.equal(image.preprocess([given, given], 32)[1:], expected)


class WithDlpack:
    def __init__(self, tensor, stream=None):
        self.tensor, self.stream = tensor, stream

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**options)


class WithCudaInterface:
    def __init__(self, tensor, stream):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "stream": stream.cuda_stream or 1,
        }


def test_a_dlpack_producer(device):
    pixels = noise(20, 30, 3, device=device)
    assert torch.equal(image.resize(WithDlpack(pixels), 8), image.resize(pixels, 8))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("wrap", [WithDlpack, WithCudaInterface])
@pytest.mark.parametrize("through_pipeline", [False, True])
def test_a_frame_is_read_in_place_once_its_producer_has_written_it(wrap, through_pipeline):
    frame, producer = (
        torch.zeros(2000, 2000, 3, dtype=torch.uint8, device="cuda"),
        torch.cuda.Stream(),
    )
    image.resize(frame.fill_(0), 200)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(10**8)
        frame.fill_(9)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    if through_pipeline:
        (found,) = Pipeline(lambda pixels: image.resize(pixels, 200))([wrap(frame, producer)])
    else:
        found = image.resize(wrap(frame, producer), 200)
        assert torch.cuda.max_memory_allocated() - held < frame.nbytes / 50
    assert found.unique().tolist() == [9]


@pytest.mark.gpu
def test_a_producer_overwrites_its_frame_only_after_it_is_read():
    frame, producer = torch.ones(64, 64, 3, device="cuda"), torch.cuda.Stream()
    image.resize(frame.fill_(1), 8)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    found = image.resize(WithCudaInterface(frame, producer), 8, "nearest")
    with torch.cuda.stream(producer):
        frame.fill_(2)
    assert found.unique().tolist() == [1]


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
def test_cupy_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    pixels = noise(600, 800, 3)
    expected = image.resize(pixels.cuda(), 50)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        frame = cupy.zeros((600, 800, 3), "u1")
        staged = cupy.asarray(pixels.numpy())
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)
        frame[:] = staged
        assert torch.equal(image.resize(frame, 50), expected)
        assert torch.equal(image.resize(frame[..., ::-1], 50), expected.flip(-1))


@pytest.mark.gpu
def test_a_gpu_array_that_runs_backwards():
    frame = noise(6, 8, 3, device="cuda")
    given = WithCudaInterface(frame, torch.cuda.default_stream())
    given.__cuda_array_interface__ |= {
        "data": (frame.data_ptr() + 2, False),
        "strides": (24, 3, -1),
    }
    assert torch.equal(image.convert(given, "bgr", "rgb"), frame)


RGB = (8, 10, 3)


@pytest.mark.parametrize(
    ("op", "shapes", "options", "error", "message"),
    [
        (
            "resize",
            (3, 20, 30),
            {"size": 8},
            ValueError,
            "looks channels-first: pass `images.movedim",
        ),
        ("preprocess", (2, 3, 20, 30), {"size": 8}, ValueError, "looks channels-first"),
        ("undistort", (2, 1, 20, 30), {"camera": CAMERA}, ValueError, "looks channels-first"),
        ("preprocess", (12, 10), {"size": 8}, ValueError, "NV12 needs source='nv12'"),
        ("resize", (8, 8, 2), {"size": 4}, ValueError, "1, 3 or 4 channels"),
        ("resize", (0, 8, 3), {"size": 4}, ValueError, "one pixel or more"),
        ("resize", RGB, {"size": (4, 0)}, ValueError, r"`size` is \(4, 0\)"),
        ("resize", RGB, {"size": 2.5}, TypeError, "`size` is of type float"),
        ("resize", RGB, {"size": 4, "mode": "lanczos"}, ValueError, "`mode` is 'lanczos'"),
        ("resize", RGB, {"size": 4, "antialias": "no"}, TypeError, "`antialias` is of type str"),
        ("resize", [], {"size": 4}, ValueError, "`images` is empty"),
        ("resize", [RGB, (8, 8, 1)], {"size": (4, 4)}, ValueError, r"`images\[1\]` has 1 channels"),
        ("resize", [RGB, (1, *RGB)], {"size": (4, 4)}, ValueError, "wanted a single image"),
        ("preprocess", [RGB, (10, 8, 3)], {"size": 4}, ValueError, r"would come out at \(5, 4\)"),
        ("preprocess", RGB, {"size": 4, "crop": 0}, ValueError, "`crop` is 0"),
        ("preprocess", RGB, {"size": 4, "letterbox": True}, TypeError, "the level to pad with"),
        ("preprocess", RGB, {"size": 4, "mean": (0, 1)}, ValueError, r"`mean` is \[0.0, 1.0\]"),
        ("preprocess", RGB, {"size": 4, "std": (1, 0, 1)}, ValueError, "and no 0"),
        ("preprocess", RGB, {"size": 4, "dtype": torch.uint8}, TypeError, "`dtype` is torch.uint8"),
        ("preprocess", RGB, {"size": 4, "source": "yuv"}, ValueError, "`source` is 'yuv'"),
        ("preprocess", RGB, {"size": 4, "source": "gray"}, ValueError, "has 3 channels"),
        (
            "preprocess",
            (9, 7),
            {"size": 4, "source": "nv12"},
            ValueError,
            "an even height and width",
        ),
        ("convert", (10, 8), {"source": "nv12", "target": "rgb"}, ValueError, "an even height"),
        ("convert", [(5, 8), (2, 8)], {"source": "nv12", "target": "rgb"}, ValueError, "an even"),
        (
            "convert",
            [(4, 8), (3, 8)],
            {"source": "nv12", "target": "rgb"},
            ValueError,
            r"wanted \(2, 8\)",
        ),
        ("convert", RGB, {"source": "rgba", "target": "rgb"}, ValueError, "has 3 channels"),
        ("convert", RGB, {"source": "rgb", "target": "nv12"}, ValueError, "`target` is 'nv12'"),
        ("convert", RGB, {"source": "rgb", "target": "bgr", "matrix": "x"}, ValueError, "`matrix`"),
        ("undistort", RGB, {"camera": MATRIX}, TypeError, "`camera` is of type ndarray"),
        ("undistort", (10, 8, 3), {"camera": CAMERA}, ValueError, r"A size is \(height, width\)"),
        ("remap", RGB, {"map_x": np.ones((2, 2)), "map_y": np.ones((2, 3))}, ValueError, "`map_y`"),
        (
            "remap",
            RGB,
            {"map_x": np.ones((2, 2), "i2"), "map_y": np.ones((2, 2))},
            TypeError,
            "CV_32FC1",
        ),
    ],
)
def test_bad_calls(op, shapes, options, error, message, any_device):
    if isinstance(shapes, list):
        images = [noise(*shape, device=any_device) for shape in shapes]
    else:
        images = noise(*shapes, device=any_device)
    with pytest.raises(error, match=f"warpsmith.{op}: .*{message}"):
        getattr(image, op)(images, **options)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        ("photo.jpg", TypeError, "is of type str"),
        (np.ones(RGB, "u2"), TypeError, "has dtype torch.uint16"),
        (Image.new("I;16", (4, 4)), ValueError, "Pillow image of mode I;16"),
        ([torch.ones(RGB), torch.ones(RGB).byte()], RuntimeError, "is torch.uint8 on cpu"),
    ],
)
def test_what_is_no_image(images, error, message):
    with pytest.raises(error, match=message):
        image.preprocess(images, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MATRIX.T, None), r"wanted \[\[fx, skew, cx\]"),
        ((np.eye(4), None), "`matrix`"),
        ((MATRIX, (0.1, 0.2)), "has 2 numbers; wanted 4 or 5 or 8 or 12 or 14"),
        ((MATRIX, (0,) * 5, "fisheye"), "has 5 numbers; wanted 4, for a fisheye"),
        ((MATRIX, (np.nan,) * 4), "finite numbers"),
        ((MATRIX, None, "wide"), "`model` is 'wide'"),
        ((MATRIX, None, "pinhole", 480), r"wanted \(height, width\)"),
    ],
)
def test_bad_cameras(arguments, message):
    with pytest.raises(ValueError, match=f"warpsmith.image.Camera: .*{message}"):
        image.Camera(*arguments)

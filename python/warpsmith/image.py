"""From camera frames and photographs to a model's input.

Images are [N, H, W, C] or [H, W, C] with 1, 3 or 4 channels: uint8, float16 or float32. They may be
tensors, NumPy arrays, Pillow images, or anything with DLPack or `__cuda_array_interface__`. Results
are tensors on the images' device. A size is (height, width), or one number for the shorter side.
"""

from .ops.image.camera import Camera
from .ops.image.colours import convert
from .ops.image.framing import Transform
from .ops.image.preprocessing import preprocess
from .ops.image.resizing import resize
from .ops.image.warping import remap, undistort

__all__ = ["Camera", "Transform", "convert", "preprocess", "remap", "resize", "undistort"]

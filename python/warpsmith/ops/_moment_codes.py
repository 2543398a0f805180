"""AdamW's moments in 8 bits, as kernels/adamw/adamw.h defines them."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_LENGTH = 256
DTYPES = torch.int8, torch.uint8
_MOST = 127, 255
_LEAST_SCALE = 1e-30


def _in_blocks(values: Tensor) -> Tensor:
    return F.pad(values, (0, -len(values) % BLOCK_LENGTH)).view(-1, BLOCK_LENGTH)


def decoded(moment: int, codes: Tensor, scales: Tensor) -> Tensor:
    """Of the first moment, 0, or the second, 1. The result is flat, with the codes' padding."""
    shares = codes.view(-1, BLOCK_LENGTH).float() / _MOST[moment]
    shares = shares.square().square() if moment else shares * shares.abs()
    return (shares * scales[:, None]).flatten()


def encoded(moment: int, values: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of flat values. `noise` is between 0 and 1. Without it they are
    rounded to the nearest code, so that decoded values get their own codes back.
    """
    values, most = _in_blocks(values.float()), _MOST[moment]
    scales = values.abs().amax(1, keepdim=True)
    scales = scales.where(scales >= _LEAST_SCALE, 0)
    shares = (values.abs() / scales).where(scales > 0, 0)
    squares = (shares.sqrt() if moment else shares) * most**2
    if moment:  # the update is divided by its root, so it must not fall to 0
        squares = squares.clamp(min=1).where((values > 0) & (scales > 0), 0)
    below = squares.sqrt().floor()
    threshold = (2 * below + 1) * (0.5 if noise is None else _in_blocks(noise))
    codes = (below + (squares - below.square() > threshold)).clamp(max=most).copysign(values)
    return codes.nan_to_num().to(DTYPES[moment]).flatten(), scales.flatten()

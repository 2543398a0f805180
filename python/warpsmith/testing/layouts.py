"""Random tensors that lie in memory in the ways that users' tensors do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def _within(values: Tensor, width: int, columns: slice) -> Tensor:
    """`values` as some columns of a wider tensor, whose others would spoil any result."""
    filler = torch.nan if values.is_floating_point() else 1
    return values.new_full((*values.shape[:-1], width), filler)[..., columns].copy_(values)


def _offset(values: Tensor) -> Tensor:
    return _within(values.flatten(), values.numel() + 1, slice(1, None)).view(values.shape)


def _permuted(values: Tensor, order: Sequence[int]) -> Tensor:
    like = torch.empty_permuted(values.shape, list(order), dtype=values.dtype, device=values.device)
    return like.copy_(values)


# Each takes a contiguous tensor of rank 1 or more, and gives one of its shape.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "offset": _offset,
    "sliced": lambda x: _within(x, x.shape[-1] + 4, slice(1, -3)),
    "half": lambda x: _within(x, 2 * x.shape[-1], slice(x.shape[-1], None)),
    "stepped": lambda x: _within(x, 2 * x.shape[-1], slice(None, None, 2)),
    "reversed_dims": lambda x: _permuted(x, range(x.dim())[::-1]),
    "channels_last": lambda x: _permuted(x, [0, *range(2, x.dim()), 1][: x.dim()]),
    "middle_swapped": lambda x: _permuted(x, [0, 2, 1, *range(3, x.dim())]) if x.dim() > 2 else x,
    "broadcast": lambda x: x[:1].expand(x.shape),
    "constant_rows": lambda x: x[..., :1].expand(x.shape),
}


def seeded(device: torch.device | str, seed: int = 0) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def random_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    layout: str = "contiguous",
    *,
    scale: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Normal values times `scale`, or integers below 127, or any bytes."""
    if dtype.is_floating_point:
        values = torch.empty(shape, dtype=dtype, device=device).normal_(
            0, scale, generator=generator
        )
    else:
        end = 256 if dtype == torch.uint8 else 127
        values = torch.randint(0, end, shape, dtype=dtype, device=device, generator=generator)
    return LAYOUTS[layout](values) if values.dim() > 0 else values

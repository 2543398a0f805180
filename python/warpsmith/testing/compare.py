"""What it means for a result to be right."""

import torch
from torch import Tensor


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring numbers of `dtype` at each of the float64 `values`."""
    info = torch.finfo(dtype)
    magnitude = values.abs().clamp(info.tiny, info.max)
    # Keeping only the exponent's bits rounds down to a power of two.
    return (magnitude.view(torch.int64) & 0x7FF0000000000000).view(torch.float64) * info.eps


def _peer_allowance(peer: Tensor, oracle: Tensor, row_dim: int | None) -> Tensor:
    error = (peer.double() - oracle).abs().nan_to_num(0.0, 0.0)
    return 2 * (error if row_dim is None else error.amax(row_dim, keepdim=True))


def assert_right(
    actual: Tensor,
    oracle: Tensor,
    *,
    peer: Tensor | None = None,
    atol: Tensor | float = 0.0,
    row_dim: int | None = -1,
    what: str = "the result",
) -> float:
    """Raises AssertionError unless `actual` is right. Returns the share of the tolerance used.

    `oracle` is the reference in float64. An element may differ from it by 2 ulps, plus twice the
    largest error that `peer` (PyTorch's own result) makes along `row_dim`, plus `atol`. NaN and
    infinity must stand where the rounded oracle has them. Integers may differ by `atol` alone.
    """
    if actual.shape != oracle.shape:
        raise AssertionError(f"{what} has shape {tuple(actual.shape)}, not {tuple(oracle.shape)}")
    if actual.numel() == 0:
        return 0.0
    if actual.is_floating_point():
        oracle = oracle.double()
        rounded = oracle.to(actual.dtype)
        tolerance = 2 * ulp(oracle, actual.dtype)
        tolerance += atol.nan_to_num(0.0, 0.0) if isinstance(atol, Tensor) else atol
        if peer is not None:
            tolerance += _peer_allowance(peer, oracle, row_dim)
        same = (actual == rounded) | (actual.isnan() & rounded.isnan())
        share = torch.where(
            rounded.isfinite(), (actual.double() - oracle).abs() / tolerance, torch.inf
        )
        share = share.nan_to_num(torch.inf, torch.inf).masked_fill(same & ~rounded.isfinite(), 0)
    else:
        share = torch.where(actual == oracle, 0.0, (actual.double() - oracle.double()).abs() / atol)
        share = share.nan_to_num(torch.inf, torch.inf)

    worst = share.max().item()
    if worst > 1:
        index = tuple(int(i) for i in torch.unravel_index(share.argmax(), share.shape))
        raise AssertionError(
            f"{what} is wrong in {int((share > 1).sum())} of {share.numel()} elements; "
            f"at {index} it is {actual[index].item()!r} for {oracle[index].item()!r}, "
            f"{worst:.3g} times the tolerance"
        )
    return worst

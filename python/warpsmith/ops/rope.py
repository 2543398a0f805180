"""Rotary position embedding."""

from functools import partial

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output, layout_like

_VARIANTS = {
    "scalar": "a thread takes one pair of several heads",
    "vectorized": "a thread takes two vectors of several heads",
}


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Applies the rotary embedding to `q` and `k`, `[B, H, S, D]`, in one kernel.

    The tables are `[S, R]` or `[B, S, R]`, and the first R elements of each head are rotated. Each
    angle appears twice in a table: in both halves, or side by side if `interleaved`.
    """
    return ROPE.call(q, k, cos, sin, interleaved, variant)


def _describe(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> list[Output]:
    _checks.tensor("q", q)
    for name, tensor in (("q", q), ("k", k), ("cos", cos), ("sin", sin)):
        _checks.beside(q, name, tensor, promotes=True, first="q")
        _checks.floating(name, tensor.dtype)
    _checks.instance("interleaved", interleaved, bool, "True or False")
    if q.dim() != 4:
        raise _checks.bad_shape("q", q, "[batch, heads, tokens, head size]")
    batch, _, tokens, width = q.shape
    if k.dim() != 4 or (k.shape[0], *k.shape[2:]) != (batch, tokens, width):
        raise _checks.bad_shape("k", k, f"that of `q`, {tuple(q.shape)}, but for the heads")
    leading = tuple(cos.shape[:-1])
    if leading not in ((tokens,), (1, tokens), (batch, tokens)):
        raise _checks.bad_shape("cos", cos, f"({tokens}, R) or ({batch}, {tokens}, R)")
    if cos.shape[-1] % 2 or cos.shape[-1] > width:
        raise _checks.bad_shape("cos", cos, f"an even last size, of at most the head's {width}")
    if sin.shape != cos.shape:
        raise _checks.bad_shape("sin", sin, f"that of `cos`, {tuple(cos.shape)}")
    return [layout_like([x], x.shape, x.dtype) for x in (q, k)]


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False
) -> tuple[Tensor, Tensor]:
    cos, sin, width = cos.unsqueeze(-3), sin.unsqueeze(-3), cos.shape[-1]

    def rotate(heads: Tensor) -> Tensor:
        x = heads[..., :width]
        if transposed:
            turned = x * cos - quarter_turn(x * sin, interleaved)
        else:
            turned = x * cos + quarter_turn(x, interleaved) * sin
        turned = turned.to(heads.dtype)
        return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], -1)

    return rotate(q), rotate(k)


_SIGNATURE = (
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, *, bool interleaved=False, str? variant=None)"
    " -> (Tensor, Tensor)"
)
ROPE = Op("rope" + _SIGNATURE, _describe, _rotated, _VARIANTS)
Op("_rope_backward" + _SIGNATURE, _describe, partial(_rotated, transposed=True), _VARIANTS)

"""Rotary position embedding."""

import math
from functools import partial

import torch
from torch import Tensor

from . import _checks
from ._op import Op
from ._outputs import Output, layout_like
from .spec import EPS32, Case, Evidence, Family, Sample, Shape, SizeOption, Spec, any_shape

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
    """Rotates the first R elements of each head of `q` and `k`, `[B, H, S, D]`, in one kernel.

    The tables are `[S, R]` or `[B, S, R]`. Each angle stands twice: in both halves, or side by side
    if `interleaved`.
    """
    return _ROPE.call(q, k, cos, sin, interleaved, variant)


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


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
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
            turned = x * cos - _quarter_turn(x * sin, interleaved)
        else:
            turned = x * cos + _quarter_turn(x, interleaved) * sin
        turned = turned.to(heads.dtype)
        return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], -1)

    return rotate(q), rotate(k)


_SIGNATURE = (
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, *, bool interleaved=False, str? variant=None)"
    " -> (Tensor, Tensor)"
)
_ROPE = Op("rope" + _SIGNATURE, _describe, _rotated, _VARIANTS)
Op("_rope_backward" + _SIGNATURE, _describe, partial(_rotated, transposed=True), _VARIANTS)


def _floors(call: Evidence, operands: list[Tensor]) -> list[Tensor]:
    """Two products may cancel."""
    cos, sin = (table.norm(dim=-1, keepdim=True).unsqueeze(-3) for table in call.inputs[2:])
    root = max(call.inputs[2].shape[-1], 1) ** 0.5
    return [EPS32 * x.norm(dim=-1, keepdim=True) * (cos + sin) / root for x in operands]


class Rotated(Sample):
    """Queries of this shape, keys with that many heads, and tables with a `batch` or none."""

    def __init__(
        self,
        q: Shape,
        key_heads: int,
        rotated: int | None = None,
        *,
        batch: Shape = (),
        **options: bool,
    ) -> None:
        table = (*batch, q[2], q[3] if rotated is None else rotated)
        super().__init__(q, (q[0], key_heads, *q[2:]), table, table, **options)

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        """By fewer tokens."""
        q = self.shapes[0]
        tokens = max(1, min(q[2], q[2] * elements // math.prod(q)))
        return tuple((*shape[:-2], tokens, shape[-1]) for shape in self.shapes)


_SAMPLES = [
    Rotated((0, 2, 3, 8), 1),
    Rotated((2, 2, 0, 8), 1),
    Rotated((2, 3, 2, 16), 0),
    Rotated((1, 2, 3, 8), 1, 0),
    Rotated((5, 6, 7, 64), 5),
    Rotated((2, 8, 33, 128), 2, batch=(2,)),
    Rotated((3, 4, 9, 64), 9, batch=(1,), interleaved=True),
    Rotated((2, 5, 9, 72), 1, 16, batch=(2,)),
    Rotated((2, 3, 5, 80), 3, 24, interleaved=True),
    Rotated((2, 3, 5, 22), 1, 20),
    Rotated((2, 3, 5, 7), 2, 6),
    Rotated((2, 1, 5, 13), 2, 10, interleaved=True),
]
_LLAMA = Rotated((8, 32, 2048, 128), 8)
# As models have them: [B, S, H, D] in memory.
_VIEWS = "middle_swapped,middle_swapped,contiguous,contiguous"

FAMILY = Family(
    "rope",
    specs=[
        Spec(
            _ROPE,
            rope,
            _SAMPLES,
            flops_per_element=3,
            floor=lambda call: _floors(call, list(call.inputs[:2])),
            grad_floors=lambda call: _floors(call, list(call.grads)),
            constants=frozenset(["cos", "sin"]),
            routes_by_gradients=True,
        )
    ],
    cases=[
        any_shape("rope", _LLAMA, layout=_VIEWS),
        any_shape("rope", _LLAMA, layout=_VIEWS, backward=True),
    ],
    sweep=[
        any_shape("rope", _LLAMA),
        any_shape("rope", Rotated((4, 32, 2048, 64), 8, batch=(4,)), layout=_VIEWS),
        any_shape("rope", Rotated((8, 16, 2048, 256), 16, 64, interleaved=True), layout=_VIEWS),
        any_shape("rope", Rotated((8, 14, 2048, 80), 2, 20), layout=_VIEWS),
        any_shape("rope", Rotated((4, 32, 2048, 128), 8), torch.float32, layout=_VIEWS),
    ],
    ladder=[Case("rope", _LLAMA, layout=_VIEWS)],
    size_option=SizeOption(
        "--rope", ["B", "H", "S", "D"], lambda *shape: [Case("rope", Rotated(shape, shape[1]))]
    ),
)

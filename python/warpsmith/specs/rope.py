"""The samples, tolerances and benchmarks of rotary embedding."""

import math

import torch
from torch import Tensor

from ..ops._checks import EPS32
from ..ops.rope import ROPE, rope
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec, any_shape


def _atols(call: Evidence, operands: list[Tensor]) -> list[Tensor]:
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
            ROPE,
            rope,
            _SAMPLES,
            flops_per_element=3,
            atol=lambda call: _atols(call, list(call.inputs[:2])),
            grad_atols=lambda call: _atols(call, list(call.grads)),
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

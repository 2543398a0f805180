"""The ops of `warpsmith.optim.AdamW`: the gradients' norm, and a step for many tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._moment_codes import BLOCK_LENGTH, decoded, encoded
from ._op import Op
from ._outputs import Output

# Of the fallback, which has several temporary tensors of this length.
_ELEMENTS_AT_ONCE = 1 << 20
_WORD = 0xFFFFFFFF


@contextmanager
def in_memory_order(tensor: Tensor, like: Tensor, *, writes: bool = True) -> Iterator[Tensor]:
    """`tensor` as a vector, in the order in which the elements of `like` lie in memory."""
    ordered = tensor.permute(sorted(range(like.dim()), key=lambda dim: -like.stride()[dim]))
    yield (flat := ordered.contiguous().view(-1))
    if writes and not ordered.is_contiguous():
        ordered.copy_(flat.view(ordered.shape))


def _mixed(x: Any) -> Any:
    """As in kernels/adamw/rounding.cuh, on int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * (0x846CA68B - 2**32) & _WORD
    return x ^ x >> 16


def _noise(place: int, step: Tensor, first: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Fractions of 16 bits, for the weights and for each moment."""
    key = _mixed(_mixed(place + 1) + step.long() & _WORD)
    bits = _mixed(torch.arange(first, first + count, device=step.device) & _WORD ^ key)
    return bits & 0xFFFF, bits >> 8 & 0xFF00 | 0x80, bits >> 16 & 0xFF00 | 0x80


def _rounded_to_bfloat16(values: Tensor, noise: Tensor) -> Tensor:
    bits = (values.view(torch.int32) + noise.int()) & -0x10000
    return bits.view(torch.float32).where(~values.isnan(), values)


class _Rule(NamedTuple):
    lr_factor: Tensor | None
    gradient_factor: Tensor | None
    skips: Tensor | None
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    stochastic_rounding: bool

    def applied(self, step: Tensor, *values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, gradients, first, second = values
        if self.gradient_factor is not None:
            gradients = gradients * self.gradient_factor
        lr = self.lr if self.lr_factor is None else self.lr * self.lr_factor
        first = first.lerp(gradients, 1 - self.beta1)
        second = (second * self.beta2).addcmul_(gradients, gradients, value=1 - self.beta2)
        logs = torch.tensor([self.beta1, self.beta2], dtype=torch.float64).log().tolist()
        biases = [-(step.to(weights.dtype) * log).expm1() for log in logs]
        change = first / (second / biases[1]).sqrt_().add_(self.eps) * (lr / biases[0])
        return weights - change.add_(weights * (lr * self.weight_decay)), first, second

    def store(self, target: Tensor, values: Tensor, noise: Tensor | None = None) -> None:
        if noise is not None and self.stochastic_rounding and target.dtype == torch.bfloat16:
            values = _rounded_to_bfloat16(values, noise)
        target.copy_(values if self.skips is None else values.where(self.skips == 0, target))


def _update(rule: _Rule, place: int, step: Tensor, scales: Tensor | None, *arrays: Tensor) -> None:
    """The arrays are the weights, the gradients and the two moments, as vectors."""
    wide = torch.promote_types(arrays[0].dtype, torch.float32)
    is_random = scales is not None or (
        rule.stochastic_rounding and arrays[0].dtype == torch.bfloat16
    )
    for first in range(0, len(arrays[0]), _ELEMENTS_AT_ONCE):
        weights, gradients, *moments = (x[first : first + _ELEMENTS_AT_ONCE] for x in arrays)
        noise = _noise(place, step, first, len(weights)) if is_random else (None,) * 3
        old = moments
        if scales is not None:
            own = scales[first // BLOCK_LENGTH : (first + _ELEMENTS_AT_ONCE) // BLOCK_LENGTH]
            old = [decoded(i, moments[i], own[:, i])[: len(weights)] for i in range(2)]
        changed, *new = rule.applied(step, *(x.to(wide) for x in (weights, gradients, *old)))
        rule.store(weights, changed, noise[0])
        for i, dither in enumerate(noise[1:]):
            if scales is None or dither is None:
                rule.store(moments[i], new[i], dither)
            else:
                codes, new_scales = encoded(i, new[i], dither / 2**16)
                rule.store(moments[i], codes)
                rule.store(own[:, i], new_scales)


def _reference(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    scales: Sequence[Tensor],
    steps: Sequence[Tensor],
    places: Sequence[int],
    *options: Any,
) -> None:
    for i, weight in enumerate(weights):
        like = firsts[i] if scales else weight
        with (
            in_memory_order(weight, weight) as w,
            in_memory_order(gradients[i], weight, writes=False) as g,
            in_memory_order(firsts[i], like) as m,
            in_memory_order(seconds[i], like) as v,
        ):
            _update(_Rule(*options), places[i], steps[i], scales[i] if scales else None, w, g, m, v)


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    wide = torch.promote_types(gradients[0].dtype, torch.float32)
    norms = torch.stack(torch._foreach_norm(list(gradients), 2, dtype=wide))
    return torch.linalg.vector_norm(norms).float()  # type: ignore[no-any-return]


# Of tensors of one dtype together. It is summed in float32 at least, unlike `clip_grad_norm_`'s.
GRADIENT_NORM = Op(
    "_gradient_norm(Tensor[] gradients, *, str? variant=None) -> Tensor",
    lambda _: Output((), torch.float32),
    _norm,
    {"fused": "one read of each tensor, for many in a launch"},
)
# kernels/adamw/adamw.h says what the arguments are.
ADAMW = Op(
    "_adamw(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] first_moments,"
    " Tensor(c!)[] second_moments, Tensor(d!)[] scales, Tensor[] steps, int[] places,"
    " Tensor? lr_factor, Tensor? gradient_factor, Tensor? skips, float lr, float beta1,"
    " float beta2, float eps, float weight_decay, bool stochastic_rounding, *, str? variant=None)"
    " -> ()",
    lambda *_: [],
    _reference,
    {"fused": "one read and one write of each array, for many tensors in a launch"},
)

"""Norms that wait for the next projection, whose kernel then computes them on its way in.

The projection may be in the next layer, or be the output head, so they travel through the model's
own code as tensors. Anything else that needs their values computes them first.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models._deferred import DeferredTensor
from ..models.patterns import Part
from ..models.patterns.norm import Norm, can_add
from ..models.recording import TENSOR_TYPES
from ..ops import decoding


class Pending:
    """`norm(input)`, plus `skip` if there is one. `input` may be a pending sum itself."""

    def __init__(self, norm: Norm, input: Any, weight: Tensor, skip: Tensor | None = None) -> None:
        self.norm, self.input, self.weight, self.skip = norm, input, weight, skip
        self.value: Tensor | None = None
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        return [x._version for x in (self.input, self.skip) if x is not None]

    def check(self) -> None:
        if self._versions_now() != self._versions:
            raise RuntimeError("warpsmith.generate: the model wrote to a tensor still in use")

    def for_kernel(self) -> decoding.Norm:
        self.check()
        return decoding.Norm(self.weight, self.norm.offset, self.norm.eps or 0.0)

    def read(self) -> Tensor:
        if self.value is None:
            self.check()
            normed = self.norm(plain(self.input), self.weight, None)
            self.value = (normed if self.skip is None else self.skip + normed).contiguous()
        return self.value

    kept = read

    def as_tensor(self) -> Tensor:
        model = torch.empty(self.input.shape, dtype=self.input.dtype, device="meta")
        return Deferred.like(model, self.input.device, self)


class Deferred(DeferredTensor):
    source: Pending


TENSOR_TYPES.add(Deferred)


def plain(value: Any) -> Any:
    return value.computed() if type(value) is Deferred else value


def pending_in(value: Any) -> Pending | None:
    """If the value is all of something that has not been computed yet."""
    if type(value) is not Deferred or value.source.value is not None:
        return None
    source = value.source
    is_whole = value.numel() == source.input.numel() and value.shape[-1] == source.input.shape[-1]
    return source if is_whole and value.is_contiguous() else None


def _can_wait(norm: Norm, input: Tensor, weight: Tensor | None) -> bool:
    return (
        not norm.centres
        and norm.eps is not None
        and weight is not None
        and weight.shape == input.shape[-1:]
        and weight.dtype is input.dtype
        and norm.keeps_dtype(input)
    )


@dataclass(frozen=True, eq=False)
class DeferredNorm(Part):
    norm: Norm

    def gives(self) -> str:
        return f"{self.norm.gives()} in the next projection"

    def __call__(self, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if not _can_wait(self.norm, input, weight):
            return self.norm(plain(input), weight, bias)
        is_sum = (inner := pending_in(input)) is not None and inner.skip is not None
        return Pending(self.norm, input if is_sum else plain(input), weight).as_tensor()


@dataclass(frozen=True, eq=False)
class DeferredSum(Part):
    """`skip + norm(input)`"""

    norm: Norm

    def gives(self) -> str:
        return f"{self.norm.gives()} and its residual in the next projection"

    def __call__(self, input: Tensor, weight: Any, bias: Tensor | None, skip: Tensor) -> Tensor:
        input, skip = plain(input), plain(skip)
        if (
            _can_wait(self.norm, input, weight)
            and can_add(input, skip)
            and input.shape == skip.shape
        ):
            return Pending(self.norm, input, weight, skip).as_tensor()
        return skip + self.norm(input, weight, bias)


def prologue_for(value: Tensor) -> tuple[Tensor, decoding.Prologue, Pending | None]:
    """What a projection of the value reads, what it does first, and the sum that it then gives."""
    norm = decoding.Norm()
    if (pending := pending_in(value)) is not None and pending.skip is None:
        norm, value = pending.for_kernel(), pending.input
        pending = pending_in(value)
    if pending is None or pending.skip is None:
        return plain(value), decoding.Prologue(norm), None
    skip = pending.skip.flatten(0, -2)
    return pending.input, decoding.Prologue(norm, pending.for_kernel(), skip), pending

"""What the two losses share: their targets and options, checked, and the formulas in PyTorch."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._outputs import Output

DEFAULT_IGNORE_INDEX = -100


class Criterion(NamedTuple):
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    dtype: torch.dtype | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def mapped(self, logits: Tensor) -> Tensor:
        """Scaled, and then capped."""
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def _check_map(self) -> None:
        _checks.number("logit_scale", self.logit_scale)
        if not -math.inf < self.logit_scale < math.inf:
            raise BadArgument(
                ValueError, "logit_scale", f"is {self.logit_scale}", "a finite number"
            )
        if self.softcap is not None:
            _checks.number("softcap", self.softcap)
            if not 0 < self.softcap < math.inf:
                raise BadArgument(
                    ValueError, "softcap", f"is {self.softcap}", "above 0 and finite, or None"
                )

    def describe(self, input: Tensor, logits: Sequence[int], dim: int) -> Output:
        """For logits of that shape, with their classes along `dim`."""
        _checks.floating("input", input.dtype)
        _checks.optional_dtype(self.dtype)
        _checks.floating("dtype", self.dtype or input.dtype)
        _checks.instance("ignore_index", self.ignore_index, numbers.Integral, "an integer")
        if self.reduction not in ("mean", "sum", "none"):
            wanted = "'mean', 'sum' or 'none'"
            raise BadArgument(ValueError, "reduction", f"is {self.reduction!r}", wanted)
        _checks.number("label_smoothing", self.smoothing)
        if not 0 <= self.smoothing <= 1:
            raise BadArgument(RuntimeError, "label_smoothing", f"is {self.smoothing}", "0 to 1")
        self._check_map()
        if self.weight is not None:
            _checks.beside(input, "weight", self.weight, promotes=True)
            _checks.floating("weight", self.weight.dtype)
            if self.weight.shape != (logits[dim],):
                raise _checks.bad_shape(
                    "weight", self.weight, f"one for each of {logits[dim]} classes"
                )
        rows = (*logits[:dim], *logits[dim + 1 :])
        self._check_target(input, tuple(logits), rows)
        dtype = self.dtype or _checks.product_dtype(input)
        if self.target.is_floating_point():
            dtype = torch.promote_types(dtype, self.target.dtype)
        elif _checks.is_readable(self.target):
            wanted = f"0 to {logits[dim] - 1}, or `ignore_index`, {self.ignore_index}"
            _checks.refuse_any("target", self.target, self._bad(logits[dim]), wanted)
        return Output(rows if self.reduction == "none" else (), dtype)

    def _check_target(self, input: Tensor, logits: tuple[int, ...], rows: tuple[int, ...]) -> None:
        target = self.target
        _checks.beside(input, "target", target, promotes=True)
        shape = tuple(target.shape)
        if target.is_floating_point() and shape == logits:
            return
        if shape != rows and not (rows == () and shape == (1,)):
            # As PyTorch, whose batch sizes are checked before the rest.
            kind = ValueError if len(shape) == len(rows) and shape[0] != rows[0] else RuntimeError
            wanted = f"{rows} for class indices, or {logits} for probabilities"
            raise BadArgument(kind, "target", f"has shape {shape}", wanted)
        if target.dtype not in (torch.int64, torch.uint8):
            raise BadArgument(RuntimeError, "target", f"has dtype {target.dtype}", "torch.int64")

    def as_pytorch(self, logits: Tensor) -> Tensor:
        """With the classes in dimension 1."""
        logits = self.mapped(logits.to(self.dtype or logits.dtype))
        keeps_weight = self.weight is None or _checks.is_autocast(logits)
        return F.cross_entropy(
            logits,
            self.target,
            self.weight if keeps_weight else self.weight.to(logits.dtype),  # type: ignore[union-attr]
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.smoothing,
        )

    def _bad(self, classes: int) -> Tensor:
        target = self.target.long()
        return (target != self.ignore_index) & ((target < 0) | (target >= classes))

    def loss(self, logits: Tensor) -> Tensor:
        # PyTorch adds up float16 losses in float16, where they soon overflow.
        is_half = (self.dtype or logits.dtype) == torch.float16 and not _checks.is_autocast(logits)
        if self.target.is_floating_point():
            return self.as_pytorch(logits)
        wide = self._replace(
            target=self.target.long(), dtype=torch.float32 if is_half else self.dtype
        )
        return wide.as_pytorch(logits).half() if is_half else wide.as_pytorch(logits)

    def _weights(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The classes' weights, the targets', and the divisor. The classes are last."""
        wide, count = torch.promote_types(logits.dtype, torch.float32), logits.shape[-1]
        target, bad = self.target.long(), self._bad(count)
        classes = (
            logits.new_ones(count, dtype=wide) if self.weight is None else self.weight.to(wide)
        )
        ignored = target == self.ignore_index
        own = classes.take(target.masked_fill(ignored | bad, 0)).masked_fill(ignored, 0)
        divisor = own.masked_fill(bad, 1).sum() if self.reduction == "mean" else own.new_ones(())
        return classes, own.masked_fill(bad, torch.nan), divisor

    def totals(self, logits: Tensor) -> Tensor:
        classes, _, divisor = self._weights(logits)
        return torch.stack([divisor, classes.sum()])

    def gradient_terms(self, logits: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The mapped logits' gradient is the first less the second. The classes are last."""
        classes, own, divisor = self._weights(logits)
        target = self.target.long().unsqueeze(-1)
        scale = (grad / divisor).unsqueeze(-1).where(target != self.ignore_index, 0)
        of_target = scale * (1 - self.smoothing) * own.unsqueeze(-1)
        of_weight = scale * self.smoothing / logits.shape[-1]
        is_target = target == torch.arange(logits.shape[-1], device=logits.device)
        softmax = self.mapped(logits.to(classes.dtype)).softmax(-1)
        return (
            of_target + of_weight * classes.sum()
        ) * softmax, of_target * is_target + of_weight * classes

    def gradient(self, logits: Tensor, grad: Tensor) -> Tensor:
        gradient = torch.sub(*self.gradient_terms(logits, grad))
        if self.softcap is not None:
            tanh = self.mapped(logits.to(gradient.dtype)) / self.softcap
            gradient = gradient * (1 - tanh.square())
        return (gradient if self.logit_scale == 1 else gradient * self.logit_scale).to(logits.dtype)

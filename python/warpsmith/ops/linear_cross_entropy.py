"""A model's output layer and its loss together, without the whole matrix of logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import _checks
from ._criterion import DEFAULT_IGNORE_INDEX, Criterion
from ._op import Op
from ._outputs import NOTHING, Output
from ._pytorch_calls import takes_calls_of
from .cross_entropy import VARIANTS, cross_entropy
from .matmul import linear

_VARIANTS = {**VARIANTS, "fused": "the loss and its gradient from one read of the logits"}
# Of the fallback.
_LOGITS_IN_CHUNK = 1 << 26


def _without_options(input: Tensor, *args: Any, options: object = None, **kwargs: Any) -> Any:
    """Those tune PyTorch's own chunks, and ours are always on. But in 16 bits they also ask for
    logits in float32, which only PyTorch has.
    """
    is_narrow = options is not None and _checks.product_dtype(input).itemsize == 2
    return None if is_narrow else ((input, *args), kwargs)


@takes_calls_of(lambda *a, **k: vars(F)["linear_cross_entropy"](*a, **k), _without_options)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    variant: str | None = None,
) -> Tensor:
    """The cross entropy of `input @ linear_weight.T + linear_bias`, a chunk of rows at a time.

    `input` is `[..., hidden]` and `target` is `[...]`. The targets are not shifted. An
    `ignore_index` of None means -100. `logit_scale` and `softcap` are as in `cross_entropy`.
    """
    if isinstance(linear_weight, Tensor) and linear_weight.dim() > 2:
        return cross_entropy(
            _logits_of_maps(input, linear_weight, linear_bias),
            target,
            weight,
            ignore_index=DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            dtype=dtype,
            logit_scale=logit_scale,
            softcap=softcap,
            variant=variant,
        )
    return LINEAR_CROSS_ENTROPY.call(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        dtype,
        logit_scale,
        softcap,
        variant,
    )


def _logits_of_maps(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A weight of `[classes, ..., hidden]` gives each row a map of classes, as in segmentation."""
    if not isinstance(input, Tensor) or input.dim() != 2:
        problem = (
            f"`linear_weight` has shape {tuple(weight.shape)}; wanted `input` as [batch, hidden]"
        )
        raise RuntimeError(f"warpsmith.linear_cross_entropy: {problem}")
    if bias is not None and bias.shape != weight.shape[:-1]:
        bad = _checks.bad_shape("linear_bias", bias, str(tuple(weight.shape[:-1])))
        raise RuntimeError(f"warpsmith.linear_cross_entropy: {bad}")
    logits = linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
    return logits.unflatten(1, weight.shape[:-1])


def rows_in_chunk(classes: int) -> int:
    return max(_LOGITS_IN_CHUNK // max(classes, 1), 1)


def summed_in_float32(parameter: Tensor | None) -> Tensor | None:
    """So that the chunks' gradients add up in float32."""
    if parameter is None or not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    return parameter.to(torch.promote_types(parameter.dtype, torch.float32))


class Head(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int | None
    smoothing: float
    dtype: torch.dtype | None
    logit_scale: float
    softcap: float | None

    def criterion(self) -> Criterion:
        ignored = DEFAULT_IGNORE_INDEX if self.ignore_index is None else self.ignore_index
        return Criterion(
            self.target,
            self.weight,
            ignored,
            self.reduction,
            self.smoothing,
            self.dtype,
            self.logit_scale,
            self.softcap,
        )

    def describe(self) -> Output:
        input, weight = self.input, self.linear_weight
        _checks.tensor("input", input)
        _checks.beside(input, "linear_weight", weight)
        if input.dim() == 0:
            raise _checks.bad_shape("input", input, "[..., hidden]")
        if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
            raise _checks.bad_shape("linear_weight", weight, f"[classes, {input.shape[-1]}]")
        if self.linear_bias is not None:
            _checks.beside(input, "linear_bias", self.linear_bias)
            if self.linear_bias.shape != weight.shape[:1]:
                raise _checks.bad_shape(
                    "linear_bias", self.linear_bias, f"one for each of {len(weight)} classes"
                )
        if input.dim() > 2 and isinstance(self.target, Tensor):
            rows = tuple(input.shape[:-1])
            if tuple(self.target.shape) not in (rows, (*rows, weight.shape[0])):
                raise _checks.bad_shape("target", self.target, f"{rows} for class indices")
        return self.criterion().describe(
            input, (*input.shape[:-1], weight.shape[0]), input.dim() - 1
        )

    def flattened(self) -> "Head":
        rows = math.prod(self.input.shape[:-1])
        classes = self.target.shape[-1:] if self.target.is_floating_point() else ()
        return self._replace(
            input=self.input.reshape(rows, self.input.shape[-1]),
            target=self.target.reshape(rows, *classes),
        )

    def logits(self) -> Tensor:
        return F.linear(self.input, self.linear_weight, self.linear_bias)

    def _shaped(self, loss: Tensor) -> Tensor:
        return loss.reshape(self.input.shape[:-1]) if self.reduction == "none" else loss

    def loss(self) -> Tensor:
        flat = self.flattened()
        return self._shaped(flat.criterion().loss(flat.logits()))

    def loss_in_chunks(self) -> Tensor:
        """For the fallback. Each chunk's logits are made again in the backward pass."""
        flat, classes = self.flattened(), len(self.linear_weight)
        length = rows_in_chunk(classes)
        if len(flat.input) <= length or self.target.is_floating_point():
            return self.loss()
        wide = torch.promote_types(self.input.dtype, torch.float32)

        def losses(rows: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            logits = F.linear(
                rows, weight.to(rows.dtype), bias if bias is None else bias.to(rows.dtype)
            )
            return (
                self.criterion()._replace(target=target, reduction="none", dtype=wide).loss(logits)
            )

        parameters = summed_in_float32(self.linear_weight), summed_in_float32(self.linear_bias)
        chunks = zip(flat.input.split(length), flat.target.split(length), strict=True)
        each = torch.cat(
            [checkpoint(losses, *chunk, *parameters, use_reentrant=False) for chunk in chunks]
        )
        divisor = flat.criterion().totals(each.new_empty(0, classes))[0]
        loss = self._shaped(each) if self.reduction == "none" else each.sum() / divisor
        return loss.to(
            self.dtype or (wide if _checks.is_autocast(self.input) else self.input.dtype)
        )

    def describe_gradients(self, wanted: Sequence[bool]) -> list[Output]:
        shape = self.linear_weight.shape
        outputs = (
            Output(self.input.shape, self.input.dtype),
            Output(shape, torch.float32),
            Output(shape[:1], torch.float32),
        )
        return [output if wants else NOTHING for output, wants in zip(outputs, wanted, strict=True)]

    def gradients(self, grad: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
        flat = self.flattened()
        return self.gradients_from(flat.criterion().gradient(flat.logits(), grad.flatten()), wanted)

    def gradients_from(self, of_logits: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
        """`of_logits` is a matrix."""
        flat = self.flattened()
        formulas: tuple[Callable[[], Tensor], ...] = (
            lambda: (of_logits @ self.linear_weight).reshape(self.input.shape),
            lambda: of_logits.T.float() @ flat.input.float(),
            lambda: of_logits.sum(0, dtype=torch.float32),
        )
        return tuple(
            formula() if wants else NOTHING.empty(of_logits.device)
            for formula, wants in zip(formulas, wanted, strict=True)
        )


def _describe_keeping(*arguments: Any) -> list[Output]:
    head = Head(*arguments[:-1])
    return [head.describe(), *head.describe_gradients(arguments[-1])]


def _keeping(*arguments: Any) -> tuple[Tensor, ...]:
    head = Head(*arguments[:-1])
    loss = head.loss()
    return loss, *head.gradients(torch.ones_like(loss), arguments[-1])


_TENSORS = "Tensor input, Tensor linear_weight, Tensor target"
_EVERY_PARAMETER = (
    f"{_TENSORS}, Tensor? linear_bias, Tensor? weight, str reduction, int? ignore_index,"
    " float label_smoothing, ScalarType? dtype, float logit_scale, float? softcap"
)
LINEAR_CROSS_ENTROPY = Op(
    f"linear_cross_entropy({_TENSORS}, Tensor? linear_bias=None, Tensor? weight=None, *,"
    ' str reduction="mean", int? ignore_index=None, float label_smoothing=0.0,'
    " ScalarType? dtype=None, float logit_scale=1.0, float? softcap=None, str? variant=None)"
    " -> Tensor",
    lambda *arguments: Head(*arguments).describe(),
    lambda *arguments: Head(*arguments).loss(),
    _VARIANTS,
    low_memory=lambda *arguments: Head(*arguments).loss_in_chunks(),
)
Op(
    f"_linear_cross_entropy_keeping({_EVERY_PARAMETER}, bool[3] wanted, *, str? variant=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    _VARIANTS,
    shown_as="linear_cross_entropy",
)
Op(
    f"_linear_cross_entropy_backward({_EVERY_PARAMETER}, Tensor grad, bool[3] wanted, *,"
    " str? variant=None) -> (Tensor, Tensor, Tensor)",
    lambda *arguments: Head(*arguments[:-2]).describe_gradients(arguments[-1]),
    lambda *arguments: Head(*arguments[:-2]).gradients(*arguments[-2:]),
    _VARIANTS,
)
Op(
    "_formed_backward(Tensor sums, Tensor factor, ScalarType dtype, *, str? variant=None)"
    " -> Tensor",
    lambda sums, _factor, dtype: Output(sums.shape, dtype),
    lambda sums, factor, dtype: (sums.float() * factor.float()).to(dtype),
    {},
)

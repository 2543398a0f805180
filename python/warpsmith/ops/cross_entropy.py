"""Cross entropy against class indices."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._native import loader
from . import _checks
from ._criterion import DEFAULT_IGNORE_INDEX, Criterion
from ._op import Op
from ._outputs import Output, layout_like
from ._pytorch_calls import takes_calls_of

VARIANTS = {
    "columns": "a thread a row, for few classes or ones that are not adjacent",
    "registers": "a team of threads reads a row as vectors",
    "split": "blocks share a row of any width",
    "staged": "short rows of odd width, moved through shared memory as vectors",
}


def _by_keyword(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = DEFAULT_IGNORE_INDEX,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **rest: Any,
) -> Any:
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    options = {"ignore_index": ignore_index, "reduction": reduction}
    return (input, target, weight), {**options, "label_smoothing": label_smoothing, **rest}


@takes_calls_of(F.cross_entropy, _by_keyword)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `F.cross_entropy`, with an optional scale and soft cap on the logits.

    Args:
        dtype: `torch.float32` computes the loss of 16-bit logits in float32, without a copy.
        logit_scale: The logits are first multiplied by this.
        softcap: They then become `softcap * tanh(logits / softcap)`.
    """
    return CROSS_ENTROPY.call(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dtype,
        logit_scale,
        softcap,
        variant,
    )


def class_dim(input: Tensor) -> int:
    return min(input.dim() - 1, 1)


def _describe(input: Tensor, *criterion: Any) -> Output:
    _checks.tensor("input", input)
    if input.dim() == 0:
        raise _checks.bad_shape("input", input, "[classes] or [batch, classes, ...]")
    return Criterion(*criterion).describe(input, input.shape, class_dim(input))


def _describe_keeping(input: Tensor, target: Tensor, *rest: Any) -> list[Output]:
    loss = _describe(input, target, *rest)
    return [loss, Output(target.shape, torch.int64), Output((2,), torch.float32)]


def _keeping(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A row's log-sum-exp is one 64-bit word, as cross_entropy.h's LogSum."""
    criterion, logits = Criterion(*arguments), input.movedim(class_dim(input), -1).float()
    logits = criterion.mapped(logits)
    largest = logits.amax(-1)
    terms = torch.stack([largest, (logits - largest.unsqueeze(-1)).logsumexp(-1)], -1)
    return (
        criterion.loss(input),
        terms.contiguous().view(torch.int64).squeeze(-1),
        criterion.totals(logits),
    )


def _describe_backward(_grad: Tensor, input: Tensor, *_: Any) -> Output:
    """As new_gradient in bindings/cross_entropy.cpp."""
    dim = class_dim(input)
    if input.stride(dim) != 1:
        return layout_like([input], input.shape, input.dtype)
    return Output(input.shape, input.dtype, [*range(dim), *range(dim + 1, input.dim()), dim])


def _backward(
    grad: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Any,
    _log_sums: Tensor,
    _totals: Tensor,
    *options: Any,
) -> Tensor:
    dim = class_dim(input)
    criterion = Criterion(target, weight, *options[:3], None, *options[3:])  # type: ignore[call-arg]
    return criterion.gradient(input.movedim(dim, -1), grad).movedim(-1, dim)


_PARAMETERS = (
    "(Tensor input, Tensor target, Tensor? weight=None, *, int ignore_index=-100,"
    ' str reduction="mean", float label_smoothing=0.0, ScalarType? dtype=None,'
    " float logit_scale=1.0, float? softcap=None, str? variant=None)"
)
CROSS_ENTROPY = Op(
    f"cross_entropy{_PARAMETERS} -> Tensor",
    _describe,
    lambda input, *criterion: Criterion(*criterion).loss(input),
    VARIANTS,
)
Op(
    f"_cross_entropy_keeping{_PARAMETERS} -> (Tensor, Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    VARIANTS,
    shown_as="cross_entropy",
)
Op(
    "_cross_entropy_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight,"
    " Tensor log_sums, Tensor totals, int ignore_index, str reduction, float label_smoothing,"
    " float logit_scale=1.0, float? softcap=None, *, str? variant=None) -> Tensor",
    _describe_backward,
    _backward,
    VARIANTS,
)


def _stop_after_bad_targets(binding: ModuleType) -> None:
    """The next loss would raise too, but by then a step would have made every weight NaN."""

    def before_step(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            binding.check_earlier_targets()

    register_optimizer_step_pre_hook(before_step)


loader.on_load(_stop_after_bad_targets)

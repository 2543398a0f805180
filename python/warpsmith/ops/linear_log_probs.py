"""Each token's log-probability under a model's output layer, without the whole matrix of logits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import _checks
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from .linear_cross_entropy import Head, rows_in_chunk, summed_in_float32

_VARIANTS = {"block": "a block reads a row of logits, and again for its gradient"}
# Below this a probability is 0, which must multiply nothing infinite.
_LOWEST_LOG_PROB = -1e4


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability under the logits `input @ linear_weight.T + linear_bias`.

    `input` is `[..., hidden]` and `target` is `[...]`. The targets are not shifted. The logits are
    scaled and capped as in `cross_entropy`, and then divided by `temperature`. The result is
    float32 in the shape of `target`, and 0 where that is `ignore_index`.

    With `return_entropy` the result is `(log_probs, entropy)`. Both have gradients.
    """
    options = temperature, logit_scale, softcap, ignore_index
    both = LINEAR_LOG_PROBS.call(input, linear_weight, target, linear_bias, *options, variant)
    return both if return_entropy else both[0]  # type: ignore[no-any-return]


class RowSummary(NamedTuple):
    """As in kernels/cross_entropy/log_probs.h. The ops stack these in a last dimension."""

    max: Tensor
    sum: Tensor
    mean_distance: Tensor
    chosen: Tensor
    mean: Tensor
    is_likeliest: Tensor


class Policy(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    target: Tensor
    linear_bias: Tensor | None
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int

    def _head(self, temperature: float) -> Head:
        """Its loss is minus the log-probability."""
        wide = torch.promote_types(self.input.dtype, torch.float32)
        scale, cap = self.logit_scale, self.softcap
        if temperature != 1:
            scale, cap = scale / temperature, cap and cap / temperature
        tensors = self.input, self.linear_weight, self.target, self.linear_bias
        return Head(*tensors, None, "none", self.ignore_index, 0.0, wide, scale, cap)

    def head(self) -> Head:
        return self._head(self.temperature)

    def describe(self) -> list[Output]:
        _checks.tensor("input", self.input)
        _checks.tensor("target", self.target)
        if self.target.is_floating_point():
            raise BadArgument(
                RuntimeError, "target", f"has dtype {self.target.dtype}", "torch.int64"
            )
        if self.input.dim() > 0 and self.target.shape != self.input.shape[:-1]:
            raise _checks.bad_shape("target", self.target, str(tuple(self.input.shape[:-1])))
        _checks.instance("ignore_index", self.ignore_index, (int, torch.SymInt), "an integer")
        _checks.number("temperature", self.temperature)
        if not 0 < self.temperature < math.inf:
            came = f"is {self.temperature}"
            raise BadArgument(ValueError, "temperature", came, "above 0 and finite")
        return [self._head(1).describe()] * 2

    def _all_log_probs(self) -> tuple[Tensor, Tensor]:
        """Of every class, and the mapped logits that they are of."""
        head = self.head()
        logits = head.criterion().mapped(head.logits().to(head.dtype))
        return logits.log_softmax(-1), logits

    def results(self) -> tuple[Tensor, Tensor]:
        every, _ = self._all_log_probs()
        target = self.target.long()
        is_ignored = target == self.ignore_index
        chosen = every.gather(-1, target.masked_fill(is_ignored, 0).unsqueeze(-1)).squeeze(-1)
        entropy = -(every.exp() * every.clamp(min=_LOWEST_LOG_PROB)).sum(-1)
        return chosen.masked_fill(is_ignored, 0), entropy.masked_fill(is_ignored, 0)

    @torch.no_grad()
    def summaries(self) -> Tensor:
        every, logits = self._all_log_probs()
        is_ignored = (self.target == self.ignore_index).unsqueeze(-1)
        target = self.target.long().unsqueeze(-1).masked_fill(is_ignored, 0)
        top = logits.amax(-1, True)
        distances = (top - logits).clamp(max=-_LOWEST_LOG_PROB)
        summary = RowSummary(
            top,
            distances.neg().exp().sum(-1, True),
            (every.exp() * distances).sum(-1, True),
            logits.gather(-1, target),
            logits.mean(-1, True),
            logits.argmax(-1, True) == target,
        )
        return torch.cat(summary, -1).masked_fill(is_ignored, 0)

    def results_in_chunks(self) -> tuple[Tensor, Tensor]:
        """For the fallback. Each chunk's logits are made again in the backward pass."""
        flat, length = self.head().flattened(), rows_in_chunk(len(self.linear_weight))
        if len(flat.input) <= length:
            return self.results()

        def of_chunk(rows: Tensor, target: Tensor, weight: Tensor, bias: Any) -> Any:
            bias = bias if bias is None else bias.to(rows.dtype)
            return Policy(rows, weight.to(rows.dtype), target, bias, *self[4:]).results()

        parameters = summed_in_float32(self.linear_weight), summed_in_float32(self.linear_bias)
        chunks = zip(flat.input.split(length), flat.target.split(length), strict=True)
        pairs = [checkpoint(of_chunk, *x, *parameters, use_reentrant=False) for x in chunks]
        log_probs, entropy = (
            torch.cat(x).view(self.target.shape) for x in zip(*pairs, strict=True)
        )
        return log_probs, entropy

    def gradients(
        self, of_log_probs: Tensor, of_entropy: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor, ...]:
        head, (every, logits) = self.head(), self._all_log_probs()
        target, probabilities = self.target.long().unsqueeze(-1), every.exp()
        is_target = target == torch.arange(every.shape[-1], device=every.device)
        gradient = of_log_probs.unsqueeze(-1) * (is_target.to(every.dtype) - probabilities)
        if of_entropy is not None:
            terms = probabilities * every.clamp(min=_LOWEST_LOG_PROB)
            centred = terms - probabilities * terms.sum(-1, keepdim=True)
            gradient = gradient - of_entropy.unsqueeze(-1) * centred
        if head.softcap is not None:
            gradient = gradient * (1 - (logits / head.softcap).square())
        gradient = (gradient * head.logit_scale).masked_fill(target == self.ignore_index, 0)
        rows = gradient.reshape(self.target.numel(), every.shape[-1])
        return head.gradients_from(rows.to(self.input.dtype), wanted)


_OF_THE_INPUT = True, False, False


def _describe_summarised(*arguments: Any) -> list[Output]:
    results = Policy(*arguments).describe()
    return [*results, results[0]._replace(shape=(*results[0].shape, len(RowSummary._fields)))]


def _summarised(*arguments: Any) -> tuple[Tensor, ...]:
    policy = Policy(*arguments)
    return *policy.results(), policy.summaries()


def _describe_keeping(*arguments: Any) -> list[Output]:
    formed = Policy(*arguments).head().describe_gradients(_OF_THE_INPUT)[0]
    return [*_describe_summarised(*arguments), formed]


def _keeping(*arguments: Any) -> tuple[Tensor, ...]:
    results, policy = _summarised(*arguments), Policy(*arguments)
    return *results, policy.gradients(torch.ones_like(results[0]), None, _OF_THE_INPUT)[0]


def _describe_holding(*arguments: Any) -> list[Output]:
    results, policy = _describe_summarised(*arguments), Policy(*arguments)
    classes, hidden = policy.linear_weight.shape
    rows: Any = torch.sym_min(policy.target.numel(), hidden)
    return [*results, Output((rows, classes), policy.input.dtype)]


def _holding(*arguments: Any) -> tuple[Tensor, ...]:
    head = Policy(*arguments).head().flattened()
    first = head._replace(input=head.input[: head.input.shape[1]])
    return *_summarised(*arguments), first.logits()


def _describe_backward(*arguments: Any) -> list[Output]:
    wanted, policy = arguments[4], Policy(*arguments[5:])
    of_input, of_weight, of_bias = policy.head().describe_gradients(wanted)
    return [
        of_input,
        of_weight._replace(dtype=policy.input.dtype) if wanted[1] else of_weight,
        of_bias,
    ]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The summaries and the held logits only spare the kernels some work."""
    found = Policy(*arguments[5:]).gradients(arguments[0], arguments[1], arguments[4])
    return tuple(x.to(y.dtype) for x, y in zip(found, _describe_backward(*arguments), strict=True))


_PARAMETERS = (
    "Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, *,"
    " float temperature=1.0, float logit_scale=1.0, float? softcap=None, int ignore_index=-100,"
    " str? variant=None"
)
LINEAR_LOG_PROBS = Op(
    f"linear_log_probs({_PARAMETERS}) -> (Tensor, Tensor)",
    lambda *arguments: Policy(*arguments).describe(),
    lambda *arguments: Policy(*arguments).results(),
    _VARIANTS,
    low_memory=lambda *arguments: Policy(*arguments).results_in_chunks(),
)
SUMMARISED_LOG_PROBS = Op(
    f"_linear_log_probs_summarised({_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    _describe_summarised,
    _summarised,
    _VARIANTS,
    shown_as="linear_log_probs",
)
Op(
    f"_linear_log_probs_keeping({_PARAMETERS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    _VARIANTS,
    shown_as="linear_log_probs",
)
Op(
    f"_linear_log_probs_holding({_PARAMETERS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _describe_holding,
    _holding,
    _VARIANTS,
    shown_as="linear_log_probs",
)
Op(
    "_linear_log_probs_backward(Tensor of_log_probs, Tensor? of_entropy, Tensor summaries,"
    f" Tensor? held, bool[3] wanted, {_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    _describe_backward,
    _backward,
    _VARIANTS,
)

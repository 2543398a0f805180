"""A router's choice of experts."""

from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._grouped import gradients
from ._op import Op, is_exporting_onnx
from ._outputs import Output

_SCORES = ("softmax", "sigmoid")
# As in DeepSeek-V3. It keeps scores that have all underflowed from giving NaN.
_LEAST_SUM = 1e-20


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` best experts, the best first, and their weights.

    `logits` is `[..., experts]`. The experts are int64, and the weights float32. A weight is the
    expert's `score`, "softmax" or "sigmoid", divided by the sum of the chosen scores if
    `normalize`, and then multiplied by `scale`. Of equal scores, the lower index wins.

    `bias` is added to the scores for the choice alone, and gets no gradient. With `groups`, the
    experts are cut into that many equal runs, and a token chooses within its `top_groups` best. A
    group is as good as its best expert or, with a bias, as the sum of its best two.
    """
    options = score, normalize, groups, top_groups, scale
    weights, experts = ROUTE.call(logits, bias, top_k, *options, variant)
    return experts, weights


def _count(name: str, value: Any, most: int) -> None:
    _checks.instance(name, value, (int, torch.SymInt), "an integer")
    if isinstance(value, bool) or not 1 <= value <= most:
        raise BadArgument(ValueError, name, f"is {value}", f"1 to {most}")


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _describe(logits: Tensor, bias: Tensor | None, top_k: int, *options: Any) -> list[Output]:
    score, normalize, groups, top_groups, scale = options
    _checks.tensor("logits", logits)
    _checks.floating("logits", logits.dtype)
    if logits.dim() == 0:
        raise _checks.bad_shape("logits", logits, "[..., experts]")
    allowed = experts = logits.shape[-1]
    if score not in _SCORES:
        raise BadArgument(ValueError, "score", f"is {score!r}", "'softmax' or 'sigmoid'")
    _checks.instance("normalize", normalize, (bool, int), "a bool")
    _checks.number("scale", scale)
    if bias is not None:
        _checks.beside(logits, "bias", bias, promotes=True, first="logits")
        _checks.floating("bias", bias.dtype)
        if tuple(bias.shape) != (experts,):
            raise _checks.bad_shape("bias", bias, f"({experts},)")
    if groups is not None or top_groups is not None:
        _count("groups", groups, experts)
        _count("top_groups", top_groups, groups)
        if experts % groups:
            raise BadArgument(ValueError, "groups", f"is {groups}", f"a divisor of {experts}")
        allowed = experts // groups * top_groups
    _count("top_k", top_k, allowed)
    shape = (*logits.shape[:-1], top_k)
    return [Output(shape, _wide(logits)), Output(shape, torch.int64)]


def _scores(logits: Tensor, score: str) -> Tensor:
    wide = logits.to(_wide(logits))
    return wide.softmax(-1) if score == "softmax" else wide.sigmoid()


def _best(merits: Tensor, count: int) -> Tensor:
    """`topk` leaves the order of equal ones open. ONNX's does not, and it has no stable sort."""
    if is_exporting_onnx():
        return merits.topk(count).indices
    return merits.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _weights(logits: Tensor, experts: Tensor, score: str, normalize: bool, scale: float) -> Tensor:
    chosen = _scores(logits, score).gather(-1, experts)
    return (chosen / (chosen.sum(-1, keepdim=True) + _LEAST_SUM) if normalize else chosen) * scale


def _reference(logits: Tensor, bias: Any, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    score, normalize, groups, top_groups, scale = options
    # Without a bias the logits decide, since their scores may round to equal ones.
    merits = (logits if bias is None else _scores(logits, score) + bias).detach()
    if groups is None or top_groups == groups:
        experts = _best(merits, top_k)
    else:
        size = logits.shape[-1] // groups
        leaders = merits.unflatten(-1, (groups, size)).topk(min(1 + (bias is not None), size))
        firsts = _best(leaders.values.sum(-1), top_groups).sort().values * size
        allowed = (firsts[..., None] + torch.arange(size, device=logits.device)).flatten(-2)
        experts = allowed.gather(-1, _best(merits.gather(-1, allowed), top_k))
    return _weights(logits, experts, score, normalize, scale), experts


VARIANTS = {"warp": "a warp takes the largest of a token's scores `top_k` times"}
# The weights come first, as for `topk`: `opcheck` cannot take an integer result before a float.
ROUTE = Op(
    "route(Tensor logits, Tensor? bias, int top_k, str score='softmax', bool normalize=True,"
    " int? groups=None, int? top_groups=None, float scale=1.0, *, str? variant=None)"
    " -> (Tensor, Tensor)",
    _describe,
    _reference,
    VARIANTS,
)
_BACKWARD = Op(
    "_route_backward(Tensor grad, Tensor logits, Tensor experts, str score, bool normalize,"
    " float scale, *, str? variant=None) -> Tensor",
    lambda _, logits, *rest: Output(tuple(logits.shape), logits.dtype),
    lambda grad, *arguments: gradients(_weights, arguments, grad, 1)[0],
    VARIANTS,
)

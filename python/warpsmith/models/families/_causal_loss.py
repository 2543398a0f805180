"""A causal language model's loss without its logits, which are made only if someone reads them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ...ops.linear_cross_entropy import linear_cross_entropy
from .._parts import weight_of
from .._patching import as_forward
from .._rules import Rule
from .._slower import warn_slower
from ..patterns.loss import obstacle_in, wants_loss
from ._unread_logits import Factors

_REMEDY = "Leave the head and the loss as they were, or pass fused_loss=False to optimize."
_NOT_FOR_THE_BODY = ("labels", "logits_to_keep", "return_dict")


def _obstacle(model: Any) -> str | None:
    is_usual = model.__dict__.get("_loss_function", ForCausalLMLoss) is ForCausalLMLoss
    if not is_usual or getattr(model, "loss_type", None) not in (None, "ForCausalLM"):
        return "the model has a loss function of its own"
    return obstacle_in(model.lm_head)


def _is_fused(model: Any, keywords: dict[str, Any]) -> bool:
    kept = keywords.get("logits_to_keep", 0)
    return isinstance(kept, int) and kept == 0 and wants_loss(model, keywords)


def _loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, keywords: dict[str, Any]) -> Tensor:
    ignored, items = keywords.get("ignore_index", -100), keywords.get("num_items_in_batch")
    targets = keywords.get("shift_labels")
    if targets is None:
        targets = F.pad(keywords["labels"], (0, 1), value=ignored)[..., 1:]
    loss = linear_cross_entropy(
        hidden.flatten(0, -2),
        weight,
        targets.flatten().to(hidden.device),
        linear_bias=bias,
        reduction="mean" if items is None else "sum",
        ignore_index=ignored,
        dtype=torch.float32,
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def loss_rule(types: Sequence[str], body: str, arguments: str, output: type) -> Rule:
    """For models that are `lm_head` on the child named `body`."""

    @functools.cache
    def specialise(kind: type[nn.Module]) -> Callable[..., Any]:
        plain = kind.forward
        signature = inspect.signature(plain)
        names = list(signature.parameters)[1:-1]

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            keywords = {**dict(zip(names, args, strict=False)), **kwargs}
            is_fused = len(keywords) == len(args) + len(kwargs) and _is_fused(self, keywords)
            obstacle = _obstacle(self) if is_fused else None
            if obstacle and keywords["labels"].is_cuda:
                warn_slower("training makes the whole logits", obstacle, _REMEDY)
            weight = weight_of(self.lm_head) if is_fused and not obstacle else None
            if weight is None:
                return plain(self, *args, **kwargs)
            inputs = {name: x for name, x in keywords.items() if name not in _NOT_FOR_THE_BODY}
            outputs = getattr(self, body)(**inputs, return_dict=True)
            factors = outputs.last_hidden_state.to(weight.device), weight, self.lm_head.bias
            rest = {name: x for name, x in outputs.items() if name != "last_hidden_state"}
            return output(loss=_loss(*factors, keywords), logits=Factors.kept(*factors), **rest)

        # Trainer and generate choose their arguments by it.
        forward.__signature__ = signature  # type: ignore[attr-defined]
        return as_forward(forward)

    gives = "linear_cross_entropy, in training with labels"
    return Rule(
        types, specialise, gives, arguments, [body, "lm_head"], is_loss=True, obstacle=_obstacle
    )

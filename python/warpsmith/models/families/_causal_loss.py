"""A causal language model's loss without its logits, which are made only if someone reads them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import modeling_outputs
from transformers.loss.loss_utils import ForCausalLMLoss

from ...ops import _checks
from ...ops.linear_cross_entropy import linear_cross_entropy
from ...ops.matmul import linear
from .._parts import weight_of
from .._patching import as_forward
from .._rules import FUSES_LOSS, Rule

_NOT_FOR_THE_BODY = ("labels", "logits_to_keep", "return_dict")


class UnreadLogits:
    """Stands in an output until it is read. It is no tensor, so that what walks an output's
    tensors, as DDP and mixed precision do, does not count as reading.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        dtype = _checks.product_dtype(hidden)
        # Copies, since the optimizer may step, or FSDP free the weight, before anyone reads.
        self._hidden = hidden.to(dtype)
        self._weight = weight.to(dtype, copy=True)
        self._bias = None if bias is None else bias.to(dtype, copy=True)
        self._has_gradients = torch.is_grad_enabled()
        self._logits: Tensor | None = None

    def read(self) -> Tensor:
        if self._logits is None:
            with (
                torch.set_grad_enabled(self._has_gradients),
                torch.autocast(self._hidden.device.type, enabled=False),
            ):
                self._logits = linear(self._hidden, self._weight, self._bias)
        return self._logits

    def __repr__(self) -> str:
        return "<logits, computed when read>" if self._logits is None else repr(self._logits)


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, UnreadLogits) else value


class _ReadsLogits:
    """By name, by key or by place. `items` and `values` give them unread."""

    _is_made = True

    def __post_init__(self) -> None:
        # The base class looks at every field.
        object.__setattr__(self, "_is_made", False)
        super().__post_init__()  # type: ignore[misc]
        object.__setattr__(self, "_is_made", True)

    @property
    def logits(self) -> Any:
        logits = self.__dict__.get("logits")
        return _read(logits) if self._is_made else logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _read(super().__getitem__(key))  # type: ignore[misc]
        found = tuple(self.values())[key]  # type: ignore[attr-defined]
        return tuple(map(_read, found)) if isinstance(key, slice) else _read(found)

    def get(self, key: str, default: Any = None) -> Any:
        return _read(super().get(key, default))  # type: ignore[misc]


class CausalLMOutputWithPast(_ReadsLogits, modeling_outputs.CausalLMOutputWithPast):
    pass


class CausalLMOutputWithCrossAttentions(
    _ReadsLogits, modeling_outputs.CausalLMOutputWithCrossAttentions
):
    pass


def _is_fused(model: Any, keywords: dict[str, Any]) -> bool:
    kept = keywords.get("logits_to_keep", 0)
    as_dict = keywords.get("return_dict")
    return (
        model.training
        and FUSES_LOSS in model.__dict__
        and keywords.get("labels") is not None
        and isinstance(kept, int)
        and kept == 0
        and bool(model.config.return_dict if as_dict is None else as_dict)
        and model.__dict__.get("_loss_function", ForCausalLMLoss) is ForCausalLMLoss
        and getattr(model, "loss_type", None) in (None, "ForCausalLM")
    )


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
            weight = weight_of(self.lm_head) if is_fused else None
            if weight is None:
                return plain(self, *args, **kwargs)
            inputs = {name: x for name, x in keywords.items() if name not in _NOT_FOR_THE_BODY}
            outputs = getattr(self, body)(**inputs, return_dict=True)
            factors = outputs.last_hidden_state.to(weight.device), weight, self.lm_head.bias
            rest = {name: x for name, x in outputs.items() if name != "last_hidden_state"}
            return output(loss=_loss(*factors, keywords), logits=UnreadLogits(*factors), **rest)

        # Trainer and generate choose their arguments by it.
        forward.__signature__ = signature  # type: ignore[attr-defined]
        return as_forward(forward)

    gives = "linear_cross_entropy, in training with labels"
    return Rule(types, specialise, gives, arguments, [body, "lm_head"], is_loss=True)

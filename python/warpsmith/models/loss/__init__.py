"""A language model's loss without its logits, for any family.

The model's own `forward` runs, but its head returns logits that are not computed yet. If
`cross_entropy` is the first to need their values, `linear_cross_entropy` runs in its place.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops._checks import product_dtype
from ...ops._lora import as_one_product, thin_dtype
from .. import _lora
from .._patching import as_forward, forward_with, has_global_hooks, has_known_forward, is_bare
from .._quantized_linear import QuantizedLinear
from .._rules import FUSES_LOSS, Rule
from .._slower import warn_slower
from .._tied_table import Tie, tying
from ._logits import Head, is_unread, reading_logits
from ._traced import TracedLogits, traced_output

_REMEDY = "Pass fused_loss=False to optimize, to be spared this warning."


def _head_for(hidden: Tensor, module: Any, tie: Tie) -> Head | None:
    if type(module) is nn.Linear:
        return Head(hidden, tie.for_head(module.weight), module.bias)
    layer = _lora.layer_of(module)
    if not _lora.takes(hidden, layer):
        return None
    if layer.adapters and thin_dtype(hidden, layer.adapters) is not product_dtype(hidden):
        cause = "the output head's adapter has another dtype than the head"
        if hidden.is_cuda:
            warn_slower("training makes the whole logits", cause, "Use autocast, or bfloat16.")
        return None
    hidden, weight = as_one_product(hidden, layer)
    return Head(hidden, weight, layer.bias, is_copy=weight is not layer.weight)


class _DeferringHead(nn.Module):
    def __init__(self, head: nn.Module, tie: Tie) -> None:
        super().__init__()
        vars(self).update(head=head, tie=tie, made=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)

    def forward(self, hidden: Tensor) -> Tensor:
        if (head := _head_for(hidden, self.head, self.tie)) is None:
            return self.head(hidden)  # type: ignore[no-any-return]
        self.made.append((head, logits := head.deferred()))
        return logits


def _name_of_head(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, x in model._modules.items() if x is head is not None), None)


def _obstacle(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if torch.compiler.is_compiling():
        is_known = type(head) is nn.Linear
        cause = "the output head is quantised, or has an adapter or a hook"
    else:
        is_lora = _lora.is_lora(head) and _lora.refusal(head) is None
        is_known = is_lora or type(head) in (nn.Linear, QuantizedLinear)
        cause = "the output head has a hook, or an adapter that is not fused"
    is_fused = is_known and is_bare(head) and has_known_forward(head) and not has_global_hooks()
    return None if head is None or is_fused else cause


def _refusal(model: Any) -> str | None:
    return None if _name_of_head(model) else "its output head is not one linear layer"


def _wants_loss(model: Any, keywords: dict[str, Any]) -> bool:
    as_dict = keywords.get("return_dict")
    return (
        model.training
        and FUSES_LOSS in vars(model)
        and keywords.get("labels") is not None
        and bool(model.config.return_dict if as_dict is None else as_dict)
    )


def _with_deferred_logits(model: Any, name: str, args: Any, kwargs: Any) -> Any:
    with tying(model._modules[name]) as tie:
        head = _DeferringHead(model._modules[name], tie)
        output = forward_with(model, {"_modules": {**model._modules, name: head}}, args, kwargs)
    for factors, _ in head.made:
        factors.keep()
    if any(logits.is_cuda and not is_unread(logits) for _, logits in head.made):
        cause = f"{type(model).__name__} needs them for more than a cross entropy"
        warn_slower("training makes the whole logits", cause, _REMEDY)
    return reading_logits(output)


def _with_traced_logits(model: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A compiler cannot follow the copy. It applies the change and its undoing together."""
    head = model._modules[name]
    # For such a model transformers logs that it takes this loss, and a compiler cannot log.
    is_untyped = model.loss_type is None and "_loss_function" not in vars(model)
    if is_untyped:
        model.loss_type = "ForCausalLM"
    model._modules[name] = lambda hidden: TracedLogits(Head(hidden, head.weight, head.bias))
    try:
        output = type(model).forward(model, *args, **kwargs)
    finally:
        model._modules[name] = head
        if is_untyped:
            model.loss_type = None
    return traced_output(output)


def _specialise(kind: type[nn.Module]) -> Callable[..., Any]:
    signature = inspect.signature(kind.forward)
    names = list(signature.parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        keywords = {**dict(zip(names, args, strict=False)), **kwargs}
        if _wants_loss(self, keywords):
            obstacle = _refusal(self) or _obstacle(self)
            if obstacle is None:
                run = (
                    _with_traced_logits if torch.compiler.is_compiling() else _with_deferred_logits
                )
                return run(self, str(_name_of_head(self)), args, kwargs)
            if keywords["labels"].is_cuda:
                warn_slower("training makes the whole logits", obstacle, _REMEDY)
        return type(self).forward(self, *args, **kwargs)

    # Trainer and generate choose their arguments by it.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    return as_forward(forward)


@functools.cache
def rule_for(kind: Any) -> Rule | None:
    is_language_model = hasattr(kind, "can_generate") and kind.can_generate()
    if not (is_language_model and "labels" in inspect.signature(kind.forward).parameters):
        return None
    gives = "linear_cross_entropy, in training with labels, unless it needs its logits for more"
    return Rule(_specialise(kind), lambda _: gives, _refusal, is_loss=True, obstacle=_obstacle)

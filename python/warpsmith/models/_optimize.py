"""`optimize` and `restore`."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _patching, patterns
from ._patching import Model
from ._quantized_linear import QuantizedLinear
from ._rules import FUSES_LOSS, Rule, release_refusal
from ._slower import warn_slower
from .generation import forget_session

# The files of families/, by the package whose modules they know.
_FAMILIES = {
    "torch": ["plain"],
    "transformers": ["llama", "gpt2", "bert"],
    "timm": ["vit", "convnext"],
}


@functools.cache
def _rules_for(package: str) -> dict[str, Rule]:
    files = (f"{__package__}.families.{name}" for name in _FAMILIES.get(package, ()))
    rules = (rule for file in files for rule in importlib.import_module(file).RULES)
    return {name: rule for rule in rules for name in rule.types}


def rule_for(module: nn.Module) -> Rule | None:
    kind: Any = type(module)
    # FSDP2 gives a module a subclass that adds methods of its own, and no `forward`.
    if [base.__name__ for base in kind.__bases__[:-1]] == ["FSDPModule"]:
        kind = kind.__bases__[-1]
    package = kind.__module__.partition(".")[0]
    if release_refusal(package):
        return None
    if rule := _rules_for(package).get(f"{kind.__module__}.{kind.__qualname__}"):
        return rule
    if not hasattr(kind, "base_model_prefix"):
        return patterns.rule_for(kind)
    loss = _with_transformers("loss")
    return loss and loss.rule_for(kind)


def _with_transformers(pattern: str) -> Any:
    """That module of `patterns`, unless transformers is not in use or of an unknown release."""
    if "transformers" not in sys.modules or release_refusal("transformers"):
        return None
    return importlib.import_module(f"{__package__}.patterns.{pattern}")


def attention_in(module: nn.Module) -> Any:
    """`patterns.attention`, if the module has no rule and calls transformers' interface."""
    attention = _with_transformers("attention") if "config" in vars(module) else None
    if attention is None or not attention.is_attention(module):
        return None
    return None if _patching.type_name(module) in _rules_for("transformers") else attention


def reason_to_leave(module: nn.Module, rule: Rule) -> str | None:
    if _patching.has_foreign_forward(module, on_class_too=not rule.is_recorded):
        return "something else has replaced its `forward`"
    return rule.reason_to_leave(module)


def forward_for(module: nn.Module) -> Callable[..., Any] | None:
    """From its type alone."""
    if (rule := rule_for(module)) is None:
        return None
    return rule.forward(type(module)) if rule.is_loss else rule.forward


def _install(module: nn.Module) -> None:
    rule, forward = rule_for(module), forward_for(module)
    if rule and forward and reason_to_leave(module, rule) is None:
        _patching.install(module, forward)


def _keeping_ours(name: str) -> str:
    """transformers resets the `forward` of each norm in these methods. `train` calls the first."""

    def method(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(type(model), name)(model, *args, **kwargs)
        finally:
            for module in model.modules():
                if _patching.was_installed(module) and not _patching.is_installed(module):
                    _install(module)

    _patching.METHODS[name] = method
    return name


_RESETTING = [_keeping_ours(name) for name in ("set_use_kernels", "reset_kernels")]


def _warn_of_losses(model: nn.Module) -> None:
    for module in model.modules():
        rule = rule_for(module)
        if rule is None or not rule.remedy or _patching.is_installed(module):
            continue
        if (cause := rule.refusal(module)) and any(x.is_cuda for x in module.parameters()):
            warn_slower(f"{type(module).__name__} is not optimised", cause, rule.remedy)


def optimize(model: Model, *, fused_loss: bool = True) -> Model:
    """Puts our fused ops into this one model, in place, and returns it. Nothing is compiled.

    Parameters and state dict keys stay as they are. `explain(model)` says what was replaced, and
    `restore` undoes it. With `fused_loss`, a causal language model in training mode that is given
    labels computes its `.logits` only if they are read.
    """
    _patching.check_model("optimize", model)
    for module in model.modules():
        for name in _RESETTING:
            if hasattr(type(module), name):
                _patching.bind(module, name)
        if attention := attention_in(module):
            attention.install(module)
            continue
        rule = rule_for(module)
        if rule is None:
            continue
        if rule.is_loss and not fused_loss:
            _restore_one(module)
            continue
        _install(module)
        if rule.is_loss and _patching.is_installed(module):
            module.__dict__[FUSES_LOSS] = True
    if not any(
        _patching.is_installed(m) or isinstance(m, QuantizedLinear) for m in model.modules()
    ):
        warnings.warn(
            f"warpsmith.optimize replaced nothing in this {type(model).__name__};"
            " warpsmith.explain(model) says why",
            stacklevel=2,
        )
    _warn_of_losses(model)
    return model


def _restore_one(module: nn.Module) -> None:
    _patching.uninstall(module)
    # Trainers wrap a model's `forward`, which then cannot be taken out, but can be switched off.
    module.__dict__.pop(FUSES_LOSS, None)


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees the graphs and the cache that `generate` kept."""
    _patching.check_model("restore", model)
    for module in model.modules():
        _restore_one(module)
        if attention := attention_in(module):
            attention.uninstall(module)
        forget_session(module)
        for name in _RESETTING:
            module.__dict__.pop(name, None)
    return model

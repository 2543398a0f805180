"""`optimize` and `restore`."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _fp8, _layers, _patching, _tied_table, _trl
from ._bound import USES_GRAPHS, unsharded
from ._experts import is_experts
from ._graphs import forget_graphs, release_kept, replayed
from ._linear_attention import is_linear_attention
from ._patching import Model, as_forward
from ._programs import is_recordable, linear_attention_forward, recorded_forward, typical_program
from ._quantized_linear import QuantizedLinear
from ._rules import FUSES_LOSS, Rule, release_refusal, with_transformers
from ._slower import warn_slower

_RECORDED = Rule(
    recorded_forward,
    lambda module: ", ".join(typical_program(module).gives),
    lambda module: typical_program(module).reason or None,
    is_recorded=True,
)


def _with_delta_rule(module: nn.Module) -> str:
    return ", ".join(typical_program(module).gives or ["causal_conv1d", "gated_delta_rule"])


def rule_for(module: nn.Module) -> Rule | None:
    kind = unsharded(type(module))
    if release_refusal(kind.__module__.partition(".")[0]) or is_experts(module):
        return None
    if hasattr(kind, "base_model_prefix"):
        loss, packing = with_transformers("loss"), with_transformers("packing")
        return loss and (loss.rule_for(kind) or packing.rule_for(kind))
    if is_linear_attention(module):
        return Rule(linear_attention_forward(kind), _with_delta_rule, is_recorded=True)
    if issubclass(kind, nn.Embedding):
        return _tied_table.RULE
    return _layers.RULES.get(kind) or (_RECORDED if is_recordable(kind) else None)


def interface_of(module: nn.Module) -> Any:
    """Our module for the interface of transformers that it calls: attention's or the experts'."""
    if is_experts(module):
        return with_transformers("experts_interface")
    interfaces = with_transformers("interfaces") if "config" in vars(module) else None
    return interfaces if interfaces and interfaces.is_attention(module) else None


def reason_to_leave(module: nn.Module, rule: Rule) -> str | None:
    if _patching.has_foreign_forward(module, on_class_too=not rule.is_recorded):
        return "something else has replaced its `forward`"
    return rule.refusal(module)


@functools.cache
def _with_graphs(kind: Any, inner: Callable[..., Any] | None) -> Callable[..., Any]:
    def plain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (inner or type(model).forward)(model, *args, **kwargs)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if USES_GRAPHS in vars(self):
            return replayed(plain, self, args, kwargs)
        return plain(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    return as_forward(forward)


def forward_for(module: nn.Module, *, with_graphs: bool) -> Callable[..., Any] | None:
    """From its type alone."""
    forward = rule.forward if (rule := rule_for(module)) else None
    kind: Any = type(module)
    return _with_graphs(kind, forward) if with_graphs else forward


def _install(module: nn.Module) -> None:
    with_graphs, rule = USES_GRAPHS in vars(module), rule_for(module)
    if with_graphs and _patching.has_foreign_forward(module, on_class_too=False):
        cause = "something else has replaced its `forward`"
        warn_slower("the model runs without CUDA graphs", cause, "Call optimize before that.")
    elif with_graphs or (rule and reason_to_leave(module, rule) is None):
        _patching.install(module, forward_for(module, with_graphs=with_graphs))  # type: ignore[arg-type]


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


@_patching.as_method
def add_model_tags(model: Any, *args: Any, **kwargs: Any) -> Any:
    _trl.adjust_trainer(sys._getframe(2), model, optimize)  # the frame between is BoundMethod's
    return type(model).add_model_tags(model, *args, **kwargs)


def _mark(module: nn.Module, attribute: str, is_on: bool) -> None:
    """A `forward` that a trainer has wrapped cannot be taken out, but can be switched off."""
    if is_on:
        vars(module)[attribute] = True
    else:
        vars(module).pop(attribute, None)


def _set_generate(module: nn.Module, is_ours: bool) -> None:
    is_decoder = getattr(type(module), "base_model_prefix", None) is not None and (
        module.can_generate() and not module.config.is_encoder_decoder  # type: ignore[operator, union-attr]
    )
    _patching.unbind(module, "generate")
    if is_ours and is_decoder and "generate" not in vars(module):
        _patching.bind(module, "generate")


def optimize(
    model: Model,
    *,
    fused_loss: bool = True,
    cuda_graphs: bool = False,
    fp8: bool = False,
    generate: bool = True,
) -> Model:
    """Puts our fused ops into this one model, in place, and returns it. Nothing is compiled.

    Parameters and state dict keys stay as they are. `explain(model)` says what was replaced, and
    `restore` undoes it.

    Args:
        fused_loss: A language model in training mode that is given labels computes its `.logits`
            only if they are read.
        cuda_graphs: In evaluation mode and without gradients, a call is replayed as a CUDA graph
            from the second time that its shapes come.
        fp8: In training mode, the large linear layers compute their three products in fp8, on Ada
            and later GPUs. Weights and gradients keep their dtype.
        generate: `model.generate` uses our decoding loop where it can, as `warpsmith.generate`.
    """
    _patching.check_model("optimize", model)
    with_transformers("interfaces")  # which a recording needs to follow transformers' attention
    modules = list(model.modules())
    for module in modules:
        if interface := interface_of(module):
            interface.install(module)
    _mark(model, USES_GRAPHS, cuda_graphs)
    forget_graphs(model)
    fp8_layers = _fp8.choose_layers(model) if fp8 else set()
    if fp8 and not fp8_layers:
        warnings.warn(
            "warpsmith.optimize: no linear layer is plain and large enough for fp8", stacklevel=2
        )
    tied: set[nn.Module] = set()
    for module in modules:
        _mark(module, _fp8.USES_FP8, module in fp8_layers)
        _mark(module, _tied_table.IS_TIED, module in tied)
        for name in (*_RESETTING, _trl.TAGGING):
            if hasattr(type(module), name):
                _patching.bind(module, name)
        _set_generate(module, generate and not release_refusal("transformers"))
        rule = rule_for(module)
        is_loss = rule is not None and rule.is_loss
        if is_loss and not fused_loss:
            _patching.uninstall(module)
        if not is_loss or fused_loss or USES_GRAPHS in vars(module):
            _install(module)
        _mark(module, FUSES_LOSS, is_loss and fused_loss and _patching.is_installed(module))
        if FUSES_LOSS in vars(module):  # a model comes before its parts
            tied |= _tied_table.tied_embeddings(module)
    if not any(_patching.is_installed(m) or isinstance(m, QuantizedLinear) for m in modules):
        warnings.warn(
            f"warpsmith.optimize replaced nothing in this {type(model).__name__};"
            " warpsmith.explain(model) says why",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees the CUDA graphs and the KV cache that were kept for it."""
    _patching.check_model("restore", model)
    for module in model.modules():
        _patching.uninstall(module)
        for attribute in (FUSES_LOSS, USES_GRAPHS, _fp8.USES_FP8, _tied_table.IS_TIED):
            _mark(module, attribute, False)
        if interface := interface_of(module):
            interface.uninstall(module)
        for name in (*_RESETTING, _trl.TAGGING, "generate"):
            _patching.unbind(module, name)
    release_kept(model)
    return model

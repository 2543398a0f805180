"""The places in a model where a weight can be quantised: linear layers, and stacks of experts."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..ops.quantized import QuantizedWeight
from ._experts import STACKS, is_experts, stack_in
from ._patching import type_name
from ._quantized_linear import QuantizedLinear, TransposedLinear
from ._quantized_module import QuantizedStack
from ._rules import with_transformers

_TRANSPOSED = "transformers.pytorch_utils.Conv1D"
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)


def matrix_of(module: nn.Module) -> Tensor | None:
    """`[out_features, in_features]`, if the module is a kind that can be quantised."""
    weight = module._parameters.get("weight")
    if weight is not None and type_name(module) == _TRANSPOSED:
        return weight.t()
    return weight if type(module) in (nn.Linear, TransposedLinear) else None


def experts_holding(model: nn.Module, name: str) -> Any:
    """If the name is that of a stack, plain or quantised."""
    parent, _, child = name.rpartition(".")
    return module if child in STACKS and is_experts(module := model.get_submodule(parent)) else None


def weight_at(model: nn.Module, name: str) -> Any:
    """The tensor or `QuantizedWeight` at one of `layer_names`, if it is of a kind that we take."""
    if experts := experts_holding(model, name):
        interface = with_transformers("experts_interface")
        is_known = interface and not interface.refusal(experts)
        return stack_in(experts, name.rpartition(".")[2]) if is_known else None
    module = model.get_submodule(name)
    return module.quantized if isinstance(module, QuantizedLinear) else matrix_of(module)


def owner_of(model: nn.Module, name: str) -> nn.Module:
    """The module that computes with that weight."""
    return experts_holding(model, name) or model.get_submodule(name)


def _replace_stack(experts: Any, name: str, weight: QuantizedWeight) -> None:
    experts._parameters.pop(name, None)
    experts._modules[name] = QuantizedStack(weight).train(experts.training)
    with_transformers("experts_interface").install(experts)


def replace_layer(model: nn.Module, names: Iterable[str], weight: QuantizedWeight) -> None:
    """The layer that has all these names. Its hooks, and their handles, go on working."""
    names = list(names)
    if experts := experts_holding(model, names[0]):
        _replace_stack(experts, names[0].rpartition(".")[2], weight)
        return
    old = model.get_submodule(names[0])
    new = QuantizedLinear(weight, old._parameters.get("bias")).train(old.training)
    new.__dict__.update({name: old.__dict__[name] for name in _HOOKS})
    new.was_transposed = type_name(old) == _TRANSPOSED or getattr(old, "was_transposed", False)
    for name in names:
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent)._modules[child] = new


def layer_names(model: nn.Module) -> list[list[str]]:
    """Of each module, and of each stack of experts' weights. One that is used twice has two."""
    names: dict[object, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, QuantizedStack):
            names.setdefault(id(module), []).append(name)
        for stack in STACKS if is_experts(module) and module.has_gate else ():
            names.setdefault((id(module), stack), []).append(f"{name}.{stack}".removeprefix("."))
    return list(names.values())

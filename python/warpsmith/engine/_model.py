"""Whether a model is as transformers made it, so that CUDA graphs of it miss nothing."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._native import loader
from ..models._fingerprint import functions_of
from ..models._patching import has_global_hooks, has_hooks, is_original, means_its_class
from ._own_loop import has_another_generate
from ._unsupported import Unsupported

_MERGE = "Merge the adapter first, with merge_and_unload()."
_UNDO = "Undo that patch, or save the model and load it anew."
_REPLACED = "something has replaced the `forward` of {}"


def language_model_of(model: Any) -> Any:
    """Inside the wrappers of `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    if type(model).__module__.startswith("peft."):
        config = getattr(model, "active_peft_config", None)
        if config is None or config.peft_type != "LORA" or model._forward_hooks:
            raise Unsupported("the adapter is not LoRA", _MERGE)
        wrapper, model = model, model.get_base_model()
        if "generation_config" in wrapper.__dict__:  # as PEFT's own `generate` does
            model.generation_config = wrapper.generation_config
    if not hasattr(model, "base_model_prefix") or model.config.is_encoder_decoder:
        raise Unsupported(f"{type(model).__name__} is not a decoder of transformers")
    is_usual = type(model).generate.__module__ == "transformers.generation.utils"
    if has_another_generate(model) or not (is_usual and is_original(type(model).generate)):
        raise Unsupported("the model has a `generate` of its own")
    return model


def kernel_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the model is on {device}, not a CUDA GPU"
    binding = loader.load()
    error = loader.error if binding is None else binding.device_error(device.index)
    return str(error) if error else None


def _has_other_variant(state: dict[str, Any]) -> bool:
    """DoRA's layers, like LoRA's, take each token by itself."""
    variants = (state.get("lora_variant") or {}).values()
    return any(not type(variant).__name__.startswith("Dora") for variant in variants)


def _fault_of(module: Any, device: torch.device) -> tuple[str, str] | None:
    """A reason, with {} for the module's name, and its remedy."""
    state = vars(module)
    if (state["_forward_hooks"] or state["_forward_pre_hooks"]) and has_hooks(module):
        return "{} has a hook, which a graph would not run", "Remove it first."
    if "forward" in state and not means_its_class(module):
        return _REPLACED, _UNDO
    if _has_other_variant(state) or (state.get("merged_adapters") and module.disable_adapters):
        return "{} has a variant of LoRA other than DoRA, or is both merged and disabled", _MERGE
    for tensor in state["_parameters"].values():
        if tensor is not None and (type(tensor) is not nn.Parameter or tensor.device != device):
            return "a weight of {} is sharded, or on another device", "Use one GPU."
    return None


def _refusal(model: nn.Module, module: nn.Module, reason: str, remedy: str) -> Unsupported:
    name = next(name for name, other in model.named_modules() if other is module)
    return Unsupported(reason.format(f"`{name}`" if name else "the model"), remedy)


def check_outside(model: Any, device: torch.device) -> None:
    """All that is not in the modules within the model."""
    if has_global_hooks():
        raise Unsupported("there is a global hook, which a graph would not run", "Remove it.")
    if fault := _fault_of(model, device):
        raise _refusal(model, model, *fault)
    chosen = model.config.get_text_config()._attn_implementation
    if chosen != "eager" and not is_original(ALL_ATTENTION_FUNCTIONS.get(chosen)):
        raise Unsupported(f"its attention, {chosen!r}, is not transformers' own", _UNDO)


def checked_modules(model: Any, device: torch.device) -> list[nn.Module]:
    """The model is the first."""
    modules, met = [model], {id(model), id(None)}
    for module in modules:
        if fault := _fault_of(module, device):
            raise _refusal(model, module, *fault)
        for child in module._modules.values():
            if id(child) not in met:
                met.add(id(child))
                modules.append(child)
    kinds = dict(zip(map(type, modules), modules, strict=True))
    for module in kinds.values():
        if not is_original(type(module).forward):
            raise _refusal(model, module, _REPLACED, _UNDO)
    for name, function in functions_of(kinds):
        if not is_original(function):
            raise Unsupported(f"something has patched `{name}`", _UNDO)
    return modules

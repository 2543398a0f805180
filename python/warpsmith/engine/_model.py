"""Whether a model is as transformers made it, so that CUDA graphs of it miss nothing."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import _backend
from .._native import loader
from ..models._fingerprint import functions_of
from ..models._patching import has_global_hooks, has_hooks, is_original, means_its_class
from ._own_loop import has_another_generate
from ._unsupported import Unsupported

_MERGE = "Merge the adapter first, with merge_and_unload()."
_UNDO = "Undo that patch, or save the model and load it anew."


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


def check_device(device: torch.device, dtype: torch.dtype) -> None:
    is_reference = _backend.current() == "reference"
    if device.type != "cuda" and not (is_reference and device.type == "cpu"):
        raise Unsupported(f"the model is on {device}, not a CUDA GPU")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Unsupported(f"the model is {dtype}")
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        raise Unsupported("autocast is on, with another dtype than the model's", "Turn it off.")
    if not is_reference:
        binding = loader.load()
        if error := loader.error if binding is None else binding.device_error(device.index):
            raise Unsupported(str(error))


def _check_module(name: str, module: Any, device: torch.device) -> None:
    where = f"`{name}`" if name else "the model"
    if has_hooks(module):
        raise Unsupported(f"{where} has a hook, which a graph would not run", "Remove it first.")
    if not means_its_class(module):
        raise Unsupported(f"something has replaced the `forward` of {where}", _UNDO)
    state = vars(module)
    if state.get("lora_variant") or (state.get("merged_adapters") and module.disable_adapters):
        raise Unsupported(f"{where} has a variant of LoRA, or is both merged and disabled", _MERGE)
    for own, tensor in module._parameters.items():
        if tensor is not None and (tensor.device != device or type(tensor) is not nn.Parameter):
            raise Unsupported(f"`{name}.{own}` is sharded, or on another device", "Use one GPU.")


def checked_modules(model: Any, device: torch.device) -> list[nn.Module]:
    if has_global_hooks():
        raise Unsupported("there is a global hook, which a graph would not run", "Remove it.")
    modules = []
    for name, module in model.named_modules():
        _check_module(name, module, device)
        modules.append(module)
    for name, function in functions_of(dict.fromkeys(map(type, modules))):
        if not is_original(function):
            raise Unsupported(f"something has patched `{name}`", _UNDO)
    chosen = model.config.get_text_config()._attn_implementation
    if chosen != "eager" and not is_original(ALL_ATTENTION_FUNCTIONS.get(chosen)):
        raise Unsupported(f"its attention, {chosen!r}, is not transformers' own", _UNDO)
    return modules

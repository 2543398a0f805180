"""A model's layers and state dict as files hold them: whole, and free of wrappers' names."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ..quantization.format import description_of
from ._quantized_module import QuantizedModule

# Of torch.compile, checkpoint_wrapper and FSDP.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)"
)


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


def unwrapped(model: nn.Module) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return unwrapped(model.module) if is_parallel else model  # type: ignore[arg-type]


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def formats_of(model: nn.Module) -> dict[str, dict[str, int]]:
    return {
        plain_name(name): description_of(layer.quantized)
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedModule)
    }


@torch.no_grad()
def whole_state(model: nn.Module) -> dict[str, Any]:
    """Tied names share a tensor. If the model is sharded, every process must call this."""
    gathered: dict[int, Tensor] = {}
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if is_sharded(value):
            if id(value) not in gathered:
                gathered[id(value)] = value.full_tensor().cpu()
            value = gathered[id(value)]
        state[plain_name(name)] = value.detach() if isinstance(value, Tensor) else value
    return state

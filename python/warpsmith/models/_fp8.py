"""`optimize(model, fp8=True)`: which layers train with fp8 products, and when they can."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend
from .._native import loader
from ..ops import _checks
from ..ops._op import constant_when_compiled, is_exporting_onnx, is_plain
from ..ops._rounding import FP8_BLOCK
from ._bound import unsharded
from ._quantize import heads_of, is_within
from ._slower import warn_slower

# An attribute of such a layer.
USES_FP8 = "_warpsmith_uses_fp8"
# A router's choice turns on small differences.
_ROUTERS = ("gate", "router")

_has_products: dict[int, bool] = {}


def choose_layers(model: nn.Module) -> set[nn.Module]:
    """Heads are left, as `quantize_model` leaves them, and so is a layer smaller than a block."""
    heads = heads_of(model)
    return {
        layer
        for name, layer in model.named_modules()
        if unsharded(type(layer)) is nn.Linear
        and layer not in heads
        and not any(is_within(name, part) for part in _ROUTERS)
        and all(size >= FP8_BLOCK and size % 8 == 0 for size in layer.weight.shape)  # type: ignore[union-attr]
    }


def trains_in_fp8(layer: nn.Module) -> bool:
    return layer.training and USES_FP8 in layer.__dict__


@constant_when_compiled
def has_products(device: torch.device) -> bool:
    """Whether our fp8 kernels can run there."""
    if device.type != "cuda" or _backend.current() == "reference" or is_exporting_onnx():
        return False
    if device.index not in _has_products:
        binding: Any = loader.load()
        is_usable = binding is not None and not binding.device_error(device.index)
        _has_products[device.index] = (
            is_usable and binding.device_facts(device.index)["has_fp8_mma"]
        )
    return _has_products[device.index]


def _refuse(cause: str, remedy: str) -> bool:
    return not warn_slower("the model trains without fp8", cause, remedy)


def can_multiply(input: Tensor, *weights: Tensor) -> bool:
    """Whether this call of such layers can be in fp8. Any other gets the ordinary product."""
    if (
        not (is_plain(input) and input.is_cuda and input.numel())
        or _backend.current() == "reference"
    ):
        return False
    if not has_products(input.device):
        return _refuse(
            "that needs an Ada GPU or later, and kernels built for it", "Leave `fp8` out."
        )
    if _checks.product_dtype(input).itemsize != 2:
        return _refuse("its products are not in 16 bits", "Use bfloat16 weights, or autocast.")
    if _checks.is_transformed() or not all(map(is_plain, weights)):
        return _refuse("its weights are a tensor subclass, or under torch.func", "Leave `fp8` out.")
    # The ordinary product says what is wrong with a call that does not fit.
    is_alike = _checks.is_autocast(input) or all(x.dtype == input.dtype for x in weights)
    return is_alike and input.shape[-1:] == weights[0].shape[-1:]

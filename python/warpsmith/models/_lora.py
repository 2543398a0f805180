"""PEFT's LoRA layers, read as the weights and adapters that `lora_linears` takes."""

from typing import Any

from torch import Tensor, nn

from ..ops import _checks
from ..ops._lora import Adapter, Layer
from ..ops._op import is_plain
from ._fp8 import trains_in_fp8
from ._patching import is_bare, is_original, type_name
from ._quantizable import matrix_of
from ._quantized_linear import QuantizedLinear

_LORA = "peft.tuners.lora.layer.Linear"


def is_lora(module: nn.Module) -> bool:
    return type_name(module) == _LORA


def _is_as_made(module: nn.Module) -> bool:
    return is_bare(module) and is_original(type(module).forward)


def _members(module: Any) -> list[tuple[str, Any, Any, Any]]:
    """The name, A, B and dropout of each adapter that takes part."""
    if module.disable_adapters or module.merged:
        return []
    children = module._modules
    each_a, each_b = children["lora_A"]._modules, children["lora_B"]._modules
    drops = children["lora_dropout"]._modules
    return [(x, each_a[x], each_b[x], drops[x]) for x in module.active_adapters if x in each_a]


def _is_plain_linear(module: nn.Module) -> bool:
    return _is_as_made(module) and is_plain(matrix_of(module))


def refusal(module: Any) -> str | None:
    """Why a LoRA layer has to run its own `forward`, or None. Parents ask at every call."""
    base = module._modules["base_layer"]
    is_quantized = type(base) is QuantizedLinear and _is_as_made(base)
    if not (_is_as_made(module) and (is_quantized or _is_plain_linear(base))):
        return "it or the layer within it is hooked, patched, sharded or of an unknown kind"
    if trains_in_fp8(base):
        return "the layer within it trains in fp8"
    if module.disable_adapters and module.merged:
        return "it is both merged and disabled"
    for name, a, b, dropout in _members(module):
        if name in module.lora_variant:
            return "its adapter is a variant of LoRA, such as DoRA"
        if not all(_is_plain_linear(x) and x._parameters["bias"] is None for x in (a, b)):
            return "its adapter has a bias, or is hooked, patched or sharded"
        is_known = type(dropout) is nn.Identity or (
            type(dropout) is nn.Dropout and not dropout.inplace
        )
        if not (is_known and _is_as_made(dropout) and type(module.scaling[name]) in (int, float)):
            return "its adapter has a dropout or a scale of an unknown kind"
    return None


def is_adapting(module: Any) -> bool | None:
    """Whether any adapter takes part, or None if the layer cannot be fused."""
    return None if refusal(module) else bool(_members(module))


def layer_of(module: Any) -> Layer:
    """Of a linear layer, plain or quantised, or of a LoRA layer that has no `refusal`."""
    adapters = []
    if (base := module._modules.get("base_layer")) is not None:
        for name, a, b, drop in _members(module):
            dropout = drop.p if drop.training and type(drop) is nn.Dropout else 0
            factors = a._parameters["weight"], b._parameters["weight"]
            adapters.append(Adapter(*factors, module.scaling[name], dropout))
        module = base
    weight: Any = module.quantized if type(module) is QuantizedLinear else matrix_of(module)
    return Layer(weight, module.bias, adapters)


def takes(input: Any, layer: Layer, width: int | None = None) -> bool:
    """Whether this call can be fused. The layer's own `forward` says what is wrong with another.

    With `width`, the layer's input is like `input` but has that many columns.
    """
    if _checks.is_transformed():
        return False
    if not (is_plain(input) and input.dim() > 1 and input.is_floating_point()):
        return False
    weight = layer.weight
    is_alike = (
        not isinstance(weight, Tensor)
        or weight.dtype is input.dtype
        or (_checks.product_dtype(weight) is _checks.product_dtype(input))
    )
    fits = (width or input.shape[-1]) == weight.shape[-1] and input.device == weight.device
    return is_alike and fits and not input.is_meta


def adapted(input: Tensor, module: nn.Module) -> Tensor:
    """What a recording has for a call of a LoRA layer that can be fused."""
    return module(input)  # type: ignore[no-any-return]

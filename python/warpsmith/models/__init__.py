"""Whole models. transformers, timm and safetensors are imported only for models that need them."""

from types import MethodType

from torch import nn

from ._bound import BoundMethod
from ._load_model import load_model
from ._loading import load_quantized
from ._optimize import forward_for, optimize, restore
from ._patching import METHODS
from ._pretrained import register_with_transformers
from ._quantize import quantize_model
from ._quantized_linear import QuantizedLinear
from ._report import ModelReport, explain_model
from ._storage import save_quantized

__all__ = [
    "ModelReport",
    "QuantizedLinear",
    "explain_model",
    "load_model",
    "load_quantized",
    "optimize",
    "quantize_model",
    "restore",
    "save_quantized",
]

register_with_transformers()


def _unpickle_method(module: nn.Module, name: str, with_graphs: bool) -> BoundMethod | MethodType:
    """Users' pickles name this function, so it must stay here. `module` is still empty."""
    function = (
        forward_for(module, with_graphs=with_graphs) if name == "forward" else METHODS.get(name)
    )
    if function is None or not hasattr(type(module), name):
        return MethodType(getattr(type(module), name, nn.Module.forward), module)
    return BoundMethod(function, module, name)

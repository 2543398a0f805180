"""Whole models. transformers, timm and safetensors are imported only for models that need them."""

from ._optimize import ModelReport, explain_model, optimize, restore
from ._quantize import QuantizedLinear, quantize_model
from ._storage import load_quantized, save_quantized
from .generation import generate

__all__ = [
    "ModelReport",
    "QuantizedLinear",
    "explain_model",
    "generate",
    "load_quantized",
    "optimize",
    "quantize_model",
    "restore",
    "save_quantized",
]

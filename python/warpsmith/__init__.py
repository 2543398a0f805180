"""Hand-written CUDA kernels for PyTorch.

Importing this compiles nothing and leaves CUDA uninitialised.
"""

import importlib
from types import ModuleType

from . import image, nn, optim
from ._backend import backend
from ._native.status import status
from ._observe import record
from .engine import Engine, generate
from .errors import FallbackWarning, UnsupportedError
from .introspection import explain, variants
from .memory import host_empty
from .models import load_model, load_quantized, optimize, quantize_model, restore, save_quantized
from .ops.attention import scaled_dot_product_attention, varlen_attention
from .ops.causal_conv import causal_conv1d, causal_conv1d_step
from .ops.convolution import conv2d
from .ops.cross_entropy import cross_entropy
from .ops.elementwise import add, gelu, gelu_mul, silu, silu_mul
from .ops.gated_delta import gated_delta_rule, gated_delta_step
from .ops.gated_norm import gated_rms_norm
from .ops.grouped_linear import grouped_linear
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.linear_log_probs import linear_log_probs
from .ops.matmul import gated_linear, linear, matmul
from .ops.moe import moe
from .ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .ops.paged_attention import append_kv, paged_attention
from .ops.quantized import QuantizedWeight, quantize
from .ops.quantized_linear import quantized_linear
from .ops.reduction import amax, argmax, mean, sum
from .ops.rope import rope
from .ops.route import route
from .ops.softmax import log_softmax, softmax
from .ops.transpose import transpose
from .pipeline import Pipeline

__version__ = "0.1.0"

__all__ = [
    "Engine",
    "FallbackWarning",
    "Pipeline",
    "QuantizedWeight",
    "UnsupportedError",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "amax",
    "append_kv",
    "argmax",
    "backend",
    "causal_conv1d",
    "causal_conv1d_step",
    "conv2d",
    "cross_entropy",
    "explain",
    "gated_delta_rule",
    "gated_delta_step",
    "gated_linear",
    "gated_rms_norm",
    "gelu",
    "gelu_mul",
    "generate",
    "grouped_linear",
    "host_empty",
    "image",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "load_model",
    "load_quantized",
    "log_softmax",
    "matmul",
    "mean",
    "moe",
    "nn",
    "optim",
    "optimize",
    "paged_attention",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "record",
    "restore",
    "rms_norm",
    "rope",
    "route",
    "save_quantized",
    "scaled_dot_product_attention",
    "silu",
    "silu_mul",
    "softmax",
    "status",
    "sum",
    "transpose",
    "variants",
    "varlen_attention",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("bench", "jit", "testing"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

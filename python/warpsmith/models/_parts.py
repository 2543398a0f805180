"""The pieces that families are made of. Each fuses the modules that it is given if they are what
they seem, and otherwise calls them, so that adapters and hooks still run.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend
from ..nn import LayerNorm
from ..ops.elementwise import gelu_mul, silu_mul
from ..ops.matmul import gated_linear, linear
from ..ops.norm import add_layer_norm
from ._patching import is_bare, is_fusable

# Types join these as their libraries' families are loaded.
TRANSPOSED_LINEARS: set[type] = set()
ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def weight_of(module: nn.Module) -> Tensor | None:
    """`[out_features, in_features]`, if the module is nothing but a product with it."""
    kind = type(module)
    if (kind is not nn.Linear and kind not in TRANSPOSED_LINEARS) or not is_bare(module):
        return None
    weight: Any = module.weight
    return weight if kind is nn.Linear else weight.t()


def activation_of(module: object) -> str | None:
    """Its name for `linear`, if it has one."""
    if type(module) is nn.GELU:
        name: str | None = "gelu" if module.approximate == "none" else "gelu_tanh"
    else:
        name = ACTIVATIONS.get(type(module))
    return name if name is not None and isinstance(module, nn.Module) and is_bare(module) else None


def is_idle(module: nn.Module) -> bool:
    """Whether it would return its input."""
    if type(module) is nn.Dropout:
        return (module.p == 0 or not module.training) and is_bare(module)
    return type(module) is nn.Identity and is_bare(module)


def can_add(residual: Tensor, input: Tensor) -> bool:
    """In one kernel. A model that is split over devices or dtypes does not always allow it."""
    return residual.dtype == input.dtype and residual.device == input.device


def project(module: nn.Module, input: Tensor, residual: Tensor | None = None) -> Tensor:
    """`module(input) + residual`"""
    weight = weight_of(module)
    if weight is not None and (residual is None or can_add(residual, input)):
        return linear(input, weight, module.bias, residual=residual)  # type: ignore[arg-type]
    return module(input) if residual is None else residual + module(input)


def project_and_drop(
    module: nn.Module, dropout: nn.Module, input: Tensor, residual: Tensor | None = None
) -> Tensor:
    """`dropout(module(input)) + residual`"""
    if is_idle(dropout):
        return project(module, input, residual)
    output = dropout(project(module, input))
    return output if residual is None else residual + output


def activate(module: nn.Module, activation: nn.Module, input: Tensor) -> Tensor:
    """`activation(module(input))`"""
    weight, name = weight_of(module), activation_of(activation)
    if weight is None or name is None:
        return activation(project(module, input))
    return linear(input, weight, module.bias, activation=name)  # type: ignore[arg-type]


def gate(first: nn.Module, second: nn.Module, activation: nn.Module, input: Tensor) -> Tensor:
    """`activation(first(input)) * second(input)`"""
    gates, ups, name = weight_of(first), weight_of(second), activation_of(activation)
    if name is None or name == "relu":
        return activation(project(first, input)) * project(second, input)
    if (
        gates is not None
        and ups is not None
        and gates.shape == ups.shape
        and first.bias is None
        and second.bias is None
    ):
        return gated_linear(input, gates, ups, activation=name)
    return gate_halves(project(first, input), project(second, input), activation)


def gate_halves(gates: Tensor, ups: Tensor, activation: nn.Module) -> Tensor:
    """`activation(gates) * ups`"""
    name = activation_of(activation)
    if name is None or name == "relu":
        return activation(gates) * ups
    if name == "silu":
        return silu_mul(gates, ups)
    return gelu_mul(gates, ups, "none" if name == "gelu" else "tanh")


def add_and_normalise(norm: nn.Module, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(input + residual)` and that sum, for a layer norm."""
    is_plain = is_bare(norm) if type(norm) is nn.LayerNorm else is_fusable(norm, LayerNorm.forward)
    if is_plain and isinstance(norm, nn.LayerNorm) and can_add(residual, input):
        return add_layer_norm(
            input, residual, norm.normalized_shape, norm.weight, norm.bias, norm.eps
        )
    total = input + residual
    return norm(total), total


@functools.cache
def is_hopper(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def leaves_attention(query: Tensor, dropout: float) -> bool:
    """Whether to call PyTorch's attention at once. `auto` would end there too, by a way that takes
    longer than a small model's layer.
    """
    if torch.compiler.is_compiling() or not query.is_cuda:
        return False
    is_narrow = query.dtype is not torch.float32 or torch.is_autocast_enabled()
    is_ours = dropout == 0 and is_narrow and is_hopper(query.get_device())
    return not is_ours and _backend.current() == "auto"

"""transformers' modules of experts, as far as they can be told without importing it."""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn

from ._quantized_module import QuantizedStack

STACKS = ("gate_up_proj", "down_proj")


@functools.lru_cache(256)
def _calls_the_interface(forward: Any) -> bool:
    registry = getattr(
        sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None
    )
    cells = (forward.__closure__ or ()) if inspect.isfunction(forward) else ()
    return registry is not None and any(cell.cell_contents is registry for cell in cells)


def is_experts(module: nn.Module) -> bool:
    """Whether its `forward` asks transformers' experts interface for the function to run."""
    return "has_gate" in vars(module) and _calls_the_interface(type(module).forward)


def stack_in(module: Any, name: str) -> Any:
    """As `moe` takes it."""
    stack = getattr(module, name)
    if isinstance(stack, QuantizedStack):
        return stack.quantized
    return stack.mT if module.is_transposed and isinstance(stack, Tensor) else stack


def is_quantized(module: nn.Module) -> bool:
    return any(name in module._modules for name in STACKS)

"""Modules that hold a quantised weight as integer buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops._rounding import FP8, upgraded_codes
from ..ops.quantized import QuantizedWeight
from ..quantization.format import stored_parts


class QuantizedModule(nn.Module):
    codes: Tensor
    groups: Tensor
    weight_like: Tensor
    is_fp8 = False
    # Else transformers would draw it anew after loading.
    _is_hf_initialized = True

    def __init__(self, weight: QuantizedWeight) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape[-2:]
        self.bits, self.group_size = weight.bits, weight.group_size
        self.is_fp8 = weight.codes.dtype == FP8
        for name, part in stored_parts(weight).items():
            self.register_buffer(name, part)
        # Follows the model's dtype.
        like = weight.codes.new_empty(0, dtype=weight.dtype)
        self.register_buffer("weight_like", like, persistent=False)

    @property
    def quantized(self) -> QuantizedWeight:
        format = self.bits, self.group_size, self.in_features, self.weight_like.dtype
        codes = self.codes.view(FP8) if self.is_fp8 else self.codes
        return QuantizedWeight(codes, self.groups, *format, self._buffers.get("order"))

    def stop_mark(self) -> Tensor:
        """A lenient loader passes over codes that it does not know, and would leave a plain layer
        with random weights. None passes over a weight of the wrong shape.
        """
        return self.codes.new_full((1,), self.is_fp8, dtype=torch.uint8)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        if not self.codes.is_meta:
            destination[f"{prefix}weight"] = self.stop_mark()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if is_stop_mark(state_dict.get(f"{prefix}weight")):
            mark = state_dict.pop(f"{prefix}weight")
            # The codes of fp8 and of int8 can have the same shapes.
            if not mark.is_meta and bool(mark) != self.is_fp8:
                raise RuntimeError(
                    f"warpsmith: `{prefix}codes` are fp8 in only one of the two models"
                )
        if isinstance(codes := state_dict.get(f"{prefix}codes"), Tensor):
            state_dict[f"{prefix}codes"] = upgraded_codes(codes, self.bits)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        kind = "fp8" if self.is_fp8 else f"bits={self.bits}"
        return f"{kind}, group_size={self.group_size}"


class QuantizedStack(QuantizedModule):
    """It stands where a module of experts had a parameter, as `[experts, out, in]`."""

    def extra_repr(self) -> str:
        return f"{tuple(self.quantized.shape)}, {super().extra_repr()}"


def is_stop_mark(value: object) -> bool:
    """Whether it is what a quantised layer's state dict has as `weight`."""
    return isinstance(value, Tensor) and value.shape == (1,) and value.dtype == torch.uint8

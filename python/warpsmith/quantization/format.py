"""How our files hold and describe a quantised layer. docs/quantization.md has the format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops._rounding import FP8
from ..ops.quantized import QuantizedWeight, check_format, integer_dtype, stored_shapes

VERSION = 2
Description = Mapping[str, Any]


def description_of(weight: QuantizedWeight) -> dict[str, int | bool]:
    flags = {"fp8": weight.codes.dtype == FP8, "ordered": weight.order is not None}
    sizes = {key: getattr(weight, key) for key in ("bits", "group_size", "in_features")}
    return sizes | {flag: True for flag, is_set in flags.items() if is_set}


def check_description(description: Description) -> None:
    """Raises BadArgument, KeyError, TypeError or ValueError."""
    check_format(description["bits"], description["group_size"])
    int(description["in_features"])


def stored_parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    """All are integers, so that no change of a model's dtype touches them."""
    codes = weight.codes.view(torch.uint8) if weight.codes.dtype == FP8 else weight.codes
    order = {} if weight.order is None else {"order": weight.order}
    return {"codes": codes, "groups": weight.groups, **order}


def blank_parts(description: Description, *shape: int) -> dict[str, Tensor]:
    """On the meta device, for a matrix of that shape or a stack of them."""
    *experts, rows, depth = shape
    bits = description["bits"]
    shapes = [(*experts, *x) for x in stored_shapes(rows, depth, bits, description["group_size"])]
    kinds = {"codes": (shapes[0], integer_dtype(bits)), "groups": (shapes[1], torch.int32)}
    order = {"order": ((depth,), torch.int32)} if description.get("ordered") else {}
    return {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, (shape, dtype) in {**kinds, **order}.items()
    }


def weight_from(
    parts: Mapping[str, Tensor], description: Description, depth: int, dtype: torch.dtype
) -> QuantizedWeight:
    codes = parts["codes"].view(FP8) if description.get("fp8") else parts["codes"]
    format = description["bits"], description["group_size"], depth, dtype
    return QuantizedWeight(codes, parts["groups"], *format, parts.get("order"))

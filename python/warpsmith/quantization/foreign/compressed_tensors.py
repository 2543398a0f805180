"""Checkpoints of compressed-tensors, as llm-compressor writes them: W4A16, W8A16 and FP8.

Integers are signed, and stored with half their range added. `weight_packed` is `[out, in]` and
packed along `in`, and `weight_zero_point` is `[out, groups]` and packed along `out`.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ...ops.quantized import QuantizedWeight
from ._layer import Layer, Reader, RefusedError, fields_of, require

_FORMATS = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_PARTS = (
    *("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
    *("weight_shape", "input_scale", "input_zero_point"),
)


def _name_of(scheme: Mapping[str, Any]) -> str:
    """Such as W4A16 or W8A8, with an F before the bits of floats."""
    sides = (scheme.get("weights") or {}), (scheme.get("input_activations") or {})
    names = ("F" * (x.get("type") == "float") + str(x.get("num_bits", 16)) for x in sides)
    return "W{}A{}".format(*names)


def _integers(layer: Layer, group_size: int | None) -> QuantizedWeight:
    packed = layer.part("weight_packed")
    require("the dtype of its `weight_packed`", packed.dtype, torch.int32)
    bits = 8 if packed.shape[-1] * 4 >= layer.depth else 4
    require("the width of its `weight_packed`", packed.shape[-1], -(layer.depth * bits // -32))
    scales, offset = layer.part("weight_scale"), 2 ** (bits - 1)
    scales = scales.reshape(1, 1).expand(layer.rows, 1) if scales.numel() == 1 else scales
    zeros = layer.tensors.get("weight_zero_point")
    if zeros is None:
        zeros = torch.full_like(scales, offset)
    elif zeros.dtype == torch.int32:
        zeros = fields_of(zeros.T, bits).T[: layer.rows]
    else:
        zeros = zeros.int() + offset
        zeros = zeros.reshape(1, 1).expand_as(scales) if zeros.numel() == 1 else zeros
    group_of = layer.tensors.get("weight_g_idx")
    group_of = None if group_of is None or (group_of < 0).all() else group_of
    codes = fields_of(packed, bits)[:, : layer.depth]
    return layer.integers(codes, scales, zeros, bits, group_size, group_of)


def reader(config: Mapping[str, Any]) -> Reader:
    schemes = list((config.get("config_groups") or {}).values())
    for scheme in schemes:
        require(
            "compressed-tensors' scheme", _name_of(scheme), "W4A16", "W8A16", "WF8AF8", "WF8A16"
        )
        strategies = "tensor", "channel", "group", "block"
        require("the weights' strategy", scheme["weights"].get("strategy"), *strategies)
    require("compressed-tensors' format", config.get("format"), *_FORMATS)
    require("its sparsity", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if config.get("transform_config"):
        raise RefusedError("it has a `transform_config`, which rotates the activations")
    weights = [scheme["weights"] for scheme in schemes]
    sizes = {x["group_size"] for x in weights if x.get("group_size")}
    blocks = [x["block_structure"] for x in weights if x.get("block_structure")]
    group_size = sizes.pop() if len(sizes) == 1 else None

    def read(layer: Layer) -> QuantizedWeight:
        if "weight_packed" in layer.tensors:
            return _integers(layer, group_size)
        scales = layer.part("weight_scale")
        require("the dtype of its scales", scales.is_floating_point() or scales.dtype, True)
        if (zeros := layer.tensors.get("weight_zero_point")) is not None and zeros.float().any():
            raise RefusedError("its fp8 weight has zero points")
        by_row = scales.dim() == 2 and len(scales) == layer.rows
        block = [1, group_size or 0] if by_row else next(iter(blocks), None)
        return layer.floats(layer.part("weight"), scales, None if scales.numel() == 1 else block)

    return Reader(("weight_packed", "weight_scale"), _PARTS, read)

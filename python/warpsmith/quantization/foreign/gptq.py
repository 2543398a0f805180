"""Checkpoints of AutoGPTQ and GPTQModel.

`qweight` is `[in, out]` and packed along `in`. `qzeros` and `scales` are `[groups, out]`, and the
zeros are packed along `out`. `g_idx` has each column's group.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ...ops.quantized import QuantizedWeight
from ._layer import Layer, Reader, fields_of, require

_ONES = {4: 0x11111111, 8: 0x01010101}


def reader(config: Mapping[str, Any]) -> Reader:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    require(
        "GPTQ's checkpoint_format",
        "marlin" if config.get("is_marlin_format") else layout,
        "gptq",
        "gptq_v2",
    )
    require("GPTQ's number of bits", config.get("bits"), 4, 8)
    require("GPTQ's adapter", config.get("adapter"), None)
    require("GPTQ's rotation", config.get("rotation"), None)

    def read(layer: Layer) -> QuantizedWeight:
        packed, zeros = layer.part("qweight"), layer.part("qzeros")
        require("the dtype of its `qweight`", packed.dtype, torch.int32)
        # GPTQModel lets a layer have other bits than the config's.
        bits = 32 * len(packed) // layer.depth
        require("its number of bits", bits, 4, 8)
        # The first format stores each zero less 1, and borrows from the next for a zero of 0.
        zeros = fields_of(zeros + _ONES[bits] if layout == "gptq" else zeros, bits)
        codes, scales = fields_of(packed.T, bits)[:, : layer.depth], layer.part("scales").T
        group_of = layer.tensors.get("g_idx")
        return layer.integers(
            codes, scales, zeros.T[: layer.rows], bits, config.get("group_size"), group_of
        )

    return Reader(("qweight",), ("qweight", "qzeros", "scales", "g_idx"), read)

"""Checkpoints of AutoAWQ. `qweight`, `[in, out]`, and `qzeros` are both packed along `out`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ._layer import Layer, Reader, fields_of, require


def _unpacked(words: Tensor) -> Tensor:
    """A word has its four even outputs first, and then the odd ones."""
    require("the dtype of a packed tensor", words.dtype, torch.int32)
    return fields_of(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def reader(config: Mapping[str, Any]) -> Reader:
    require(
        "AWQ's version",
        str(config.get("version") or config.get("format") or "gemm").lower(),
        "gemm",
    )
    require("AWQ's number of bits", config.get("bits", 4), 4)
    require("AWQ's zero_point", config.get("zero_point", True), True)

    def read(layer: Layer) -> QuantizedWeight:
        codes, zeros = _unpacked(layer.part("qweight")), _unpacked(layer.part("qzeros"))
        return layer.integers(codes, layer.part("scales").T, zeros, 4, config.get("group_size"))

    return Reader(("qweight",), ("qweight", "qzeros", "scales"), read)

"""Checkpoints in fp8, as DeepSeek's and Qwen's are. Despite its name, a scale multiplies."""

from collections.abc import Mapping
from typing import Any

from ...ops.quantized import QuantizedWeight
from ._layer import Layer, Reader, require

_SCALES = ("weight_scale_inv", "weight_scale")


def reader(config: Mapping[str, Any]) -> Reader:
    require("fp8's fmt", config.get("fmt", "e4m3"), "e4m3")

    def read(layer: Layer) -> QuantizedWeight:
        scales = next(layer.tensors[name] for name in _SCALES if name in layer.tensors)
        return layer.floats(layer.part("weight"), scales, config.get("weight_block_size"))

    return Reader(_SCALES, ("weight", *_SCALES, "activation_scale", "input_scale"), read)

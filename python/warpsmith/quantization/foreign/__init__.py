"""Reads the quantised layers of other tools' checkpoints, with no change to any weight's value."""

from collections.abc import Mapping
from typing import Any

from . import awq, compressed_tensors, fp8, gptq
from ._layer import Layer, Reader, RefusedError

__all__ = ["Layer", "Reader", "RefusedError", "reader_for"]

_READERS = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
}


def reader_for(config: Mapping[str, Any]) -> Reader:
    """For a `quantization_config`."""
    method = str(config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None))
    if method.lower() not in _READERS:
        raise RefusedError(f"it is quantised with {method!r}; wanted one of {', '.join(_READERS)}")
    return _READERS[method.lower()](config)

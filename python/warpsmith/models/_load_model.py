"""`load_model`: a checkpoint of transformers, whichever tool has quantised it."""

import importlib
import os
from typing import Any

import torch

from ..quantization.foreign import RefusedError, reader_for
from ._pretrained import METHOD
from ._rules import release_refusal

# For a quantised KV cache, and for buffers that old releases saved. The model runs without them.
_HARMLESS = (
    "k_scale",
    "v_scale",
    "q_scale",
    "kv_scale",
    "k_zero_point",
    "v_zero_point",
    "inv_freq",
)


def _load(source: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    import transformers

    from . import _foreign_quantizer

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    holders = (config, config.get_text_config())
    described = next(filter(None, (getattr(x, "quantization_config", None) for x in holders)), None)
    is_foreign = described is not None and described.get("quant_method") != METHOD
    options: dict[str, Any] = {} if device.type == "cpu" else {"device_map": {"": device}}
    if is_foreign:
        reader_for(described or {})  # refuses before any weight is downloaded
        config.quantization_config = {
            "quant_method": _foreign_quantizer.METHOD,
            "original": described,
        }
        options["use_safetensors"] = True
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if not hasattr(kind, "from_pretrained"):
        raise RefusedError(f"transformers has no {config.architectures[0]}")
    model, report = kind.from_pretrained(  # type: ignore[union-attr]
        source, config=config, dtype=dtype or "auto", output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise RefusedError(f"it has no `{min(report['missing_keys'])}`, which would be random")
    unread = [key for key in report["unexpected_keys"] if not key.endswith(_HARMLESS)]
    # Some tools keep their config elsewhere, and their weights would pass for plain ones.
    unread = [key for key in unread if is_foreign or "weight_scale" in key]
    if unread:
        raise RefusedError(f"its `{min(unread)}` has no place in {type(model).__name__}")
    return model


def load_model(
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Loads a model of transformers from a folder or a hub's name, plain or quantised.

    It reads our own checkpoints and those of GPTQ, AWQ, compressed-tensors and block-FP8, without
    their libraries, and refuses any other by name. The model goes to the GPU if there is one, and
    has the checkpoint's dtype, unless `device` and `dtype` say otherwise.
    """
    importlib.import_module("transformers")
    if reason := release_refusal("transformers"):
        raise ImportError(f"warpsmith.load_model: {reason}")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    source = os.path.expanduser(folder)
    try:
        with torch.inference_mode(False):
            return _load(source, torch.device(device), dtype)
    except RefusedError as refused:
        raise ValueError(f"warpsmith.load_model cannot load {source}: {refused}") from None

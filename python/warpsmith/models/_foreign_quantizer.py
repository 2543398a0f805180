"""An entry in transformers' registry that loads other tools' checkpoints onto our layers.

transformers loads all the rest as usual. The quantised layers are then read one by one, each
straight to its device.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..quantization.foreign import Layer, RefusedError, reader_for
from ..quantization.format import blank_parts, weight_from
from ._quantizable import matrix_of, replace_layer
from ._quantizer import LoadingQuantizer
from ._storage import read_tensor

METHOD = "warpsmith_foreign"
# A layer holds nothing until it is read.
_EMPTY = {"bits": 8, "group_size": 8}


@register_quantization_config(METHOD)
class ForeignConfig(QuantizationConfigMixin):
    """It is never saved."""

    def __init__(self, original: dict[str, Any], **_: Any) -> None:
        self.quant_method, self.original = METHOD, original


def _files_by_layer(files: list[str], marks: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """The file of each tensor of the quantised layers, by its layer's name and its own."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    in_fp8 = set()
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                layer, _, part = key.rpartition(".")
                found[layer][part] = file
                in_fp8 |= {layer} if opened.get_slice(key).get_dtype().startswith("F8") else set()
    marked = {layer: parts for layer, parts in found.items() if not parts.keys().isdisjoint(marks)}
    if unscaled := in_fp8 - marked.keys():
        raise RefusedError(f"`{min(unscaled)}` is in fp8 with no scale that we know")
    return marked


@register_quantizer(METHOD)
class ForeignQuantizer(LoadingQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._reader = reader_for(self.quantization_config.original)
        self._files = _files_by_layer(options["checkpoint_files"], self._reader.marks)
        conversions = get_model_conversion_mapping(model)
        renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        state, modules = model.state_dict(), dict(model.named_modules())
        self._layers: dict[str, tuple[str, torch.Size]] = {}
        for stored in self._files:
            key = rename_source_key(
                f"{stored}.weight", renamings, [], model.base_model_prefix, state
            )[0]
            name = key.removesuffix(".weight")
            if name not in modules or (old := matrix_of(modules[name])) is None:
                raise RefusedError(f"`{stored}` is not a linear layer in {type(model).__name__}")
            self._layers[name] = stored, old.shape
            replace_layer(
                model,
                [name],
                weight_from(blank_parts(_EMPTY, 0, 0), _EMPTY, 0, self._dtype_for(name, old)),
            )
        if not self._layers:
            raise RefusedError("its config says that it is quantised, and no layer is")
        names = {*self._layers, *(stored for stored, _ in self._layers.values())}
        layers = "|".join(map(re.escape, names))
        for kind, parts_of in (
            ("unexpected", (*self._reader.parts, "bias")),
            ("missing", ("codes", "groups")),
        ):
            attribute = f"_keys_to_ignore_on_load_{kind}"
            ours = rf"^({layers})\.({'|'.join(parts_of)})$"
            setattr(model, attribute, {ours, *(getattr(model, attribute) or ())})

    def _fill(self, model: Any, name: str) -> None:
        (stored, shape), layer = self._layers[name], model.get_submodule(name)
        files, device = self._files[stored], layer.codes.device
        tensors = {
            part: read_tensor(file, f"{stored}.{part}", device) for part, file in files.items()
        }
        # AutoGPTQ gives every layer a bias, which is zero where the model has none.
        if layer.bias is None and "bias" in tensors and tensors["bias"].any():
            raise RefusedError("it has a bias, and the model's layer has none")
        weight = self._reader.read(Layer(tensors, shape[0], shape[1], layer.weight_like.dtype))
        replace_layer(model, [name], weight)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, (stored, _shape) in self._layers.items():
            try:
                self._fill(model, name)
            except RefusedError as refused:
                raise RefusedError(f"in `{stored}`, {refused}") from None
        for config in (model.config, model.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        return super()._process_model_after_weight_loading(model)

"""Our entry in transformers' registry of quantizers, through which `from_pretrained` loads."""

import re
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..ops._checks import BadArgument
from ..quantization.format import VERSION, blank_parts, check_description, weight_from
from ._pretrained import METHOD, make_saveable
from ._quantizable import layer_names, replace_layer, weight_at
from ._quantized_module import QuantizedModule


def _refuse(problem: str) -> ValueError:
    return ValueError(f"warpsmith cannot load this quantised model: {problem}")


@register_quantization_config(METHOD)
class WarpsmithConfig(QuantizationConfigMixin):
    """The `quantization_config` of config.json. docs/quantization.md describes it."""

    def __init__(self, format_version: Any = None, layers: Any = None, **_: Any) -> None:
        if format_version not in range(1, VERSION + 1):
            raise _refuse(
                f"it has format version {format_version}, and this release reads up to"
                f" {VERSION}; upgrade warpsmith"
            )
        try:
            for layer in layers.values():
                check_description(layer)
        except (AttributeError, BadArgument, KeyError, TypeError, ValueError) as error:
            raise _refuse(f"the layers in its config make no sense ({error})") from None
        self.quant_method, self.format_version, self.layers = METHOD, format_version, layers


class LoadingQuantizer(HfQuantizer):
    """It only loads, and leaves a model that is as after `quantize_model`."""

    requires_calibration = True  # which is how it says that it only loads
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, *args: Any, **options: Any) -> None:
        # Some models keep a few weights wider than the rest.
        self._wider = model._get_dtype_plan(torch.get_default_dtype())
        super().preprocess_model(model, *args, **options)
        floats = ((name, x) for name, x in model.named_parameters() if x.is_floating_point())
        self._dtypes = {name: self._dtype_for(name, x) for name, x in floats}

    def _dtype_for(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        return next((x for key, x in self._wider.items() if re.search(key, name)), tensor.dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # transformers 5.17 does not convert what it loads under another name, as for another head.
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        # These would forbid .half() and .float().
        del model.hf_quantizer, model.is_quantized, model.quantization_method
        for module in model.modules():
            config = getattr(module, "config", module)
            vars(getattr(config, "shared", config)).pop("_is_quantized", None)
        make_saveable(model)
        return model


@register_quantizer(METHOD)
class WarpsmithQuantizer(LoadingQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """The model is on the meta device, and may have another head than the saved one."""
        prefix = f"{model.base_model_prefix}."
        layers = {k.removeprefix(prefix): x for k, x in self.quantization_config.layers.items()}
        self._names, marks = [], set()
        for names in layer_names(model):
            if (layer := layers.get(names[0].removeprefix(prefix))) is None:
                continue
            if (old := weight_at(model, names[0])) is None:
                raise _refuse(f"`{names[0]}` is not a linear layer in this {type(model).__name__}")
            parts, dtype = blank_parts(layer, *old.shape), self._dtype_for(names[0], old)
            replace_layer(model, names, weight_from(parts, layer, old.shape[-1], dtype))
            if self.quantization_config.format_version == 1:
                new = model.get_submodule(names[0])
                new.codes = new.codes.view(torch.uint8)
            self._names.append(names[0])
            marks |= {re.escape(name.removeprefix(prefix)) + r"(\.weight)?$" for name in names}
        model._keys_to_ignore_on_load_unexpected = marks.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        self._shapes = [_shapes_of(model.get_submodule(name)) for name in self._names]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, shapes in zip(self._names, self._shapes, strict=True):
            layer = model.get_submodule(name)
            if _shapes_of(layer) != shapes or not _was_loaded(layer):
                raise _refuse(f"the codes of `{name}` are missing, or do not fit its config")
            # Codes that stay on a disk are put in order each time that they are read.
            if not layer.codes.is_meta:
                layer.codes = layer.quantized.codes
        return super()._process_model_after_weight_loading(model)


def _parts_of(layer: nn.Module) -> list[torch.Tensor]:
    is_quantized = isinstance(layer, QuantizedModule)
    return [x for name, x in layer.named_buffers() if is_quantized and name != "weight_like"]


def _shapes_of(layer: nn.Module) -> list[tuple[torch.Size, torch.dtype]]:
    return [(part.shape, part.dtype) for part in _parts_of(layer)]


def _was_loaded(layer: nn.Module) -> bool:
    """transformers marks what it loads, and only reports the rest. accelerate drops the marks."""
    is_marked = all(hasattr(x, "_is_hf_initialized") for x in _parts_of(layer))
    return is_marked or hasattr(layer, "_hf_hook")

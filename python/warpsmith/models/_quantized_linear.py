"""A linear layer with a quantised weight, which turns back into a plain one if that is edited."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..ops._rounding import upgraded_codes
from ..ops.quantized import QuantizedWeight
from ..ops.quantized_linear import quantized_linear
from ._deferred import DeferredTensor
from ._quantized_module import QuantizedModule

_sources: weakref.WeakKeyDictionary[nn.Module, weakref.ref["_Source"]] = weakref.WeakKeyDictionary()


def _refuse_training() -> NoReturn:
    raise RuntimeError(
        "warpsmith: a quantised layer's weight cannot be trained. Put an adapter on the layer,"
        " name it in quantize_model's `skip`, or call its `unpack()` first."
    )


class _Source:
    """What all readings of one layer's `weight` share."""

    def __init__(self, layer: "QuantizedLinear") -> None:
        self.layer = layer
        self.plain: Tensor | None = None

    def read(self) -> Tensor:
        return self.layer.quantized.dequantize() if self.plain is None else self.plain

    def kept(self) -> Tensor:
        if self.plain is None:
            self.layer.unpack_for_edit()
        return self.read()


class _Weight(DeferredTensor):
    # Else transformers would draw it anew after loading.
    _is_hf_initialized = True

    def outside_dispatcher(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        source: Any = self.source
        if source.plain is not None:
            return super().outside_dispatcher(function, *args, **kwargs)
        if function in (Tensor.data_ptr, Tensor.untyped_storage):
            return function(self)  # it has no memory, and says so
        if function is Tensor.__dlpack__:
            raise BufferError("warpsmith: a quantised weight has no memory to share; clone it")
        result = function(self.computed(), *args, **kwargs)
        if function in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = False
        return result

    def is_whole(self, layer: "QuantizedLinear") -> bool:
        source: Any = self.source
        shape = (layer.out_features, layer.in_features)
        return source.layer is layer and self.shape == shape and self.is_contiguous()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        attribute = (
            getattr(func, "__self__", None) if getattr(func, "__name__", "") == "__set__" else None
        )
        if func is Tensor.requires_grad_ or attribute is Tensor.requires_grad:
            if all((*args[1:], *(kwargs or {}).values())):
                _refuse_training()
        elif attribute is Tensor.data:
            source: Any = getattr(args[0], "source", None)
            if not isinstance(args[0], cls) or not args[0].is_whole(source.layer):
                raise RuntimeError("warpsmith: clone a quantised weight to use it as `.data`")
            layer, value = source.layer, args[1]
            if not (isinstance(value, cls) and value.is_whole(layer)):
                source.kept()
                layer.weight.data = value.computed() if isinstance(value, cls) else value
            return None
        return super().__torch_function__(func, types, args, kwargs)


class TransposedLinear(nn.Linear):
    """What was GPT-2's Conv1D before it was quantised. Its state dict is still Conv1D's."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination[f"{prefix}weight"].t().contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (name := f"{prefix}weight") in state_dict:
            state_dict[name] = state_dict[name].t()
        super()._load_from_state_dict(state_dict, prefix, *rest)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """An `nn.Linear` whose weight is integer buffers, so that adapters can still wrap it."""

    was_transposed = False

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None = None) -> None:
        super().__init__(weight)
        _watch_modules_to_save()
        self.register_parameter("bias", bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _watch_modules_to_save()
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.codes = upgraded_codes(self.codes, self.bits)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Unpacked only when its values are needed. Writing to it calls `unpack`."""
        if torch.compiler.is_compiling():
            return self.quantized.dequantize()
        source = _sources[self]() if self in _sources else None
        if source is None:
            source = _Source(self)
            _sources[self] = weakref.ref(source)
        shape, dtype = (self.out_features, self.in_features), self.weight_like.dtype
        model = torch.empty(shape, dtype=dtype, device="meta")
        return _Weight.like(model, self.codes.device, source)

    def unpack(self) -> nn.Linear:
        """Turns this layer, in place, into a plain and frozen one with the same values."""
        if type(self) is not QuantizedLinear or hasattr(self, "_hf_hook"):
            raise RuntimeError("warpsmith: a sharded or offloaded layer cannot be unpacked")
        with torch.inference_mode(False):
            weight = nn.Parameter(self.quantized.dequantize().contiguous(), requires_grad=False)
        if (source := _sources.pop(self, lambda: None)()) is not None:
            source.plain = weight.data
        del self.codes, self.groups, self.weight_like, self.bits, self.group_size
        self._buffers.pop("order", None)
        vars(self).pop("is_fp8", None)
        self.__class__ = TransposedLinear if self.was_transposed else nn.Linear  # type: ignore[assignment]
        self._parameters = {"weight": weight, **self._parameters}
        return self

    def unpack_for_edit(self) -> None:
        """Rounding again would lose a small change, such as an adapter's."""
        warnings.warn(
            "warpsmith: a quantised weight was changed, as merging an adapter does, so its layer"
            " now holds a plain weight. Call quantize_model again to make it small.",
            stacklevel=1,
        )
        self.unpack()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if isinstance(value, _Weight) and value.is_whole(self):
                return
            if not isinstance(value, nn.Parameter):
                raise TypeError(
                    f"cannot assign {type(value).__name__} as `weight`; wanted a Parameter"
                )
            self.unpack_for_edit()
        nn.Module.__setattr__(self, name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedLinear":
        return _refuse_training() if requires_grad else super().requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.quantized, self.bias)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, {super().extra_repr()}"


@functools.cache
def _watch_modules_to_save() -> None:
    """PEFT trains a copy of each of its `modules_to_save`, so the copy needs real weights."""
    holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "modules_to_save" and isinstance(child, nn.ModuleDict):
            holders.add(child)
        elif type(parent) is nn.ModuleDict and parent in holders and child is not None:
            for layer in child.modules():
                if isinstance(layer, QuantizedLinear):
                    layer.unpack()

    register_module_module_registration_hook(on_new_child)

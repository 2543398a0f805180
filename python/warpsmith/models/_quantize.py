"""Replaces a model's linear layers with quantised ones."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..ops._checks import BadArgument
from ..ops.quantized import QuantizedWeight, check_format, check_weight, quantize, quantized_linear
from ._patching import Model, check_model, has_known_forward, type_name, uninstall

_TRANSPOSED = "transformers.pytorch_utils.Conv1D"
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "warpsmith: a quantised layer's `weight` is a copy, and cannot be changed. Merge adapters"
        " and tie weights before quantize_model."
    )


class _ReadOnly(Tensor):
    """A change to a copy would be lost without a word."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__")
        if args and isinstance(args[0], cls) and (in_place or name in ("__set__", "__setitem__")):
            _refuse_change()
        if getattr(func, "__self__", None) is Tensor.data or name == "detach":
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` whose weight is two integer buffers, so that adapters can still wrap it."""

    codes: Tensor
    groups: Tensor
    weight_like: Tensor

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None = None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.bits, self.group_size = weight.bits, weight.group_size
        self.register_buffer("codes", weight.codes)
        self.register_buffer("groups", weight.groups)
        # Follows the model's dtype.
        like = weight.codes.new_empty(0, dtype=weight.dtype)
        self.register_buffer("weight_like", like, persistent=False)
        self.register_parameter("bias", bias)

    @property
    def quantized(self) -> QuantizedWeight:
        format = self.bits, self.group_size, self.in_features, self.weight_like.dtype
        return QuantizedWeight(self.codes, self.groups, *format)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Unpacked at each reading."""
        weight = self.quantized.dequantize()
        return weight if torch.compiler.is_compiling() else weight.as_subclass(_ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _refuse_change()
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        return quantized_linear(input, self.quantized, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, group_size={self.group_size}"


def matrix_of(module: nn.Module) -> Tensor | None:
    """`[out_features, in_features]`, if the module is a kind that can be quantised."""
    weight = module._parameters.get("weight")
    if weight is None or not (type(module) is nn.Linear or type_name(module) == _TRANSPOSED):
        return None
    return weight if type(module) is nn.Linear else weight.t()


def replace_layer(model: nn.Module, names: Iterable[str], weight: QuantizedWeight) -> None:
    """The layer that has all these names. Its hooks, and their handles, go on working."""
    names = list(names)
    old = model.get_submodule(names[0])
    new = QuantizedLinear(weight, old._parameters.get("bias")).train(old.training)
    new.__dict__.update({name: old.__dict__[name] for name in _HOOKS})
    for name in names:
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent)._modules[child] = new
    uninstall(old)  # which refers to itself, and would keep its weight until a collection


def names_by_module(model: nn.Module) -> list[list[str]]:
    """A module that is used twice has two."""
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(module), []).append(name)
    return list(names.values())


def _is_within(name: str, skipped: str) -> bool:
    return f".{skipped}." in f".{name}."


def _choose_layers(model: nn.Module, skip: list[str]) -> list[list[str]]:
    everything = names_by_module(model)
    for skipped in skip:
        if not any(_is_within(name, skipped) for names in everything for name in names):
            raise BadArgument(
                ValueError, "skip", f"has {skipped!r}", "names of the model's modules"
            )
    adapters = [
        f"{name}.{part}"
        for name, module in model.named_modules()
        for part in getattr(module, "adapter_layer_names", ())
    ]
    chosen = []
    for names in everything:
        module = model.get_submodule(names[0])
        weight = matrix_of(module)
        if weight is None or any(_is_within(n, part) for n in names for part in skip + adapters):
            continue
        if names == [""]:
            wanted = "a module that holds it, such as nn.Sequential"
            raise BadArgument(ValueError, "model", "is itself a linear layer", wanted)
        if (
            weight.is_meta
            or type(module.weight) is not nn.Parameter
            or not has_known_forward(module)
        ):
            came = "is offloaded, sharded or wrapped"
            raise BadArgument(ValueError, names[0], came, "a plain layer, or its name in `skip`")
        check_weight(f"{names[0]}.weight", weight)
        chosen.append(names)
    return chosen


def quantize_model(
    model: Model, *, bits: int = 4, group_size: int = 128, skip: Iterable[str] | str = ()
) -> Model:
    """Quantises every linear layer, the output head too, in place and for good.

    `skip` names modules to leave, with all that is in them: in full, or by any part such as
    "lm_head" or "layers.0". At 4 bits the head is often worth skipping. An embedding that was tied
    to the head keeps its own weight. Nothing changes if any layer is refused.
    """
    check_model("quantize_model", model)
    try:
        check_format(bits, group_size)
        layers = _choose_layers(model, [skip] if isinstance(skip, str) else list(skip))
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.quantize_model: {bad}") from None
    if not layers:
        warnings.warn("warpsmith.quantize_model found no layer to quantise", stacklevel=2)
    for names in layers:
        old = model.get_submodule(names[0])
        weight = matrix_of(old)
        assert weight is not None
        replace_layer(model, names, quantize(weight, bits, group_size))
    return model

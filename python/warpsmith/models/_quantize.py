"""Replaces a model's linear layers with quantised ones."""

import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..ops._checks import BadArgument
from ..ops.quantized import Format, check_weight, quantize
from ..quantization.calibration import Batch, Calibration, batches_from
from ..quantization.gptq import quantize_with_hessian
from ._graphs import release_kept
from ._patching import Model, check_model, has_known_forward
from ._pretrained import make_saveable
from ._quantizable import (
    experts_holding,
    layer_names,
    matrix_of,
    owner_of,
    replace_layer,
    weight_at,
)

# What models that are not of transformers or timm call their last layer.
_HEADS = ("head", "heads", "classifier", "score", "logits", "output_layer")


def is_within(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _parts_that_give_results(module: nn.Module) -> Iterator[object]:
    kind, children = type(module), dict(module.named_children())
    if hasattr(kind, "get_output_embeddings") and hasattr(kind, "base_model_prefix"):
        yield module.get_output_embeddings()  # type: ignore[operator]
        yield children.get("pooler")
        if module.base_model is not module:
            yield from (x for x in children.values() if not hasattr(type(x), "base_model_prefix"))
    if hasattr(kind, "get_classifier"):
        classifiers = module.get_classifier()  # type: ignore[operator]
        yield from classifiers if isinstance(classifiers, tuple) else [classifiers]
    if kind.__module__.startswith("torchvision.models."):
        yield children.get("fc")
    yield from (x for name, x in children.items() if name in _HEADS or name.endswith("_head"))


def heads_of(model: nn.Module) -> set[nn.Module]:
    """No later layer evens out a head's rounding errors, and it is what fine-tuning trains."""
    modules = list(model.modules())
    tables = {id(module.weight) for module in modules if isinstance(module, nn.Embedding)}
    parts = (part for module in modules for part in _parts_that_give_results(module))
    return {
        *(layer for part in parts if isinstance(part, nn.Module) for layer in part.modules()),
        *(module for module in modules if id(module._parameters.get("weight")) in tables),
    }


def unquantized_weights(model: nn.Module) -> dict[str, int]:
    """The bytes of each parameter that is a matrix or more."""
    return {name: x.nbytes for name, x in model.named_parameters() if x.dim() > 1}


def _warn_of_other_weights(model: nn.Module, skip: list[str]) -> None:
    """Of those that the caller might have expected to shrink, if they are most of the model."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    sizes = unquantized_weights(model)
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in sizes}
    others = {
        name: sizes[name]
        for name, owner in owners.items()
        if matrix_of(owner) is None
        and not isinstance(owner, kinds)
        and not any(is_within(name, part) for part in skip)
    }
    total = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    if 2 * sum(others.values()) > total:
        warnings.warn(
            f"warpsmith.quantize_model: {sum(others.values()) / total:.0%} of the model's bytes"
            f" stay as they were, in weights such as `{max(others, key=others.__getitem__)}` that"
            " belong to no linear layer. warpsmith.explain(model) lists them.",
            stacklevel=3,
        )


def _choose_layers(model: nn.Module, skip: list[str], include: list[str]) -> list[list[str]]:
    everything, heads = layer_names(model), heads_of(model)
    for argument, parts in (("skip", skip), ("include", include)):
        for part in parts:
            if not any(is_within(name, part) for names in everything for name in names):
                wanted = "names of the model's modules"
                raise BadArgument(ValueError, argument, f"has {part!r}", wanted)
    adapters = [
        f"{name}.{part}"
        for name, module in model.named_modules()
        for part in getattr(module, "adapter_layer_names", ())
    ]
    chosen = []
    for names in everything:
        module, weight = owner_of(model, names[0]), weight_at(model, names[0])
        if not isinstance(weight, Tensor) or any(
            is_within(n, part) for n in names for part in skip + adapters
        ):
            continue
        if module in heads and not any(is_within(n, part) for n in names for part in include):
            continue
        if names == [""]:
            wanted = "a module that holds it, such as nn.Sequential"
            raise BadArgument(ValueError, "model", "is itself a linear layer", wanted)
        own_name = names[0].rpartition(".")[2] if weight.dim() == 3 else "weight"
        is_plain = type(module._parameters.get(own_name)) is nn.Parameter and not weight.is_meta
        if not (is_plain and has_known_forward(module)):
            came = "is offloaded, sharded or wrapped"
            raise BadArgument(ValueError, names[0], came, "a plain layer, or its name in `skip`")
        check_weight(names[0] + ".weight" * (weight.dim() == 2), weight, (2, 3))
        chosen.append(names)
    return chosen


def _quantize_layer(
    model: nn.Module, names: list[str], format: Format, hessian: Tensor | None = None
) -> None:
    weight = weight_at(model, names[0])
    if hessian is None:
        quantized = quantize(weight, format.bits, format.group_size, scheme=format.scheme)
    else:
        with torch.autocast(weight.device.type, enabled=False):
            quantized = quantize_with_hessian(weight, hessian, format)
    replace_layer(model, names, quantized)


def _calibrate(
    model: nn.Module, layers: list[list[str]], format: Format, batches: list[Batch]
) -> list[str]:
    """Returns the layers that could only be rounded."""
    from rich.console import Console
    from rich.progress import track

    all_names, rounded = {names[0]: names for names in layers}, []
    modes = {name: module.training for name, module in model.named_modules()}
    try:
        calibration = Calibration(model.eval(), batches, all_names)
        console = Console(stderr=True)
        for block in track(
            calibration.blocks,
            "Calibrating",
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
        ):
            hessians = calibration.hessians(block)
            make_saveable(model)
            for name in list(hessians):
                hessian = hessians.pop(name)
                if hessian is None or not hessian.diagonal().sum().isfinite():
                    hessian = None
                    rounded.append(name)
                _quantize_layer(model, all_names[name], format, hessian)
            calibration.finish(block)
    finally:
        for name, module in model.named_modules():
            module.training = modes[name]
    return rounded


def quantize_model(
    model: Model,
    *,
    bits: int = 4,
    group_size: int = 128,
    skip: Iterable[str] | str = (),
    scheme: str = "int",
    include: Iterable[str] | str = (),
    calibration: Iterable[Batch] | None = None,
) -> Model:
    """Quantises the linear layers and the experts, in place, and returns the model.

    The output head and task heads stay as they are unless `include` names them. `skip` names other
    modules to leave. Both take a module, with all that is in it, by its full name or by any part
    such as "lm_head" or "layers.0". Nothing changes if any layer is refused.

    `scheme` is as for `quantize`. `calibration` has tensors of tokens, or dicts for
    `model(**batch)`. With it, rounding errors are corrected for such inputs by GPTQ, except in
    the experts.
    """
    check_model("quantize_model", model)
    skip, include = (
        [given] if isinstance(given, str) else list(given) for given in (skip, include)
    )
    format = Format(bits, group_size, scheme)
    try:
        format.check()
        batches = None if calibration is None else batches_from(calibration)
        layers = _choose_layers(model, skip, include)
    except BadArgument as bad:
        raise bad.kind(f"warpsmith.quantize_model: {bad}") from None
    if not layers:
        warnings.warn(
            "warpsmith.quantize_model found no layer to quantise. Heads need `include`.",
            stacklevel=2,
        )
        return model
    release_kept(model)
    # Outside inference mode, or no adapter could be trained on the layers later.
    with torch.inference_mode(False), torch.no_grad():
        calibrated = [x for x in layers if batches and not experts_holding(model, x[0])]
        rounded = _calibrate(model, calibrated, format, batches) if batches and calibrated else []
        make_saveable(model)
        for names in layers:
            if isinstance(weight_at(model, names[0]), Tensor):
                _quantize_layer(model, names, format)
        if rounded:
            warnings.warn(
                f"warpsmith.quantize_model: {len(rounded)} layers such as `{rounded[0]}` got no"
                " input from `calibration`, or input that is not finite, and were only rounded.",
                stacklevel=2,
            )
    _warn_of_other_weights(model, skip)
    return model

"""`load_quantized`: from a file into a model, whole or not at all."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._rounding import upgraded_codes
from ..ops.quantized import QuantizedWeight
from ..quantization.format import blank_parts, stored_parts, weight_from
from ._patching import Model, check_model, has_known_forward, own_tensors
from ._pretrained import make_saveable
from ._quantizable import layer_names, owner_of, replace_layer, weight_at
from ._state import is_sharded, plain_name, unwrapped
from ._storage import MisfitError, aliases_in, file_at, read


def _plan(
    model: nn.Module, layers: dict[str, Any], tensors: dict[str, Tensor]
) -> list[tuple[list[str], QuantizedWeight]]:
    """The layers to replace, with their weights still on the CPU, if everything fits."""
    state = {plain_name(name): x for name, x in model.state_dict(keep_vars=True).items()}
    wanted = {name: tuple(tensor.shape) for name, tensor in state.items()}
    planned = []
    for paths in layer_names(model):
        module, names = owner_of(model, paths[0]), [plain_name(path) for path in paths]
        is_wrapper = any(plain_name(child) == "" for child in module._modules)
        if names[0] not in layers or is_wrapper:
            continue
        old = weight_at(model, paths[0])
        description = layers[names[0]]
        depth = description["in_features"]
        if old is None or old.shape[-1] != depth or not has_known_forward(module):
            raise MisfitError(
                f"has a linear layer of {depth} inputs at `{names[0]}`; not so the model"
            )
        blanks = blank_parts(description, *old.shape)
        for name in names:
            for key in (name, f"{name}.weight", f"{name}.order"):
                wanted.pop(key, None)
            wanted |= {f"{name}.{part}": tuple(blank.shape) for part, blank in blanks.items()}
        parts = {part: tensors[key] for part in blanks if (key := f"{names[0]}.{part}") in tensors}
        if [x.dtype for x in parts.values()] != [x.dtype for x in blanks.values()]:
            raise MisfitError(f"is damaged: `{names[0]}` has no {' or '.join(blanks)}")
        planned.append((paths, weight_from(parts, description, depth, old.dtype)))
    for name in sorted({*wanted, *tensors}):
        found = tuple(tensors[name].shape) if name in tensors else None
        if found != wanted.get(name):
            here, there = ("absent" if s is None else s for s in (found, wanted.get(name)))
            raise MisfitError(f"is of another model: `{name}` is {here} in it, and {there} here")
    kept = {name: tensor for name, tensor in state.items() if name in wanted}
    for name, first in aliases_in(kept).items():
        if not torch.equal(tensors[name], tensors[first]):
            raise MisfitError(f"is of another model: `{name}` is tied to `{first}` only here")
    return planned


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """The block may replace modules, tensors and tensors' `.data`, but must not write to any."""
    tables: list[Any] = [
        table for m in model.modules() for table in (m._modules, m._parameters, m._buffers)
    ]
    contents = [dict(table) for table in tables]
    data = [(x, x.data) for module in model.modules() for x in own_tensors(module)]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for tensor, old in data:
            if not (tensor.is_meta or tensor.is_inference()):
                tensor.data = old
        raise


def _remade(model: nn.Module, path: str, device: torch.device) -> dict[str, Tensor]:
    """The buffers that no state dict holds, such as rotary frequencies, by the model's own rule."""
    module = model.get_submodule(path)
    names = [
        name
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and buffer.is_meta
    ]
    if not names:
        return {}
    # A stand-in, so that the rule cannot reach the weights.
    twin = copy.copy(module)
    blanks = {name: torch.empty_like(module.get_buffer(name), device=device) for name in names}
    twin._buffers = {**module._buffers, **blanks}
    twin._parameters, twin._modules = copy.deepcopy((module._parameters, module._modules))
    parts = path.split(".")
    owners = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1))
    owner: Any = next((x for x in owners if hasattr(type(x), "base_model_prefix")), None)
    with torch.no_grad():
        if hasattr(type(twin), "init_non_persistent_buffers"):  # timm's
            twin.init_non_persistent_buffers()  # type: ignore[operator]
        elif owner is not None:
            owner._init_weights(twin)
    for name, blank in blanks.items():
        if twin._buffers[name] is blank and blank._version == 0 and blank.numel():
            raise MisfitError(
                f"does not hold the buffer `{path}.{name}`, which is on the meta device; build the"
                " model under accelerate.init_empty_weights(), which leaves buffers real"
            )
    return {name: twin.get_buffer(name).to(device) for name in names}


def _give_new_memory(model: nn.Module, tensors: dict[str, Tensor], device: torch.device) -> None:
    """To each tensor of the state dict, so that the old values outlast a failure."""
    renewed: dict[int, tuple[Tensor, Any]] = {}
    for path, module in model.named_modules():
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if old is None or name in module._non_persistent_buffers_set:
                continue
            if id(old) not in renewed:
                stored = tensors.get(plain_name(f"{path}.{name}".removeprefix(".")))
                new = torch.empty_like(old, device=device if old.is_meta else old.device)
                if stored is not None and (stored.shape, stored.stride()) == (
                    new.shape,
                    new.stride(),
                ):
                    new = stored.to(new)
                if not (old.is_meta or old.is_inference()):
                    old.data, new = new, old  # optimizers may hold it
                elif isinstance(old, nn.Parameter):
                    new = nn.Parameter(new, old.requires_grad)
                renewed[id(old)] = old, new
            table = module._parameters if name in module._parameters else module._buffers
            table[name] = renewed[id(old)][1]


def _load(model: nn.Module, file: Any, device: torch.device) -> None:
    for name, module in model.named_modules():
        is_offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
        if is_offloaded or any(map(is_sharded, own_tensors(module))):
            raise MisfitError(f"cannot go into `{name}`, which is sharded or offloaded; load first")
    layers, tensors = read(file)
    if all(name.startswith("module.") for name in tensors) and "module" not in model._modules:
        # It was saved from inside DistributedDataParallel.
        layers = {name.removeprefix("module."): x for name, x in layers.items()}
        tensors = {name.removeprefix("module."): x for name, x in tensors.items()}
    for name, description in layers.items():
        if (key := f"{name}.codes") in tensors:
            tensors[key] = upgraded_codes(tensors[key], description["bits"])
    planned = _plan(model, layers, tensors)
    buffers = {name: _remade(model, name, device) for name, _ in model.named_modules()}
    with _undone_on_failure(model):
        for name, remade in buffers.items():
            model.get_submodule(name)._buffers.update(remade)
        for names, weight in planned:
            place = weight_at(model, names[0]).device
            weight = weight.to(device if place.type == "meta" else place)
            replace_layer(model, names, weight)
            for name in map(plain_name, names):
                tensors |= {f"{name}.{part}": x for part, x in stored_parts(weight).items()}
        _give_new_memory(model, tensors, device)
        own = ((name, plain_name(name)) for name in model.state_dict())
        model.load_state_dict({name: tensors[plain] for name, plain in own if plain in tensors})
    make_saveable(model)


def load_quantized(
    model: Model, path: str | os.PathLike[str], *, device: torch.device | str | int = "cpu"
) -> Model:
    """Loads what `save_quantized` wrote into a model of that architecture, in place.

    The model keeps its dtypes and devices, except that what is on the meta device goes to `device`.
    If anything fails, the model is as it was.
    """
    check_model("load_quantized", model)
    file = file_at(path)
    if not file.is_file():
        raise FileNotFoundError(f"warpsmith.load_quantized: there is no file {file}")
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            _load(unwrapped(model), file, torch.device(device))
    except MisfitError as misfit:
        raise ValueError(f"warpsmith.load_quantized: {file} {misfit}") from None
    return model

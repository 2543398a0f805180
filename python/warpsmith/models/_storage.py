"""A quantised model in one safetensors file. docs/quantization.md describes the format."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._checks import BadArgument
from ..ops.quantized import QuantizedWeight, check_format, stored_shapes
from ._patching import Model, check_model, has_known_forward
from ._quantize import QuantizedLinear, matrix_of, names_by_module, replace_layer

FORMAT_VERSION = 1
_VERSION_KEY = "warpsmith_format_version"
_CONTENTS_KEY = "warpsmith_contents"
_CHECKSUM_KEY = "warpsmith_checksum"
_NAME_IN_FOLDER = "quantized.safetensors"


class _MisfitError(Exception):
    """Continues the sentence that begins with the file's name."""


def _file(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / _NAME_IN_FOLDER if path.is_dir() else path


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError("warpsmith stores models with safetensors; pip install it") from error
    return safetensors


def _checksum(contents: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(contents.encode())
    for name, tensor in sorted(tensors.items()):
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        crc = zlib.crc32(f"{name} {dtype} {shape}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _aliases_in(state: dict[str, Tensor]) -> dict[str, str]:
    """For each name of a tensor but its first, the first."""
    first_names: dict[object, str] = {}
    firsts = {
        name: first_names.setdefault((x.device, x.data_ptr(), x.dtype, x.shape, x.stride()), name)
        for name, x in state.items()
    }
    return {name: first for name, first in firsts.items() if first != name}


def save_quantized(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the whole state dict to one file; in a folder, to `quantized.safetensors`.

    An earlier file stays whole until the new one is.
    """
    check_model("save_quantized", model)
    layers = {
        name: {"bits": layer.bits, "group_size": layer.group_size, "in_features": layer.in_features}
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedLinear)
    }
    if not layers:
        raise ValueError("warpsmith.save_quantized: `model` has no quantised layer")
    state = model.state_dict()
    for name, tensor in state.items():
        if type(tensor) is not Tensor or tensor.is_meta:
            raise ValueError(f"warpsmith.save_quantized: `{name}` is not a tensor that holds data")
    aliases = _aliases_in(state)
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if name not in aliases
    }
    contents = json.dumps({"layers": layers, "aliases": aliases})
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(FORMAT_VERSION),
        _CONTENTS_KEY: contents,
        _CHECKSUM_KEY: _checksum(contents, tensors),
    }
    file = _file(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".saving-") as folder:
        partial = Path(folder, file.name)
        _safetensors().torch.save_file(tensors, partial, metadata)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(file)


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each layer's format, and the state dict."""
    safetensors = _safetensors()
    try:
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            version = metadata.get(_VERSION_KEY)
            if version is None:
                raise _MisfitError("was not written by save_quantized")
            if version.isdecimal() and int(version) > FORMAT_VERSION:
                raise _MisfitError(
                    f"has format version {version}, and this release reads up to {FORMAT_VERSION};"
                    " upgrade warpsmith"
                )
            # Copies, so that the model does not depend on a mapped file.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _MisfitError(f"is damaged, or is no safetensors file ({error})") from None
    contents = metadata.get(_CONTENTS_KEY, "")
    if version != "1" or metadata.get(_CHECKSUM_KEY) != _checksum(contents, tensors):
        raise _MisfitError("is damaged: its checksum or its version is wrong")
    try:
        described = json.loads(contents)
        tensors |= {name: tensors[first] for name, first in described["aliases"].items()}
        for layer in described["layers"].values():
            check_format(layer["bits"], layer["group_size"])
            int(layer["in_features"])
    except (AttributeError, BadArgument, KeyError, TypeError, ValueError) as error:
        raise _MisfitError(f"is damaged: its list of contents makes no sense ({error})") from None
    return described["layers"], tensors


def _plan(
    model: nn.Module, layers: dict[str, Any], tensors: dict[str, Tensor]
) -> list[tuple[list[str], QuantizedWeight]]:
    """The layers to replace, with their weights still on the CPU, if everything fits."""
    state = model.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        raise _MisfitError("cannot go into a model on the meta device")
    wanted = {name: tuple(tensor.shape) for name, tensor in state.items()}
    planned = []
    for names in names_by_module(model):
        module = model.get_submodule(names[0])
        if names[0] not in layers:
            continue
        old = module.quantized if isinstance(module, QuantizedLinear) else matrix_of(module)
        bits, size, depth = (layers[names[0]][key] for key in ("bits", "group_size", "in_features"))
        if old is None or old.shape[1] != depth or not has_known_forward(module):
            raise _MisfitError(
                f"has a linear layer of {depth} inputs at `{names[0]}`; not so the model"
            )
        for name in names:
            wanted.pop(f"{name}.weight", None)
            shapes = stored_shapes(old.shape[0], depth, bits, size)
            wanted[f"{name}.codes"], wanted[f"{name}.groups"] = shapes
        codes, groups = (tensors.get(f"{names[0]}.{part}") for part in ("codes", "groups"))
        if (
            codes is None
            or groups is None
            or (codes.dtype, groups.dtype) != (torch.uint8, torch.int32)
        ):
            raise _MisfitError(f"is damaged: `{names[0]}` has no codes or groups")
        planned.append((names, QuantizedWeight(codes, groups, bits, size, depth, old.dtype)))
    for name in sorted({*wanted, *tensors}):
        found = tuple(tensors[name].shape) if name in tensors else None
        if found != wanted.get(name):
            here, there = ("absent" if s is None else s for s in (found, wanted.get(name)))
            raise _MisfitError(f"is of another model: `{name}` is {here} in it, and {there} here")
    kept = {name: tensor for name, tensor in state.items() if name in wanted}
    for name, first in _aliases_in(kept).items():
        if not torch.equal(tensors[name], tensors[first]):
            raise _MisfitError(f"is of another model: `{name}` is tied to `{first}` only here")
    return planned


def load_quantized(model: Model, path: str | os.PathLike[str]) -> Model:
    """Loads what `save_quantized` wrote into a model of that architecture, quantised or not, in
    place. The model keeps its devices and dtypes, and is untouched if the file is refused.
    """
    check_model("load_quantized", model)
    file = _file(path)
    if not file.is_file():
        raise FileNotFoundError(f"warpsmith.load_quantized: there is no file {file}")
    try:
        layers, tensors = _read(file)
        planned = _plan(model, layers, tensors)
    except _MisfitError as misfit:
        raise ValueError(f"warpsmith.load_quantized: {file} {misfit}") from None
    for names, weight in planned:
        old = model.get_submodule(names[0])
        device = (old.codes if isinstance(old, QuantizedLinear) else old.weight).device
        replace_layer(model, names, weight.to(device))  # type: ignore[arg-type]
    model.load_state_dict(tensors)
    return model

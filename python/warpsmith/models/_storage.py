"""A quantised model in one safetensors file. docs/quantization.md describes the format."""

import contextlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ..ops._checks import BadArgument
from ..quantization.format import VERSION, check_description
from ._patching import check_model
from ._state import formats_of, is_sharded, plain_name, unwrapped, whole_state

_VERSION_KEY = "warpsmith_format_version"
_CONTENTS_KEY = "warpsmith_contents"
_CHECKSUM_KEY = "warpsmith_checksum"
_NAME_IN_FOLDER = "quantized.safetensors"


_PARTIAL = ".saving-"
# A folder that is younger may belong to a save that has not yet taken its lock.
_SECONDS_TO_LOCK = 60


class MisfitError(Exception):
    """Continues the sentence that begins with the file's name."""


def file_at(path: str | os.PathLike[str]) -> Path:
    is_folder = os.fspath(path).endswith(("/", os.sep))
    path = Path(path).expanduser()
    return path / _NAME_IN_FOLDER if is_folder or path.is_dir() else path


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


def aliases_in(state: dict[str, Tensor]) -> dict[str, str]:
    """For each name of a tensor but its first, the first."""
    first_names: dict[object, str] = {}
    firsts = {}
    for name, x in state.items():
        place = id(x) if x.is_meta else (x.device, x.data_ptr(), x.dtype, x.shape, x.stride())
        firsts[name] = first_names.setdefault(place, name)
    return {name: first for name, first in firsts.items() if first != name}


def _sweep(folder: Path) -> None:
    """Removes what killed saves left. A lock ends with its process."""
    for partial in folder.glob(_PARTIAL + "?" * 8):
        with contextlib.suppress(OSError, Timeout):
            has_begun = any(file.name != ".lock" for file in partial.iterdir())
            if has_begun or time.time() - partial.stat().st_mtime > _SECONDS_TO_LOCK:
                with FileLock(partial / ".lock", timeout=0):
                    shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """A place to write to, which becomes `file` once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    _sweep(file.parent)
    with (
        tempfile.TemporaryDirectory(dir=file.parent, prefix=_PARTIAL) as folder,
        FileLock(Path(folder, ".lock")),
    ):
        partial = Path(folder, "weights")
        partial.touch()
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(file)


def _write(file: Path, layers: dict[str, Any], state: dict[str, Tensor]) -> None:
    aliases = aliases_in(state)
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if name not in aliases
    }
    contents = json.dumps({"layers": layers, "aliases": aliases})
    metadata = {
        "format": "pt",
        _VERSION_KEY: str(VERSION),
        _CONTENTS_KEY: contents,
        _CHECKSUM_KEY: _checksum(contents, tensors),
    }
    with _replacing(file) as partial:
        _safetensors().torch.save_file(tensors, partial, metadata)


def save_quantized(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the whole state dict to one file; in a folder, to `quantized.safetensors`.

    An earlier file stays whole until the new one is. Under FSDP2 every process calls this, and
    the first writes.
    """
    check_model("save_quantized", model)
    model = unwrapped(model)
    if not (layers := formats_of(model)):
        raise ValueError("warpsmith.save_quantized: `model` has no quantised layer")
    state = whole_state(model)
    for name in layers:
        state.pop(f"{name}.weight", None)
    for name, tensor in state.items():
        if type(tensor) is not Tensor or tensor.is_meta:
            raise ValueError(f"warpsmith.save_quantized: `{name}` is not a tensor that holds data")
    if not any(map(is_sharded, model.parameters())):
        return _write(file_at(path), layers, state)
    try:
        if torch.distributed.get_rank() == 0:
            _write(file_at(path), layers, state)
    finally:
        torch.distributed.barrier()


def read_tensor(file: Path | str, name: str, device: torch.device | str = "cpu") -> Tensor:
    """A copy, so that the model does not depend on a mapped file. Mapped anew for each tensor, the
    file does not count as memory in use.
    """
    with _safetensors().safe_open(file, "pt") as opened:
        return opened.get_tensor(name).to(device, copy=True)


def read(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each layer's format, and the state dict."""
    safetensors = _safetensors()
    try:
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            version = metadata.get(_VERSION_KEY)
            if version is None:
                raise MisfitError("was not written by save_quantized")
            if version.isdecimal() and int(version) > VERSION:
                raise MisfitError(
                    f"has format version {version}, and this release reads up to {VERSION};"
                    " upgrade warpsmith"
                )
            names = list(opened.keys())
        tensors = {name: read_tensor(file, name) for name in names}
    except safetensors.SafetensorError as error:
        raise MisfitError(f"is damaged, or is no safetensors file ({error})") from None
    contents = metadata.get(_CONTENTS_KEY, "")
    is_known = version.isdecimal() and int(version) >= 1
    if not is_known or metadata.get(_CHECKSUM_KEY) != _checksum(contents, tensors):
        raise MisfitError("is damaged: its checksum or its version is wrong")
    try:
        described = json.loads(contents)
        tensors |= {name: tensors[first] for name, first in described["aliases"].items()}
        for layer in described["layers"].values():
            check_description(layer)
    except (AttributeError, BadArgument, KeyError, TypeError, ValueError) as error:
        raise MisfitError(f"is damaged: its list of contents makes no sense ({error})") from None
    layers = {plain_name(name): layer for name, layer in described["layers"].items()}
    return layers, {plain_name(name): tensor for name, tensor in tensors.items()}

"""Keeps what `warpsmith tune` measured in the cache, and gives it to the binding."""

import json
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from . import cache, sources

_FOLDER = "tuned"
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Crossovers(NamedTuple):
    """For one kind of call, as the library names it. The lead changes at each of `flops`."""

    gpu: str
    family: str
    kind: str
    dtype: str
    wins_smallest: bool
    flops: list[float]


def _version() -> str:
    """A measurement holds for our kernels and for PyTorch's, as they were."""
    return sources.digest(sources.csrc_hash(), str(torch.__version__))


def _read(path: Path) -> list[Crossovers]:
    try:
        return [
            Crossovers(str(gpu), str(family), str(kind), dtype, bool(wins), sorted(map(float, at)))
            for gpu, family, kind, dtype, wins, at in json.loads(path.read_bytes())
            if _DTYPES[dtype]
        ]
    except (OSError, ValueError, TypeError, KeyError) as error:
        message = f"warpsmith ignores {path}, which is damaged ({error}). Run `warpsmith tune`."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return []


def _files(pattern: str = "*") -> list[Path]:
    folders = {folder for root in cache.roots() if (folder := root / _FOLDER).is_dir()}
    return sorted(path for x in folders for path in x.glob(f"{_version()}-{pattern}.json"))


def stored() -> list[Crossovers]:
    """Of every GPU that was tuned with this version."""
    return [entry for path in _files() for entry in _read(path)]


def replace(gpu: str, family: str, entries: Sequence[Crossovers]) -> None:
    """With no entries, the built-in rules hold again."""
    key = sources.digest(gpu, family)
    folder = cache.writable_root(parts=[_FOLDER]) / _FOLDER if entries else None
    target = folder and folder / f"{_version()}-{key}.json"
    if target:
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(entries, file)
        Path(file.name).replace(target)
    for path in set(_files(key)) - {target}:
        path.unlink(missing_ok=True)


def follow(binding: ModuleType, entries: Iterable[Crossovers] | None = None) -> None:
    """Makes `auto` follow those entries, or else the stored ones."""
    binding.follow_crossovers(
        [
            (x.gpu, x.kind, _DTYPES[x.dtype], x.wins_smallest, x.flops)
            for x in (stored() if entries is None else entries)
        ]
    )

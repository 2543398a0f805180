"""Finds or builds the native parts and loads them, once for the process."""

import ctypes
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from . import architectures, binding, cache, crossovers, driver, imitation, sources, toolchain
from .errors import BuildError, UnavailableError
from .library import Library, Recipe

# The loaded binding, or None.
module: ModuleType | None = None
# Why the last attempt failed, with the remedy. Ops do not try again; `build` does.
error: str | None = None

_lock = threading.RLock()
_on_load: list[Callable[[ModuleType], None]] = []
_known_unbuilt = False


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def on_load(callback: Callable[[ModuleType], None]) -> None:
    with _lock:
        _on_load.append(callback)
        if module is not None:
            callback(module)


def _cache_name(source_hash: str) -> str:
    return "-".join(filter(None, ["kernels", source_hash, imitation.older_code()]))


def find_library() -> Library | None:
    """One built from these very sources: by `warpsmith build`, or else by the install."""
    if sys.platform != "linux":
        return None
    source_hash = sources.library_hash()
    for prefix in filter(None, (cache.find(_cache_name(source_hash)), sources.BUILT)):
        library = Library.at(prefix)
        if library is None or library.manifest.source_hash != source_hash:
            continue
        if imitation.suits(library.manifest.architectures):
            return library
    return None


def why_no_library() -> str:
    if sys.platform != "linux":
        return "The kernels are built with nvcc on Linux only; here every op runs in PyTorch."
    try:
        toolchain.find_cuda_compiler()
    except UnavailableError as missing:
        return f"The kernels are not built: {missing} Then run `warpsmith build`."
    return "The kernels are not built. Run `warpsmith build`, which compiles them with nvcc."


def find_binding() -> Path | None:
    stamp = binding.stamp()
    folders = filter(None, (cache.find(stamp), sources.BUILT / stamp))
    return next(
        (path for folder in folders if (path := folder / binding.FILE_NAME).is_file()), None
    )


def _build_library() -> Library:
    if sys.platform != "linux":
        raise UnavailableError(why_no_library())
    recipe = Recipe.for_this_machine()
    name = _cache_name(sources.library_hash())
    cached = cache.find(name)
    prefix = cache.build_once(
        name,
        recipe.build,
        what=f"the kernels for {', '.join(recipe.architectures)} (minutes, on few cores)",
        work_key="kernels-" + sources.digest(sources.CSRC, recipe),
        replace=cached is not None,
    )
    library = Library.at(prefix)
    if library is None:
        raise BuildError(f"The kernels were built, but {prefix} does not hold them.")
    return library


def _build_binding(library: Library, *, replace: bool) -> Path:
    binding.require_tools()
    stamp = binding.stamp()
    cached = cache.find(stamp)
    folder = cache.build_once(
        stamp,
        partial(binding.build, library),
        what=f"the binding for PyTorch {torch.__version__} (once; about a minute)",
        work_key="binding-" + sources.digest(sources.CSRC, torch.__file__, str(torch.__version__)),
        replace=replace or (cached is not None and not (cached / binding.FILE_NAME).is_file()),
    )
    return folder / binding.FILE_NAME


def _import(library: Library, path: Path) -> None:
    global module
    try:
        # Loaded first, the library satisfies the binding's need for it wherever either one lies.
        ctypes.CDLL(str(library.file))
        spec = importlib.util.spec_from_file_location(binding.MODULE_NAME, path)
        assert spec is not None and spec.loader is not None
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except (ImportError, OSError) as failure:
        raise UnavailableError(
            f"The native build does not load ({failure}). Run `warpsmith build --force`."
        ) from failure
    crossovers.follow(loaded)
    for callback in _on_load:
        callback(loaded)
    module = loaded


def load(*, may_build: bool = True) -> ModuleType | None:
    """The binding, built first if need be; or None, with the reason in `error`."""
    global error, _known_unbuilt
    if module is not None or error is not None or (_known_unbuilt and not may_build):
        return module
    with _lock:
        if module is not None or error is not None:
            return module
        try:
            library = find_library()
            path = find_binding() if library else None
            if path is None and not may_build:
                _known_unbuilt = True
                return None
            if library is None:
                raise UnavailableError(why_no_library())
            _import(library, path or _build_binding(library, replace=False))
        except UnavailableError as failure:
            error = str(failure)
        except (BuildError, OSError) as failure:
            error = f"{failure}\nCorrect that, then run `warpsmith build`."
    return module


def build(*, force: bool = False) -> Library:
    """Builds what is missing or does not suit the visible GPUs, and loads it, or raises."""
    global error
    with _lock:
        library = None if force else find_library()
        if library is None or not all(
            architectures.covers(library.manifest.architectures, capability)
            for capability in driver.visible_capabilities()
        ):
            library = _build_library()
        path = (None if force else find_binding()) or _build_binding(library, replace=force)
        if module is None:
            _import(library, path)
        error = None
        return library

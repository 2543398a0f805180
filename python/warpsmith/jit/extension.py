"""`load_inline` and `load`: PyTorch extensions, built on first use and cached."""

import importlib.util
import json
import os
import platform
import re
import shlex
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._native import architectures, driver, sources, store, toolchain
from ._extension_build import Build, Extension, Text, Unit
from ._source import CompileError, PathLike, absolute_paths, read_source, tidied

Flags = Sequence[str] | None

_CPP_HEADERS = "#include <torch/extension.h>"
_CUDA_HEADERS = "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>"

# What this process has loaded, by the library's file name; and which library has each namespace.
_loaded: dict[str, Any] = {}
_namespaces: dict[str, str] = {}


def _texts(argument: str, given: str | Sequence[str] | None) -> list[Text]:
    if given is None or isinstance(given, str):
        labelled = {argument: given or ""}
    else:
        labelled = {f"{argument}[{index}]": text for index, text in enumerate(given)}
    for label, text in labelled.items():
        if not isinstance(text, str):
            raise TypeError(
                f"warpsmith.jit.load_inline: `{label}` is of type {type(text).__name__}; "
                "wanted source text. For files, use jit.load."
            )
    return [Text(label, tidied(text)) for label, text in labelled.items() if text.strip()]


def _bindings(
    functions: str | Sequence[str] | Mapping[str, str], wrapped: bool, gil_not_used: bool
) -> Text:
    names = [functions] if isinstance(functions, str) else functions
    docstrings = names if isinstance(names, Mapping) else {name: name for name in names}
    tag = ", pybind11::mod_gil_not_used()" if gil_not_used else ""
    lines = [f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{tag}) {{"]
    for name, docstring in docstrings.items():
        function = f"torch::wrap_pybind_function({name})" if wrapped else name
        lines.append(f'm.def("{name}", {function}, {json.dumps(docstring, ensure_ascii=False)});')
    return Text("the binding of `functions`", "\n".join([*lines, "}"]))


def _words(flags: Flags) -> tuple[str, ...]:
    """PyTorch gives flags to a shell, so scripts have such as "-Xptxas -v" in one string."""
    listed = [flags] if isinstance(flags, str) else flags or []
    return tuple(word for flag in listed for word in shlex.split(flag, posix=not toolchain.WINDOWS))


def _key(extension: Extension) -> str:
    """Found without running a compiler, which would take longer than all the rest of a load."""
    chosen_by = (
        *toolchain.OVERRIDES,
        "TORCH_CUDA_ARCH_LIST",
        "NVCC_PREPEND_FLAGS",
        "NVCC_APPEND_FLAGS",
        "CPATH",
        "CPLUS_INCLUDE_PATH",
        "LIBRARY_PATH",
    )
    follows_gpus = extension.with_cuda and not architectures.listed()
    flags = (*extension.cflags, *extension.cuda_cflags, *extension.ldflags)
    may_be_relative = any(re.match(r"-[ILi]|--include|[^-]", flag) for flag in flags)
    return sources.digest(
        extension,
        [os.environ.get(name) for name in chosen_by],
        driver.visible_capabilities() if follows_gpus else None,
        Path.cwd() if may_be_relative else None,
        str(torch.__version__),
        torch.version.git_version,
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.machine(),
        sources.CSRC,
        store.hash_of(Path(__file__).with_name("_extension_build.py")),
    )


def _claim_namespaces(extension: Extension, library: str) -> None:
    """A second TORCH_LIBRARY for one namespace would end the process as it loads."""
    contents = (unit.content for unit in extension.units)
    text = "\n".join(
        read_source(content) if isinstance(content, Path) else "\n".join(t.text for t in content)
        for content in contents
    )
    for name in re.findall(r"^\s*TORCH_LIBRARY(?:_FRAGMENT)?\s*\(\s*(\w+)", text, re.M):
        is_fragment = not re.search(rf"TORCH_LIBRARY\s*\(\s*{name}\b", text)
        namespace = extension.name if name == "TORCH_EXTENSION_NAME" else name
        claim = f"{namespace} {extension.name}" if is_fragment else namespace
        if _namespaces.setdefault(claim, library) != library:
            raise RuntimeError(
                f"warpsmith.jit: this process has loaded another TORCH_LIBRARY({namespace}), and "
                "PyTorch cannot replace one. Rename it or restart Python; or bind with "
                "`functions=` and make the op with jit.op."
            )


def _import(extension: Extension, entry: Path) -> Any:
    (library,) = entry.glob("library_*")
    if library.name in _loaded:
        return _loaded[library.name]
    _claim_namespaces(extension, library.name)
    try:
        if extension.is_python_module:
            # pybind11 remembers modules by name. Only its last part must be the extension's.
            spec = importlib.util.spec_from_file_location(
                f"{library.stem}.{extension.name}", library
            )
            assert spec is not None and spec.loader is not None
            loaded: Any = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(loaded)
        else:
            torch.ops.load_library(str(library))
            loaded = str(library)
    except (ImportError, OSError) as failure:
        missing = re.search(r"undefined symbol: (\w+)", f"{failure} {failure.__cause__}")
        if missing is None:
            raise
        for claim in [claim for claim, owner in _namespaces.items() if owner == library.name]:
            del _namespaces[claim]
        raise CompileError(
            f"{extension.name} does not link: `{torch._C._demangle(missing[1])}` is declared, but "
            "not defined with those types. If a library defines it, add that to `extra_ldflags`."
        ) from None
    _loaded[library.name] = loaded
    return loaded


def _obtain(extension: Extension, build_directory: PathLike | None, verbose: bool) -> Any:
    if not (extension.name.isidentifier() and extension.name.isascii()):
        raise ValueError(f"warpsmith.jit: `name` is {extension.name!r}; wanted a C identifier")
    if not extension.units:
        raise ValueError(f"warpsmith.jit: {extension.name} has no source")
    return store.obtain(
        _key(extension),
        lambda staged, final: Build(extension, staged, final, verbose).run(),
        lambda entry: _import(extension, entry),
        extension.name,
        Path(build_directory).absolute() if build_directory else None,
    )


def _refuse(**unsupported: object) -> None:
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"warpsmith.jit does not take `{name}`; use torch.utils.cpp_extension")


def _describe(
    name: str,
    units: Sequence[Unit],
    flags: Sequence[Flags],
    includes: Sequence[PathLike] | None,
    with_cuda: bool | None,
    is_python_module: bool,
    debug: bool,
) -> Extension:
    cflags, cuda_cflags, ldflags = map(_words, flags)
    with_cuda = bool(with_cuda) or any(unit.is_cuda for unit in units)
    return Extension(
        name,
        tuple(units),
        cflags,
        cuda_cflags,
        ldflags,
        absolute_paths(includes),
        with_cuda,
        is_python_module,
        debug,
    )


def include_paths() -> list[str]:
    """Where the `device/` headers are, for a build of your own."""
    return [str(sources.CSRC)]


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str] | None,
    cuda_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[PathLike] | None = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
    *,
    debug: bool = False,
    sycl_sources: None = None,
    extra_sycl_cflags: None = None,
    with_sycl: None = None,
) -> Any:
    """As `torch.utils.cpp_extension.load_inline`; `keep_intermediates` and `use_pch` do nothing.

    The source may include warpsmith's `device/` headers. With no `cpp_sources`, `functions` are
    bound where `cuda_sources` defines them. `debug` builds for cuda-gdb.
    """
    _refuse(sycl_sources=sycl_sources, extra_sycl_cflags=extra_sycl_cflags, with_sycl=with_sycl)
    cpp, cuda = _texts("cpp_sources", cpp_sources), _texts("cuda_sources", cuda_sources)
    binds_in_cuda = functions is not None and bool(cuda) and not cpp
    if functions is not None:
        bindings = _bindings(functions, with_pytorch_error_handling, gil_not_used)
        (cuda if binds_in_cuda else cpp).append(bindings)
    cuda_headers = f"{_CPP_HEADERS}\n{_CUDA_HEADERS}" if binds_in_cuda else _CUDA_HEADERS
    units = [
        Unit(
            is_cuda, (*([] if no_implicit_headers else [Text("implicit headers", headers)]), *texts)
        )
        for is_cuda, headers, texts in ((True, cuda_headers, cuda), (False, _CPP_HEADERS, cpp))
        if texts
    ]
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
    extension = _describe(
        name, units, flags, extra_include_paths, with_cuda, is_python_module, debug
    )
    return _obtain(extension, build_directory, verbose)


def load(
    name: str,
    sources: PathLike | Sequence[PathLike],
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[PathLike] | None = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    debug: bool = False,
    extra_sycl_cflags: None = None,
    with_sycl: None = None,
) -> Any:
    """As `load_inline`, for files. A change to one, or to a header it includes, loads anew."""
    _refuse(is_standalone=is_standalone, extra_sycl_cflags=extra_sycl_cflags, with_sycl=with_sycl)
    files = absolute_paths(sources)
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"warpsmith.jit.load: `sources` has {file}, which is no file")
    units = [Unit(file.suffix == ".cu", file) for file in files]
    flags = (extra_cflags, extra_cuda_cflags, extra_ldflags)
    extension = _describe(
        name, units, flags, extra_include_paths, with_cuda, is_python_module, debug
    )
    return _obtain(extension, build_directory, verbose)

"""`kernel`: plain CUDA C++ as a function of tensors."""

import dataclasses
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._native import architectures
from ..errors import UnsupportedError
from ..ops._checks import BadArgument
from . import _gpu
from ._gpu import Dim3, Resources
from ._nvrtc import Binary, Program, compile_for
from ._signature import tensor_in
from ._source import absolute_paths, read_source, tidied

Dims = int | Sequence[int]
Constants = Mapping[str, int | float | str]

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)


def _dim3(name: str, value: Any, least: int, largest: Dim3) -> Dim3:
    sizes = list(value) if isinstance(value, tuple | list) else [value]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(n, numbers.Integral) for n in sizes):
        raise BadArgument(TypeError, name, f"is {value!r}", "an integer, or up to three")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    if min(x, y, z) < least or x > largest[0] or y > largest[1] or z > largest[2]:
        raise BadArgument(ValueError, name, f"is {value}", f"sizes from {least} to {largest}")
    return x, y, z


def _capability_without_gpu() -> str:
    return max(architectures.parse(architectures.listed() or architectures.DEFAULT[-1]), key=float)


def _macro_value(value: int | float | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Kernel:
    """A compiled kernel. Call it as `k(*arguments, grid=…, block=…)`."""

    def __init__(self, program: Program, constants: Constants, max_registers: int | None) -> None:
        self._base, self.constants, self.max_registers = program, dict(constants), max_registers
        self.name = program.name
        for name in constants:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise ValueError(f"warpsmith.jit: `constants` has {name!r}; wanted a macro's name")
        macros = "\n".join(f"#define {name} {_macro_value(v)}" for name, v in constants.items())
        cap = [] if max_registers is None else [f"--maxrregcount={max_registers}"]
        self._program = dataclasses.replace(
            program, options=(*program.options, *cap), macros=macros
        )
        self._binaries: dict[str, Binary] = {}
        self._functions: dict[int, _gpu.Function] = {}

        device = _gpu.current()
        capability = _capability_without_gpu() if device is None else _gpu.capability(device)
        binary = self._binary(capability)
        self.parameters = binary.parameters
        self.log = binary.log  # the compiler's warnings
        if device is not None:
            self.loaded_on(device)  # now, in case the first call is captured in a graph

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(p.name for p in self.parameters)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._base, self.constants, self.max_registers)

    def with_options(
        self, constants: Constants | None = None, max_registers: int | None = None
    ) -> "Kernel":
        """The same source, compiled with these in place of its own."""
        merged = {**self.constants, **(constants or {})}
        return Kernel(self._base, merged, max_registers or self.max_registers)

    def _binary(self, capability: str) -> Binary:
        if capability not in self._binaries:
            self._binaries[capability] = compile_for(self._program, capability)
        return self._binaries[capability]

    def loaded_on(self, device: int | None) -> _gpu.Function:
        """Its launches are not checked."""
        device = _gpu.current() if device is None else device
        if device is None:
            raise UnsupportedError(
                f"The kernel {self.name} compiles, but there is no GPU to run it"
            )
        if device not in self._functions:
            self._functions[device] = _gpu.Function(self._binary(_gpu.capability(device)), device)
        return self._functions[device]

    def _device_of(self, arguments: Sequence[Any]) -> int | None:
        device = None
        for parameter, argument in zip(self.parameters, arguments, strict=True):
            if parameter.is_pointer and (tensor := tensor_in(argument)) is not None:
                index = _gpu.index_of(tensor)
                if index is None or device not in (None, index):
                    wanted = "a tensor on " + ("a CUDA GPU" if device is None else f"cuda:{device}")
                    raise BadArgument(
                        RuntimeError, parameter.name, f"is on {tensor.device}", wanted
                    )
                device = index
        return device

    def _check_fit(self, function: _gpu.Function, block: Dim3, shared_memory: Any) -> None:
        if math.prod(block) > function.most_threads:
            wanted = f"at most {function.most_threads}, given its registers and launch bounds"
            raise BadArgument(ValueError, "block", f"has {math.prod(block)} threads", wanted)
        most = function.most_shared_memory
        if not isinstance(shared_memory, numbers.Integral) or not 0 <= int(shared_memory) <= most:
            raise BadArgument(
                ValueError, "shared_memory", f"is {shared_memory!r}", f"0 to {most} bytes"
            )

    def __call__(self, *arguments: Any, grid: Dims, block: Dims, shared_memory: int = 0) -> None:
        """Launches on the tensors' GPU and its current stream. `shared_memory` is dynamic bytes."""
        if len(arguments) != len(self.parameters):
            raise TypeError(
                f"{self!r} takes {len(self.parameters)} arguments; got {len(arguments)}"
            )
        try:
            blocks = _dim3("grid", grid, 0, _LARGEST_GRID)
            threads = _dim3("block", block, 1, _LARGEST_BLOCK)
            device = self._device_of(arguments)
            packed = [p.pack(value) for p, value in zip(self.parameters, arguments, strict=True)]
            function = self.loaded_on(device)
            self._check_fit(function, threads, shared_memory)
        except BadArgument as bad:
            raise bad.kind(f"{self.name}: {bad}") from None
        if all(blocks):
            function.launch(blocks, threads, int(shared_memory), packed)

    def resources(
        self, block: Dims, shared_memory: int = 0, device: int | None = None
    ) -> Resources:
        """Registers, memory, occupancy and what limits it, for such a launch."""
        threads = block if isinstance(block, int) else math.prod(block)
        return self.loaded_on(device).resources(threads, shared_memory)


def kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    constants: Constants | None = None,
    max_registers: int | None = None,
    include_paths: Sequence[str | os.PathLike[str]] = (),
    options: Sequence[str] = (),
    debug: bool = False,
) -> Kernel:
    """Compiles the `__global__` function `name`, such as "scale<float>", with NVRTC.

    `source` is text, or a `Path`. It may include CUDA's headers and warpsmith's `device/` ones.
    `constants` become macros, `options` go to NVRTC, and `debug` builds for cuda-gdb.
    """
    if not isinstance(source, str | os.PathLike) or not isinstance(name, str):
        raise TypeError("warpsmith.jit.kernel: wanted source text or a Path, and a kernel's name")
    if isinstance(source, str) and re.fullmatch(r"[^\n;{#]*\.cuh?", source):
        source = Path(source)
    file = None if isinstance(source, str) else Path(source).absolute()
    text = read_source(file) if file else tidied(str(source))
    flags = ([options] if isinstance(options, str) else list(options)) + ["-G"] * debug
    program = Program(text, name.strip(), tuple(flags), absolute_paths(include_paths), file)
    return Kernel(program, constants or {}, max_registers)

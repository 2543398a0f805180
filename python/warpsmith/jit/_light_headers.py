"""Spares nvcc the part of `torch/extension.h` that a kernel's file seldom uses.

That is the C++ frontend and pybind11, which nvcc parses three times over. Source that does need
them fails to compile without, and is then compiled as written. What could compile and yet mean
something else is left alone: pybind11 without PyTorch's casters, tests of macros, others' headers.
"""

import re

_WHOLE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*[<\"]torch/(?:extension|torch|all)\.h[>\"]", re.M)
_LIGHT = "#include <torch/types.h>"
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*(\S*)", re.M)
_KNOWN_HEADER = re.compile(
    r"[<\"](?:(?:ATen|c10|cub|cuda|thrust|device|core)/\S+|torch/types\.h|cuda\w*\.h|mma\.h)[>\"]"
    r"|<\w+>|<(?:std\w+|math|float|assert|cooperative_groups)\.h>"
)
_DOUBTFUL = re.compile(r"\bpy::|\bPy|pybind|PYBIND|^[ \t]*#[ \t]*(?:el)?if(?!.*__CUDA)", re.M)


def lightened(source: str) -> str | None:
    """`source` with the lighter header, line for line; None if that is no help or not safe."""
    light, replaced = _WHOLE.subn(_LIGHT, source)
    is_plain = all(map(_KNOWN_HEADER.fullmatch, _INCLUDE.findall(light)))
    code = re.sub(r"//.*|^#line .*", "", light, flags=re.M)
    return light if replaced and is_plain and not _DOUBTFUL.search(code) else None

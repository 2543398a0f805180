"""Writes the CUDA kernel for expression trees. Nothing of the user's text gets into it."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from ._expression import Node, in_order
from ._functions import FUNCTIONS

THREADS = 256

_SOURCE = """\
#include "jit/elementwise.cuh"

namespace warpsmith::jit {{

using Result = {result};

template <int N, class Position>
WS_DEVICE void apply(Position first, {references}) {{
  float {arrays};
  {reads}
#pragma unroll
  for (int i = 0; i < N; ++i) {{
    {formula}
  }}
  {writes}
}}

__global__ void __launch_bounds__({threads}) {name}(int64_t count, {parameters}) {{
  for_own_vector<{width}, {position}>(
      count, [&](auto first) {{ apply<{width}>(first, {names}); }},
      [&](auto first) {{ apply<1>(first, {names}); }});
}}

}}  // namespace warpsmith::jit
"""


class Specialisation(NamedTuple):
    """The C++ types that one kernel is compiled for, and the elements that a thread takes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    result: str
    position: str
    width: int


def _literal(value: float) -> str:
    rounded = ctypes.c_float(value).value
    if math.isnan(rounded):
        return "not_a_number()"
    if math.isinf(rounded):
        return "minus_infinity()" if rounded < 0 else "-minus_infinity()"
    return f"{rounded!r}F"


def _formula(inputs: Sequence[Node], roots: Sequence[Node]) -> list[str]:
    names = {node.identity: f"x{index}[i]" for index, node in enumerate(inputs)}
    lines: list[str] = []
    for node in in_order(roots):
        if node.identity not in names:
            if isinstance(node.value, float):
                value = _literal(node.value)
            else:
                operands = (names[operand.identity] for operand in node.operands)
                value = FUNCTIONS[node.function].cuda.format(*operands)
            names[node.identity] = f"v{len(lines)}"
            lines.append(f"const float {names[node.identity]} = {value};")
    return [*lines, *(f"y{index}[i] = {names[root.identity]};" for index, root in enumerate(roots))]


def kernel_source(
    name: str, inputs: Sequence[Node], roots: Sequence[Node], types: Specialisation
) -> str:
    """A kernel of the element count, each input, and a pointer for each root."""
    ins, outs = list(enumerate(types.inputs)), list(enumerate(types.outputs))
    pointers = [f"{kind}* out{i}" for i, kind in outs]
    return _SOURCE.format(
        name=name,
        threads=THREADS,
        result=types.result,
        width=types.width,
        position=types.position,
        parameters=", ".join(
            [*(f"const __grid_constant__ {kind} in{i}" for i, kind in ins), *pointers]
        ),
        references=", ".join([*(f"const {kind}& in{i}" for i, kind in ins), *pointers]),
        names=", ".join([*(f"in{i}" for i, _ in ins), *(f"out{i}" for i, _ in outs)]),
        arrays=", ".join([*(f"x{i}[N]" for i, _ in ins), *(f"y{i}[N]" for i, _ in outs)]),
        reads="\n  ".join(f"in{i}.read(first, x{i});" for i, _ in ins),
        formula="\n    ".join(_formula(inputs, roots)),
        writes="\n  ".join(f"write(out{i} + first, y{i});" for i, _ in outs),
    )

"""The host compilers that an nvcc accepts, as its crt/host_config.h states them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class HostLimits(NamedTuple):
    """The newest major versions of GCC and Clang, and the range of MSVC's _MSC_VER."""

    gcc: float = math.inf
    clang: float = math.inf
    oldest_msvc: float = 0
    newest_msvc: float = math.inf


def _newest(refusals: str, macro: str) -> float:
    """From a condition such as `__GNUC__ > 15`. The general one follows any vendor's own."""
    bounds = re.findall(rf"{macro}\s*>(=?)\s*(\d+)", refusals)
    return int(bounds[-1][1]) - len(bounds[-1][0]) if bounds else math.inf


def read_limits(include_folders: Iterable[Path]) -> HostLimits:
    """Without the header nothing is ruled out, and nvcc has the last word."""
    for folder in include_folders:
        header = folder / "crt" / "host_config.h"
        if header.is_file():
            text = header.read_text(errors="replace")
            refusals = " ".join(re.findall(r"#\s*if\b(.*)\s+#\s*error -- unsupported", text))
            oldest = re.search(r"_MSC_VER\s*<\s*(\d+)", refusals)
            return HostLimits(
                _newest(refusals, "__GNUC__"),
                _newest(refusals, "__clang_major__"),
                int(oldest[1]) if oldest else 0,
                _newest(refusals, "_MSC_VER"),
            )
    return HostLimits()

"""Which GPUs to build for."""

import os
import re
import sys
from collections.abc import Collection

from .driver import visible_capabilities
from .errors import UnavailableError

DEFAULT = ("7.5", "8.0", "9.0a+PTX")
_OLDEST = 7.5
# The names that PyTorch accepts in TORCH_CUDA_ARCH_LIST.
_NAMED = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def parse(text: str) -> dict[str, bool]:
    """From a list such as "8.0;9.0a+PTX" to each capability, and whether it gets PTX."""
    wanted: dict[str, bool] = {}
    for word in re.split(r"[;,\s]+", text.strip("; ,")):
        for entry in _NAMED.get(word, word).split():
            match = re.fullmatch(r"(\d+\.\d)[af]?(\+PTX)?", entry)
            if match is None:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST has {word!r}; wanted entries such as 8.0 or 9.0a+PTX"
                )
            wanted[match[1]] = wanted.get(match[1], False) or bool(match[2])
    return wanted


def listed() -> str:
    """TORCH_CUDA_ARCH_LIST, or "" if it leaves the choice to the visible GPUs."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return "" if text == "native" else text


def choose(supported: Collection[str]) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else DEFAULT; of those, what nvcc supports."""
    wanted = parse(listed() or " ".join(visible_capabilities() or DEFAULT))
    usable = {name for name in supported if float(name) >= _OLDEST}
    chosen = {name: ptx for name, ptx in wanted.items() if name in usable}
    newest = max(usable, key=float, default=None)
    for name in sorted(wanted.keys() - usable):
        if newest is not None and float(name) > float(newest):
            chosen[newest] = True  # the driver translates PTX for a GPU newer than the toolkit
        else:
            print(f"warpsmith: leaving out compute capability {name}", file=sys.stderr)
    if not chosen:
        raise UnavailableError(
            f"nvcc cannot build the kernels for compute capability {', '.join(wanted)}. "
            f"They need {_OLDEST} or later; check TORCH_CUDA_ARCH_LIST."
        )
    return [
        name + ("a" if name == "9.0" else "") + ("+PTX" if chosen[name] else "")
        for name in sorted(chosen, key=float)
    ]


def covers(built: Collection[str], capability: str) -> bool:
    """Machine code runs on later minor versions of its own major one, and PTX on anything later."""
    return any(
        float(name) <= float(capability) and (ptx or name.split(".")[0] == capability.split(".")[0])
        for name, ptx in parse(" ".join(entry.rpartition("@")[2] for entry in built)).items()
    )

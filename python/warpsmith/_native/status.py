"""Whether the kernels run here and, if not, why."""

import os
import platform
from typing import Any

import torch

from . import cache, driver, imitation, loader, toolchain, tools
from .errors import UnavailableError
from .gpus import describe_gpu


class Status(dict[str, Any]):
    """A dict that prints as a short report."""

    def __repr__(self) -> str:
        lines = {"native": "yes" if self["native"] else "no: every op falls back to PyTorch"}
        if self["error"]:
            lines["cause"] = self["error"]
        for gpu in self["gpus"]:
            limits = ", ".join(f"{n:g} ({unit})" for unit, n in gpu["flops_per_byte"].items())
            lines[f"GPU {gpu['index']}"] = (
                f"{gpu['name']}, compute capability {gpu['compute_capability']}, {gpu['sms']} SMs\n"
                f"{gpu['memory'] / 2**30:.0f} GiB at {gpu['bandwidth'] / 1e9:.0f} GB/s, "
                f"{gpu['shared_memory_per_block'] // 1024} KiB of shared memory a block\n"
                f"compute is the limit above these FLOPs a byte: {limits}"
            )
        if self["imitates"]:
            lines["imitates"] = f"{self['imitates']}: its code and its limits, but not its speed"
        lines |= {
            "driver": f"CUDA {self['driver']}" if self["driver"] else "not found",
            "nvcc": self["nvcc"] or "not found",
            "nvcc's host": self["nvcc_host_compiler"] or "none that it accepts",
            "Ninja": self["ninja"] or "not found",
            "host compiler": self["host_compiler"] or "not found",
            "PyTorch": f"{self['torch']} on Python {self['python']}",
            "built for": ", ".join(self["architectures"]) or "nothing",
        }
        if self["overrides"]:
            lines["chosen by"] = "\n".join(map("=".join, self["overrides"].items()))
        return "\n".join(
            f"{label:<14}" + text.replace("\n", "\n" + " " * 14) for label, text in lines.items()
        )


def _why_no_gpu(library_cuda: str) -> str:
    supported = driver.driver_cuda_version()
    if supported is None:
        return "No NVIDIA GPU was found: there is no driver. The kernels need both."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it."
    for user, needed in (("PyTorch", torch.version.cuda), ("the kernels", library_cuda)):
        if int(needed.split(".")[0]) > int(supported.split(".")[0]):
            return (
                f"The driver supports CUDA {supported}, too old for {user} (CUDA {needed}). "
                "Update the driver."
            )
    return "No NVIDIA GPU is visible. Check CUDA_VISIBLE_DEVICES and `nvidia-smi`."


def _find_tools() -> dict[str, object]:
    try:
        compiler = toolchain.find_cuda_compiler()
        paired = " ".join([str(compiler.host), *compiler.flags])
    except UnavailableError:
        paired = None
    return {
        "nvcc": toolchain.find_nvcc(),
        "nvcc_host_compiler": paired,
        "ninja": tools.find_ninja(),
        "host_compiler": toolchain.find_host_compiler(),
    }


def _fill_in(report: Status) -> str | None:
    """Returns why the kernels do not run on some GPU, if they do not."""
    report["driver"] = driver.driver_cuda_version()
    report.update({name: str(tool) for name, tool in _find_tools().items() if tool})
    report["overrides"] = {
        name: os.environ[name] for name in toolchain.OVERRIDES if os.environ.get(name)
    }
    has_gpu = torch.version.cuda is not None and torch.cuda.is_available()
    if has_gpu:
        report["gpus"] = [describe_gpu(index) for index in range(torch.cuda.device_count())]

    library = loader.find_library()
    if library is None:
        return loader.why_no_library()
    report["cache"] = next(map(str, cache.roots()), None)
    report["architectures"] = library.manifest.architectures
    report["cmake_prefix"] = str(library.prefix)
    if not has_gpu:
        return _why_no_gpu(library.manifest.nvcc)
    binding = loader.load()
    if binding is None:
        return loader.error
    errors = [binding.device_error(gpu["index"]) for gpu in report["gpus"]]
    report["native"] = not all(errors)
    return next(filter(None, errors), None)


def status() -> Status:
    """Whether our kernels run here, with the GPUs and tools found. Never raises.

    Where there is a GPU, this builds the binding if that has not happened yet.
    """
    report = Status(native=False, error=None, gpus=[], architectures=[], overrides={})
    report.update(
        dict.fromkeys(
            (
                "driver",
                "nvcc",
                "nvcc_host_compiler",
                "ninja",
                "host_compiler",
                "cache",
                "cmake_prefix",
            )
        )
    )
    report.update(torch=str(torch.__version__), python=platform.python_version())
    report["imitates"] = imitation.gpu()
    try:
        report["error"] = _fill_in(report)
    except Exception as failure:  # a broken machine is what this is for
        report["error"] = f"{type(failure).__name__}: {failure}"
    return report

"""Runs the JIT's kernels on CPU tensors, by compiling their source for the host.

Everything but jit/_gpu.py is the real thing, NVRTC's reading of the signature included.
"""

import ctypes
import math
import tempfile
from functools import cache

from support import ROOT, run
from warpsmith._native import sources, store, toolchain
from warpsmith.jit import _gpu

HERE = ROOT / "tests" / "emulator"
ENTRY = """
extern "C" [[gnu::visibility("default")]] void run(const unsigned* sizes, char** arguments) {{
  run_grid(&{name}, sizes, arguments);
}}
"""


@cache
def compiler():
    toolkit = toolchain.Toolkit.of(toolchain.find_nvcc())
    return [
        toolchain.find_host_compiler().path,
        *("-std=c++17", "-O1", "-w", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
        # A misaligned vector is a fault on a GPU.
        *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
        *(f"-I{folder}" for folder in (HERE, sources.CSRC, *toolkit.includes)),
    ]


def compiled(key, *arguments, name):
    def build(staged, _):
        run(*compiler(), *arguments, "-o", staged / name)
        return [
            *sources.source_files(sources.CSRC, "core", "device", "jit"),
            *sources.source_files(HERE, "."),
        ]

    return store.obtain(sources.digest("emulated", key), build, lambda entry: entry / name, name)


def load(program):
    # Precompiled, since CUDA's headers take longer than any kernel.
    header = compiled("header", "-xc++-header", HERE / "cuda_on_cpu.h", name="cuda_on_cpu.h.gch")
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", errors="surrogateescape") as source:
        print(
            program.macros,
            program.source,
            ENTRY.format(name=program.name),
            sep="\n",
            file=source,
            flush=True,
        )
        flags = [f"-I{folder}" for folder in program.includes]
        flags += ["-shared", "-include", header.with_suffix("")]
        return ctypes.CDLL(str(compiled(program, *flags, source.name, name="kernel.so")))


class Function:
    most_threads = 1024
    most_shared_memory = 48 << 10

    def __init__(self, binary, device):
        self.program, self.library = binary.program, None

    def launch(self, grid, block, shared_memory, arguments):
        assert math.prod(grid) > 0
        self.library = self.library or load(self.program)
        self.library.run(
            (ctypes.c_uint * 6)(*grid, *block), (ctypes.c_char_p * len(arguments))(*arguments)
        )

    def resources(self, threads, shared_memory):
        return _gpu.Resources(32, shared_memory, 0, 2048 // threads, 1.0, "threads")


def install(monkeypatch):
    monkeypatch.setattr(_gpu, "Function", Function)
    monkeypatch.setattr(_gpu, "index_of", lambda tensor: 0 if tensor.is_cpu else None)
    monkeypatch.setattr(_gpu, "current", lambda: 0)
    monkeypatch.setattr(_gpu, "capability", lambda device: "9.0")

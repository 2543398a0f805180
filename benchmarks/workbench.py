#!/usr/bin/env python3
"""Times the workbench against its bars: compiling, loading, and a generated kernel. Prints JSON.

Each wait is timed in a new process with an empty cache, after PyTorch and CUDA have started.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import warpsmith as ws
from warpsmith import bench, jit

EXPRESSION = "x * sigmoid(x) * y + 0.5f * x"
VECTOR_ADD = (Path(__file__).parent.parent / "examples/workbench/vector_add.py").read_text("utf-8")
KERNEL = "__global__ void fill(float* x) { x[threadIdx.x] = 1; }"
TIMED = """
import sys, time, torch, warpsmith
x = torch.ones(64, device="cuda" if torch.cuda.is_available() else "cpu")
(x + x).equal(x)
start = time.perf_counter()
exec(sys.argv[1])
print(time.perf_counter() - start)
"""


def seconds_for(code: str, cache: str) -> float:
    variables = {**os.environ, "WARPSMITH_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", TIMED, code], env=variables, text=True)
    return round(float(printed.split()[-1]), 3)


def wait_row(case: str, seconds: float, most: float) -> dict[str, Any]:
    return {"case": case, "seconds": seconds, "most": most, "passed": seconds <= most}


def waits() -> list[dict[str, Any]]:
    pytorchs = VECTOR_ADD.replace("warpsmith.jit", "torch.utils.cpp_extension")
    timed = [("jit.kernel", f"warpsmith.jit.kernel({KERNEL!r}, 'fill')", 1.0)]
    if torch.cuda.is_available():
        first_call = f"warpsmith.jit.elementwise({EXPRESSION!r}, 'x y')(x, x).cpu()"
        timed.append(("jit.elementwise, first call", first_call, 2.0))
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor() as pool:
        rows = [wait_row(case, seconds_for(code, cache), most) for case, code, most in timed]
        # Side by side, so that whatever else the machine does slows both alike.
        builds = pool.map(seconds_for, (VECTOR_ADD, pytorchs), (cache, cache))
        rows.append(wait_row("load_inline, first build", *builds))
        return [*rows, wait_row("load_inline, cached", seconds_for(VECTOR_ADD, cache), 0.5)]


def generated_kernel() -> dict[str, Any]:
    x, y = torch.randn(2, 16384, 8192, device="cuda", dtype=torch.bfloat16)
    ours = jit.elementwise(EXPRESSION, ("x", "y"))
    compiled = torch.compile(lambda x, y: x * x.sigmoid() * y + 0.5 * x)
    with ws.backend("native"):
        torch.testing.assert_close(ours(x, y), compiled(x, y))
        timings = bench.measure({"ours": lambda: ours(x, y), "compiled": lambda: compiled(x, y)})
    microseconds = {name: round(timing.microseconds, 2) for name, timing in timings.items()}
    ratio, bar = round(microseconds["compiled"] / microseconds["ours"], 3), 0.98
    case = f"{EXPRESSION}, 16384x8192 bfloat16"
    return {
        "case": case,
        "microseconds": microseconds,
        "ratio": ratio,
        "bar": bar,
        "passed": ratio >= bar,
    }


def main() -> int:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    rows = [*([generated_kernel()] if gpu else []), *waits()]
    print(json.dumps({"gpu": gpu, "torch": torch.__version__, "rows": rows}, indent=1))
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())

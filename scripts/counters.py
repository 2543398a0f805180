"""Nsight Compute's counters for each step of the ladders."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

METRICS = {
    "nanoseconds": "gpu__time_duration.sum",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "warp_instructions": "smsp__inst_executed.sum",
    "dram_bytes_read": "dram__bytes_read.sum",
    "dram_bytes_written": "dram__bytes_write.sum",
    "load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "atomic_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_red.sum",
    "atomic_instructions": "smsp__inst_executed_op_global_red.sum",
    "shared_loads": "smsp__inst_executed_op_shared_ld.sum",
    "shared_load_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "multiply_add_percent": "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "tensor_core_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "shared_load_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
}


def attach(rows: list[dict[str, Any]], ncu_csv: str) -> None:
    """Gives each launch in the rows of `bench --once` its counters. Both are in launch order."""
    lines = [line for line in ncu_csv.splitlines() if line.startswith('"')]
    profiled = [record for record in csv.DictReader(lines) if record["ID"]]
    launches = [
        launch for row in rows for kernels in row["launched"].values() for launch in kernels
    ]
    for launch, record in zip(launches, profiled, strict=True):
        launch |= {name: float(record[metric].replace(",", "")) for name, metric in METRICS.items()}


def profile_ladders(families: list[str], timeout: float) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        ncu = [
            "ncu",
            "--clock-control=none",
            "--csv",
            "--page=raw",
            "--print-units=base",
            f"--log-file={log}",
            "--kernel-name-base=demangled",
            "--kernel-name=regex:warpsmith",
            f"--metrics={','.join(METRICS.values())}",
        ]
        bench = [
            sys.executable,
            "-m",
            "warpsmith",
            "bench",
            *families,
            "--ladder",
            "--once",
            "--json",
        ]
        finished = subprocess.run(
            [*ncu, *bench], stdout=subprocess.PIPE, timeout=timeout, check=False
        )
        if finished.returncode != 0:
            raise RuntimeError(f"ncu failed:\n{log.read_text()[-2000:] if log.exists() else ''}")
        rows: list[dict[str, Any]] = json.loads(finished.stdout)["rows"]
        attach(rows, log.read_text())
    return rows

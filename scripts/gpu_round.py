#!/usr/bin/env python3
"""Builds, tests and times the checkout on this machine's GPU. It installs nothing.

FOLDER gets log.txt, and a file like those in benchmarks/results for each family or benchmark timed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import counters
from environment import ROOT, checkout_variables, say
from verify_cuda_kernels import FAMILIES

STEPS = (
    "build",
    "tests",
    "sanitizer",
    "bench",
    "ladder",
    "profile",
    "workbench",
    "transfers",
    "models",
    "low_precision",
    "moe",
    "fine_tuning",
    "engine",
    "hybrid",
    "portable",
)
# Each process holds a CUDA context, and they take turns on the GPU.
JOBS = max(1, min(12, (os.cpu_count() or 1) - 2))


class Round:
    """Each step returns whether it passed."""

    def __init__(self, folder: Path, families: list[str], timeout: float) -> None:
        self.folder = folder
        self.families = families
        self.timeout = timeout

    def run_step(self, name: str) -> bool:
        """A step with no method of its own is the benchmark of its name."""
        return getattr(self, name, partial(self._run_benchmark, name))()

    def _run(self, *command: object, capture: bool = False) -> subprocess.CompletedProcess[str]:
        words = [str(part) for part in command]
        with (self.folder / "log.txt").open("a") as log:
            print("$", *words, file=log, flush=True)
            output = subprocess.PIPE if capture else log
            return subprocess.run(
                words, stdout=output, stderr=log, text=True, timeout=self.timeout, check=False
            )

    def _record(self, sections: Sequence[str], results: dict[str, Any]) -> None:
        """Replaces those sections of each family's file; all of it, for other code or GPUs."""
        for family in self.families:
            path = self.folder / f"{family}.json"
            old = json.loads(path.read_text()) if path.exists() else {}
            if any(old.get(key) != results[key] for key in ("csrc_hash", "gpu")):
                old = {"rows": []}
            rows = [row for row in old["rows"] if row["section"] not in sections]
            rows += [row for row in results["rows"] if row["family"] == family]
            path.write_text(json.dumps({**results, "rows": rows}, indent=1) + "\n")

    def _time(self, sections: Sequence[str], *flags: str) -> bool:
        finished = self._run(
            sys.executable,
            "-m",
            "warpsmith",
            "bench",
            *self.families,
            "--json",
            *flags,
            capture=True,
        )
        results = json.loads(finished.stdout)
        self._record(sections, results)
        from warpsmith.bench.report import misses_bar

        missed = [row for row in results["rows"] if "error" not in row and misses_bar(row)]
        for row in missed:
            peaks = f", in {row['peak_megabytes']} MB" if "memory_bar" in row else ""
            print(f"misses its bar of {row['bar']}: {row['case']}, at {row['ratio']}{peaks}")
        return finished.returncode == 0 and results["native"] and not missed

    def build(self) -> bool:
        commands = (["build"], ["status", "--require-native"])
        return all(
            self._run(sys.executable, "-m", "warpsmith", *words).returncode == 0
            for words in commands
        )

    def tests(self) -> bool:
        options = ["-q", "--tb=short", "--durations=10", f"-n{JOBS}", "--dist=loadgroup"]
        return self._run(sys.executable, "-m", "pytest", "-m", "gpu", *options).returncode == 0

    def sanitizer(self) -> bool:
        """The self-check program alone, under memcheck and under racecheck, all side by side."""
        from warpsmith._native import loader

        library = loader.find_library()
        flags = ["--build-only", *([f"--library={library.file}"] if library else [])]
        built = self._run(sys.executable, "scripts/verify_cuda_kernels.py", *flags, capture=True)
        tools = [
            ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
            for tool in ("memcheck", "racecheck")
        ]
        commands = [
            [*tool, built.stdout.strip(), family]
            for tool in ([], *tools)
            for family in self.families
        ]

        def check(command: list[str]) -> bool:
            finished = self._run(*command, capture=True)
            lines = [line for line in finished.stdout.splitlines() if not line.startswith("ok ")]
            print(*command[2:3], command[-1], *lines[:12], *lines[12:][-2:], sep="\n  ", flush=True)
            return finished.returncode == 0

        with ThreadPoolExecutor(JOBS) as pool:
            return built.returncode == 0 and all(list(pool.map(check, commands)))

    def bench(self) -> bool:
        return self._time(["cases", "sweep"], "--sweep", f"--jobs={JOBS}")

    def ladder(self) -> bool:
        return self._time(["ladder"], "--ladder")

    def profile(self) -> bool:
        """Adds counters to the rows that `ladder` wrote."""
        for profiled in counters.profile_ladders(self.families, self.timeout):
            path = self.folder / f"{profiled['family']}.json"
            results = json.loads(path.read_text())
            for row in results["rows"]:
                if (row["section"], row["case"]) == ("ladder", profiled["case"]):
                    row["launched"] = profiled["launched"]
            path.write_text(json.dumps(results, indent=1) + "\n")
        return True

    def _run_benchmark(self, name: str, *flags: str) -> bool:
        finished = self._run(sys.executable, f"benchmarks/{name}.py", *flags, capture=True)
        (self.folder / f"{name}.json").write_text(finished.stdout)
        return finished.returncode == 0

    def transfers(self) -> bool:
        # The peer stages its batches on PyTorch's own threads.
        command = ("-m", "warpsmith", "bench", "transfers", "--json")
        finished = self._run("env", "-u", "OMP_NUM_THREADS", sys.executable, *command, capture=True)
        (self.folder / "transfers.json").write_text(finished.stdout)
        return all(row["ratio"] >= row["bar"] for row in json.loads(finished.stdout)["pipelines"])

    def models(self) -> bool:
        import torch

        has_room = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > 75e9
        return self._run_benchmark("models", *["--together"] * has_room)

    def portable(self) -> bool:
        build = ("env", "WARPSMITH_IMITATE=rtx4090", sys.executable, "-m", "warpsmith", "build")
        return self._run(*build).returncode == 0 and self._run_benchmark("portable")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--families", nargs="+", choices=FAMILIES, default=FAMILIES, help="to sanitise and time")
    add("--steps", nargs="+", choices=STEPS, default=STEPS)
    add("--timeout", type=float, default=900, help="seconds for each command")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    this_round = Round(options.folder.absolute(), options.families, options.timeout)
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT / "python"))
    os.environ.update(checkout_variables(), WARPSMITH_TEST_GPU="1", OMP_NUM_THREADS="1")

    failed = []
    for step in options.steps:
        start = time.monotonic()
        try:
            passed = this_round.run_step(step)
        except (OSError, RuntimeError, ValueError, subprocess.TimeoutExpired) as error:
            print(f"{type(error).__name__}: {error}")
            passed = False
        say(f"{step} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
        failed += [] if passed else [step]
        if failed == ["build"]:
            break
    if failed:
        say(f"see {options.folder / 'log.txt'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

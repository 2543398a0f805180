"""Runs a program with torch.profiler switched on in each of its Python processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._native.errors import UnavailableError


def record(command: Sequence[str], trace: Path) -> tuple[int, list[Path]]:
    """The exit code, and a trace for each process: `trace` itself, then numbered ones beside it."""
    startup = str(Path(__file__).with_name("_startup"))
    with tempfile.TemporaryDirectory(dir=trace.parent) as folder:
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
            "WARPSMITH_TRACES": os.path.abspath(folder),
        }
        with subprocess.Popen(
            command, env={**os.environ, **variables}, stdout=sys.__stderr__
        ) as program:
            try:
                program.wait()
            except KeyboardInterrupt:
                program.wait()  # it was interrupted too, and writes its trace as it ends
        written = sorted(Path(folder).glob("*.json"), key=lambda file: -file.stat().st_size)
        if not written:
            raise UnavailableError(
                f"`{command[0]}` exited with {program.returncode} and left no trace. A timeline "
                "needs a Python program that uses a GPU through PyTorch, and ends without being "
                "killed. For any other, use `nsys profile`."
            )
        names = [trace, *(trace.with_stem(f"{trace.stem}-{file.stem}") for file in written[1:])]
        return program.returncode, [
            file.replace(name) for file, name in zip(written, names, strict=True)
        ]

"""Runs as each Python process of `warpsmith profile --timeline` starts, and traces its PyTorch.

It imports nothing that the program does not, and waits until the program initialises CUDA, so that
the program may still fork or choose its GPUs.
"""

import atexit
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
from types import ModuleType
from typing import Any


def _start_tracing(torch: Any) -> None:
    if threading.current_thread() is not threading.main_thread():
        # The profiler must stop on the thread that started it.
        print("warpsmith: to be traced, call torch.cuda.init() on the main thread", file=sys.stderr)
        return
    profiler, process = torch.profiler.profile(), os.getpid()
    profiler.start()

    def finish() -> None:
        if os.getpid() == process:
            profiler.stop()
            profiler.export_chrome_trace(
                os.path.join(os.environ["WARPSMITH_TRACES"], f"{process}.json")
            )

    atexit.register(finish)


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Finds nothing itself, but follows the import of torch with our own step."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        if name != "torch":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_trace(torch: ModuleType) -> None:
            execute(torch)
            if torch.cuda.device_count():
                torch.cuda._lazy_call(lambda: _start_tracing(torch))
            else:
                _start_tracing(torch)

        spec.loader.exec_module = execute_and_trace  # type: ignore[method-assign, assignment]
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()

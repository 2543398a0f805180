"""Captures a CUDA graph without `torch.cuda.graph`, which first waits for the whole GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """On the current stream. Other threads may go on using CUDA meanwhile."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    except BaseException:
        # The stream must leave the capture, and the first error is the one to report.
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()

"""The timer that the project's figures come from, and the benchmarks built on it."""

from .timer import Timing, measure

__all__ = ["Timing", "measure"]

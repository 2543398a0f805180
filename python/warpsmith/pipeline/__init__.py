"""Streams batches through a function on the GPU, and hides the transfers behind each other."""

from ._pipeline import Pipeline
from ._stats import Stats

__all__ = ["Pipeline", "Stats"]

"""Optimizers whose step is one pass over memory."""

from ._adamw import AdamW

__all__ = ["AdamW"]

"""Generating text: `Engine` for many requests, and `generate` in place of a model's own."""

from ._engine import Engine
from ._generate import generate

__all__ = ["Engine", "generate"]

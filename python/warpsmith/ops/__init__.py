"""The ops, a module for each family."""

from . import decoding  # noqa: F401 (the binding needs every schema, and these are not public)

"""The ops, a module for each family."""

# The binding needs every schema, and these are not public.
from . import checksum, decoding, drafting, mixing  # noqa: F401

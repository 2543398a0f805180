"""The checks that every op passes."""

from .compare import assert_right
from .harness import check_sample
from .layouts import LAYOUTS, random_tensor

__all__ = ["LAYOUTS", "assert_right", "check_sample", "random_tensor"]

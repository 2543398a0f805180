"""The checks that every op passes."""

from .checks import CHECKS, CheckError, RefusalWarning, Report, check
from .compare import assert_right
from .harness import check_sample
from .layouts import LAYOUTS, random_tensor

__all__ = [
    "CHECKS",
    "LAYOUTS",
    "CheckError",
    "RefusalWarning",
    "Report",
    "assert_right",
    "check",
    "check_sample",
    "random_tensor",
]

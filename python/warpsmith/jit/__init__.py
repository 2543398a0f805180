"""Your own kernels, compiled when first used. See docs/workbench.md."""

from ._expression import ExpressionError
from ._signature import strided
from ._source import CompileError
from .extension import include_paths, load, load_inline
from .formulas import elementwise
from .kernels import Kernel, kernel
from .launchers import op
from .tuning import Trial, Tuning, tune

__all__ = [
    "CompileError",
    "ExpressionError",
    "Kernel",
    "Trial",
    "Tuning",
    "elementwise",
    "include_paths",
    "kernel",
    "load",
    "load_inline",
    "op",
    "strided",
    "tune",
]

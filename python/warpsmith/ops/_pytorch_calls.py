"""An op that is named like one of PyTorch's takes every call that PyTorch's takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import _backend, _observe
from ..errors import UnsupportedError
from ._op import Function

# PyTorch's C++ functions take NumPy's names too.
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"} | dict.fromkeys(
    ("x", "a", "x1"), "input"
)
_PYTORCHS_ALONE = ("out", "inplace", "_stacklevel", "options")
# From a call in PyTorch's terms to one in ours, or to None if only PyTorch can run it.
Translation = Callable[..., tuple[tuple[Any, ...], dict[str, Any]] | None]


def takes_calls_of(
    pytorch: Callable[..., Any], translate: Translation | None = None
) -> Callable[[Function], Function]:
    """A call that the op's own signature does not fit is translated, or else run by `pytorch`.
    That is where `out=` goes, with its rules for resizing and casting.
    """

    def decorate(function: Any) -> Any:
        parameters = inspect.signature(function).parameters
        names = tuple(parameters)
        positions = sum(p.kind is not p.KEYWORD_ONLY for p in parameters.values())

        def fits(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            return len(args) <= positions and all(name in names for name in kwargs)

        def call_otherwise(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            kwargs = {name: x for name, x in kwargs.items() if name != "out" or x is not None}
            renamed = {_NUMPY_NAMES.get(name, name): x for name, x in kwargs.items()}
            call = translate(*args, **renamed) if translate else (args, renamed)
            if call is not None and len(renamed) == len(kwargs) and fits(*call):
                return function(*call[0], **call[1])
            reason = "`out`, `inplace`, `options` and old signatures are for PyTorch's own op"
            if unknown := [name for name in renamed if name not in (*names, *_PYTORCHS_ALONE)]:
                raise TypeError(f"warpsmith.{function.__name__} has no argument `{unknown[0]}`")
            is_eager = not torch.compiler.is_compiling()
            if kwargs.pop("variant", None) or (is_eager and _backend.current() == "native"):
                raise UnsupportedError(
                    f"warpsmith.{function.__name__} cannot run this natively: {reason}"
                )
            if is_eager:
                _observe.note(function.__name__, None, reason)
            return pytorch(*args, **kwargs)

        def op(*args: Any, **kwargs: Any) -> Any:
            if len(args) > positions:
                return call_otherwise(args, kwargs)
            for name in kwargs:
                if name not in names:
                    return call_otherwise(args, kwargs)
            return function(*args, **kwargs)

        # torch.compile keeps a limited number of graphs for each code object.
        op.__code__ = op.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(op)

    return decorate

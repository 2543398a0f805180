"""Finds out what a module computes, by running its own `forward` on stand-ins.

The stand-ins hold no data, so nothing is computed and nothing changes. What is done to tensors
becomes a `torch.fx` graph, and all else that the code reads becomes a guard. A child that has a
hook, or that cannot be recorded, is one node that calls it.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ._guards import Guard, Unrecognized
from ._recorder import HANDLERS, METHOD_HANDLERS, TENSOR_TYPES, Recorder, evaluated
from ._symbols import Symbol, Tape
from ._views import wrap

__all__ = [
    "HANDLERS",
    "METHOD_HANDLERS",
    "TENSOR_TYPES",
    "Guard",
    "Recorder",
    "Symbol",
    "Tape",
    "Unrecognized",
    "evaluated",
    "record",
    "wrap",
]


def record(
    recorder: Recorder, module: nn.Module, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Fills in `recorder.tape`, or raises Unrecognized. Its guards then say for which calls."""
    tape = recorder.tape
    tape.guards.require(f"len(args) == {len(args)}")
    tape.guards.expect("list(kwargs)", list(kwargs))
    try:
        view = wrap(recorder, module, "self")
        given = [recorder.wrap_argument(x, f"args[{i}]") for i, x in enumerate(args)]
        keywords = {k: recorder.wrap_argument(x, f"kwargs[{k!r}]") for k, x in kwargs.items()}
        tape.finish(recorder.forward(view, forward, given, keywords))
    except Unrecognized:
        raise
    except Exception as error:
        raise Unrecognized(f"cannot be recorded ({type(error).__name__}: {error})") from None

"""The ways in which `check` calls a function. Each returns its results or raises AssertionError."""

import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .expected import results_of
from .guards import Guards
from .harness import same_bits

Function = Callable[..., Any]
Way = Callable[[Function, Sequence[Any], Sequence[Tensor]], list[Tensor]]

_REPEATS = 3
_SLEEP_CYCLES = 200_000_000  # about a tenth of a second


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def guarded(function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]) -> list[Tensor]:
    guards = Guards()
    given = [
        guards.input(v, f"input {i}") if isinstance(v, Tensor) else v for i, v in enumerate(inputs)
    ]
    given_grads = [guards.input(grad, "the incoming gradient") for grad in grads]
    with guards:
        results = results_of(function, given, given_grads)
    guards.assert_intact()
    if not same_bits(_tensors([*given, *given_grads]), _tensors([*inputs, *grads])):
        raise AssertionError("an input was overwritten")
    return results


def repeatedly(function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]) -> list[Tensor]:
    first = guarded(function, inputs, grads)
    for _ in range(_REPEATS):
        if not same_bits(first, guarded(function, inputs, grads)):
            raise AssertionError("a second run differs: look for a missing barrier, or atomics")
    return first


def _stand_ins(inputs: Sequence[Any]) -> tuple[list[Any], Callable[[], None]]:
    """Tensors that hold zeros, and a function that fills them with the inputs."""
    stand_ins = [torch.zeros_like(v) if isinstance(v, Tensor) else v for v in inputs]

    def fill() -> None:
        for stand_in, tensor in zip(_tensors(stand_ins), _tensors(inputs), strict=True):
            stand_in.copy_(tensor)

    return stand_ins, fill


def on_a_busy_stream(
    function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor]:
    """A kernel on any other stream runs before its inputs arrive."""
    stand_ins, fill = _stand_ins(inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        # Allocating anew and loading a kernel both wait for the GPU, so that happens here first.
        results_of(function, stand_ins)
        fill()
        for stand_in in _tensors(stand_ins):
            stand_in.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(_SLEEP_CYCLES)
        fill()
        results = results_of(function, stand_ins)
    torch.cuda.synchronize()
    return results


def in_a_graph(function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]) -> list[Tensor]:
    """Captured on other values than it is replayed on."""
    stand_ins, fill = _stand_ins(inputs)
    # A capture that fails leaves PyTorch's random numbers unusable, so its usual cause comes first.
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            results_of(function, stand_ins)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream, which a failed capture does not.
    with torch.cuda.stream(torch.cuda.current_stream()):
        try:
            with torch.cuda.graph(graph):
                results = results_of(function, stand_ins)
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise RuntimeError(f"it cannot be captured ({cause})") from None
    fill()
    graph.replay()
    return [result.clone() for result in results]


def compiled(function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]) -> list[Tensor]:
    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # With its own code object, since PyTorch compiles one only so many times.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return results_of(torch.compile(fresh, fullgraph=True), inputs, grads)

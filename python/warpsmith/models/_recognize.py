"""Runs a module's own `forward` on tensors that have no data, and writes down what it computes.

The result is an expression of nested tuples, such as `("mul", ("parameter", "weight"), INPUT)`.
Child modules are not entered: a call of one is `("child", name, argument)`. Anything that has no
place in an expression ends the recording, so a `forward` that branches on a size, a device or a
value is never recognised.
"""

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._guards import Guards, Unrecognized, is_in_torch

Expression = Any
INPUT = ("input",)
_CASTS = (Tensor.to, Tensor.float, Tensor.type_as, Tensor.half, Tensor.bfloat16)
# CUDA's autocast widens these to float32.
_WIDENED = ("pow", "square", "rsqrt", "mean", "layer_norm", "rms_norm")


@dataclass
class Recording:
    width: int
    forward: Callable[..., Any]
    guards: Guards = field(default_factory=Guards)
    result: Expression = None
    dtype: torch.dtype = torch.float32  # of the result
    child_calls: int = 0
    # Casts are left out of the expression, which therefore holds only up to rounding.
    depends_on_dtypes: bool = False
    depends_on_autocast: bool = False


def _power(base: Expression, exponent: object) -> Expression:
    names = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}
    return (names[exponent], base) if exponent in names else ("pow", base, exponent)  # type: ignore[index]


def _product(first: Expression, second: Expression) -> Expression:
    return ("square", first) if first == second else ("mul", first, second)


def _quotient(first: Expression, second: Expression) -> Expression:
    is_root = isinstance(second, tuple) and second[0] == "sqrt"
    return ("mul", first, ("rsqrt", second[1])) if is_root else ("div", first, second)


def _mean(input: Expression, dim: object, keepdim: bool) -> Expression:
    return ("mean", input) if dim == -1 and keepdim else ("other mean", input)


def _normalised(input: Expression, shape: Any, weight: Expression, eps: object) -> Expression:
    if not isinstance(shape, int) and len(shape) != 1:
        raise Unrecognized("normalises over several dimensions")
    normed = ("mul", input, ("rsqrt", ("add", ("mean", ("square", input)), eps)))
    return normed if weight is None else ("mul", normed, weight)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Expression:
    return _normalised(input, normalized_shape, weight, eps)


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Expression:
    scaled = _normalised(("sub", input, ("mean", input)), normalized_shape, weight, eps)
    return scaled if bias is None else ("add", scaled, bias)


def _activation(name: str, input: Expression, inplace: bool = False) -> Expression:
    return ("in place" if inplace else "activation", name, input)


def _gelu(input: Expression, approximate: str = "none") -> Expression:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", input)


def _dropout(input: Expression, p: float, training: bool, inplace: bool = False) -> Expression:
    if p == 0 or not training:
        return input
    return ("in place" if inplace else "dropout", p, input, object())  # no two are equal


def _halves(input: Expression, chunks: int, dim: int = 0) -> Expression:
    if (chunks, dim) != (2, -1):
        raise Unrecognized("splits a tensor, but not into two halves")
    return [("half", 0, input), ("half", 1, input)]


def _both(name: str, meaning: Callable[..., Expression]) -> dict[Any, Callable[..., Expression]]:
    found = (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__", None))
    return dict.fromkeys(filter(None, found), meaning)


_MEANINGS: dict[Any, Callable[..., Expression]] = {
    **_both("add", lambda a, b: ("add", a, b)),
    **_both("sub", lambda a, b: ("sub", a, b)),
    **_both("mul", _product),
    **_both("div", _quotient),
    **_both("pow", _power),
    **_both("square", lambda a: ("square", a)),
    **_both("sqrt", lambda a: ("sqrt", a)),
    **_both("rsqrt", lambda a: ("rsqrt", a)),
    **_both("mean", _mean),
    **_both("chunk", _halves),
    Tensor.__truediv__: _quotient,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.silu: partial(_activation, "silu"),
    F.relu: partial(_activation, "relu"),
    F.gelu: _gelu,
    F.dropout: _dropout,
}


class _Recorder(TorchFunctionMode):
    def __init__(self, recording: Recording, input_dtype: torch.dtype) -> None:
        super().__init__()
        self.recording, self.input_dtype = recording, input_dtype
        # Holding each tensor keeps its id from being used again.
        self._known: dict[int, tuple[Tensor, Expression]] = {}

    def name(self, tensor: Tensor, expression: Expression) -> Tensor:
        self._known[id(tensor)] = tensor, expression
        return tensor

    def expression_of(self, value: object) -> Expression:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._known:
            raise Unrecognized("uses a tensor that is no parameter of the module")
        return self._known[id(value)][1]

    def call_child(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            raise Unrecognized(f"gives `{name}` something other than one tensor")
        self.recording.child_calls += 1
        with torch._C.DisableTorchFunction():
            result = torch.empty_like(args[0])
        return self.name(result, ("child", name, self.expression_of(args[0])))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, attribute = kwargs or {}, getattr(func, "__self__", None)
        operands = [self.expression_of(x) for x in args]
        if attribute is Tensor.shape and operands[0][0] == "parameter":  # a guard holds it
            return func(*args, **kwargs)
        if attribute is Tensor.dtype or func in _CASTS:
            self.recording.depends_on_dtypes = True
            return self._cast(args[0], func(*args, **kwargs))
        if func not in _MEANINGS:
            name = getattr(attribute if func.__name__ == "__get__" else func, "__name__", "")
            raise Unrecognized(f"uses a tensor's `{name}`")
        keywords = {key: self.expression_of(x) for key, x in kwargs.items()}
        meaning, result = _MEANINGS[func](*operands, **keywords), func(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(map(self.name, result, meaning))
        if func.__name__.strip("_") in _WIDENED and result.dtype.itemsize < 4:
            self.recording.depends_on_autocast = True
        return self.name(result, meaning)

    def _cast(self, source: Tensor, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        is_double = result.dtype == torch.float64 and self.input_dtype != torch.float64
        if is_double or not result.is_floating_point() or result.dtype.itemsize < 2:
            raise Unrecognized(f"converts to {result.dtype}")
        return self.name(result, self.expression_of(source))


def _stand_in(module: nn.Module, recorder: _Recorder) -> Any:
    """Of the same class, with the same attributes, but with no data and no real children."""

    def without_data(tensors: Mapping[str, Any]) -> dict[str, Tensor | None]:
        return {
            name: x
            if x is None
            else recorder.name(
                torch.empty(x.shape, dtype=x.dtype, device="meta"), ("parameter", name)
            )
            for name, x in tensors.items()
        }

    children = {
        name: None if child is None else partial(recorder.call_child, name)
        for name, child in module._modules.items()
    }
    stand_in = object.__new__(type(module))
    vars(stand_in).update(
        vars(module),
        _parameters=without_data(module._parameters),
        _buffers=without_data(module._buffers),
        _modules=children,
    )
    return stand_in


def _record(module: nn.Module, dtype: torch.dtype, rank: int, recording: Recording) -> None:
    recorder = _Recorder(recording, dtype)
    stand_in, shape = _stand_in(module, recorder), (*[2] * (rank - 1), recording.width)
    input = recorder.name(torch.empty(shape, dtype=dtype, device="meta"), INPUT)

    # What PyTorch calls in its turn is its own affair.
    watched = [sys._getframe()]

    def on_event(frame: FrameType, event: str, _: object) -> None:
        is_foreign = frame.f_globals is not globals() and not is_in_torch(frame.f_globals)
        if event == "call" and is_foreign and frame.f_back in watched:
            watched.append(frame)
            with torch._C.DisableTorchFunction():
                recording.guards.watch(frame, stand_in, module)

    with recorder:
        sys.setprofile(on_event)
        try:
            result = recording.forward(stand_in, input)
        finally:
            sys.setprofile(None)
    if not isinstance(result, Tensor):
        raise Unrecognized("returns something other than one tensor")
    recording.result, recording.dtype = recorder.expression_of(result), result.dtype


def record(module: nn.Module, dtype: torch.dtype, rank: int, recording: Recording) -> None:
    """Fills in `recording`, for one input of that dtype and rank, or raises Unrecognized.

    It runs on a thread of its own, out of reach of the caller's modes, hooks and profiler.
    """
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(_record, module, dtype, rank, recording).result()
        except Unrecognized:
            raise
        except Exception as error:
            raise Unrecognized(f"cannot be recorded ({type(error).__name__})") from None

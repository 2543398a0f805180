"""Argument checks. Each error names the argument, what came and what is wanted, and has the type
that PyTorch's own op raises. The op's name is put in front by the caller.
"""

import contextlib
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that the kernels compute in
EPS32 = torch.finfo(torch.float32).eps


class BadArgument(Exception):  # noqa: N818 (a carrier for the real error)
    def __init__(self, kind: type[Exception], argument: str, came: str, wanted: str) -> None:
        super().__init__(f"`{argument}` {came}; wanted {wanted}")
        self.kind = kind


def instance(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise BadArgument(TypeError, name, f"is of type {type(value).__name__}", wanted)


def tensor(name: str, value: object) -> None:
    instance(name, value, Tensor, "a tensor")


def number(name: str, value: object) -> None:
    instance(name, value, (numbers.Real, torch.SymFloat, torch.SymInt), "a number")


def floating(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise BadArgument(NotImplementedError, name, f"has dtype {dtype}", "a floating-point one")


def optional_dtype(value: object) -> None:
    instance("dtype", value, (torch.dtype, type(None)), "a torch.dtype or None")


def dim(name: str, value: Any, of: Tensor) -> int:
    """The dimension counted from the front. A scalar has one, as in PyTorch."""
    if isinstance(value, bool):
        raise BadArgument(TypeError, name, "is of type bool", "an integer")
    instance(name, value, (numbers.Integral, torch.SymInt), "an integer")
    rank = max(of.dim(), 1)
    if not -rank <= value < rank:
        came = f"is {value}, out of range for shape {tuple(of.shape)}"
        raise BadArgument(IndexError, name, came, f"{-rank} to {rank - 1}")
    return int(value) % rank


def dims(value: int | Sequence[int] | None, of: Tensor) -> list[int]:
    """The dimensions to reduce. None, or an empty sequence, means all of them."""
    listed = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    wrapped = [dim("dim", entry, of) for entry in listed]
    if len(set(wrapped)) != len(wrapped):
        raise BadArgument(RuntimeError, "dim", f"is {value}", "each dimension at most once")
    return [index for index in range(of.dim()) if index in wrapped or not wrapped]


def broadcast(first_name: str, first: Tensor, name: str, other: Tensor) -> Sequence[int]:
    """The shape that two operands broadcast to, having checked that they can meet."""
    is_cpu_scalar = any(t.dim() == 0 and t.device.type == "cpu" for t in (first, other))
    if first.device != other.device and not is_cpu_scalar:
        wanted = f"the same device as `{first_name}`, {first.device}"
        raise BadArgument(RuntimeError, name, f"is on {other.device}", wanted)
    try:
        return broadcast_shapes(first.shape, other.shape)
    except RuntimeError:
        wanted = f"one that broadcasts with `{first_name}`, {tuple(first.shape)}"
        raise BadArgument(RuntimeError, name, f"has shape {tuple(other.shape)}", wanted) from None


def broadcast_shapes(first: torch.Size, other: torch.Size) -> Sequence[int]:
    # torch.broadcast_shapes imports sympy, which an eager call should not wait for.
    is_concrete = all(type(size) is int for size in (*first, *other))
    infer = torch._C._infer_size if is_concrete else torch.broadcast_shapes
    return tuple(infer(first, other))  # type: ignore[no-untyped-call]


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be looked at now, with no wait for a GPU and no trace to spoil."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._len_torch_dispatch_stack()
    )


def refuse_any(name: str, values: Tensor, is_bad: Tensor, wanted: str) -> None:
    if is_bad.any():
        raise BadArgument(IndexError, name, f"holds {values[is_bad][0].item()}", wanted)


def is_autocast(tensor: Tensor) -> bool:
    if tensor.is_cuda:  # the host is often what bounds a step, and `device.type` is slow
        return torch.is_autocast_enabled("cuda")
    device = tensor.device.type
    # Dynamo cannot trace the general question.
    has_autocast = device in ("cpu", "cuda") or torch.amp.autocast_mode.is_autocast_available(
        device
    )
    return has_autocast and torch.is_autocast_enabled(device)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if is_autocast(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def product_dtype(tensor: Tensor) -> torch.dtype:
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64 and is_autocast(tensor)
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype


def beside(
    input: Tensor, name: str, other: Tensor, *, promotes: bool = False, first: str = "input"
) -> None:
    tensor(name, other)
    if other.device != input.device:
        wanted = f"the same device as `{first}`, {input.device}"
        raise BadArgument(RuntimeError, name, f"is on {other.device}", wanted)
    if not promotes and product_dtype(other) != product_dtype(input):
        wanted = f"the same dtype as `{first}`, {input.dtype}"
        raise BadArgument(RuntimeError, name, f"has dtype {other.dtype}", wanted)


def bad_shape(name: str, tensor: Tensor, wanted: str) -> BadArgument:
    return BadArgument(RuntimeError, name, f"has shape {tuple(tensor.shape)}", wanted)


def broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(size in (wanted, 1) for size, wanted in pairs):
        raise bad_shape(name, tensor, f"one that broadcasts to the output's, {tuple(shape)}")


def dtype_with_residual(
    input: Tensor, residual: Tensor | None, shape: Sequence[int]
) -> torch.dtype:
    """Of a product with that shape, once the residual has been checked and added."""
    dtype = product_dtype(input)
    if residual is None:
        return dtype
    beside(input, "residual", residual, promotes=is_autocast(input))
    broadcasts("residual", residual, shape)
    return torch.promote_types(dtype, residual.dtype) if residual.dim() else dtype

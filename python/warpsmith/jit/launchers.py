"""`op`: a function that launches kernels, made a full op."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from ..ops._checks import FLOAT_DTYPES, BadArgument
from ..ops._outputs import Output
from ._custom_op import CustomOp, as_list, autograd_within_op
from ._layouts import VECTOR_BYTES
from .kernels import Kernel

_EXACT_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class _Shaped(NamedTuple):
    """A tensor, less its values and strides."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def _plain(argument: Any) -> Any:
    """What a launcher may count on: contiguous, aligned for vectors, and outside autograd."""
    if not isinstance(argument, Tensor):
        return argument
    tensor = argument.detach().resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


@contextlib.contextmanager
def _launching_for(arguments: Sequence[Any]) -> Iterator[None]:
    """A launcher's `device="cuda"` and current stream are its tensors', and nothing is cast."""
    gpu = max(a.get_device() for a in arguments if isinstance(a, Tensor))
    with torch.cuda.device(gpu), torch._C._DisableAutocast():
        yield


def _shown(value: Any) -> str:
    is_shaped = isinstance(value, Tensor | Output)
    return f"{value.dtype} of shape {tuple(value.shape)}" if is_shaped else repr(value)


class LauncherOp(CustomOp):
    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        reference: Callable[..., Any],
        backward: Callable[..., Any] | None,
        dtypes: Sequence[torch.dtype],
    ) -> None:
        self._launcher, self._reference, self._backward_launcher = forward, reference, backward
        self.has_backward = backward is not None
        self._remembered = lru_cache(maxsize=256, typed=True)(self._describe_shapes)
        super().__init__(name, (*dtypes, *_EXACT_DTYPES))

    def reference(self, *arguments: Any) -> Any:
        return self._reference(*arguments)

    def _outputs_of_reference(self, arguments: Sequence[Any]) -> list[Output]:
        with autograd_within_op():
            results = self._by_reference(
                [a.detach() if isinstance(a, Tensor) else a for a in arguments]
            )
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise TypeError(f"{self.name}: the reference must return a tensor, or a tuple of them")
        if any(result.requires_grad for result in results):
            raise ValueError(
                f"{self.name}: the reference uses a tensor that needs a gradient and is not among "
                "its arguments. Pass it as one, or it would get none."
            )
        return [Output(result.shape, result.dtype) for result in results]

    def _describe_shapes(self, *shaped: Any) -> list[Output]:
        def without_values(a: Any) -> Any:
            return (
                torch.empty(a.shape, dtype=a.dtype, device=a.device)
                if isinstance(a, _Shaped)
                else a
            )

        with FakeTensorMode(allow_non_fake_inputs=True):
            return self._outputs_of_reference([*map(without_values, shaped)])

    def describe(self, arguments: Sequence[Any]) -> list[Output]:
        """By running the reference on tensors that have no values."""
        tensors = [(i, a) for i, a in enumerate(arguments) if isinstance(a, Tensor)]
        first = tensors[0][1]
        for index, tensor in tensors:
            if tensor.device != first.device:
                wanted = f"the same device as the others, {first.device}"
                raise BadArgument(
                    RuntimeError, f"argument {index}", f"is on {tensor.device}", wanted
                )
        if torch._guards.detect_fake_mode([first]) or first.is_meta:
            return self._outputs_of_reference(arguments)
        return self._remembered(
            *(
                _Shaped(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a
                for a in arguments
            )
        )

    def _checked(
        self, who: str, results: list[Any], models: Sequence[Any], device: torch.device
    ) -> list[Tensor]:
        matches = len(results) == len(models) and all(
            isinstance(result, Tensor)
            and (result.shape, result.dtype, result.device) == (model.shape, model.dtype, device)
            for result, model in zip(results, models, strict=True)
        )
        if not matches:
            raise RuntimeError(
                f"{self.name}: `{who}` returned {', '.join(map(_shown, results))}; "
                f"wanted {', '.join(map(_shown, models))} on {device}, as the reference gives"
            )
        return results

    def launch(self, arguments: Sequence[Any], outputs: Sequence[Output]) -> list[Tensor]:
        device = next(a.device for a in arguments if isinstance(a, Tensor))
        with _launching_for(arguments):
            results = as_list(self._launcher(*map(_plain, arguments)))
        return self._checked("forward", results, outputs, device)

    def launch_backward(
        self,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        arguments: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        assert self._backward_launcher is not None
        grad, output = (
            _plain(tensors[0]) if len(tensors) == 1 else tuple(map(_plain, tensors))
            for tensors in (grads, outputs)
        )
        with _launching_for(arguments):
            found = as_list(self._backward_launcher(grad, output, *map(_plain, arguments)))
        is_tensor = [isinstance(argument, Tensor) for argument in arguments]
        if len(found) == len(arguments):
            found = list(compress(found, is_tensor))
        if len(found) != len(wanted):
            raise RuntimeError(
                f"{self.name}: `backward` returned {len(found)} gradients; "
                f"wanted one for each of the {len(wanted)} tensors"
            )
        models = list(compress(compress(arguments, is_tensor), wanted))
        return self._checked("backward", list(compress(found, wanted)), models, models[0].device)


def op(
    name: str,
    forward: Callable[..., Any],
    *,
    reference: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
) -> CustomOp:
    """Makes `forward(*inputs)`, which launches kernels and returns new tensors, a full op.

    It is given numbers, and tensors that are on one GPU, contiguous, aligned and not empty, whose
    floating-point dtypes are among `dtypes`. `reference(*inputs)` does the same in PyTorch, and
    gives the shapes, every other call's result, and the gradients if there is no `backward`.
    `backward(grad, output, *inputs)` returns a gradient for each tensor.
    """
    for role, function in (
        ("forward", forward),
        ("reference", reference),
        ("backward", backward or forward),
    ):
        if isinstance(function, Kernel) or not callable(function):
            raise TypeError(
                f"warpsmith.jit.op: `{role}` is {function!r}; "
                "wanted a function that returns its result"
            )
    return LauncherOp(name, forward, reference, backward, dtypes)

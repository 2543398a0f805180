"""What makes launchers a full op: autograd, tracing, the backends and the fallback.

Each op registers two PyTorch ops, its forward and its backward pass. A compiled graph sees into
neither, so a graph from PyTorch's cache never holds an earlier version of the user's code.
"""

import abc
import contextlib
import itertools
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _backend, _observe
from .._native.errors import UnavailableError
from ..errors import FallbackWarning, UnsupportedError
from ..ops._checks import BadArgument
from ..ops._op import is_plain
from ..ops._outputs import Output
from . import _gpu
from ._signature import DTypeError

NAMESPACE = "warpsmith_jit"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")  # type: ignore[no-untyped-call]
# `kinds` has a letter for each argument: a Tensor, a number, or None.
_ARGUMENTS = "Tensor[] tensors, Scalar[] numbers, str kinds"
_GRADIENT_ARGUMENTS = f"Tensor[] grads, Tensor[] outputs, bool[] wanted, {_ARGUMENTS}"
_taken: set[str] = set()


def _free_name(name: str) -> str:
    """An op that is defined again, as in a notebook, gets a number. The old one keeps working."""
    for candidate in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))):
        names = {candidate, f"{candidate}_backward"}
        if _taken.isdisjoint(names) and not hasattr(torch.ops.warpsmith_jit, candidate):
            _taken.update(names)
            return candidate
    raise AssertionError


def _joined(tensors: Sequence[Tensor], numbers: Sequence[Any], kinds: str) -> list[Any]:
    sources = {"T": iter(tensors), "n": iter(numbers), "-": itertools.repeat(None)}
    return [next(sources[kind]) for kind in kinds]


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _unwrapped(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _unshared(results: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch takes an op's results to be new memory, so a view of anything else is copied."""
    seen = {tensor.untyped_storage().data_ptr() for tensor in given}
    own = []
    for result in results:
        address = result.untyped_storage().data_ptr()
        own.append(result.clone() if address in seen or result.storage_offset() else result)
        seen.add(address)
    return own


@contextlib.contextmanager
def autograd_within_op() -> Iterator[None]:
    """The dispatcher switches autograd off while an op's kernel runs."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluding(keys.AutogradFunctionality, False),
        excluding(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def is_observed() -> bool:
    """Whether anything is watching the dispatcher. If not, going round it is quicker."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
    )


class CustomOp(abc.ABC):
    """A function of tensors and numbers. Each method takes those, by position."""

    has_backward = True
    saves_outputs = True
    # Whether `launch` can be trusted to return new tensors, laid out as described.
    makes_own_outputs = False

    def __init__(self, name: str, dtypes: Sequence[torch.dtype]) -> None:
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(f"warpsmith.jit: `name` is {name!r}; wanted an identifier")
        self.name = self.__name__ = name
        self.dtypes = tuple(dtypes)
        self._warned = False

        registered = _free_name(name)
        gradient = f"{registered}_backward"
        tags = (torch.Tag.pt2_compliant_tag,)
        _LIBRARY.define(f"{registered}({_ARGUMENTS}) -> Tensor[]", tags=tags)
        _LIBRARY.define(f"{gradient}({_GRADIENT_ARGUMENTS}) -> Tensor[]", tags=tags)
        self.torch_op = getattr(torch.ops.warpsmith_jit, registered).default
        self._gradient_op = getattr(torch.ops.warpsmith_jit, gradient).default
        _LIBRARY.impl(registered, self._forward, "CompositeExplicitAutograd")
        _LIBRARY.impl(registered, self._transformed, "FuncTorchDynamicLayerFrontMode")
        _LIBRARY.impl(gradient, self._backward, "CompositeExplicitAutograd")
        _LIBRARY.impl(gradient, self._reference_gradients, "FuncTorchDynamicLayerFrontMode")
        # Through lambdas, since register_fake looks for the source of what it is given.
        torch.library.register_fake(self.torch_op, lambda *a: self._fake(*a), lib=_LIBRARY)
        torch.library.register_fake(
            self._gradient_op, lambda *a: self._fake_backward(*a), lib=_LIBRARY
        )
        _LIBRARY.impl(registered, self._with_autograd, "Autograd")

    @abc.abstractmethod
    def reference(self, *arguments: Any) -> Any:
        """The result in plain PyTorch."""

    @abc.abstractmethod
    def describe(self, arguments: Sequence[Any]) -> list[Output]:
        """Checks the arguments, and gives the outputs."""

    @abc.abstractmethod
    def launch(self, arguments: Sequence[Any], outputs: Sequence[Output]) -> list[Tensor]: ...

    @abc.abstractmethod
    def launch_backward(
        self,
        grads: Sequence[Tensor],
        outputs: Sequence[Tensor],
        arguments: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        """The gradients of those tensors among the arguments that are `wanted`."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> "CustomOp":
        return self

    def __call__(self, *arguments: Any) -> Any:
        tensors, numbers, kinds = self._split(arguments)
        obstacle: str | None
        if not all(map(is_plain, tensors)):
            obstacle = "an operand is not a plain, strided tensor"
        elif is_compiling():
            obstacle = self._why_not_kernel(tensors)
        elif torch.autograd.forward_ad._current_level >= 0:
            obstacle = "forward-mode derivatives go through PyTorch"
        elif _backend.current() == "reference":
            obstacle = "the backend is 'reference'"
        else:
            obstacle = self._why_not_kernel(tensors)
        if obstacle is None:
            route = self._with_autograd if self._is_direct(tensors) else self.torch_op
            return _unwrapped(route(tensors, numbers, kinds))
        if not is_compiling():
            self._note_fallback(obstacle)
        return _unwrapped(self._by_reference(arguments))

    def _is_direct(self, tensors: Sequence[Tensor]) -> bool:
        if is_compiling() or is_observed():
            return False
        return all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)

    def _below_autograd(
        self, tensors: Sequence[Tensor], numbers: list[Any], kinds: str
    ) -> list[Tensor]:
        route = self._forward if self._is_direct(tensors) else self.torch_op
        with torch._C._AutoDispatchBelowAutograd():
            return route(list(tensors), numbers, kinds)

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[Any], str]:
        tensors, values, kinds = [], [], ""
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                tensors.append(argument)
                kinds += "T"
            elif isinstance(argument, (int, float, torch.SymInt, torch.SymFloat)):
                values.append(argument)
                kinds += "n"
            elif isinstance(argument, numbers.Real):  # NumPy's
                values.append(
                    int(argument) if isinstance(argument, numbers.Integral) else float(argument)
                )
                kinds += "n"
            elif argument is None:
                kinds += "-"
            else:
                raise TypeError(
                    f"{self.name}: argument {index} is of type {type(argument).__name__}; "
                    "wanted a tensor or a number"
                )
        if not tensors:
            raise TypeError(f"{self.name}: no argument is a tensor; wanted at least one")
        return tensors, values, kinds

    def _why_not_kernel(self, tensors: Sequence[Tensor]) -> str | None:
        if all(_gpu.index_of(tensor) is None for tensor in tensors):
            return f"the tensor is on {tensors[0].device}, not a CUDA GPU"
        for tensor in tensors:
            if tensor.dtype not in self.dtypes:
                return f"it has no kernel for {tensor.dtype}"
        return None

    def _note_fallback(self, reason: str) -> None:
        if _backend.current() == "native":
            raise UnsupportedError(f"{self.name} cannot run this natively: {reason}")
        _observe.note(self.name, None, reason)

    def _note_failure(self, failure: Exception) -> None:
        self._note_fallback(str(failure))
        if not self._warned:
            self._warned = True
            message = f"{self.name} is falling back to PyTorch. {failure}"
            if isinstance(failure, DTypeError):
                message += ". List the kernel's dtypes in `dtypes`."
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def _by_reference(self, arguments: Sequence[Any]) -> list[Tensor]:
        """A launcher knows nothing of autocast, so the reference must not follow it either."""
        if not torch._C._is_any_autocast_enabled():
            return as_list(self.reference(*arguments))
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return as_list(self.reference(*arguments))

    def _outputs(self, arguments: Sequence[Any]) -> list[Output]:
        try:
            return self.describe(arguments)
        except BadArgument as bad:
            raise bad.kind(f"{self.name}: {bad}") from None

    def _fake(self, tensors: list[Tensor], numbers: list[Any], kinds: str) -> list[Tensor]:
        device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
        return [output.empty(device) for output in self._outputs(_joined(tensors, numbers, kinds))]

    def _transformed(self, tensors: list[Tensor], numbers: list[Any], kinds: str) -> list[Tensor]:
        self._note_fallback("torch.func transforms go through PyTorch")
        return self._by_reference(_joined(tensors, numbers, kinds))

    def _forward(self, tensors: list[Tensor], numbers: list[Any], kinds: str) -> list[Tensor]:
        arguments = _joined(tensors, numbers, kinds)
        outputs = self._outputs(arguments)
        results = None
        # Asked again, since a compiled graph does not go through __call__.
        obstacle = self._why_not_kernel(tensors)
        if obstacle or _backend.current() == "reference":
            self._note_fallback(obstacle or "the backend is 'reference'")
        elif all(tensor.numel() for tensor in tensors):
            try:
                results = self.launch(arguments, outputs)
                _observe.note(self.name, "jit")
                if self.makes_own_outputs:
                    return results
            except (UnavailableError, DTypeError) as failure:
                self._note_failure(failure)
        results = results or self._by_reference(arguments)
        laid_out = [
            output.laid_out(result) for output, result in zip(outputs, results, strict=True)
        ]
        return _unshared(laid_out, tensors)

    def _with_autograd(self, tensors: list[Tensor], numbers: list[Any], kinds: str) -> list[Tensor]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return list(_Differentiable.apply(self, numbers, kinds, *tensors))  # type: ignore[no-untyped-call]
        return self._below_autograd(tensors, numbers, kinds)

    def _fake_backward(
        self,
        grads: list[Tensor],
        outputs: list[Tensor],
        wanted: list[bool],
        tensors: list[Tensor],
        *_: Any,
    ) -> list[Tensor]:
        return [torch.empty_like(tensor) for tensor in itertools.compress(tensors, wanted)]

    def _reference_gradients(
        self,
        grads: list[Tensor],
        _: list[Tensor],
        wanted: list[bool],
        tensors: list[Tensor],
        *rest: Any,
    ) -> list[Tensor]:
        """The reference's gradients, differentiable in turn if gradients are being recorded."""
        differentiable = torch.is_grad_enabled()
        with autograd_within_op():
            # Each its own node, though one tensor be given twice or be made from another.
            inputs = [
                (t.view_as(t) if differentiable else t.detach().requires_grad_())
                if is_wanted
                else t
                for t, is_wanted in zip(tensors, wanted, strict=True)
            ]
            results = self._by_reference(_joined(inputs, *rest))
            used = [result.requires_grad for result in results]
            leaves = list(itertools.compress(inputs, wanted))
            found = (
                torch.autograd.grad(
                    list(itertools.compress(results, used)),
                    leaves,
                    list(itertools.compress(grads, used)),
                    create_graph=differentiable,
                    allow_unused=True,
                )
                if any(used)
                else [None] * len(leaves)
            )
        return [
            torch.zeros_like(leaf) if grad is None else grad
            for leaf, grad in zip(leaves, found, strict=True)
        ]

    def _backward(
        self,
        grads: list[Tensor],
        outputs: list[Tensor],
        wanted: list[bool],
        tensors: list[Tensor],
        *rest: Any,
    ) -> list[Tensor]:
        found = None
        takes_it = self.has_backward and not self._why_not_kernel(tensors)
        if takes_it and _backend.current() != "reference" and all(t.numel() for t in tensors):
            try:
                found = self.launch_backward(grads, outputs, _joined(tensors, *rest), wanted)
                _observe.note(f"_{self.name}_backward", "jit")
            except (UnavailableError, DTypeError) as failure:
                self._note_failure(failure)
        with torch.no_grad():
            found = found or self._reference_gradients(grads, outputs, wanted, tensors, *rest)
        laid_out = map(_like, itertools.compress(tensors, wanted), found)
        return _unshared(list(laid_out), [*grads, *outputs, *tensors])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: CustomOp, numbers: list[Any], kinds: str, *tensors: Tensor) -> Any:
        outputs = op._below_autograd(tensors, numbers, kinds)
        ctx.op, ctx.rest = op, (numbers, kinds)
        ctx.save_for_backward(*tensors, *(outputs if op.has_backward and op.saves_outputs else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        tensors, outputs = saved[: len(wanted)], saved[len(wanted) :]
        # Second derivatives come from the reference.
        route = ctx.op._reference_gradients if torch.is_grad_enabled() else ctx.op._gradient_op
        found = iter(route(grads, outputs, wanted, tensors, *ctx.rest))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _like(tensor: Tensor, grad: Tensor) -> Tensor:
    """`grad` with the dtype and strides of `empty_like(tensor)`, as the fake kernel promises."""
    strides = torch.empty_like(tensor, device="meta").stride()
    if (grad.stride(), grad.dtype, grad.device) == (strides, tensor.dtype, tensor.device):
        return grad
    return torch.empty_like(tensor).copy_(grad)

"""One op's routes: to the binding, to `torch.ops` while tracing, or to its PyTorch reference.

The C++ kernels decide only whether they can take a call. Every call that they cannot take comes
back here, so argument errors, `native` errors, the warning and the fallback are each written once.
"""

import enum
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _backend, _observe
from .._native import loader
from ..errors import FallbackWarning, UnsupportedError
from ._checks import BadArgument, is_transformed
from ._outputs import Output

_LIBRARY = torch.library.Library("warpsmith", "DEF")  # type: ignore[no-untyped-call]
# The same schemas again, for the binding to call when it declines.
_DECLINED = torch.library.Library("warpsmith_declined", "DEF")  # type: ignore[no-untyped-call]

# Tracing's stand-ins count as plain. Any other subclass has its own idea of what an op means.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Function = TypeVar("Function", bound=Callable[..., Any])

_warned = False


class _Kind(enum.IntEnum):
    """As Declined::Kind in bindings/declined.h."""

    UNSUPPORTED = 0
    VARIANT_DOES_NOT_FIT = 1
    UNUSABLE_BUILD = 2


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN_TYPES and value.layout == torch.strided and not value.is_nested


def _as_python(value: Any) -> Any:
    """PyTorch takes a tensor of no dimensions or NumPy's scalars for a number, and `float` for a
    dtype.
    """
    if value is None or type(value) in (int, float, bool, str):
        return value
    if type(value) in (list, tuple):
        return type(value)([_as_python(entry) for entry in value])
    if isinstance(value, Tensor):
        return value.item() if value.dim() == 0 and not value.requires_grad else value
    if isinstance(value, type):
        return _DTYPES.get(value, value)
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def _warn_once(cause: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"warpsmith is falling back to PyTorch. {cause}", FallbackWarning, stacklevel=2
        )


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, less the seconds that importing Dynamo
    takes: the function runs for real while the graph is traced.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _cuda_op_is_worth_tracing() -> bool:
    """Loads the binding. Without one the graph gets PyTorch's own ops, and is cached as such."""
    backend = _backend.current()
    if loader.load(may_build=backend != "reference") is not None or backend == "native":
        return True
    if backend == "auto":
        _warn_once(str(loader.error))
    return False


@constant_when_compiled
def is_exporting_onnx() -> bool:
    """The graph then gets the references, which are made of ops that ONNX has."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _not_loaded(*arguments: Any) -> None:
    return None


class Op:
    """Registers `schema`, whose last argument is `variant`, and routes calls to it.

    `describe` checks the other arguments and gives the outputs; `reference` computes them. Both
    take every argument by position, as does `call`. An op that stands in for another is `shown_as`
    that one in errors and records. An eager fallback prefers `low_memory`, which gives the
    reference's result in less memory.
    """

    def __init__(
        self,
        schema: str,
        describe: Callable[..., Output | list[Output]],
        reference: Callable[..., Any],
        variants: Mapping[str, str],
        shown_as: str | Callable[..., str] | None = None,
        low_memory: Callable[..., Any] | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self._shown_as = shown_as or self.name
        self._low_memory = low_memory
        self.describe = describe
        self.reference = reference
        self.variants = variants
        self._eager: Callable[..., Any] = _not_loaded

        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _DECLINED.define(schema)
        self.torch_op = getattr(torch.ops.warpsmith, self.name).default
        parameters = self.torch_op._schema.arguments
        self._defaults = {parameter.name: parameter.default_value for parameter in parameters}
        self._keywords = [parameter.name for parameter in parameters if parameter.kwarg_only]
        self._tensor_places = [
            (index, parameter.type == torch.TensorType.get())
            for index, parameter in enumerate(parameters)
            if str(parameter.type) in ("Tensor", "Optional[Tensor]", "List[Tensor]")
        ]
        self._tensor_indices = [index for index, _ in self._tensor_places]
        self._lists = [
            i for i, _ in self._tensor_places if str(parameters[i].type) == "List[Tensor]"
        ]
        self.tensor_names = [parameters[index].name for index, _ in self._tensor_places]

        for library, key, kernel in (
            (_LIBRARY, "Autograd", self._without_kernel),
            (_LIBRARY, "CompositeExplicitAutograd", self._without_kernel),
            # A C++ autograd function raises under torch.func, so those calls must not reach one.
            (_LIBRARY, "FuncTorchDynamicLayerFrontMode", self._transformed),
            (_DECLINED, "CompositeImplicitAutograd", self._declined),
            (_DECLINED, "Autograd", self._declined),
        ):
            library.impl(self.name, partial(self._by_position, kernel), key)
        fake = partial(self._by_position, self._fake)
        torch.library.register_fake(self.torch_op, lambda *a, **k: fake(*a, **k), lib=_LIBRARY)
        loader.on_load(self._bind)

    def call(self, *arguments: Any) -> Any:
        # The cheaper of the two questions first. The binding takes no stand-in for a tensor.
        if not is_dynamo_compiling() and (result := self._eager(*arguments)) is not None:
            return result
        plain = [x if i in self._tensor_indices else _as_python(x) for i, x in enumerate(arguments)]
        return self._traced(plain) if is_compiling() else self._without_kernel(plain)

    # The ops use `call` by name: Python takes twice as long to enter __call__.
    __call__ = call

    def attempt(self, *arguments: Any) -> Any:
        """As `call`, but None where the binding declines, for a caller with a better way than the
        reference.
        """
        if _backend.current() == "reference" or not arguments[0].is_cuda:
            return self.call(*arguments)
        was_explaining, _observe.thread.explaining = _observe.thread.explaining, True
        try:
            return self.call(*arguments)
        except _observe.WouldFallBack:
            return None
        finally:
            _observe.thread.explaining = was_explaining

    def outputs(self, arguments: Sequence[Any]) -> list[Output]:
        """Checks the arguments."""
        *operands, variant = arguments
        try:
            self._check_variant(variant)
            described = self.describe(*operands)
        except BadArgument as bad:
            raise bad.kind(f"warpsmith.{self._name_for(arguments)}: {bad}") from None
        return described if isinstance(described, list) else [described]

    def _name_for(self, arguments: Sequence[Any]) -> str:
        shown = self._shown_as
        return shown if isinstance(shown, str) else shown(*arguments[:-1])

    def _tensors(self, arguments: Sequence[Any]) -> list[Any]:
        """Whatever was given where the schema has a tensor."""
        found = []
        for index, is_required in self._tensor_places:
            if index in self._lists:
                found += arguments[index]
            elif is_required or arguments[index] is not None:
                found.append(arguments[index])
        return found

    def _check_variant(self, variant: object) -> None:
        if variant is not None and not (isinstance(variant, str) and variant in self.variants):
            wanted = "None or one of " + ", ".join(self.variants)
            raise BadArgument(ValueError, "variant", f"is {variant!r}", wanted)

    def _bind(self, binding: ModuleType) -> None:
        self._eager = binding.eager_op(self.name)

    def _by_position(
        self, kernel: Callable[[Sequence[Any]], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The dispatcher leaves out arguments that have their default values."""
        rest = list(self._defaults.items())[len(args) :]
        return kernel([*args, *(kwargs.get(name, default) for name, default in rest)])

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        positional = len(arguments) - len(self._keywords)
        keywords = dict(zip(self._keywords, arguments[positional:], strict=True))
        return self.torch_op(*arguments[:positional], **keywords)

    def _traced(self, arguments: Sequence[Any]) -> Any:
        tensors = self._tensors(arguments)
        is_ours = all(map(is_plain, tensors)) and not is_exporting_onnx()
        if is_ours and (not tensors[0].is_cuda or _cuda_op_is_worth_tracing()):
            return self._dispatch(arguments)
        return self.reference(*arguments[:-1])

    def _fake(self, arguments: Sequence[Any]) -> Any:
        devices = [tensor.device for tensor in self._tensors(arguments)]
        device = max(devices, key=lambda device: device.type != "cpu")
        results = tuple(output.empty(device) for output in self.outputs(arguments))
        return results[0] if len(results) == 1 else results or None

    def _without_kernel(self, arguments: Sequence[Any]) -> Any:
        """A call that has not reached the C++ kernels, perhaps because they are not loaded yet."""
        tensors = self._tensors(arguments)
        if any(isinstance(tensor, torch.fx.Proxy) for tensor in tensors):
            return self._dispatch(arguments)
        if _backend.current() == "reference":
            return self._fall_back(arguments, "the backend is 'reference'")
        if not (tensors and all(map(is_plain, tensors))):
            return self._fall_back(arguments, "an operand is not a plain, strided tensor")
        if not tensors[0].is_cuda:
            return self._fall_back(
                arguments, f"the tensor is on {tensors[0].device}, not a CUDA GPU"
            )
        self.outputs(arguments)
        if loader.load() is None:
            return self._fall_back(arguments, str(loader.error), _Kind.UNUSABLE_BUILD)
        return self._dispatch(arguments)

    def _transformed(self, arguments: Sequence[Any]) -> Any:
        return self._fall_back(arguments, "torch.func transforms go through PyTorch")

    def _declined(self, arguments: Sequence[Any]) -> Any:
        assert loader.module is not None
        reason, kind = loader.module.declined()
        return self._fall_back(arguments, reason, _Kind(kind))

    def _fallback_for(self, tensors: Sequence[Tensor]) -> Callable[..., Any]:
        if self._low_memory is None or _backend.current() == "reference":
            return self.reference
        is_eager = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        return self._low_memory if is_eager and not is_transformed() else self.reference

    def _fall_back(
        self, arguments: Sequence[Any], reason: str, kind: _Kind = _Kind.UNSUPPORTED
    ) -> Any:
        tensors = [value for value in self._tensors(arguments) if isinstance(value, Tensor)]
        outputs = self.outputs(arguments) if all(map(is_plain, tensors)) else None
        if _observe.thread.explaining:
            raise _observe.WouldFallBack(reason)
        # A gradient op is ours alone, and second derivatives are meant to come from its reference.
        is_gradient = self.name.endswith("_backward")
        if not is_gradient and (
            kind is _Kind.VARIANT_DOES_NOT_FIT or _backend.current() == "native"
        ):
            raise UnsupportedError(
                f"warpsmith.{self._name_for(arguments)} cannot run this natively: {reason}"
            )
        if kind is _Kind.UNUSABLE_BUILD:
            _warn_once(reason)
        _observe.note(self._name_for(arguments), None, reason)

        result = self._fallback_for(tensors)(*arguments[:-1])
        if not outputs:
            return result
        if len(outputs) == 1:
            return outputs[0].laid_out(result)
        return tuple(output.laid_out(part) for output, part in zip(outputs, result, strict=True))


def _connect(binding: ModuleType) -> None:
    binding.connect(_backend.default_index(), _backend.thread_choice, _observe.note)
    binding.set_observing(_observe.is_recording())


loader.on_load(_connect)

"""The logits of a pass whose loss was fused. They are computed only if someone reads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs

from ...ops import _checks
from ...ops.matmul import linear
from .._deferred import DeferredTensor


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return linear(hidden, weight, bias)


class _Once:
    def __init__(self, compute: Any) -> None:
        self._compute, self._values = compute, None

    def read(self) -> Any:
        if self._values is None:
            with torch.inference_mode(False), torch.no_grad():
                self._values, self._compute = self._compute(), None
        return self._values

    kept = read


class _Logits(DeferredTensor):
    """DDP, FSDP and mixed precision walk an output's tensors, which must not count as reading."""

    plain: Tensor | None = None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}:
            narrow = args[0].detach()
            source = _Once(lambda: narrow.computed().contiguous().float())
            return cls.like(
                torch.empty(narrow.shape, dtype=torch.float32, device="meta"), narrow.device, source
            )
        return super().__torch_dispatch__(func, types, args, kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(hidden, weight)
        shape = (*hidden.shape[:-1], len(weight))
        model = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return _Logits.like(model, hidden.device, _Once(lambda: _product(hidden, weight, bias)))

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return None, None, None
        hidden, weight = context.saved_tensors
        rows, wanted = grad.flatten(0, -2), context.needs_input_grad
        return (
            _product(grad, weight.T, None) if wanted[0] else None,
            _product(rows.T, hidden.flatten(0, -2).T, None) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: _Logits) -> Tensor:
        return logits.computed().detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class Factors:
    """Stands for the logits until the output is first looked into. Compiled code cannot make a
    deferred tensor, so there it is handed out itself, and acts as the logits.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any = None
    ) -> None:
        self.factors, self.dtype = (hidden, weight, bias), dtype or hidden.dtype
        self._deferred: Tensor | None = None

    @staticmethod
    def kept(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Factors":
        """Copies, since the optimizer may step, or FSDP free the weight, before anyone reads."""
        dtype = _checks.product_dtype(hidden)
        own_bias = None if bias is None else bias.to(dtype, copy=True)
        return Factors(hidden.to(dtype), weight.to(dtype, copy=True), own_bias)

    def deferred(self) -> Any:
        if torch.compiler.is_compiling():
            return self
        if self._deferred is None:
            is_inference = self.factors[0].is_inference()
            with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
                self._deferred = _Defer.apply(*self.factors).to(self.dtype)
        return self._deferred

    def float(self) -> "Factors":
        return Factors(*self.factors, torch.float32)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(_read(self), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return func(*map(_read, args), **{name: _read(x) for name, x in (kwargs or {}).items()})

    def __reduce__(self) -> Any:
        return _read(self).__reduce_ex__(2)


def _forwarded(name: str) -> Any:
    return lambda self, *others: getattr(_read(self), name)(*others)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "matmul", "getitem"):
    setattr(Factors, f"__{_name}__", _forwarded(f"__{_name}__"))


def _unread(value: Any) -> Any:
    return value.deferred() if isinstance(value, Factors) else value


def _read(value: Any) -> Any:
    value = _unread(value)
    if isinstance(value, Factors):
        return _product(*value.factors).to(value.dtype)
    if not isinstance(value, _Logits):
        return value
    if value.plain is None:
        with torch.inference_mode(False), torch.enable_grad():
            value.plain = _Read.apply(value)
    return value.plain


class _ReadsLogits:
    """By name, by key or by place they are a plain tensor. `items` and `values` defer them."""

    _is_made = True

    def __post_init__(self) -> None:
        # The base class looks at every field.
        object.__setattr__(self, "_is_made", False)
        super().__post_init__()  # type: ignore[misc]
        object.__setattr__(self, "_is_made", True)

    @property
    def logits(self) -> Any:
        logits = self.__dict__.get("logits")
        return _read(logits) if self._is_made else logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def items(self) -> Any:
        return {key: _unread(value) for key, value in super().items()}.items()  # type: ignore[misc]

    def values(self) -> Any:
        return dict(self.items()).values()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _read(super().__getitem__(key))  # type: ignore[misc]
        found = tuple(self.values())[key]
        return tuple(map(_read, found)) if isinstance(key, slice) else _read(found)

    def get(self, key: str, default: Any = None) -> Any:
        return _read(super().get(key, default))  # type: ignore[misc]


class CausalLMOutputWithPast(_ReadsLogits, modeling_outputs.CausalLMOutputWithPast):
    pass


class CausalLMOutputWithCrossAttentions(
    _ReadsLogits, modeling_outputs.CausalLMOutputWithCrossAttentions
):
    pass

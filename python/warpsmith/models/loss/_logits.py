"""The logits of a pass whose loss was fused. They are computed only if someone reads them."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from ...ops import _checks
from ...ops.linear_cross_entropy import linear_cross_entropy
from ...ops.matmul import linear
from .. import _trl
from .._deferred import DeferredTensor
from .._slower import warn_slower

_PLAIN_STEPS = tuple(
    f"{name}Backward" for name in ("View", "UnsafeView", "Alias", "ToCopy", "Mul", "Div", "Tanh")
)


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return linear(hidden, weight, bias)


class Head:
    """The factors of the logits, in the product's dtype."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, *, is_copy: bool = False
    ) -> None:
        dtype = _checks.product_dtype(hidden)
        self._is_copy = is_copy or weight.dtype != dtype
        self.factors = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)

    def keep(self) -> None:
        """Copies the weights, since the optimizer may step, or FSDP free them, before anyone reads.
        After the loss, so that the copy can take the place of the loss's workspace.
        """
        hidden, weight, bias = self.factors
        weight = weight if self._is_copy else weight.clone()
        self.factors, self._is_copy = (hidden, weight, None if bias is None else bias.clone()), True

    def logits(self) -> Tensor:
        return _product(*self.factors)

    def deferred(self) -> Any:
        is_inference = self.factors[0].is_inference()
        with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
            return _Defer.apply(*self.factors, self)


class Recipe(NamedTuple):
    """Logits as `scale` times the head's, or as `cap * tanh` of that."""

    head: Head
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Recipe | None":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor) if factor > 0 else None

    def tanh(self) -> "Recipe | None":
        return self._replace(cap=1.0) if self.cap is None else None

    def shape(self) -> tuple[int, int]:
        """As rows."""
        hidden, weight, _ = self.head.factors
        return hidden.shape[:-1].numel(), weight.shape[0]

    def loss(self, target: Tensor, dtype: torch.dtype, options: Mapping[str, Any]) -> Tensor | None:
        """`F.cross_entropy` of all its rows, which are of that dtype, if we can compute it."""
        (hidden, weight, bias), options = self.head.factors, dict(options)
        legacy = options.pop("size_average", None), options.pop("reduce", None)
        if legacy != (None, None) or target.is_floating_point():
            return None
        options |= {"logit_scale": self.scale * (self.cap or 1), "softcap": self.cap}
        dtype = torch.float32 if _checks.is_autocast(hidden) else dtype
        with torch.autocast(hidden.device.type, enabled=False):
            return linear_cross_entropy(
                hidden.flatten(0, -2), weight, target, linear_bias=bias, dtype=dtype, **options
            )


class _Once:
    """Values that are computed at their first use. Until then, `recipe` may say what they are."""

    def __init__(self, compute: Any, recipe: Recipe | None) -> None:
        self._compute, self._values = compute, None
        self.recipe = recipe
        self.derived: weakref.WeakSet[_Once] = weakref.WeakSet()

    def read(self) -> Any:
        if self._values is None:
            with torch.inference_mode(False), torch.no_grad():
                self._values, self._compute, self.recipe = self._compute(), None, None
        return self._values

    def kept(self) -> Any:
        for other in self.derived:  # which must not see what is about to be written
            other.read()
        return self.read()


def _follows_from_head(logits: Tensor, factors: Sequence[Any]) -> bool:
    """Whether its gradient would reach the head by views, casts, scales and caps alone."""
    node: Any = logits.grad_fn
    if node is None:
        tracked = any(isinstance(x, Tensor) and x.requires_grad for x in factors)
        return not (torch.is_grad_enabled() and tracked)
    while node is not None and node.name().startswith(_PLAIN_STEPS):
        node = node.next_functions[0][0]
    return node is not None and node.name() == "_DeferBackward"


def _cross_entropy(input: Any, target: Tensor, **options: Any) -> Tensor | None:
    """From the recipe, if `input` is all of its logits, as rows."""
    if not isinstance(input, _Logits) or (recipe := input.source.recipe) is None:
        return None
    is_whole = input.shape == recipe.shape() and input.is_contiguous()
    if not (is_whole and _follows_from_head(input, recipe.head.factors)):
        return None
    return recipe.loss(target, input.dtype, options)


class _Logits(DeferredTensor):
    """DDP, FSDP and mixed precision walk an output's tensors, which must not count as reading.
    Nor does a model's scaling or capping of them, or its loss.
    """

    source: _Once
    plain: Tensor | None = None

    def _derived(
        self,
        dtype: torch.dtype,
        of_recipe: Callable[[Recipe], Recipe | None],
        of_values: Callable[[Tensor], Tensor],
    ) -> Any:
        original: Any = self.detach()
        recipe = self.source.recipe
        is_whole = recipe and self.numel() == math.prod(recipe.shape())
        source = _Once(
            lambda: of_values(original.computed().contiguous()),
            of_recipe(recipe) if recipe and is_whole and self.is_contiguous() else None,
        )
        self.source.derived.add(source)
        return self.like(torch.empty(self.shape, dtype=dtype, device="meta"), self.device, source)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is F.cross_entropy:
            with torch._C.DisableTorchFunctionSubclass():
                if (loss := _cross_entropy(*args, **(kwargs or {}))) is not None:
                    return loss
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func is aten._to_copy.default and kwargs == {"dtype": torch.float32}:
            return args[0]._derived(torch.float32, lambda recipe: recipe, Tensor.float)
        if func in (aten.mul.Tensor, aten.div.Tensor) and type(args[1]) in (int, float) and args[1]:
            scale = args[1] if func is aten.mul.Tensor else 1 / args[1]
            return args[0]._derived(
                args[0].dtype, lambda x: x.times(scale), lambda x: func(x, args[1])
            )
        if func is aten.tanh.default:
            return args[0]._derived(args[0].dtype, Recipe.tanh, Tensor.tanh)
        return super().__torch_dispatch__(func, types, args, kwargs)


def is_unread(logits: Any) -> bool:
    return logits.source.recipe is not None


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, _bias: Any, head: Head) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(hidden, weight)
        shape = (*hidden.shape[:-1], len(weight))
        model = torch.empty(shape, dtype=hidden.dtype, device="meta")
        return _Logits.like(model, hidden.device, _Once(head.logits, Recipe(head)))

    @staticmethod
    def backward(context: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return None, None, None, None
        hidden, weight = context.saved_tensors
        rows, wanted = grad.flatten(0, -2), context.needs_input_grad
        return (
            _product(grad, weight.T, None) if wanted[0] else None,
            _product(rows.T, hidden.flatten(0, -2).T, None) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: _Logits) -> Tensor:
        return logits.computed().detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def _unread(value: Any) -> Any:
    """A compiled model hands out an object that is no tensor."""
    return value.unread() if hasattr(type(value), "unread") else value


def read(value: Any) -> Any:
    value = _unread(value)
    if hasattr(type(value), "unread"):
        return value.values()
    if not isinstance(value, _Logits):
        return value
    if value.plain is None:
        if is_unread(value) and _trl.is_calling():
            cause = "TRL reads them for its metrics"
            warn_slower("training makes the whole logits", cause, "Upgrade TRL.")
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
        return read(logits) if self._is_made else logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self.__dict__["logits"] = value

    def items(self) -> Any:
        return {key: _unread(value) for key, value in super().items()}.items()  # type: ignore[misc]

    def values(self) -> Any:
        return dict(self.items()).values()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return read(super().__getitem__(key))  # type: ignore[misc]
        found = tuple(self.values())[key]
        return tuple(map(read, found)) if isinstance(key, slice) else read(found)

    def get(self, key: str, default: Any = None) -> Any:
        return read(super().get(key, default))  # type: ignore[misc]


@functools.cache
def reading(kind: type) -> type:
    def as_plain(output: Any) -> tuple[Any, ...]:
        """This class has no name that pickle could find."""
        return functools.partial(kind, **{key: output[key] for key in output}), ()

    return type(kind.__name__, (_ReadsLogits, kind), {"__reduce__": as_plain})


def reading_logits(output: Any) -> Any:
    """A model's output, changed so that whoever names its logits gets a plain tensor."""
    if isinstance(output, ModelOutput) and isinstance(vars(output).get("logits"), _Logits):
        kind: Any = type(output)
        output.__class__ = reading(kind)
    return output

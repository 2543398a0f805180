"""Linear layers with low-rank adapters (LoRA), as one autograd node for all that share an input.

A layer computes `x Wᵀ + (x Aᵀ) Bᵀ`. One thin product gives `x Aᵀ` for every layer, and the
low-rank term is the addend of the large product's epilogue. The backward pass has the same form:
each layer's `g W` adds to the sum so far. Only `x Aᵀ` is kept, and `x` unless it is cheap to make.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from .matmul import LINEAR, MATMUL_BACKWARD, any_linear
from .quantized import QuantizedWeight
from .quantized_linear import QUANTIZED_BACKWARD


class Adapter(NamedTuple):
    """It adds `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class Layer(NamedTuple):
    weight: Tensor | QuantizedWeight
    bias: Tensor | None
    adapters: Sequence[Adapter] = ()


class Recipe(NamedTuple):
    """The input is `function(*tensors)`, and autograd keeps those tensors anyway."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


class _Plan(NamedTuple):
    quantized: Sequence[QuantizedWeight | None]  # for each layer
    ranks: Sequence[int]  # for each layer
    reads: Sequence[tuple[int, float]]  # runs of A's rows that see one input, and its dropout
    remake: Callable[..., Tensor] | None


def thin_dtype(input: Tensor, adapters: Sequence[Adapter]) -> torch.dtype:
    """Of the low-rank products. Their gradients would underflow in float16 without a scaler."""
    dtype = _checks.product_dtype(input)
    if dtype is torch.bfloat16 or _checks.is_autocast(input):
        return dtype
    return functools.reduce(torch.promote_types, (x.a.dtype for x in adapters))


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)


def _reads(adapters: Sequence[Adapter]) -> list[tuple[int, float]]:
    reads = []
    for dropout, run in groupby(adapters, lambda x: x.dropout):
        ranks = [len(x.a) for x in run]
        reads += [(rank, dropout) for rank in (ranks if dropout else [sum(ranks)])]
    return reads


def _masked(rows: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    if mask is None:
        return rows
    scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    return torch.ops.aten.native_dropout_backward(rows, mask, scale)  # type: ignore[no-any-return]


def _times_weight(grad: Tensor, weight: Any, addend: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return MATMUL_BACKWARD.call(grad, weight, addend, None)
    stored = weight.codes, weight.groups, weight.bits, weight.group_size, weight.in_features
    if weight.order is None:
        return QUANTIZED_BACKWARD.call(grad, *stored, addend, None)
    return addend.index_add(-1, weight.order, QUANTIZED_BACKWARD.call(grad, *stored, None, None))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class _LoraLinears(torch.autograd.Function):
    """After `a`, it takes each layer's weight, bias and scaled B, and then the recipe's tensors."""

    @staticmethod
    def forward(
        context: Any, plan: _Plan, input: Tensor, residual: Any, a: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        end = 3 * len(plan.ranks)
        weights, biases, bs = rest[0:end:3], rest[1:end:3], rest[2:end:3]
        rows, parts, masks = _rows(input).to(a.dtype), [], []
        for (_, dropout), own in zip(plan.reads, a.split([x for x, _ in plan.reads]), strict=True):
            seen, mask = torch.native_dropout(rows, dropout, True) if dropout else (rows, None)
            parts.append(seen @ own.T)
            masks.append(mask)
        thin = _joined(parts, 1)
        outputs = []
        for weight, quantized, bias, b, own in zip(
            weights, plan.quantized, biases, bs, thin.split(plan.ranks, 1), strict=True
        ):
            addend = residual
            if b is not None:
                own = own.unflatten(0, input.shape[:-1])
                addend = LINEAR.call(own, b, None, None, residual, None).to(input.dtype)
            # Detached, since autograd forbids writing to a view that a function has made.
            outputs.append(any_linear(input, quantized or weight, bias, residual=addend).detach())
        sources = rest[end:] if plan.remake else [input]
        context.save_for_backward(a, thin, *weights, *bs, *masks, *sources)
        context.plan, context.shape, context.dtype = plan, input.shape, input.dtype
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grads[0].device.type, enabled=False):
            return _gradients(context, grads)


def _gradients(context: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    plan, wanted = context.plan, context.needs_input_grad
    saved = iter(context.saved_tensors)
    (a, thin), weights, bs, masks = (
        [next(saved) for _ in range(count)] for count in (2, *[len(grads)] * 2, len(plan.reads))
    )
    rows = _rows(plan.remake(*saved) if plan.remake else next(saved)).to(context.dtype)
    sizes, dropouts = zip(*plan.reads, strict=True)
    reads, wide = list(zip(a.split(sizes), masks, dropouts, strict=True)), rows.to(a.dtype)
    if torch.is_grad_enabled():  # what was kept has no history, which is then needed
        thin = _joined([_masked(wide, *drop) @ own.T for own, *drop in reads], 1)

    of_layers: list[Tensor | None] = []
    parts, flat = [], [_rows(grad).contiguous() for grad in grads]
    for grad, b, own in zip(flat, bs, thin.split(plan.ranks, 1), strict=True):
        of_weight, of_bias, of_b = wanted[4 + len(of_layers) :][:3]
        converted = grad if b is None else grad.to(a.dtype)
        parts += [] if b is None else [converted @ b]
        of_layers += (
            MATMUL_BACKWARD.call(grad.T, rows, None, None) if of_weight else None,
            grad.sum(0) if of_bias else None,
            converted.T @ own if of_b else None,
        )
    pairs = list(zip(_joined(parts, 1).split(sizes, 1), reads, strict=True))
    of_a = None
    if wanted[3]:
        of_a = _joined([part.T @ _masked(wide, *drop) for part, (_, *drop) in pairs], 0)
    del rows, wide
    of_input = None
    if wanted[1]:
        terms = (_masked(part @ own, *drop) for part, (own, *drop) in pairs)
        of_input = functools.reduce(torch.add, terms).to(context.dtype)
        for grad, weight, quantized in zip(flat, weights, plan.quantized, strict=True):
            of_input = _times_weight(grad, quantized or weight, of_input)
        of_input = of_input.view(context.shape)
    found = None, of_input, grads[0] if wanted[2] else None, of_a, *of_layers
    return *found, *[None] * (len(wanted) - len(found))


def _with_same_autocast(function: Callable[..., Tensor], input: Tensor) -> Callable[..., Tensor]:
    if not _checks.is_autocast(input):
        return function
    device = input.device.type
    return torch.autocast(device, torch.get_autocast_dtype(device))(function)  # type: ignore[no-any-return]


def lora_linears(
    input: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None = None,
    recipe: Recipe | None = None,
) -> Sequence[Tensor]:
    """Each layer's result. `input` has two dimensions or more, and some layer has an adapter.

    A `residual` goes with one layer, and is like its result.
    """
    adapters = [adapter for layer in layers for adapter in layer.adapters]
    dtype, narrow = _checks.product_dtype(input), thin_dtype(input, adapters)
    if residual is not None and not residual.dtype is narrow is dtype:
        return [residual + lora_linears(input, layers, None, recipe)[0]]
    tensors: list[Tensor | None] = []
    for weight, bias, own in layers:
        tensors += (
            weight.to(dtype) if isinstance(weight, Tensor) else None,
            None if bias is None else bias.to(dtype),
            _joined([x.b * x.scale for x in own], 1).to(narrow) if own else None,
        )
    plan = _Plan(
        [None if isinstance(x.weight, Tensor) else x.weight for x in layers],
        [sum(len(adapter.a) for adapter in x.adapters) for x in layers],
        _reads(adapters),
        recipe and _with_same_autocast(recipe.function, input),
    )
    a = _joined([x.a for x in adapters], 0).to(narrow)
    tensors += recipe.tensors if recipe else ()
    with torch.autocast(input.device.type, enabled=False):
        return _LoraLinears.apply(plan, input.to(dtype), residual, a, *tensors)  # type: ignore[no-any-return]


def as_one_product(input: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """An input and a plain weight with the layer's product: `[x, x Aᵀ]` and `[W, B]`."""
    dtype, weight = _checks.product_dtype(input), layer.weight
    weight = weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)
    if not layer.adapters:
        return input.to(dtype), weight
    inputs, weights = [input.to(dtype)], [weight]
    for a, b, scale, dropout in layer.adapters:
        padding = (0, -len(a) % 8)  # keeps the rows aligned for the tensor cores
        inputs.append(F.pad(F.dropout(inputs[0], dropout) @ a.to(dtype).T, padding))
        weights.append(F.pad((b * scale).to(dtype), padding))
    return torch.cat(inputs, -1), torch.cat(weights, -1)

"""Linear layers with low-rank adapters (LoRA), as one autograd node for all that share an input.

A layer computes `x Wᵀ + (x Aᵀ) Bᵀ`. One thin product gives `x Aᵀ` for every layer, and the
low-rank term joins the large product. The backward pass has the same form. Only `x Aᵀ` is kept, and
`x` unless it is cheap to make.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks, _lora_products
from .elementwise import GATE_VALUE_BACKWARD, gate_product
from .matmul import MATMUL_BACKWARD
from .quantized import QuantizedWeight

# A rank is padded to a multiple of this, so that the tensor cores get aligned rows.
_RANK_MULTIPLE = 8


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
    # The activation of a gate whose factors are the two layers' results, or the recipe's tensors.
    gate_after: str | None
    gate_before: str | None
    trains: bool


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


def _padded(adapter: Adapter) -> Adapter:
    if not (added := -len(adapter.a) % _RANK_MULTIPLE):
        return adapter
    return adapter._replace(a=F.pad(adapter.a, (0, 0, 0, added)), b=F.pad(adapter.b, (0, added)))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class _LoraLinears(torch.autograd.Function):
    """After `a`, it takes each layer's weight, bias and scaled B, and then the recipe's tensors.

    With a gate after the layers, a last result is the gate's. That one has no history: the next
    node differentiates the gate, since it needs the gate's result again at the same moment.
    """

    @staticmethod
    def forward(
        context: Any, plan: _Plan, input: Tensor, residual: Any, a: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        end = 3 * len(plan.ranks)
        plain, biases, bs = rest[0:end:3], rest[1:end:3], rest[2:end:3]
        weights = [own or weight for own, weight in zip(plan.quantized, plain, strict=True)]
        rows, parts, masks = _rows(input), [], []
        wide = rows.to(a.dtype)
        for (_, dropout), own in zip(plan.reads, a.split([x for x, _ in plan.reads]), strict=True):
            seen, mask = torch.native_dropout(wide, dropout, True) if dropout else (wide, None)
            parts.append(seen @ own.T)
            masks.append(mask)
        thin, gate = _joined(parts, 1), plan.gate_after
        if gate and (
            fused := _lora_products.gated_linear(rows, weights, thin, bs, gate, keep=plan.trains)
        ):
            outputs = [*(fused[1] if plan.trains else [fused[0]] * 2), fused[0]]
        else:
            addend = None if residual is None else _rows(residual)
            layers = zip(weights, biases, thin.split(plan.ranks, 1), bs, strict=True)
            outputs = [_lora_products.linear(rows, w, bias, addend, *x) for w, bias, *x in layers]
            outputs += [gate_product(outputs[0], outputs[1], gate)] if gate else []
        # Detached, since autograd forbids writing to a view that a function has made.
        outputs = [x.unflatten(0, input.shape[:-1]).detach() for x in outputs]
        if gate:
            context.mark_non_differentiable(outputs[2])
        context.set_materialize_grads(not gate)
        sources = rest[end:] if plan.remake else [input]
        context.save_for_backward(a, thin, *plain, *bs, *masks, *sources)
        context.plan, context.shape, context.dtype = plan, input.shape, input.dtype
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grads = grads[: len(context.plan.ranks)]
        if (given := next((x for x in grads if x is not None), None)) is None:
            return (None,) * len(context.needs_input_grad)
        with torch.autocast(given.device.type, enabled=False):
            return _gradients(context, [torch.zeros_like(given) if x is None else x for x in grads])


def _input_gradient(
    grads: Sequence[Tensor], weights: Sequence[Any], pairs: Sequence[tuple[Tensor, Any]]
) -> Tensor:
    """A pair is the gradient of a part of `x Aᵀ`, and that part's rows of A, mask and dropout."""
    (part, (a, mask, _)), layers = pairs[0], list(zip(grads, weights, strict=True))
    if len(pairs) == 1 and mask is None:
        total = _lora_products.input_gradient(*layers.pop(0), part, a)
    else:
        terms = (_masked(part @ own, *drop) for part, (own, *drop) in pairs)
        total = functools.reduce(torch.add, terms).to(grads[0].dtype)
    for grad, weight in layers:
        total = _lora_products.times_weight(grad, weight, total)
    return total


def _gradients(context: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    plan, wanted = context.plan, context.needs_input_grad
    saved = iter(context.saved_tensors)
    (a, thin), plain, bs, masks = (
        [next(saved) for _ in range(count)] for count in (2, *[len(grads)] * 2, len(plan.reads))
    )
    sources, (sizes, dropouts) = list(saved), zip(*plan.reads, strict=True)
    reads = list(zip(a.split(sizes), masks, dropouts, strict=True))
    flat = [_rows(grad).contiguous() for grad in grads]
    converted = [grad if b is None else grad.to(a.dtype) for grad, b in zip(flat, bs, strict=True)]
    of_thin = _joined([x @ b for x, b in zip(converted, bs, strict=True) if b is not None], 1)
    pairs = list(zip(of_thin.split(sizes, 1), reads, strict=True))

    of_input, of_sources = None, [None] * len(sources) if plan.remake else []
    passes_gate = plan.gate_before and any(wanted[-2:])
    if wanted[1] or passes_gate:
        weights = [own or weight for own, weight in zip(plan.quantized, plain, strict=True)]
        of_input = _input_gradient(flat, weights, pairs).view(context.shape)
    if passes_gate:
        *of_sources, input = GATE_VALUE_BACKWARD.call(of_input, *sources, plan.gate_before, None)
        of_input = None
    else:
        input = plan.remake(*sources) if plan.remake else sources[0]
    rows = _rows(input).to(context.dtype)
    wide = rows.to(a.dtype)
    if torch.is_grad_enabled():  # what was kept has no history, which is then needed
        thin = _joined([_masked(wide, *drop) @ own.T for own, *drop in reads], 1)

    of_layers: list[Tensor | None] = []
    for grad, as_thin, own in zip(flat, converted, thin.split(plan.ranks, 1), strict=True):
        of_weight, of_bias, of_b = wanted[4 + len(of_layers) :][:3]
        of_layers += (
            MATMUL_BACKWARD.call(grad.T, rows, None, None) if of_weight else None,
            grad.sum(0) if of_bias else None,
            as_thin.T @ own if of_b else None,
        )
    of_a = None
    if wanted[3]:
        of_a = _joined([part.T @ _masked(wide, *drop) for part, (_, *drop) in pairs], 0)
    return None, of_input, grads[0] if wanted[2] else None, of_a, *of_layers, *of_sources


def _with_same_autocast(function: Callable[..., Tensor], input: Tensor) -> Callable[..., Tensor]:
    if not _checks.is_autocast(input):
        return function
    device = input.device.type
    return torch.autocast(device, torch.get_autocast_dtype(device))(function)  # type: ignore[no-any-return]


def _node(
    input: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None,
    recipe: Recipe | None,
    gate_after: str | None = None,
    gate_before: str | None = None,
) -> Sequence[Tensor]:
    layers = [x._replace(adapters=list(map(_padded, x.adapters))) for x in layers]
    adapters = [adapter for layer in layers for adapter in layer.adapters]
    dtype, narrow = _checks.product_dtype(input), thin_dtype(input, adapters)
    if residual is not None and not residual.dtype is narrow is dtype:
        return [residual + _node(input, layers, None, recipe, gate_after, gate_before)[0]]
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
        gate_after,
        gate_before,
        torch.is_grad_enabled(),
    )
    a = _joined([x.a for x in adapters], 0).to(narrow)
    tensors += recipe.tensors if recipe else ()
    with torch.autocast(input.device.type, enabled=False):
        return _LoraLinears.apply(plan, input.to(dtype), residual, a, *tensors)  # type: ignore[no-any-return]


def lora_linears(
    input: Tensor,
    layers: Sequence[Layer],
    residual: Tensor | None = None,
    recipe: Recipe | None = None,
) -> Sequence[Tensor]:
    """Each layer's result. `input` has two dimensions or more, and some layer has an adapter.

    A `residual` goes with one layer, and is like its result.
    """
    return _node(input, layers, residual, recipe)


def lora_gated_mlp(
    input: Tensor,
    layers: Sequence[Layer],
    activation: str,
    residual: Tensor | None = None,
    recipe: Recipe | None = None,
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`, with the layers in that order: gate,
    up and down. The first two have one shape and no bias. One of them has an adapter, as has down.
    """
    *factors, hidden = _node(input, layers[:2], None, recipe, gate_after=activation)
    remade = Recipe(functools.partial(gate_product, activation=activation), factors)
    return _node(hidden, layers[2:], residual, remade, gate_before=activation)[0]


def as_one_product(input: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """An input and a plain weight with the layer's product: `[x, x Aᵀ]` and `[W, B]`."""
    dtype, weight = _checks.product_dtype(input), layer.weight
    weight = weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)
    if not layer.adapters:
        return input.to(dtype), weight
    inputs, weights = [input.to(dtype)], [weight]
    for a, b, scale, dropout in map(_padded, layer.adapters):
        inputs.append(F.dropout(inputs[0], dropout) @ a.to(dtype).T)
        weights.append((b * scale).to(dtype))
    return torch.cat(inputs, -1), torch.cat(weights, -1)

"""Linear layers with low-rank adapters (LoRA), as one autograd node for all that share an input.

A layer computes `x Wᵀ + (x Aᵀ) Bᵀ`. One thin product gives `x Aᵀ` for every layer, and the
low-rank term joins the large product. The backward pass has the same form. Only `x Aᵀ` is kept, and
`x` unless it is cheap to make.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks, _paired_products
from ._paired_products import joined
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
    dtype: torch.dtype  # of the thin products
    quantized: Sequence[QuantizedWeight | None]  # for each layer
    ranks: Sequence[Sequence[int]]  # for each layer, its adapters'
    scale: float  # of every adapter
    reads: Sequence[tuple[int, float]]  # runs of A's rows that see one input, and its dropout
    remake: Callable[..., Tensor] | None
    # The activation of a gate whose factors are the two layers' results, or the recipe's tensors.
    gate_after: str | None
    gate_before: str | None
    trains: bool

    def parted(self, tensors: Sequence[Any]) -> list[Sequence[Any]]:
        """The layers' weights and biases, the adapters' A and B, and the rest."""
        layers, adapters = len(self.ranks), sum(map(len, self.ranks))
        each_a, each_b = 2 * layers, 2 * layers + adapters
        ends = 0, layers, each_a, each_b, each_b + adapters, None
        return [tensors[first:end] for first, end in pairwise(ends)]

    def weights(self, plain: Sequence[Tensor]) -> list[Any]:
        return [own or weight for own, weight in zip(self.quantized, plain, strict=True)]

    def factors(self, each_a: Sequence[Tensor], each_b: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """One A for all the layers, and each layer's B or None."""
        a, rest = joined(each_a, 0), iter(each_b)
        bs = [joined([next(rest) for _ in x], 1).to(self.dtype) if x else None for x in self.ranks]
        return a.to(self.dtype), bs

    def side_by_side(self, products: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The scale times each pair's product."""
        if torch.is_grad_enabled():
            return self.scale * joined([x @ y for x, y in products], 1)
        first, ranks = products[0][0], [y.shape[1] for _, y in products]
        thin = first.new_empty(first.shape[0], sum(ranks))
        for part, pair in zip(_parts(thin, ranks, 1), products, strict=True):
            part.addmm_(*pair, beta=0, alpha=self.scale)
        return thin

    def by_layer(self, thin: Tensor) -> Sequence[Tensor]:
        return _parts(thin, list(map(sum, self.ranks)), 1)

    def by_read(self, tensor: Tensor, dim: int) -> Sequence[Tensor]:
        return _parts(tensor, [rank for rank, _ in self.reads], dim)


def thin_dtype(input: Tensor, adapters: Sequence[Adapter]) -> torch.dtype:
    """Of the low-rank products. Their gradients would underflow in float16 without a scaler."""
    dtype = _checks.product_dtype(input)
    if dtype is torch.bfloat16 or _checks.is_autocast(input):
        return dtype
    return functools.reduce(torch.promote_types, (x.a.dtype for x in adapters))


def _parts(tensor: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    return [tensor] if len(sizes) == 1 else tensor.split_with_sizes(sizes, dim)


def _reads(adapters: Sequence[Adapter]) -> list[tuple[int, float]]:
    reads = []
    for dropout, run in groupby(adapters, lambda x: x.dropout):
        ranks = [x.a.shape[0] for x in run]
        reads += [(rank, dropout) for rank in (ranks if dropout else [sum(ranks)])]
    return reads


def _masked(rows: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    if mask is None:
        return rows
    scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    return torch.ops.aten.native_dropout_backward(rows, mask, scale)  # type: ignore[no-any-return]


def _prepared(adapter: Adapter, scale: float) -> Adapter:
    """With an aligned rank. The scale is 1 or its own."""
    if adapter.scale != scale:
        adapter = adapter._replace(b=adapter.b * adapter.scale, scale=scale)
    if not (added := -adapter.a.shape[0] % _RANK_MULTIPLE):
        return adapter
    return adapter._replace(a=F.pad(adapter.a, (0, 0, 0, added)), b=F.pad(adapter.b, (0, added)))


def _gradient_like(parameter: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, straight from the float32 sums if that is the parameter's dtype."""
    is_wider = parameter.dtype is torch.float32 and left.element_size() == 2
    if is_wider and left.is_cuda and not torch.is_grad_enabled():
        return torch.mm(left.t(), right, torch.float32)
    return left.t().mm(right)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class _LoraLinears(torch.autograd.Function):
    """Its last arguments are as `_Plan.parted` takes them, and end with the recipe's tensors.

    The adapters are joined and rounded in here, since the host is slower than the GPU at
    making and running a node for each of those steps.

    With a gate after the layers, a last result is the gate's. That one has no history: the next
    node differentiates the gate, since it needs the gate's result again at the same moment.
    """

    @staticmethod
    def forward(
        context: Any, plan: _Plan, input: Tensor, residual: Any, *rest: Any
    ) -> tuple[Tensor, ...]:
        plain, biases, each_a, each_b, sources = plan.parted(rest)
        weights, (a, bs) = plan.weights(plain), plan.factors(each_a, each_b)
        rows, parts, masks = _rows(input), [], []
        wide = rows.to(a.dtype)
        for (_, dropout), own in zip(plan.reads, plan.by_read(a, 0), strict=True):
            seen, mask = torch.native_dropout(wide, dropout, True) if dropout else (wide, None)
            parts.append((seen, own.t()))
            masks.append(mask)
        thin, gate = plan.side_by_side(parts), plan.gate_after
        if gate and (
            fused := _paired_products.gated_linear(rows, weights, thin, bs, gate, keep=plan.trains)
        ):
            outputs = [*(fused[1] if plan.trains else [fused[0]] * 2), fused[0]]
        else:
            addend = None if residual is None else _rows(residual)
            layers = zip(weights, biases, plan.by_layer(thin), bs, strict=True)
            outputs = [_paired_products.linear(rows, w, bias, addend, *x) for w, bias, *x in layers]
            outputs += [gate_product(outputs[0], outputs[1], gate)] if gate else []
        # Detached, since autograd forbids writing to a view that a function has made.
        outputs = [x.view(*input.shape[:-1], x.shape[1]).detach() for x in outputs]
        if gate:
            context.mark_non_differentiable(outputs[2])
        context.set_materialize_grads(not gate)
        sources = sources if plan.remake else [input]
        context.save_for_backward(*plain, *bs, *each_a, *each_b, a, thin, *masks, *sources)
        context.plan, context.shape, context.dtype = plan, input.shape, input.dtype
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grads = grads[: len(context.plan.ranks)]
        if (given := next((x for x in grads if x is not None), None)) is None:
            return (None,) * len(context.needs_input_grad)
        with _checks.without_autocast(given):
            return _gradients(context, [torch.zeros_like(given) if x is None else x for x in grads])


def _input_gradient(
    grads: Sequence[Tensor], weights: Sequence[Any], pairs: Sequence[tuple[Tensor, Any]]
) -> Tensor:
    """A pair is the gradient of a part of `x Aᵀ`, and that part's rows of A, mask and dropout."""
    (part, (a, mask, _)), layers = pairs[0], list(zip(grads, weights, strict=True))
    if len(pairs) == 1 and mask is None:
        total = _paired_products.input_gradient(*layers.pop(0), part, a)
    else:
        terms = (_masked(part @ own, *drop) for part, (own, *drop) in pairs)
        total = functools.reduce(torch.add, terms).to(grads[0].dtype)
    for grad, weight in layers:
        total = _paired_products.times_weight(grad, weight, total)
    return total


def _gradients(context: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    plan, wanted = context.plan, context.needs_input_grad
    plain, bs, each_a, each_b, (a, thin, *rest) = plan.parted(context.saved_tensors)
    masks, sources = rest[: len(plan.reads)], rest[len(plan.reads) :]
    # What was kept has no history, which a second derivative needs.
    if needs_history := torch.is_grad_enabled():
        a, bs = plan.factors(each_a, each_b)
    reads = list(zip(plan.by_read(a, 0), masks, (x for _, x in plan.reads), strict=True))
    flat = [_rows(grad).contiguous() for grad in grads]
    converted = [grad if b is None else grad.to(a.dtype) for grad, b in zip(flat, bs, strict=True)]
    of_thin = plan.side_by_side([x for x in zip(converted, bs, strict=True) if x[1] is not None])
    pairs = list(zip(plan.by_read(of_thin, 1), reads, strict=True))

    of_input, of_sources = None, [None] * len(sources) if plan.remake else []
    passes_gate = plan.gate_before and any(wanted[-2:])
    if wanted[1] or passes_gate:
        of_input = _input_gradient(flat, plan.weights(plain), pairs).view(context.shape)
    if passes_gate:
        *of_sources, input = GATE_VALUE_BACKWARD.call(of_input, *sources, plan.gate_before, None)
        of_input = None
    else:
        input = plan.remake(*sources) if plan.remake else sources[0]
    rows = _rows(input).to(context.dtype)
    wide = rows.to(a.dtype)
    if needs_history:
        thin = plan.side_by_side([(_masked(wide, *drop), own.t()) for own, *drop in reads])

    for_weights, for_biases, for_a, for_b, _ = plan.parted(wanted[3:])
    of_weights = [
        MATMUL_BACKWARD.call(grad.T, rows, None, None) if is_wanted else None
        for grad, is_wanted in zip(flat, for_weights, strict=True)
    ]
    of_biases = [x.sum(0) if wants else None for x, wants in zip(flat, for_biases, strict=True)]
    of_a: Sequence[Tensor | None] = [None] * len(each_a)
    if any(for_a):
        each = [_gradient_like(each_a[0], x, _masked(wide, *drop)) for x, (_, *drop) in pairs]
        of_a = _parts(joined(each, 0), [x.shape[0] for x in each_a], 0)
    of_b: list[Tensor | None] = [] if any(for_b) else [None] * len(each_b)
    for grad, own, ranks in zip(converted, plan.by_layer(thin), plan.ranks, strict=True):
        of_b += (
            _parts(_gradient_like(each_b[0], grad, own), ranks, 1) if ranks and any(for_b) else ()
        )
    of_residual = grads[0] if wanted[2] else None
    return None, of_input, of_residual, *of_weights, *of_biases, *of_a, *of_b, *of_sources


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
    scales = {adapter.scale for layer in layers for adapter in layer.adapters}
    scale = scales.pop() if len(scales) == 1 else 1
    padded = [[_prepared(adapter, scale) for adapter in x.adapters] for x in layers]
    adapters = [adapter for own in padded for adapter in own]
    dtype, narrow = _checks.product_dtype(input), thin_dtype(input, adapters)
    if residual is not None and not residual.dtype is narrow is dtype:
        return [residual + _node(input, layers, None, recipe, gate_after, gate_before)[0]]
    plan = _Plan(
        narrow,
        [None if isinstance(x.weight, Tensor) else x.weight for x in layers],
        [[adapter.a.shape[0] for adapter in own] for own in padded],
        scale,
        _reads(adapters),
        recipe and _with_same_autocast(recipe.function, input),
        gate_after,
        gate_before,
        torch.is_grad_enabled(),
    )
    tensors = [
        *(x.weight.to(dtype) if isinstance(x.weight, Tensor) else None for x in layers),
        *(None if x.bias is None else x.bias.to(dtype) for x in layers),
        *(x.a for x in adapters),
        *(x.b for x in adapters),
        *(recipe.tensors if recipe else ()),
    ]
    with _checks.without_autocast(input):
        return _LoraLinears.apply(plan, input.to(dtype), residual, *tensors)  # type: ignore[no-any-return]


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
    for a, b, _, dropout in (_prepared(x, 1) for x in layer.adapters):
        inputs.append(F.dropout(inputs[0], dropout) @ a.to(dtype).T)
        weights.append(b.to(dtype))
    return torch.cat(inputs, -1), torch.cat(weights, -1)

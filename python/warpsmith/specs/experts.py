"""The error bounds and benchmark cases of `grouped_linear`, `route` and `moe`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._checks import EPS32
from ..ops._grouped import Stack
from ..ops.grouped_linear import GROUPED_LINEAR, grouped_arguments, grouped_linear
from ..ops.moe import MOE, Gate, Operands, moe, moe_arguments
from ..ops.route import ROUTE, route
from .experts_samples import GROUPED_SAMPLES, LAYER_SAMPLES, Grouped, Layer, uneven_choices
from .spec import Case, Cost, Evidence, Family, Sample, SizeOption, Spec, distinct_bytes


def _less_unchosen(whole: Cost, stacks: Sequence[Stack], tokens: int, top_k: int) -> Cost:
    """An expert that no token chose is not read. Only the GPU knows which those are, so they are
    counted as if tokens chose at random.
    """
    unchosen = (1 - top_k / max(len(stacks[0].values), top_k, 1)) ** tokens
    stacked = sum(distinct_bytes(x) for stack in stacks for x in stack if isinstance(x, Tensor))
    return whole._replace(bytes=whole.bytes - round(unchosen * stacked))


class _StackedSpec(Spec):
    def keywords(self, sample: Sample, tensors: Sequence[Any]) -> dict[str, Any]:
        assert isinstance(sample, Grouped | Layer)
        return sample.keywords(tensors)

    def variables(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Codes are none."""
        return [x for x in tensors if x.is_floating_point() and x.dtype.itemsize > 1]


class _GroupedSpec(_StackedSpec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        return grouped_arguments(*args, **kwargs)

    def cost(self, arguments: Sequence[Any]) -> Cost:
        input, weight, _, bias, groups = arguments[:5]
        stack = Stack(weight, groups, bias=bias)
        return _less_unchosen(super().cost(arguments), [stack], len(input), 1)

    def rivals(
        self, sample: Sample, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Callable[..., Any]]:
        return {"eager": _grouped_peer}


class _LayerSpec(_StackedSpec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        input, gate_up, down, experts, weights, activation, *rest = super().arguments(
            *args, **kwargs
        )
        tensors, gate = (experts, weights, *rest[:3]), (activation, *rest[3:-1])
        return [*moe_arguments(input, gate_up, down, tensors, gate), rest[-1]]

    def cost(self, arguments: Sequence[Any]) -> Cost:
        whole, layer = super().cost(arguments), Operands.of(*arguments[:-1])
        return _less_unchosen(whole, [layer.gate_up, layer.down], *layer.experts.shape)

    def rivals(
        self, sample: Sample, inputs: Sequence[Sequence[Tensor]]
    ) -> dict[str, Callable[..., Any]]:
        """benchmarks/moe.py has the peers that need other libraries."""
        return {"eager": _layer_peer}


class _RouteSpec(Spec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        logits, top_k, score, normalize, bias, *rest = super().arguments(*args, **kwargs)
        return [logits, bias, top_k, score, normalize, *rest]

    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        """In the op's order."""
        public = super().ours(sample, variant)
        return lambda *tensors: public(*tensors)[::-1]


def _typical(results: Tensor) -> Tensor:
    """The size of each one's terms: its own, or the root mean square of those that are not zero."""
    return results.abs() + (results.square().sum() / results.count_nonzero().clamp(min=1)).sqrt()


def _of_sums(call: Evidence) -> float:
    """As a share of a typical result: six deviations of a float32 sum of the most terms."""
    return 3 * EPS32 * math.sqrt(max(max(x.shape) for x in call.inputs))


def _of_layers(call: Evidence) -> float:
    """Each term has been through up to four roundings: six deviations of those. Equal terms, as in
    a broadcast input, have equal errors, which add up instead of averaging out.
    """
    x = call.inputs[0]
    has_equal_terms = any(torch.equal(x, x.roll(1, dim)) for dim in (0, 1) if x.shape[dim] > 1)
    return (3 * call.eps + 3 * _of_sums(call)) * (4 if has_equal_terms else 1)


def _of_scores(call: Evidence) -> float:
    """A score is at most 1, and has the error of its exponent."""
    return float(16 * EPS32 * call.options.get("scale", 1))


def _grouped_peer(input: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return F.grouped_mm(input, weight.mT, offs=sizes.cumsum(0, dtype=torch.int32))


def _layer_peer(
    input: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """As transformers' grouped path."""
    bins, order = experts.flatten().sort()
    sizes = order.new_zeros(len(gate_up)).scatter_add(0, bins, torch.ones_like(bins))
    sums = _grouped_peer(input[order // experts.shape[1]], gate_up, sizes)
    results = _grouped_peer(Gate().of(sums), down, sizes)
    places = torch.empty_like(order).scatter(
        0, order, torch.arange(len(order), device=order.device)
    )
    return (results[places].unflatten(0, experts.shape) * weights[..., None]).sum(1)


def _route_peer(logits: Tensor, _bias: None, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return weights / weights.sum(-1, keepdim=True), experts


def _layer_flops(arguments: Sequence[Any], _: Sequence[int]) -> int:
    input, gate_up, _down, experts = arguments[:4]
    return int(3 * experts.numel() * input.shape[1] * gate_up.shape[1])


_GROUPED: Spec = _GroupedSpec(
    GROUPED_LINEAR,
    grouped_linear,
    GROUPED_SAMPLES,
    flops_per_element=0,
    count_flops=lambda arguments, shape: 2 * math.prod(shape) * arguments[0].shape[-1],
    input_scale=0.5,
    atol=lambda call: _of_sums(call) * _typical(call.output),
    grad_atols=lambda call: [_of_sums(call) * _typical(x) for x in call.gradients],
    constants=frozenset({"group_sizes", "groups"}),
)
_LAYER: Spec = _LayerSpec(
    MOE,
    moe,
    LAYER_SAMPLES,
    flops_per_element=0,
    count_flops=_layer_flops,
    input_scale=0.3,
    atol=lambda call: _of_layers(call) * _typical(call.output),
    grad_atols=lambda call: [_of_layers(call) * _typical(x) for x in call.gradients],
    constants=frozenset({"experts", "gate_up_groups", "down_groups"}),
)
_ROUTE = _RouteSpec(
    ROUTE,
    route,
    [
        Sample((11, 16), top_k=3),
        Sample((0, 8), top_k=2),
        Sample((1,), top_k=1),
        Sample((2, 150, 128), top_k=8, normalize=False),
        Sample((33, 60), top_k=32, score="sigmoid", scale=2.5),
        Sample((40, 160), top_k=6, groups=8, top_groups=3, normalize=False, scale=16.0),
        Sample((70, 256), (256,), top_k=8, score="sigmoid", groups=8, top_groups=4),
        Sample((9, 5), (5,), top_k=2, groups=5, top_groups=3),
        Sample((17, 1000), (1000,), top_k=10, score="sigmoid", normalize=False),
    ],
    flops_per_element=4,
    input_scale=1.0,
    atol=lambda call: [_of_scores(call), 0.0],
    grad_atols=lambda call: [_of_scores(call) * call.grad.abs().amax(-1, keepdim=True)],
    constants=frozenset({"bias"}),
    peer=_route_peer,
)


def _layer(tokens: int, experts: int, top_k: int, hidden: int, inner: int, **case: Any) -> Case:
    return Case("moe", Layer(tokens, experts, top_k, hidden, inner), **case)


def _grouped(rows: int, groups: int, outputs: int, depth: int, **case: Any) -> Case:
    chosen = uneven_choices(rows // 8, groups, 8, torch.device("cpu"))
    sizes = chosen.flatten().bincount(minlength=groups).tolist()
    return Case("grouped_linear", Grouped(sizes, outputs, depth), **case)


FAMILY = Family(
    "experts",
    specs=[_GROUPED, _ROUTE, _LAYER],
    cases=[
        _layer(16384, 128, 8, 2048, 768),
        _layer(16384, 128, 8, 2048, 768, backward=True),
        _layer(1, 128, 8, 2048, 768),
        _layer(8192, 8, 2, 4096, 14336),
        _grouped(16384, 128, 1536, 2048),
        Case("route", Sample((16384, 128), top_k=8)),
    ],
    sweep=[_layer(tokens, 128, 8, 2048, 768) for tokens in (4, 16, 64, 1000)],
    ladder=[_layer(4096, 128, 8, 2048, 768)],
    size_option=SizeOption(
        "--experts",
        ["TOKENS", "EXPERTS", "TOP_K", "HIDDEN", "INNER"],
        lambda *sizes: [_layer(*sizes)],
    ),
)

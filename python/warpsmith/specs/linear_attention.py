"""The samples, tolerances and benchmarks of the delta rule, its convolution and its norm."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._checks import EPS32
from ..ops._delta_formulas import CHUNK
from ..ops.causal_conv import CONV, CONV_STEP, causal_conv1d, causal_conv1d_step
from ..ops.gated_delta import RULE, STEP, gated_delta_rule, gated_delta_step
from ..ops.gated_norm import GATED_NORM, gated_rms_norm
from . import _delta_tolerances
from ._tolerances import change_in_place, gradients
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec, any_shape

_SPARE_SLOTS = 2


class Sequences(Sample):
    """`tokens` is a batch and a length, or a list with the lengths of packed sequences, which a few
    more tokens follow. `shapes` makes the shapes from the tokens' and from a number of states.
    """

    def __init__(
        self,
        tokens: Shape | list[int],
        shapes: Callable[[Shape, int], list[Shape]],
        *,
        is_step: bool = False,
        **options: Any,
    ) -> None:
        self.tokens, self._shapes, self.is_step = tokens, shapes, is_step
        super().__init__(*self._shapes_for(tokens), **options)

    def _shapes_for(self, tokens: Shape | list[int]) -> list[Shape]:
        is_packed = isinstance(tokens, list)
        count = len(tokens) if is_packed else tokens[0]
        leading = (1, sum(tokens) + 3)[self.is_step :] if is_packed else tuple(tokens)
        shapes = self._shapes(leading, count + _SPARE_SLOTS * self.is_step)
        return [*shapes, *[(count,)] * self.is_step, *[(count + 1,)] * is_packed]

    def smaller(self, elements: int, *, is_product: bool) -> "Sequences":
        """By fewer tokens."""
        share = min(elements / math.prod(self.shapes[0]), 1)
        sizes = [math.ceil(x * share) for x in self.tokens]
        sample = copy.copy(self)
        sample.tokens = sizes if isinstance(self.tokens, list) else (*self.tokens[:-1], sizes[-1])
        sample.shapes = tuple(self._shapes_for(sample.tokens))
        return sample

    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Slots run backwards, and the second is skipped."""
        indices = []
        if self.is_step:
            count = len(self.tokens) if isinstance(self.tokens, list) else self.tokens[0]
            indices.append([-1 if i == 1 else count - i for i in range(count)])
        if isinstance(self.tokens, list):
            indices.append(list(itertools.accumulate(self.tokens, initial=0)))
        made = [torch.tensor(x, dtype=torch.int32, device=tensors[0].device) for x in indices]
        return [*tensors[: len(tensors) - len(made)], *made]

    def _sizes(self) -> str:
        packed = f", {len(self.tokens)} packed" if isinstance(self.tokens, list) else ""
        return Sample(*self.shapes[:3])._sizes() + packed


def _delta_shapes(
    heads: Shape, sizes: Shape, has_state: bool, leading: Shape, states: int
) -> list[Shape]:
    keys, values = ((*leading, *pair) for pair in zip(heads, sizes, strict=True))
    state = [(states, heads[1], *sizes)] * has_state
    return [keys, keys, values, values[:-1], values[:-1], *state]


def _convolution_shapes(
    channels: int, width: int, extras: int, leading: Shape, states: int
) -> list[Shape]:
    others = [(channels,), (states, width - 1, channels)][:extras]
    return [(*leading, channels), (channels, width), *others]


def delta(
    tokens: Shape | list[int],
    heads: tuple[int, int],
    sizes: tuple[int, int] = (128, 128),
    *,
    has_state: bool = False,
    **options: Any,
) -> Sequences:
    """The heads and the sizes are the keys', and then the values'."""
    has_state = has_state or isinstance(tokens, list) or options.get("is_step", False)
    shapes = partial(_delta_shapes, heads, sizes, has_state)
    return Sequences(tokens, shapes, **{"use_qk_l2norm": True, **options})


def convolution(
    tokens: Shape | list[int], channels: int, width: int = 4, *, extras: int = 2, **options: Any
) -> Sequences:
    """The extras are the bias and the state."""
    shapes = partial(_convolution_shapes, channels, width, extras)
    return Sequences(tokens, shapes, **options)


def gated(*shape: int, **options: Any) -> Sample:
    return Sample(shape, shape, shape[-1:], **options)


def _on_a_copy(step: Callable[..., Tensor], place: int) -> Callable[..., Any]:
    """Its results are the output, and a copy of the states that the step has then written to."""

    def run(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        states = tensors[place].clone(memory_format=torch.contiguous_format)
        return step(*tensors[:place], states, *tensors[place + 1 :]), states

    return run


class _StepSpec(Spec):
    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        return _on_a_copy(super().ours(sample, variant), self.op.tensor_names.index("states"))

    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Any]:
        return _on_a_copy(super().reference(sample), self.op.tensor_names.index("states"))


class _DeltaSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """Decays from none to strong, and keys about as long as normalised ones."""
        _, k, _, g, beta, *rest = tensors
        change_in_place(k, lambda x: x.mul_(max(k.shape[-1], 1) ** -0.5))
        change_in_place(g, lambda x: x.copy_(-F.softplus(3 * x - 6)))
        change_in_place(beta, Tensor.sigmoid_)
        return [*tensors[:5], *(x.float() for x in rest[:1]), *rest[1:]]


class _RuleSpec(_DeltaSpec):
    def reference(self, sample: Sample, *, as_peer: bool = False) -> Callable[..., Any]:
        oracle = dataclasses.replace(self, peer=_delta_tolerances.oracle_or_reference)
        return Spec.reference(self if as_peer else oracle, sample, as_peer=True)

    def rivals(self, sample: Sample, inputs: Sequence[Sequence[Tensor]]) -> dict[str, Any]:
        """None but the reference: compiling its loop over the chunks takes many minutes."""
        return {}


class _DeltaStepSpec(_DeltaSpec, _StepSpec):
    pass


def _function_of(spec: Spec, call: Evidence) -> Callable[..., Any]:
    sample = Sample(*(tuple(x.shape) for x in call.inputs), **call.options)
    return spec.reference(sample, as_peer=True)


def _rule_atols(call: Evidence) -> list[Tensor]:
    return _delta_tolerances.atols(_function_of(_RULE, call), call.inputs, call.eps, state=1)


def _rule_grad_atols(call: Evidence) -> list[Tensor]:
    function, count = _function_of(_RULE, call), len(call.gradients)

    def run(of_output: Tensor, of_state: Tensor, *inputs: Tensor) -> list[Tensor]:
        grads: Any = of_output, of_state
        return gradients(lambda *x: function(*x, *inputs[count:]), inputs[:count], grads)

    return _delta_tolerances.atols(run, [*call.grads, *call.inputs], call.eps, state=5, g=5)


def _step_atols(call: Evidence) -> list[Tensor]:
    def run(*inputs: Tensor) -> list[Tensor]:
        output, states = _function_of(_STEP, call)(*inputs)
        return [output[None], states]

    of_output, of_states = _delta_tolerances.atols(run, call.inputs, call.eps, state=1)
    return [of_output[0], of_states]


def _magnitudes(spec: Spec, call: Evidence) -> tuple[Callable[..., Any], list[Tensor]]:
    """The convolution with no activation, and inputs on which nothing cancels."""
    sizes = [x.abs() if x.is_floating_point() else x for x in call.inputs]
    return _function_of(spec, call._replace(options={})), sizes


def _conv_atols(spec: Spec, call: Evidence) -> list[Tensor | float]:
    function, sizes = _magnitudes(spec, call)
    return [8 * EPS32 * function(*sizes)[0], 0.0]


def _conv_grad_atols(call: Evidence) -> list[Tensor]:
    """SiLU's slope is off by as much as its argument is."""
    (function, sizes), count = _magnitudes(_CONV, call), len(call.gradients)
    grads: Any = call.grads[0].abs() * (1 + function(*sizes)[0]), call.grads[1].abs()
    found = gradients(lambda *x: function(*x, *sizes[count:]), sizes[:count], grads)
    return [8 * EPS32 * x for x in found]


def _norm_grad_atols(call: Evidence) -> list[Tensor]:
    x, gate, weight = call.inputs
    inverse = (x.square().mean(-1, keepdim=True) + call.options.get("eps", EPS32)).rsqrt()
    size, grad = (x * inverse).abs(), 16 * EPS32 * call.grad.abs() * (1 + gate.abs())
    scaled = grad * weight.abs()
    of_input = inverse * (scaled + size * (scaled * size).mean(-1, keepdim=True))
    return [of_input, scaled * size, (grad * size).sum_to_size(weight.shape)]


def _rule_flops(arguments: Sequence[Any], shape: Sequence[int]) -> int:
    """Of the chunked form, with whole squares."""
    keys, values = arguments[1].shape[-1], shape[-1]
    return math.prod(shape[:-1]) * (6 * keys * values + 4 * CHUNK * (keys + values))


_RULE = _RuleSpec(
    RULE,
    gated_delta_rule,
    [
        delta((0, 5), (1, 2), (8, 8)),
        delta((2, 0), (1, 2), (8, 8), has_state=True),
        delta((5, 6), (5, 5), (8, 8)),
        delta((2, 1), (2, 2), (32, 40), has_state=True),
        delta((1, 200), (1, 1), has_state=True),
        delta((2, 64), (1, 2), (64, 64), use_qk_l2norm=False, scale=0.3),
        delta((1, 65), (1, 1), (96, 192)),
        delta((2, 19), (2, 6), (7, 5), has_state=True),
        delta((1, 21), (1, 1), (200, 33)),
        delta([70, 0, 1, 64, 13], (1, 2), (16, 24)),
    ],
    flops_per_element=0,
    count_flops=_rule_flops,
    atol=_rule_atols,
    grad_atols=_rule_grad_atols,
    input_scale=1.0,
    constants=frozenset(["cu_seqlens"]),
)
_STEP = _DeltaStepSpec(
    STEP,
    gated_delta_step,
    [
        delta((0,), (1, 2), (8, 8), is_step=True),
        delta((5,), (5, 10), (8, 16), is_step=True),
        delta((3,), (1, 2), is_step=True),
        delta((4,), (2, 2), (200, 33), is_step=True, use_qk_l2norm=False),
        delta([1, 5, 70, 0, 1], (1, 2), (16, 72), is_step=True),
    ],
    flops_per_element=7,
    atol=_step_atols,
    differentiable=False,
    input_scale=1.0,
    constants=frozenset(["slots", "cu_seqlens"]),
)
_CONV: Spec = Spec(
    CONV,
    causal_conv1d,
    [
        convolution((0, 3), 8),
        convolution((2, 0), 8),
        convolution((5, 9), 12, 2, extras=1, activation="silu"),
        convolution((2, 2), 7, activation="silu"),
        convolution((2, 131), 520, extras=0, activation="silu"),
        convolution((1, 64), 133, 3),
        convolution((2, 33), 16, 1),
        convolution([65, 0, 1, 2, 130], 8, activation="silu"),
    ],
    flops_per_element=10,
    atol=lambda call: _conv_atols(_CONV, call),
    grad_atols=_conv_grad_atols,
    input_scale=1.5,
    constants=frozenset(["cu_seqlens"]),
)
_CONV_STEP: Spec = _StepSpec(
    CONV_STEP,
    causal_conv1d_step,
    [
        convolution((0,), 8, is_step=True),
        convolution((9,), 520, is_step=True, activation="silu"),
        convolution((3,), 7, 2, is_step=True),
        convolution((3,), 12, 1, is_step=True),
        convolution([1, 4, 70, 0, 2], 16, is_step=True, activation="silu"),
    ],
    flops_per_element=10,
    atol=lambda call: _conv_atols(_CONV_STEP, call),
    differentiable=False,
    input_scale=1.5,
    constants=frozenset(["slots", "cu_seqlens"]),
)
_NORM = Spec(
    GATED_NORM,
    gated_rms_norm,
    [
        gated(0, 8),
        gated(3, 0),
        gated(7),
        gated(5, 6, 128, eps=1e-6),
        gated(301, 72, activation="sigmoid"),
        gated(9, 33),
        gated(3, 1000),
        gated(2, 4096),
    ],
    flops_per_element=8,
    atol=lambda call: 16 * EPS32 * call.output.abs() * (1 + call.inputs[1].abs()),
    grad_atols=_norm_grad_atols,
)

_LONG = delta((2, 8192), (32, 32))
_MIXED = convolution((4, 2048), 6144, extras=0, activation="silu")
_HEADS = gated(4, 2048, 16, 128, eps=1e-6)
_both_passes = partial(any_shape, backward=True)

FAMILY = Family(
    "linear_attention",
    specs=[_RULE, _STEP, _CONV, _CONV_STEP, _NORM],
    cases=[
        any_shape("gated_delta_rule", _LONG),
        _both_passes("gated_delta_rule", _LONG),
        any_shape("causal_conv1d", _MIXED),
        _both_passes("causal_conv1d", _MIXED),
        any_shape("gated_rms_norm", _HEADS),
        _both_passes("gated_rms_norm", _HEADS),
    ],
    sweep=[
        _both_passes("gated_delta_rule", delta((4, 2048), (16, 32))),
        any_shape("gated_delta_rule", delta((1, 8192), (16, 16))),
        any_shape("gated_delta_rule", delta([100 + 37 * i for i in range(16)], (16, 16))),
        any_shape("gated_delta_rule", delta((4, 2048), (30, 30), (96, 192))),
        any_shape("gated_delta_rule", delta((4, 2048), (16, 16)), torch.float16),
        any_shape("causal_conv1d", convolution((1, 500), 8192, activation="silu")),
        any_shape("gated_rms_norm", gated(16384, 4096)),
    ],
    ladder=[Case("gated_delta_rule", _LONG)],
    size_option=SizeOption(
        "--delta",
        ["B", "T", "H", "D"],
        lambda batch, tokens, heads, size: [
            Case("gated_delta_rule", delta((batch, tokens), (heads, heads), (size, size)))
        ],
    ),
)

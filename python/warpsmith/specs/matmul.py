"""The matrix products' samples, error bounds and benchmark cases."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._checks import EPS32
from ..ops.elementwise import ACTIVATIONS
from ..ops.matmul import GATED_LINEAR, LINEAR, MATMUL, gated_linear, linear, matmul
from ._tolerances import gradients, product_atol, sum_error
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec

_STEEPEST_SLOPE = 1.2  # of any activation; none bends by more than 1


def _grad_atols(
    product: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad: Tensor,
    error: Tensor | None = None,
) -> list[Tensor]:
    """For a product whose own gradient is `grad`, give or take independent errors up to `error`."""
    totals = gradients(product, inputs, grad)
    magnitudes = gradients(product, [tensor.abs() for tensor in inputs], grad.abs())
    # All terms of the two factors' gradients, then of the bias's.
    terms = [grad.numel() * inputs[0].shape[-1]] * 2 + [grad.numel()]
    atols = [
        sum_error(total, magnitude, count / max(total.numel(), 1))
        for total, magnitude, count in zip(totals, magnitudes, terms, strict=False)
    ]
    if error is None:
        return atols
    variances = gradients(product, [tensor.square() for tensor in inputs], error.square())
    return [atol + 3 * variance.sqrt() for atol, variance in zip(atols, variances, strict=True)]


def _slope_error(call: Evidence, sums: Tensor, error_of_sums: Tensor) -> Tensor:
    """The slope is taken at the kept sum, which was rounded, and its product is rounded again."""
    if call.options.get("activation") == "relu":
        return (sums.abs() <= error_of_sums + 2**-24).double()
    return 2 * call.eps + error_of_sums


def linear_atol(call: Evidence) -> Tensor:
    atol = _STEEPEST_SLOPE * product_atol(F.linear, call.inputs[:3])
    # A 16-bit activation is only as exact as its own rounding, which a residual may cancel.
    return atol + sum(call.eps / 8 * residual.abs() for residual in call.inputs[3:])


def linear_grad_atols(call: Evidence) -> list[Tensor]:
    factors = call.inputs[:3]
    error = None
    if call.options.get("activation"):
        error = call.grad.abs() * _slope_error(
            call, F.linear(*factors), product_atol(F.linear, factors)
        )
    residuals = [4 * EPS32 * call.grad.abs().sum_to_size(x.shape) for x in call.inputs[3:]]
    return _grad_atols(F.linear, factors, _STEEPEST_SLOPE * call.grad, error) + residuals


def _gated_parts(call: Evidence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both products, and the error of each."""
    input, gate, up = call.inputs
    gate_error, up_error = (product_atol(F.linear, (input, weight)) for weight in (gate, up))
    return F.linear(input, gate), F.linear(input, up), gate_error, up_error


def _gated_atol(call: Evidence) -> Tensor:
    gate, up, gate_error, up_error = _gated_parts(call)
    return 2 * gate_error * up.abs() + gate.abs() * up_error


def _gated_grad_atols(call: Evidence) -> list[Tensor]:
    input, gate_weight, up_weight = call.inputs
    gate, up, gate_error, up_error = _gated_parts(call)
    grad = call.grad.abs()
    through_gate = _grad_atols(
        F.linear,
        (input, gate_weight),
        _STEEPEST_SLOPE * grad * up,
        grad * (up.abs() * (call.eps + _slope_error(call, gate, gate_error)) + up_error),
    )
    activated = ACTIVATIONS[call.options.get("activation", "silu")](gate).abs()
    through_up = _grad_atols(
        F.linear,
        (input, up_weight),
        grad * activated,
        grad * (call.eps * (activated + 1) + gate_error),
    )
    return [through_gate[0] + through_up[0], through_gate[1], through_up[1]]


def _flops(weights: int) -> Callable[[Sequence[Any], Sequence[int]], int]:
    return lambda arguments, shape: 2 * weights * math.prod(shape) * arguments[0].shape[-1]


_MATMUL_SAMPLES = [
    Sample((7,), (7,)),
    Sample((0, 8), (8, 3)),
    Sample((3, 0), (0, 5)),
    Sample((3, 8), (8, 0)),
    Sample((72, 40), (40, 24)),
    Sample((700, 1), (1, 24)),
    Sample((264,), (2, 264, 72)),
    Sample((3, 70, 264), (264,)),
    Sample((9, 256), (256, 40)),
    Sample((300, 136), (136, 520)),
    Sample((131, 77), (77, 301)),
    Sample((40, 4104), (4104, 48)),
    Sample((5, 40, 72), (72, 136)),
    Sample((2, 1, 33, 64), (3, 64, 48)),
    Sample((2, 1, 2, 1, 24, 16), (3, 1, 2, 16, 40)),
]
_LINEAR_SAMPLES = [
    Sample((8,), (8,)),
    Sample((0, 8), (3, 8), (3,)),
    Sample((3, 0), (5, 0), (5,), activation="gelu"),
    Sample((72, 40), (24, 40), (24,), activation="silu"),
    Sample((520,), (75, 520), ()),
    Sample((2, 1, 264), (200, 264), (200,), (2, 1, 200), activation="gelu_tanh"),
    Sample((13, 8200), (40, 8200), (40,), activation="gelu"),
    Sample((3, 100, 136), (520, 136), (520,), (3, 100, 520), activation="gelu"),
    Sample((131, 77), (301, 77), (301,), (301,), activation="relu"),
    Sample((40, 4104), (48, 4104), (48,), (40, 48)),
]
_GATED_SAMPLES = [
    Sample((0, 8), (3, 8), (3, 8)),
    Sample((3, 0), (5, 0), (5, 0)),
    Sample((72, 40), (24, 40), (24, 40)),
    Sample((520,), (75, 520), (75, 520), activation="relu"),
    Sample((2, 6, 264), (200, 264), (200, 264), activation="gelu_tanh"),
    Sample((3, 100, 136), (328, 136), (328, 136)),
    Sample((131, 77), (141, 77), (141, 77), activation="gelu"),
    Sample((40, 2056), (48, 2056), (48, 2056)),
]


class _Sized(Sample):
    """A benchmark's operands, named by M x N x K."""

    def __init__(self, name: str, *shapes: Shape, **options: Any) -> None:
        super().__init__(*shapes, **options)
        self.name = name

    def _sizes(self) -> str:
        return self.name


def _matmul(m: int, n: int, k: int, batch: Shape = ()) -> Sample:
    count = f"{math.prod(batch)} of " if batch else ""
    return _Sized(f"{count}{m}x{n}x{k}", (*batch, m, k), (*batch, k, n))


def _linear(m: int, n: int, k: int, *extras: str, **options: Any) -> Sample:
    shapes = {"bias": (n,), "residual": (m, n)}
    name = " ".join([f"{m}x{n}x{k}", *extras])
    return _Sized(name, (m, k), (n, k), *(shapes[extra] for extra in extras), **options)


def _gated(m: int, n: int, k: int) -> Sample:
    return _Sized(f"{m}x{n}x{k}", (m, k), (n, k), (n, k))


def _ladder(m: int, n: int, k: int) -> list[Case]:
    return [Case("matmul", _matmul(m, n, k), dtype) for dtype in (torch.float32, torch.bfloat16)]


def _layer(tokens: int, outputs: int, inputs: int) -> list[Case]:
    """A linear layer's product, and the two that make its gradients."""
    return [
        _any_shape("linear", _linear(tokens, outputs, inputs)),
        _any_shape("matmul", _matmul(tokens, inputs, outputs)),
        _any_shape("matmul", _matmul(outputs, inputs, tokens), layout="reversed_dims,contiguous"),
    ]


_any_shape = partial(Case, bar=0.9)
_spec = partial(Spec, flops_per_element=0, input_scale=0.5)
_BARS = {
    (1024, 1024, 1024): 0.97,
    (2048, 2048, 2048): 0.97,
    (384, 11008, 4096): 0.97,
    (4096, 4096, 4096): 0.97,
    (8192, 8192, 8192): 0.97,
    (8192, 14336, 4096): 0.97,
    (4096, 50257, 768): 4.0,
    (4095, 4097, 4093): 3.0,
}
_DECODING_BARS = {(2048, 2048): 1.3, (4096, 4096): 1.2, (14336, 4096): 1.0}
# Tokens, outputs and inputs of layers in GPT-2, BERT, ViT, Llama and Qwen models.
_LAYERS = [
    (64, 4096, 4096),
    (128, 11008, 4096),
    (512, 768, 3072),
    (1024, 2304, 768),
    (788, 3072, 3072),
    (2048, 512, 2048),
    (3000, 3584, 18944),
    (4096, 4096, 14336),
    (8192, 3072, 2048),
    (12608, 768, 768),
    (2048, 128256, 2048),
]

FAMILY = Family(
    "matmul",
    specs=[
        _spec(
            MATMUL,
            matmul,
            _MATMUL_SAMPLES,
            count_flops=_flops(1),
            atol=lambda call: product_atol(torch.matmul, call.inputs),
            grad_atols=lambda call: _grad_atols(torch.matmul, call.inputs, call.grad),
        ),
        _spec(
            LINEAR,
            linear,
            _LINEAR_SAMPLES,
            count_flops=_flops(1),
            atol=linear_atol,
            grad_atols=linear_grad_atols,
        ),
        _spec(
            GATED_LINEAR,
            gated_linear,
            _GATED_SAMPLES,
            count_flops=_flops(2),
            atol=_gated_atol,
            grad_atols=_gated_grad_atols,
        ),
    ],
    cases=[
        *(Case("linear", _linear(n, n, n), torch.float32, 0.85) for n in (1024, 4096)),
        *(Case("linear", _linear(*sizes), bar=bar) for sizes, bar in _BARS.items()),
        *(
            Case("linear", _linear(rows, *sizes), bar=bar, calls=24)
            for sizes, bar in _DECODING_BARS.items()
            for rows in (1, 16)
        ),
        Case("linear", _linear(16384, 3072, 768, "bias", activation="gelu"), bar=1.25),
        Case("gated_linear", _gated(8192, 8192, 2048), bar=1.05),
    ],
    sweep=[
        *(case for layer in _LAYERS for case in _layer(*layer)),
        _any_shape("linear", _linear(4096, 4096, 4096), torch.float16),
        _any_shape("linear", _linear(8192, 768, 3072, "bias", "residual")),
        _any_shape("linear", _linear(8192, 3072, 768, "bias", activation="gelu"), backward=True),
        _any_shape("linear", _linear(4096, 50257, 768), backward=True),
        _any_shape("linear", _linear(4, 128256, 2048)),
        _any_shape("linear", _linear(1, 4096, 4096), torch.float32, calls=24),
        _any_shape("linear", _linear(8, 4096, 14336), calls=24),
        _any_shape("linear", _linear(32, 6144, 4096), calls=24),
        _any_shape("gated_linear", _gated(1, 8192, 2048), calls=24),
        _any_shape("gated_linear", _gated(4096, 8192, 2048), backward=True),
        _any_shape("matmul", _matmul(1024, 1024, 64, (8, 12))),
        _any_shape("matmul", _matmul(1024, 64, 1024, (8, 12))),
    ],
    ladder=[_ladder(1024, 1024, 1024)[0], *_ladder(4096, 4096, 4096)],
    size_option=SizeOption("--gemm", ["M", "N", "K"], _ladder, ladder=True),
)

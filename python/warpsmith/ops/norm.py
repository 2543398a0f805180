"""RMS and layer normalisation, alone or after a residual addition."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import EPS32, BadArgument
from ._op import Op
from ._outputs import NOTHING, Output

_VARIANTS = {
    "registers": "the row held in registers, and read once",
    "shared": "a wider row held in shared memory",
    "cluster": "a cluster of blocks shares a row wider still (Hopper)",
    "split": "any width on any GPU, in two kernels",
    "staged": "short rows of odd width, moved through shared memory as vectors",
}
_GRADIENT_VARIANTS = {**_VARIANTS, "persistent": "all three gradients in one sweep"}
_AUTOCAST_WIDENS_RMS = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)

NormalizedShape = int | Sequence[int]


def rms_norm(
    input: Tensor,
    normalized_shape: NormalizedShape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    variant: str | None = None,
) -> Tensor:
    """As `F.rms_norm`, but the scale is `weight_offset + weight`, added in float32. The weight may
    be float32 beside a 16-bit input.
    """
    return RMS_NORM.call(input, _listed(normalized_shape), weight, eps, weight_offset, variant)


def layer_norm(
    input: Tensor,
    normalized_shape: NormalizedShape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    variant: str | None = None,
) -> Tensor:
    """As `F.layer_norm`. The weight and the bias may be float32 beside a 16-bit input."""
    return LAYER_NORM.call(input, _listed(normalized_shape), weight, bias, eps, variant)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: NormalizedShape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(input + residual)` and the sum itself, from one kernel."""
    return ADD_RMS_NORM.call(
        input, residual, _listed(normalized_shape), weight, eps, weight_offset, variant
    )


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: NormalizedShape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(input + residual)` and the sum itself, from one kernel."""
    shape = _listed(normalized_shape)
    return ADD_LAYER_NORM.call(input, residual, shape, weight, bias, eps, variant)


def _listed(shape: Any) -> Any:
    return [shape] if isinstance(shape, int | torch.SymInt) else shape


def normalised(
    input: Tensor, dims: int, eps: float, centred: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row of `dims` dimensions, flattened, with its mean and its inverse deviation."""
    rows = input.flatten(-dims).to(torch.promote_types(input.dtype, torch.float32))
    mean = rows.mean(-1, keepdim=True) if centred else rows.new_zeros((*rows.shape[:-1], 1))
    inverse_deviation = ((rows - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (rows - mean) * inverse_deviation, mean, inverse_deviation


def _scale(weight: Tensor | None, offset: float, input: Tensor, shape: Sequence[int]) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)
    return (input.new_ones(shape) if weight is None else weight).to(wide) + offset


class _Norm(NamedTuple):
    """A call of any of the four."""

    input: Tensor
    residual: Tensor | None
    shape: Sequence[int]
    weight: Tensor | None
    bias: Tensor | None
    eps: float | None
    centred: bool
    weight_offset: float = 0.0

    def name(self) -> str:
        return "add_" * (self.residual is not None) + ("layer" if self.centred else "rms") + "_norm"

    def describe(self) -> Output:
        input = self.input
        _checks.tensor("input", input)
        sizes, dtype = tuple(input.shape), input.dtype
        if self.residual is not None:
            _checks.beside(input, "residual", self.residual, promotes=True)
            sizes = tuple(_checks.broadcast("input", input, "residual", self.residual))
            dtype = torch.result_type(input, self.residual)
        if self.centred or not dtype.is_complex:
            _checks.floating("input", dtype)
        _checks.instance("normalized_shape", self.shape, (tuple, list), "a sequence of sizes")
        for size in self.shape:
            _checks.instance("normalized_shape", size, (numbers.Integral, torch.SymInt), "sizes")
        shape = tuple(self.shape)
        if not shape or sizes[-len(shape) :] != shape:
            wanted = f"the last sizes of `input`, {sizes}"
            raise BadArgument(RuntimeError, "normalized_shape", f"is {shape}", wanted)
        for name, parameter in (("weight", self.weight), ("bias", self.bias)):
            if parameter is not None:
                _checks.beside(input, name, parameter, promotes=True)
                if not (dtype.is_complex and parameter.is_complex()):
                    _checks.floating(name, parameter.dtype)
                if tuple(parameter.shape) != shape:
                    raise _checks.bad_shape(name, parameter, f"`normalized_shape`, {shape}")
        if self.eps is not None or self.centred:
            _checks.number("eps", self.eps)
        _checks.number("weight_offset", self.weight_offset)
        return Output(sizes, dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        total = self.input if self.residual is None else self.input + self.residual
        function: Any = F.layer_norm if self.centred else F.rms_norm
        parameters = [self.weight, self.bias][: 1 + self.centred]
        if self.weight_offset:
            parameters = [_scale(self.weight, self.weight_offset, total, self.shape)]
        if all(p is None or p.dtype == total.dtype for p in parameters):
            return function(total, self.shape, *parameters, self.eps), total
        # PyTorch's kernels want one dtype.
        wide = torch.promote_types(total.dtype, torch.float32)
        parameters = [p if p is None else p.to(wide) for p in parameters]
        output = function(total.to(wide), self.shape, *parameters, self.eps)
        stays_wide = (
            total.is_cuda and (self.centred or _AUTOCAST_WIDENS_RMS) and _checks.is_autocast(total)
        )
        return output if stays_wide else output.to(total.dtype), total


def _rms(
    input: Tensor, shape: Any, weight: Any, eps: Any, offset: Any, residual: Any = None
) -> _Norm:
    return _Norm(input, residual, shape, weight, None, eps, False, offset)


def _layer(
    input: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, residual: Any = None
) -> _Norm:
    return _Norm(input, residual, shape, weight, bias, eps, True)


def _register(name: str, parameters: str, norm: Any) -> tuple[Op, Op]:
    """The op alone, and after an addition."""

    def describe_both(input: Tensor, residual: Tensor, *rest: Any) -> list[Output]:
        _checks.tensor("residual", residual)
        return [norm(input, *rest, residual).describe()] * 2

    rest = f"SymInt[] normalized_shape, Tensor? weight=None, {parameters}, str? variant=None)"
    alone = Op(
        f"{name}(Tensor input, {rest} -> Tensor",
        lambda *arguments: norm(*arguments).describe(),
        lambda *arguments: norm(*arguments).reference()[0],
        _VARIANTS,
    )
    adding = Op(
        f"add_{name}(Tensor input, Tensor residual, {rest} -> (Tensor, Tensor)",
        describe_both,
        lambda input, residual, *rest: norm(input, *rest, residual).reference(),
        _VARIANTS,
    )
    return alone, adding


RMS_NORM, ADD_RMS_NORM = _register("rms_norm", "float? eps=None, *, float weight_offset=0.0", _rms)
LAYER_NORM, ADD_LAYER_NORM = _register(
    "layer_norm", "Tensor? bias=None, float eps=1e-05, *", _layer
)


def _describe_keeping(*arguments: Any) -> list[Output]:
    norm = _Norm(*arguments)
    output = norm.describe()
    statistics = Output((*output.shape[: -len(norm.shape)], 2), torch.float32)
    return [output, NOTHING if norm.residual is None else output, statistics]


def _keeping(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    norm = _Norm(*arguments)
    output, total = norm.reference()
    _, *statistics = normalised(
        total, len(norm.shape), EPS32 if norm.eps is None else norm.eps, norm.centred
    )
    kept = NOTHING.empty(total.device) if norm.residual is None else total
    return output, kept, torch.cat(statistics, -1)


def _describe_backward(
    _grad: Tensor, _addend: Any, input: Tensor, statistics: Tensor, *rest: Any
) -> list[Output]:
    shape = input.shape[statistics.dim() - 1 :]
    parameters = (NOTHING if dtype is None else Output(shape, dtype) for dtype in rest[-3:-1])
    return [Output(input.shape, input.dtype), *parameters]


def _backward(
    grad: Tensor,
    addend: Tensor | None,
    input: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    eps: float,
    centred: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    weight_offset: float,
) -> tuple[Tensor, ...]:
    """The kept statistics have no history, which a second derivative needs."""
    batch = statistics.dim() - 1
    normed, _, inverse_deviation = normalised(input, input.dim() - batch, eps, centred)
    rows = grad.flatten(batch).to(normed.dtype)
    if weight_offset:
        weight = _scale(weight, weight_offset, input, input.shape[batch:])
    scaled = rows if weight is None else rows * weight.flatten()
    inner = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    inner = inner - scaled.mean(-1, keepdim=True) if centred else inner
    of_input = (inner * inverse_deviation).reshape(input.shape)
    of_parameters = (
        NOTHING.empty(input.device)
        if dtype is None
        else terms.sum_to_size(terms.shape[-1]).reshape(input.shape[batch:]).to(dtype)
        for terms, dtype in zip((rows * normed, rows), (weight_dtype, bias_dtype), strict=True)
    )
    return (of_input if addend is None else of_input + addend).to(input.dtype), *of_parameters


Op(
    "_norm_keeping(Tensor input, Tensor? residual, SymInt[] normalized_shape, Tensor? weight,"
    " Tensor? bias, float eps, bool centred, float weight_offset=0.0, *, str? variant=None)"
    " -> (Tensor, Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    _VARIANTS,
    shown_as=lambda *arguments: _Norm(*arguments).name(),
)
Op(
    "_norm_backward(Tensor grad, Tensor? addend, Tensor input, Tensor statistics, Tensor? weight,"
    " float eps, bool centred, ScalarType? weight_dtype, ScalarType? bias_dtype,"
    " float weight_offset=0.0, *, str? variant=None) -> (Tensor, Tensor, Tensor)",
    _describe_backward,
    _backward,
    _GRADIENT_VARIANTS,
)

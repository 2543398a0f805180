"""A linear layer for each group of rows."""

from typing import Any

from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._grouped import Stack, check_indices, describe_gradients, gradients, width_of
from ._op import Op
from ._outputs import Output
from .quantized import QuantizedWeight

VARIANTS = {
    "loop": "a launch for each group",
    "tiled": "one launch for all groups, without tensor cores: float32, and any sizes",
    "mma": "the same with mma.sync, and for quantised weights (16 bits)",
    "wgmma": "one block on each SM, fed by TMA (16 bits; Hopper)",
}


def grouped_linear(
    input: Tensor,
    weight: Tensor | QuantizedWeight,
    group_sizes: Tensor,
    bias: Tensor | None = None,
    *,
    variant: str | None = None,
) -> Tensor:
    """`linear` with a weight and a bias of its own for each group of adjacent rows.

    `input` is `[rows, K]`, `weight` is `[groups, N, K]` and may be quantised, and `bias` is
    `[groups, N]`. `group_sizes` is `[groups]`, on the input's device, and the host never reads it
    there. Rows past the sum of the sizes give zeros. If a size is negative or their sum is too
    large, that raises on the CPU, and makes the whole result NaN on a GPU.
    """
    return GROUPED_LINEAR.call(
        *grouped_arguments(input, weight, group_sizes, bias, variant=variant)
    )


def grouped_arguments(
    input: Tensor, weight: Any, group_sizes: Tensor, bias: Any = None, *, variant: Any = None
) -> list[Any]:
    values, groups, group_size, _ = Stack.of("grouped_linear", "weight", weight, width_of(input))
    return [input, values, group_sizes, bias, groups, group_size, variant]


def _describe(input: Tensor, weight: Tensor, sizes: Tensor, bias: Any, *format: Any) -> Output:
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    if input.dim() != 2:
        raise _checks.bad_shape("input", input, "[rows, in_features]")
    Stack(weight, format[0], format[1], bias).check(input, input.shape[1], "weight", "bias")
    check_indices(input, "group_sizes", sizes)
    if sizes.shape != weight.shape[:1]:
        raise _checks.bad_shape("group_sizes", sizes, f"({weight.shape[0]},)")
    if _checks.is_readable(sizes):
        rows = input.shape[0]
        _checks.refuse_any("group_sizes", sizes, (sizes < 0) | (sizes > rows), f"0 to {rows}")
        if (total := int(sizes.sum())) > rows:
            raise BadArgument(IndexError, "group_sizes", f"add up to {total}", f"at most {rows}")
    return Output((input.shape[0], weight.shape[1]), _checks.product_dtype(input))


def _reference(input: Tensor, weight: Tensor, sizes: Tensor, bias: Any, *format: Any) -> Tensor:
    return Stack(weight, format[0], format[1], bias).times(input, sizes)


def _with_bias(input: Tensor, weight: Tensor, sizes: Tensor) -> list[Tensor]:
    """No gradient depends on the bias's values."""
    return [input, weight, sizes, input.new_zeros(weight.shape[:2])]


def _describe_backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> list[Output]:
    of_input, of_weight, _, of_bias = describe_gradients(
        _with_bias(input, weight, rest[0]), rest[-1]
    )
    return [of_input, of_weight, of_bias]


def _backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sizes, *format, wanted = rest
    found = gradients(_reference, [*_with_bias(input, weight, sizes), *format], grad, wanted)
    return found[0], found[1], found[3]


GROUPED_LINEAR = Op(
    "grouped_linear(Tensor input, Tensor weight, Tensor group_sizes, Tensor? bias=None,"
    " Tensor? groups=None, int group_size=0, *, str? variant=None) -> Tensor",
    _describe,
    _reference,
    VARIANTS,
)
_BACKWARD = Op(
    "_grouped_linear_backward(Tensor grad, Tensor input, Tensor weight, Tensor group_sizes,"
    " Tensor? groups, int group_size, int wanted, *, str? variant=None)"
    " -> (Tensor, Tensor, Tensor)",
    _describe_backward,
    _backward,
    VARIANTS,
)

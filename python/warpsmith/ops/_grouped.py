"""Products over groups of rows in PyTorch, and the checks of a stack of experts' weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._checks import BadArgument
from ._outputs import NOTHING, Output
from ._quantized_fallback import product, unpacked
from .quantized import QuantizedWeight, describe_unpacked


class Stack(NamedTuple):
    """`[experts, N, K]`, or the codes and the groups of that."""

    values: Tensor
    groups: Tensor | None = None
    group_size: int = 0
    bias: Tensor | None = None

    @staticmethod
    def of(op: str, name: str, weight: Any, depth: int | None) -> "Stack":
        """The codes are padded, so only here can their rows be told from a little longer ones."""
        if not isinstance(weight, QuantizedWeight):
            return Stack(weight)
        if weight.order is not None:
            raise ValueError(f"warpsmith.{op}: `{name}` has an `order`; wanted none, for experts")
        if depth is not None and weight.in_features != depth:
            came = f"has shape {tuple(weight.shape)}; wanted [experts, out_features, {depth}]"
            raise RuntimeError(f"warpsmith.{op}: `{name}` {came}")
        return Stack(weight.codes, weight.groups, weight.group_size)

    @property
    def bits(self) -> int:
        return 4 if self.values.dtype == torch.int32 else 8

    def check(self, input: Tensor, depth: int, name: str, bias_name: str) -> None:
        values, groups, group_size, bias = self
        _checks.beside(input, name, values, promotes=groups is not None)
        if values.dim() != 3 or (groups is None and values.shape[2] != depth):
            raise _checks.bad_shape(name, values, f"[experts, out_features, {depth}]")
        if groups is not None:
            if groups.shape[:-1] != values.shape[:-1]:
                raise _checks.bad_shape("groups", groups, f"a row for each of `{name}`")
            matrix = values.flatten(0, 1), groups.flatten(0, 1)
            describe_unpacked(*matrix, self.bits, group_size, depth, input.dtype)
        if bias is not None:
            _checks.beside(input, bias_name, bias)
            if bias.shape != values.shape[:2]:
                raise _checks.bad_shape(bias_name, bias, str(tuple(values.shape[:2])))

    def _in_a_loop(self, input: Tensor, sizes: list[int]) -> Tensor:
        """It takes every expert in, so that one with no row gets a gradient of zeros."""
        if not sizes and self.groups is None:
            return F.linear(input[:, :0], self.values.sum(0)[:, :0])
        *parts, rest = input.split([*sizes, len(input) - sum(sizes)])
        biases = [None] * len(sizes) if self.bias is None else self.bias.unbind()
        if self.groups is None:
            results = list(map(F.linear, parts, self.values.unbind(), biases))
        else:
            results = [
                product(part, self.values[i], self.groups[i], biases[i], self.bits, self.group_size)
                for i, part in enumerate(parts)
                if len(part) or i == 0 or self.bias is not None
            ]
        zeros = input.new_zeros(len(rest), self.values.shape[1], dtype=_checks.product_dtype(input))
        return torch.cat([*results, zeros])

    def _in_blocks(self, input: Tensor, sizes: Tensor) -> Tensor:
        """No shape depends on a value. Each group is padded to blocks as long as the mean group,
        which at most doubles the work, and each block gets a copy of its weight.
        """
        (rows, depth), groups = input.shape, sizes.shape[0]
        length = (rows + groups - 1) // groups
        blocks = min(rows, 2 * groups)
        ends, counts = sizes.cumsum(0), (sizes + length - 1) // length
        last_blocks = counts.cumsum(0)
        first_places = (last_blocks - counts) * length - (ends - sizes)

        numbers = torch.arange(blocks, device=input.device)
        owners = (numbers[:, None] >= last_blocks).sum(1).clamp(max=groups - 1)
        sources = torch.arange(blocks * length, device=input.device).view(blocks, length)
        sources = sources - first_places[owners, None]
        exists = sources < ends[owners, None]
        padded = input[sources.clamp(0, rows - 1)].where(exists[..., None], 0)
        weights = self.values.index_select(0, owners)
        if self.groups is not None:
            matrix = weights.flatten(0, 1), self.groups.index_select(0, owners).flatten(0, 1)
            weights = unpacked(*matrix, self.bits, self.group_size, depth, input.dtype)
            weights = weights.unflatten(0, (blocks, self.values.shape[1]))
        if self.bias is None:
            results = padded @ weights.mT
        else:
            results = torch.baddbmm(self.bias[owners, None], padded, weights.mT)

        places = torch.arange(rows, device=input.device)
        group = (places[:, None] >= ends).sum(1)
        places = (places + first_places[group.clamp(max=groups - 1)]).clamp(0, blocks * length - 1)
        return results.flatten(0, 1)[places].where(group[:, None] < groups, 0)

    def times(self, input: Tensor, sizes: Tensor) -> Tensor:
        """As `grouped_linear`."""
        rows, sizes = input.shape[0], sizes.long()
        if rows == 0 or sizes.shape[0] == 0:
            return self._in_a_loop(input, [0] * sizes.shape[0])
        is_bad = ((sizes < 0) | (sizes > rows)).any() | (sizes.sum() > rows)
        sizes = sizes.where(~is_bad, 0)
        if _may_wait_for(sizes):
            output = self._in_a_loop(input, sizes.tolist())
            return output + math.nan if is_bad else output
        return self._in_blocks(input, sizes).where(~is_bad, math.nan)


def _may_wait_for(tensor: Tensor) -> bool:
    """Whether the host can have its values, if need be by waiting for the GPU."""
    is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    if is_traced or type(tensor) is not Tensor or tensor.is_meta:
        return False
    if torch._C._are_functorch_transforms_active():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def width_of(input: Any) -> int | None:
    return input.shape[1] if isinstance(input, Tensor) and input.dim() == 2 else None


def check_indices(input: Tensor, name: str, indices: Tensor) -> None:
    _checks.beside(input, name, indices, promotes=True)
    if indices.dtype not in (torch.int32, torch.int64):
        raise BadArgument(RuntimeError, name, f"has dtype {indices.dtype}", "int32 or int64")


def describe_gradients(arguments: Sequence[Any], wanted: int) -> list[Output]:
    """`wanted` has a bit for each argument. That of a transposed stack is transposed too."""

    def describe(tensor: Tensor) -> Output:
        is_transposed = tensor.dim() == 3 and tensor.stride(1) < tensor.stride(2)
        return Output(tuple(tensor.shape), tensor.dtype, (0, 2, 1) if is_transposed else None)

    return [describe(x) if wanted >> i & 1 else NOTHING for i, x in enumerate(arguments)]


def gradients(
    function: Callable[..., Tensor], arguments: Sequence[Any], grad: Tensor, wanted: int
) -> list[Tensor]:
    """One for each argument, as `describe_gradients` has them. They can be differentiated again."""
    places = [i for i in range(len(arguments)) if wanted >> i & 1]

    def of_variables(*variables: Tensor) -> Tensor:
        given = dict(zip(places, variables, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(arguments)))

    found = torch.func.vjp(of_variables, *(arguments[i] for i in places))[1](grad) if places else ()
    by_place = dict(zip(places, found, strict=True))
    return [by_place.get(i, NOTHING.empty(grad.device)) for i in range(len(arguments))]

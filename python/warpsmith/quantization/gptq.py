"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by later columns.

It minimises the error in the layer's outputs, whose Hessian for every row of the weight is XᵀX of
the inputs X. The scales are fixed beforehand, so the result has the plain layout.
"""

import torch
from torch import Tensor

from ..ops import _rounding
from ..ops.quantized import Format, QuantizedWeight, row_parts

# Added to the Hessian's diagonal, as shares of its mean. Few tokens may need the later ones.
_DAMPINGS = (0.01, 0.1, 1.0)
# Columns whose errors reach the rest in one product.
_BLOCK = 128
# Larger than for plain rounding, since each part takes a few kernels for every column.
_WEIGHTS_AT_ONCE = 2**26


def _error_spread(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, with its columns reversed in `hessian`.

    If the reversed Hessian is LLᵀ, that factor is the reverse of L⁻¹. So one factorisation and one
    solve do the work of three steps, in less memory.
    """
    diagonal = hessian.diagonal().clone()
    for damping in _DAMPINGS:
        hessian.diagonal().copy_(diagonal + damping)
        lower, failure = torch.linalg.cholesky_ex(hessian)
        if not failure:
            break
    identity = hessian.zero_().fill_diagonal_(1)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    del lower
    return inverse.flip(0, 1)


def _levels(columns: Tensor, groups: list[int], grid: _rounding.Grid, spread: Tensor) -> Tensor:
    """Rounds `columns`, `[depth, rows]`, in turn and in place. Each has its group in `groups`."""
    for first in range(0, len(columns), _BLOCK):
        end = min(first + _BLOCK, len(columns))
        errors = torch.empty_like(columns[first:end])
        for i, error in enumerate(errors, first):
            levels = grid.nearest(columns[i], groups[i])
            torch.addcmul(columns[i], levels, grid.scales[:, groups[i]], value=-1, out=error)
            columns[i] = levels
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[first:end, end:].T, errors, alpha=-1)
    return columns


def quantize_with_hessian(weight: Tensor, hessian: Tensor, format: Format) -> QuantizedWeight:
    """`hessian` is float32 and finite, and is overwritten."""
    result, depth = format.blank(weight), weight.shape[1]
    hessian /= hessian.diagonal().mean().clamp(min=torch.finfo(hessian.dtype).tiny)
    importance = _rounding.grouped(hessian.diagonal()[None] + _DAMPINGS[0], result.group_size)
    # The columns that matter most go first, while many others can still make up for them.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    spread = _error_spread(hessian.copy_(hessian[backwards[:, None], backwards]))
    spread /= spread.diagonal().clone()[:, None]
    groups = (order // result.group_size).tolist()
    for part in row_parts(weight, _WEIGHTS_AT_ONCE):
        values = _rounding.grouped(weight[part], result.group_size)
        grid = format.grid(values, weight.dtype, importance)
        levels = torch.zeros_like(values)
        levels.flatten(1)[:, order] = _levels(
            values.flatten(1).T[order].contiguous(), groups, grid, spread
        ).T
        result.codes[part], result.groups[part] = grid.pack(levels, depth)
    return result

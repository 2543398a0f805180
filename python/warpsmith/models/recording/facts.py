"""The rank and the dtype of a recorded tensor, where they follow from those of its operands.

Sizes are never known, so one recording serves every batch. None means "not known".
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Node

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# A tuple of tensors, such as the result of `chunk`, has the facts of its members.
_VIEWS = {"view", "reshape", "expand", "transpose", "permute", "unsqueeze", "flatten", "getitem"}
_COPIES = {"contiguous", "clone", "neg", "dropout", "chunk", "split", "unbind"}
# Autocast widens some of these on some devices.
_FLOATING = {"pow", "mean", "rsqrt", "sqrt", "tanh", "sigmoid", "erf", "softmax", "activate"}
_NORMS = {"layer_norm", "rms_norm"}
_PROMOTING = {"add", "sub", "mul", "truediv", "cat", "stack"}
_PRODUCTS = {"linear", "addmm", "matmul", "conv2d", "scaled_dot_product_attention", "attend"}


def name_of(node: Node) -> str:
    """Of the operation, if the node is in the form that the patterns know."""
    return node.meta.get("name", "")


def is_number(value: Any) -> bool:
    kind = value.meta.get("kind") if isinstance(value, Node) else type(value)
    return kind in (int, float, bool)


def _tensors(node: Node) -> list[Any]:
    first = node.args[0]
    return [x for x in (first if isinstance(first, list) else node.args) if not is_number(x)]


def rank_of(value: Any) -> int | None:
    return value.meta.get("rank") if isinstance(value, Node) else None


def dtype_of(value: Any) -> torch.dtype | None:
    return value.meta.get("dtype") if isinstance(value, Node) else None


def _rank_of_item(rank: int, source: Node, index: Any) -> int | None:
    if source.meta.get("kind") is tuple:
        return rank if type(index) is int else None
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(x, Node | list | bool) for x in parts):
        return None
    return rank + sum((x is None) - (type(x) is int) for x in parts)


def rank_after(node: Node) -> int | None:
    name, args = name_of(node), node.args
    if name in ("view", "reshape", "expand"):
        return len(args[1])  # type: ignore[arg-type]
    if name in _PROMOTING or name == "matmul":
        ranks: list[Any] = list(map(rank_of, _tensors(node)))
        if None in ranks or not ranks or (name == "matmul" and min(ranks) < 2):
            return None
        return max(ranks) + (name == "stack")
    if name == "addmm":
        return 2
    if (rank := rank_of(args[0])) is None or (name == "linear" and rank_of(args[1]) in (0, 1)):
        return None
    if name == "getitem":
        return _rank_of_item(rank, *args)  # type: ignore[arg-type]
    if name == "flatten":
        first, last = cast(tuple[int, int], args[1:3])
        return rank - (last % rank - first % rank) if rank else 1
    return rank + (name == "unsqueeze") - (name == "unbind")


def dtype_after(
    node: Node, autocasts: bool, known: Callable[[Any], torch.dtype | None] = dtype_of
) -> torch.dtype | None:
    """`known` gives the operands' dtypes."""
    name, args = name_of(node), node.args
    if name == "cast":
        return args[1] if isinstance(args[1], torch.dtype) else known(args[1].args[0])  # type: ignore[union-attr]
    if name in _VIEWS or name in _COPIES:
        return known(args[0])
    if name in _PROMOTING:
        dtypes = {known(x) if rank_of(x) != 0 else None for x in _tensors(node)}
        if not dtypes or not dtypes <= set(FLOATS):
            return None
        return dtypes.pop() if len(dtypes) == 1 else max([torch.float32, *dtypes], key=FLOATS.index)
    dtype = known(args[0])
    if name in _PRODUCTS:
        return None if autocasts else dtype
    is_floating = (name in _FLOATING or name in _NORMS) and dtype in FLOATS
    return dtype if is_floating and not (autocasts and dtype.itemsize < 4) else None  # type: ignore[union-attr]

"""One form for each operation that the patterns look for, however a model spells it.

A form takes a call's arguments and gives the target and the arguments of its node. It raises
TypeError for a spelling that it does not cover, and the call is then recorded as it is.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.elementwise import ACTIVATIONS

Form = Callable[..., tuple[Any, ...]]


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def activate(input: Tensor, name: str) -> Tensor:
    return ACTIVATIONS[name](input)


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError


def _is_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) or (
        isinstance(value, torch.fx.Node) and value.meta.get("kind") is torch.dtype
    )


def _to(input: Any, dtype: Any) -> tuple[Any, ...]:
    _require(_is_dtype(dtype))
    return cast, input, dtype


def _with_sizes(name: str, input: Any, *sizes: Any) -> tuple[Any, ...]:
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        sizes = tuple(sizes[0])
    is_size = (
        x.meta.get("kind") is int if isinstance(x, torch.fx.Node) else type(x) is int for x in sizes
    )
    _require(all(is_size))
    return name, input, sizes


def _pow(input: Any, exponent: Any) -> tuple[Any, ...]:
    _require(type(exponent) in (int, float) and isinstance(input, torch.fx.Node))
    _require(input.meta.get("kind") not in (int, float, bool))
    roots = {0.5: "sqrt", -0.5: "rsqrt"}
    return (roots[exponent], input) if exponent in roots else (operator.pow, input, exponent)


def _mean(input: Any, dim: Any, keepdim: bool) -> tuple[Any, ...]:
    _require(keepdim is True and type(dim) is int)
    return "mean", input, dim, True


def _flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> tuple[Any, ...]:
    _require(type(start_dim) is int and type(end_dim) is int)
    return "flatten", input, start_dim, end_dim


def _joined(function: Any, tensors: Any, dim: int = 0) -> tuple[Any, ...]:
    _require(isinstance(tensors, tuple | list))
    return function, list(tensors), dim


def _gelu(input: Any, approximate: str = "none") -> tuple[Any, ...]:
    return activate, input, {"none": "gelu", "tanh": "gelu_tanh"}[approximate]


def _activation(name: str, input: Any, inplace: bool = False) -> tuple[Any, ...]:
    _require(not inplace)
    return activate, input, name


def _dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[Any, ...]:
    _require(not inplace)
    return F.dropout, input, p, training


def _softmax(input: Any, dim: Any, _stacklevel: int = 3, dtype: Any = None) -> tuple[Any, ...]:
    _require(type(dim) is int and type(_stacklevel) is int)
    return torch.softmax, input, dim, dtype


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> tuple[Any, ...]:
    return F.layer_norm, input, normalized_shape, weight, bias, eps


def _rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> tuple[Any, ...]:
    return F.rms_norm, input, normalized_shape, weight, eps


def _conv2d(input: Any, weight: Any, *rest: Any) -> tuple[Any, ...]:
    _require(len(rest) == 5)
    return F.conv2d, input, weight, *rest


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> tuple[Any, ...]:
    _require(set(keywords) <= {"scale", "enable_gqa"})
    options = dropout_p, is_causal, keywords.get("scale"), keywords.get("enable_gqa", False)
    return scaled_dot_product_attention, query, key, value, attn_mask, *options


def scaled_dot_product_attention(*arguments: Any) -> Tensor:
    query, key, value, mask, dropout, is_causal, scale, grouped = arguments
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
    )


def _binary(target: Any) -> Form:
    return lambda input, other: (target, input, other)


def _unary(target: Any) -> Form:
    return lambda input: (target, input)


# By the name of a function of `torch` or `torch.nn.functional`, of a method, or of an operator.
FORMS: dict[str, Form] = {
    **{x: _binary(getattr(operator, x)) for x in ("add", "sub", "mul", "truediv", "matmul")},
    "div": _binary(operator.truediv),
    "getitem": _binary(operator.getitem),
    "neg": _unary(operator.neg),
    "pow": _pow,
    "square": lambda input: _pow(input, 2),
    **{x: _unary(x) for x in ("rsqrt", "sqrt", "tanh", "sigmoid", "erf", "contiguous", "clone")},
    "mean": _mean,
    "to": _to,
    "type": _to,
    "float": partial(_to, dtype=torch.float32),
    "half": partial(_to, dtype=torch.float16),
    "bfloat16": partial(_to, dtype=torch.bfloat16),
    **{x: partial(_with_sizes, x) for x in ("view", "reshape", "expand", "permute")},
    "transpose": lambda input, dim0, dim1: ("transpose", input, dim0, dim1),
    "unsqueeze": lambda input, dim: ("unsqueeze", input, dim),
    "flatten": _flatten,
    "chunk": lambda input, chunks, dim=0: ("chunk", input, chunks, dim),
    "split": lambda input, split_size, dim=0: ("split", input, split_size, dim),
    "unbind": lambda input, dim=0: ("unbind", input, dim),
    "cat": partial(_joined, torch.cat),
    "stack": partial(_joined, torch.stack),
    "linear": lambda input, weight, bias=None: (F.linear, input, weight, bias),
    "addmm": lambda input, mat1, mat2: (torch.addmm, input, mat1, mat2),
    "conv2d": _conv2d,
    "gelu": _gelu,
    **{x: partial(_activation, x) for x in ("silu", "relu")},
    "dropout": _dropout,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}

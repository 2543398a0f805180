"""RMS norms and layer norms, however a model spells them, and the residual addition before one."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...ops.norm import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, RMS_NORM
from ..recording import facts
from ..recording.facts import FLOATS, dtype_of, name_of, rank_of
from ._nodes import (
    Part,
    Rewriting,
    is_last_dim,
    is_parameter,
    is_sole,
    is_undisturbed,
    operands,
    uncast,
)


@dataclass(frozen=True, eq=False)
class Norm(Part):
    """`normalise(input) * (offset + weight) + bias`"""

    centres: bool
    eps: float | None
    offset: float = 0.0
    # Of a formula, which works on the last dimension, it is None.
    shape: tuple[int, ...] | None = None
    # The result's dtype by the input's, unless it is what PyTorch's op would give.
    dtypes: Mapping[torch.dtype, torch.dtype] | None = None
    keeps_layout: bool = False

    def gives(self) -> str:
        return "layer_norm" if self.centres else "rms_norm"

    def keeps_dtype(self, input: Tensor) -> bool:
        return self.dtypes is None or self.dtypes.get(input.dtype) is input.dtype

    def fits(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
        """A formula would broadcast a parameter of another size."""
        return self.shape is not None or (
            (weight is None or weight.shape[0] == input.shape[-1])
            and (bias is None or bias.shape[0] == input.shape[-1])
        )

    def __call__(self, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        dtype = self.dtypes and self.dtypes.get(input.dtype)
        if dtype and dtype is not input.dtype:
            input = input.to(torch.promote_types(input.dtype, dtype))
        shape = self.shape or input.shape[-1:]
        if not self.fits(input, weight, bias):
            output = replace(self, offset=0.0)(input, None, None)
            output = output if weight is None else output * (weight + self.offset)
            output = output if bias is None else output + bias
        elif self.centres:
            output = LAYER_NORM.call(input, shape, weight, bias, self.eps, None)
        else:
            output = RMS_NORM.call(input, shape, weight, self.eps, self.offset, None)
        if self.keeps_layout and not input.is_contiguous() and input.shape == output.shape:
            output = torch.empty_like(input, dtype=output.dtype).copy_(output)
        return output.to(dtype) if dtype and dtype is not output.dtype else output


@dataclass(frozen=True, eq=False)
class AddNorm(Part):
    """The norm of a sum, and that sum."""

    norm: Norm
    may_relayout: bool

    def gives(self) -> str:
        return f"add_{self.norm.gives()}"

    def __call__(
        self, first: Tensor, second: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        norm = self.norm
        if not (
            can_add(first, second)
            and first.shape == second.shape
            and (self.may_relayout or first.is_contiguous())
            and norm.keeps_dtype(first)
            and norm.fits(first, weight, bias)
        ):
            total = first + second
            return norm(total, weight, bias), total
        shape = norm.shape or first.shape[-1:]
        if norm.centres:
            normed, total = ADD_LAYER_NORM.call(first, second, shape, weight, bias, norm.eps, None)
        else:
            options = norm.eps, norm.offset, None
            normed, total = ADD_RMS_NORM.call(first, second, shape, weight, *options)
        is_widened = norm.dtypes is not None and normed.dtype is not total.dtype  # by autocast
        return normed.to(total.dtype) if is_widened else normed, total


def can_add(first: Any, second: Any) -> bool:
    """In one kernel. A model that is split over devices or dtypes does not always allow it."""
    return (
        type(first) is Tensor
        and type(second) is Tensor
        and first.dtype is second.dtype
        and first.device == second.device
    )


def _mean_of(value: Any) -> Any:
    match value := uncast(value):
        case Node(target="mean", args=(Node() as input, dim, True)) if is_last_dim(dim, input):
            return uncast(input)
    return None


def _root_of_square(value: Any) -> Any:
    match value:
        case Node(target=operator.pow, args=(base, 2)):
            return uncast(base)
        case Node(target=operator.mul, args=(first, second)) if uncast(first) is uncast(second):
            return uncast(first)
    return None


def _uncentred(value: Any) -> Any:
    """x, if the value is x less its mean."""
    match value:
        case Node(target=operator.sub, args=(input, mean)) if _mean_of(mean) is uncast(input):
            return uncast(input)
    return None


def _normalised(value: Any) -> tuple[Node, bool, float] | None:
    """The input, whether it is centred, and eps."""
    quotients = [(*pair, "rsqrt") for pair in operands(value, operator.mul)]
    quotients += [(*pair, "sqrt") for pair in operands(value, operator.truediv)][:1]
    for values, deviation, root in quotients:
        values, deviation = uncast(values), uncast(deviation)
        if not isinstance(deviation, Node) or name_of(deviation) != root:
            continue
        for variance, eps in operands(uncast(deviation.args[0]), operator.add):
            squared = _root_of_square(_mean_of(variance))
            if not (isinstance(squared, Node) and isinstance(eps, float)):
                continue
            if (input := _uncentred(values)) is not None and input is _uncentred(squared):
                return input, True, eps
            if squared is values:
                return values, False, eps
    return None


def _vector(value: Any) -> Node | None:
    value = uncast(value)
    return value if is_parameter(value) and rank_of(value) == 1 else None


def _without_bias(value: Any) -> tuple[Any, Node | None]:
    sums = ((uncast(rest), _vector(bias)) for rest, bias in operands(value, operator.add))
    return next(((rest, bias) for rest, bias in sums if bias), (value, None))


def _without_scale(value: Any) -> tuple[Any, Node | None, float]:
    for rest, scale in operands(value, operator.mul):
        for weight, offset in ((scale, 0), *operands(uncast(scale), operator.add)):
            if _vector(weight) and isinstance(offset, int | float):
                return uncast(rest), _vector(weight), float(offset)
    return value, None, 0.0


def _dtypes(root: Node, input: Node, autocasts: bool) -> dict[torch.dtype, Any] | None:
    """The result's, for each dtype that the input may have."""

    def result(node: Any, assumed: torch.dtype) -> torch.dtype | None:
        if node is input:
            return assumed
        if dtype_of(node) or not (isinstance(node, Node) and name_of(node)):
            return dtype_of(node)
        return facts.dtype_after(node, autocasts, lambda x: result(x, assumed))

    known = dtype_of(input)
    dtypes = {dtype: result(root, dtype) for dtype in (FLOATS if known is None else [known])}
    return dtypes if set(dtypes) | set(dtypes.values()) <= set(FLOATS) else None


def _match_formula(rewriting: Rewriting, root: Node) -> tuple[Norm, Any, Any, Any] | None:
    scaled, bias = _without_bias(uncast(root))
    normed, weight, offset = _without_scale(scaled)
    if (found := _normalised(normed)) is None:
        return None
    input, centres, eps = found
    dtypes = _dtypes(root, input, rewriting.tape.autocasts)
    if dtypes is None or (offset if centres else bias is not None):
        return None
    norm = Norm(centres, eps, offset, None, dtypes, not rewriting.may_relayout)
    return norm, input, weight, bias


def _match_call(rewriting: Rewriting, root: Node) -> tuple[Norm, Any, Any, Any] | None:
    match call := uncast(root):
        case Node(target=F.layer_norm, args=(input, shape, weight, bias, eps)):
            pass
        case Node(target=F.rms_norm, args=(input, shape, weight, eps)):
            bias = None
        case _:
            return None
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if isinstance(eps, Node) or not sizes or not all(type(x) is int for x in sizes):
        is_last = len(sizes) == 1 and not isinstance(eps, Node) and _is_width(*sizes)
        if not is_last:
            return None
    fixed: Any = sizes if type(sizes[0]) is int else None
    centres = call.target is F.layer_norm
    if call is root:
        return Norm(centres, eps, shape=fixed), input, weight, bias  # type: ignore[arg-type]
    dtypes = _dtypes(root, uncast(input), rewriting.tape.autocasts)
    norm = Norm(centres, eps, shape=fixed, dtypes=dtypes)  # type: ignore[arg-type]
    return (norm, uncast(input), uncast(weight), uncast(bias)) if dtypes else None


def _is_width(size: Any) -> bool:
    """Whether it is some tensor's last size. If that is not the input's, PyTorch would refuse."""
    return isinstance(size, Node) and name_of(size) == "size" and size.args[1:] == (-1,)


def fuse_norms(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        found = _match_call(rewriting, node) or _match_formula(rewriting, node)
        if found is not None and is_undisturbed(node, found[1:]):
            rewriting.replace(node, *found)


def normalise_before_transposing(rewriting: Rewriting) -> None:
    """Gemma normalises heads after it has transposed them, when their rows are out of order."""
    for node in rewriting.nodes():
        match node:
            case Node(
                target=Norm(shape=None) as norm,
                args=(Node(target="transpose", args=(input, 1, 2)) as moved, weight, bias),
            ) if rank_of(input) == 4 and is_sole(moved, node):
                normed = rewriting.insert(node, norm, input, weight, bias)
                normed.meta.update(rank=4, dtype=dtype_of(node))
                rewriting.replace(node, "transpose", normed, 1, 2)


def norm_after(total: Node) -> Node | None:
    """The norm that can be computed together with this sum."""
    for user in total.users:
        is_ready = all(x is None or is_parameter(x) for x in user.args[1:])
        if isinstance(user.target, Norm) and user.args[0] is total and is_ready:
            return user if user.meta["epoch"] == total.meta["epoch"] else None
    return None


def fuse_sums(rewriting: Rewriting) -> None:
    for node in rewriting.nodes():
        is_sum = node.target is operator.add and not any(map(facts.is_number, node.args))
        if is_sum and (norm := norm_after(node)):
            part = AddNorm(norm.target, rewriting.may_relayout)  # type: ignore[arg-type]
            pair = rewriting.insert(node, part, *node.args, *norm.args[1:])
            normed, total = (rewriting.insert(node, operator.getitem, pair, i) for i in range(2))
            rewriting.forward(node, total)
            rewriting.forward(norm, normed)

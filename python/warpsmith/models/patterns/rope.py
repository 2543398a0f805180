"""The rotary embedding: `x * cos + quarter_turn(x) * sin`, on all of a head or on its start."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._checks import is_autocast
from ...ops.rope import ROPE, quarter_turn
from ..recording.facts import dtype_of, name_of
from ..recording.forms import cast
from ._nodes import Part, Rewriting, is_last_dim, is_undisturbed, operands, same, uncast


@dataclass(frozen=True)
class Rope(Part):
    """Of queries and keys. `width` is how much of a head is rotated, or None for all of it."""

    interleaved: bool
    # The model converts the results back. Otherwise the tables may promote them.
    keeps_dtype: bool
    # Whether the model gives the tables a dimension for the heads, which they lack here.
    unsqueezes: bool

    def gives(self) -> str:
        return "rope"

    def tables_for(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, width: int | None
    ) -> tuple[Tensor, Tensor] | None:
        """As `rope` takes them, if it computes what the formula does."""
        if not self.unsqueezes:
            if cos.dim() != 4 or cos.shape[1] != 1 or sin.shape != cos.shape:
                return None
            cos, sin = cos[:, 0], sin[:, 0]
        heads, keys, table = q.shape, k.shape, cos.shape
        fits = (
            len(heads) == 4 == len(keys) == len(table) + 1
            and (heads[0], heads[2], heads[3]) == (keys[0], keys[2], keys[3])
            and table == sin.shape
            and table[0] in (1, heads[0])
            and table[1] == heads[2]
            and table[2] == (heads[3] if width is None else width) <= heads[3]
            and table[2] % 2 == 0
            and cos.is_floating_point()
            and (self.keeps_dtype or q.dtype is cos.dtype is k.dtype or is_autocast(q))
        )
        return (cos, sin) if fits else None

    def __call__(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, width: int | None
    ) -> tuple[Tensor, Tensor]:
        if tables := self.tables_for(q, k, cos, sin, width):
            return ROPE.call(q, k, *tables, self.interleaved, None)
        if self.unsqueezes:
            cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

        def rotated(heads: Tensor) -> Tensor:
            first = heads[..., :width]
            turned = first * cos + quarter_turn(first, self.interleaved) * sin
            turned = turned.to(heads.dtype) if self.keeps_dtype else turned
            return turned if width is None else torch.cat([turned, heads[..., width:]], -1)

        return rotated(q), rotated(k)


class _Rotation(NamedTuple):
    input: Node
    cos: Node
    sin: Node
    interleaved: bool
    width: Any = None


def _slice_of(value: Any) -> tuple[Any, Any] | None:
    """x and the slice, if the value is `x[..., slice]`."""
    match value:
        case Node(target=operator.getitem, args=(input, (EllipsisType(), slice() as part))):
            return input, (part.start or None, part.stop, part.step)
    return None


def _is_half(value: Any, input: Node) -> bool:
    match value:
        case Node(target=operator.floordiv, args=(Node(target="size", args=(owner, -1)), 2)):
            return uncast(owner) is input or same(uncast(owner), input)
    return False


def _turn_of(value: Any, input: Node) -> bool | None:
    """Whether the quarter turn of `input` that it is pairs neighbours; None if it is no such."""
    match value:
        case Node(target="flatten", args=(Node(target=torch.stack) as joined, -2, -1)):
            interleaved = True
        case Node(target=torch.cat) as joined:
            interleaved = False
        case _:
            return None
    match joined.args:
        case ([Node(target=operator.neg, args=(second,)), first], -1):
            parts = _slice_of(first), _slice_of(second)
        case _:
            return None
    if not all(part and same(uncast(part[0]), input) for part in parts):
        return None
    (_, low), (_, high) = parts  # type: ignore[misc]
    if interleaved:
        return True if (low, high) == ((None, None, 2), (1, None, 2)) else None
    is_open = low[0] is None is low[2] and high[1] is None is high[2]
    return False if is_open and _is_half(low[1], input) and _is_half(high[0], input) else None


def _whole(value: Any) -> _Rotation | None:
    for straight, turned in operands(uncast(value), operator.add):
        for input, cos in operands(straight, operator.mul):
            for turn, sin in operands(turned, operator.mul):
                are_tensors = all(isinstance(x, Node) for x in (input, cos, sin))
                if are_tensors and (kind := _turn_of(turn, uncast(input))) is not None:
                    return _Rotation(uncast(input), cos, sin, kind)
    return None


def _partial(value: Any) -> _Rotation | None:
    match value := uncast(value):
        case Node(target=torch.cat, args=([rotated, rest], dim)) if is_last_dim(dim, value):
            found, tail = _whole(rotated), _slice_of(uncast(rest))
            head = found and _slice_of(found.input)
            if found and head and tail and uncast(head[0]) is uncast(tail[0]):
                width = head[1][1]
                parts = (None, width, None), (width, None, None)
                if width is not None and same((head[1], tail[1]), parts):
                    return found._replace(input=uncast(head[0]), width=width)
    return None


def _rounding(root: Node, found: _Rotation) -> bool | None:
    """`Rope.keeps_dtype`, or None if the model converts in some other way."""
    if root.target is cast:
        wanted = root.args[1]
        if isinstance(wanted, Node):
            return uncast(wanted.args[0]) is found.input or None
        return wanted is dtype_of(found.input) or None
    if dtype_of(root) is not None and dtype_of(root) is dtype_of(found.input):
        return True
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.target is cast:
            return None
        is_inside = name_of(node) != "size" and node not in found[:3]
        waiting += [x for x in node.all_input_nodes if is_inside and x not in found[:3]]
    return False


def _tables(found: _Rotation) -> tuple[Any, Any, bool]:
    match found.cos, found.sin:
        case Node(target="unsqueeze", args=(cos, 1)), Node(target="unsqueeze", args=(sin, 1)):
            return cos, sin, True
    return found.cos, found.sin, False


def fuse_rotations(rewriting: Rewriting) -> None:
    """The queries and the keys share one kernel."""
    later: tuple[Node, _Rotation, bool] | None = None
    for node in rewriting.nodes():
        if later and _feeds(node, later):
            continue
        found = _partial(node) or _whole(node)
        keeps_dtype = found and _rounding(node, found)
        if not found or keeps_dtype is None:
            continue
        inputs = [found.input, found.cos, found.sin, found.width]
        if not is_undisturbed(node, inputs):
            continue
        if later and same(later[1][1:], found[1:]) and later[2] == keeps_dtype:
            _fuse_pair(rewriting, (node, later[0]), (found, later[1]), keeps_dtype)
            later = None
        else:
            later = node, found, keeps_dtype


def _feeds(node: Node, later: tuple[Node, _Rotation, bool]) -> bool:
    """Whether the node is a step within that rotation, which might look like a whole one."""
    root, found, _ = later
    inner = uncast(root)
    steps = [inner, *([uncast(inner.args[0][0]), inner.args[0][0]] if found.width else [])]
    return node in steps or uncast(node) in steps


def _fuse_pair(
    rewriting: Rewriting, roots: tuple[Node, Node], pair: tuple[_Rotation, _Rotation], keeps: bool
) -> None:
    first, second = roots
    q, k = pair
    # It goes where both inputs exist, and neither result has been used.
    order = {node: place for place, node in enumerate(rewriting.tape.graph.nodes)}
    place = first if order[k.input] < order[first] else second
    is_used_between = place is second and any(order[x] < order[second] for x in first.users)
    if is_used_between or first.meta["epoch"] != second.meta["epoch"]:
        return
    cos, sin, unsqueezes = _tables(q)
    part = Rope(q.interleaved, keeps, unsqueezes)
    both = rewriting.insert(place, part, q.input, k.input, cos, sin, q.width)
    results = [rewriting.insert(place, operator.getitem, both, i) for i in range(2)]
    for root, result in zip(roots, results, strict=True):
        rewriting.forward(root, result)

"""Reading and rewriting a recorded graph."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from ..recording import Tape
from ..recording.forms import cast

_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Part:
    """What a pattern puts into a graph. It is called with the tensors of the code it replaces.

    Sizes and layouts are not recorded, so a part checks them, and computes its formula step by step
    where its kernel would mean something else.
    """

    __name__: ClassVar[str] = "part"

    def gives(self) -> str:
        """For `explain`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rewriting:
    tape: Tape
    # Whether a result may be contiguous where PyTorch's would not be. The libraries' models take
    # either, but other code might `view` it.
    may_relayout: bool

    def nodes(self) -> Iterator[Node]:
        """The last first, so that a formula is met at its result. Replaced ones are left out."""
        for node in reversed(self.tape.graph.nodes):
            if node.users or not node.meta.get("pure"):
                yield node

    def insert(self, before: Node, target: Any, *args: Any) -> Node:
        graph = self.tape.graph
        op = "call_method" if isinstance(target, str) else "call_function"
        with graph.inserting_before(before):
            node = graph.create_node(op, target, args)
        node.meta.update(pure=True, epoch=before.meta["epoch"])
        return node

    def forward(self, old: Node, new: Node) -> Node:
        """`new` is computed earlier, and has the value of `old`."""
        for fact in ("rank", "dtype", "kind"):
            new.meta.setdefault(fact, old.meta.get(fact))
        old.replace_all_uses_with(new)
        old.meta["pure"] = True
        self._drop(old)
        return new

    def replace(self, old: Node, target: Any, *args: Any) -> Node:
        new = self.insert(old, target, *args)
        new.meta["pure"] = old.meta.get("pure", False)
        return self.forward(old, new)

    def replace_together(self, olds: Sequence[Node], target: Any, *args: Any) -> None:
        """By one call, in the first one's place, which gives a result for each."""
        results = self.insert(olds[0], target, *args)
        items = [self.insert(olds[0], operator.getitem, results, i) for i in range(len(olds))]
        for old, item in zip(olds, items, strict=True):
            self.forward(old, item)

    def forget_write(self, node: Node) -> None:
        """It works in place and is about to go, so it no longer parts the nodes around it."""
        epoch = node.meta["epoch"]
        for later in self.tape.graph.nodes:
            later.meta["epoch"] -= later.meta["epoch"] >= epoch

    def _drop(self, node: Node) -> None:
        if not node.users and node.meta.get("pure") and not node._erased:
            inputs = node.all_input_nodes
            self.tape.graph.erase_node(node)
            for input in inputs:
                self._drop(input)

    def prune(self) -> None:
        for node in reversed(self.tape.graph.nodes):
            self._drop(node)

    def shape_of(self, parameter: Any) -> tuple[int, ...] | None:
        """Of one of the module's own tensors. It then has to stay the same."""
        if not is_parameter(parameter):
            return None
        shape = tuple(parameter.meta["example"].shape)
        self.tape.guards.expect(f"{parameter.meta['source']}.shape", shape)
        return shape


def is_parameter(value: Any) -> bool:
    is_input = isinstance(value, Node) and value.op == "placeholder"
    return is_input and value.meta.get("is_own", False)


def is_sole(node: Any, root: Node) -> bool:
    """Whether its work can move into `root`: nothing else uses it, or writes between the two."""
    return (
        isinstance(node, Node)
        and len(node.users) == 1
        and node.meta["epoch"] == root.meta["epoch"]
        and node.op != "placeholder"
    )


def is_undisturbed(root: Node, inputs: Sequence[Any]) -> bool:
    """Whether nothing writes to a tensor while `root` is computed from those inputs."""
    waiting, seen = [root], {x for x in inputs if isinstance(x, Node)}
    while waiting:
        node = waiting.pop()
        if node not in seen and node.op != "placeholder":
            if node.meta["epoch"] != root.meta["epoch"]:
                return False
            seen.add(node)
            waiting += node.all_input_nodes
    return True


def uncast(value: Any) -> Any:
    """Without conversions among the floats that our kernels compute in float32."""
    while isinstance(value, Node) and value.target is cast:
        if not (isinstance(value.args[1], Node) or value.args[1] in _NARROW_FLOATS):
            break
        value = value.args[0]
    return value


def operands(value: Any, target: Any) -> Iterator[tuple[Any, Any]]:
    """Those of a sum or a product, in both orders."""
    if isinstance(value, Node) and value.target is target:
        first, second = value.args
        yield from ((first, second), (second, first))


def is_last_dim(dim: Any, tensor: Node) -> bool:
    return type(dim) is int and dim in (-1, (tensor.meta.get("rank") or 0) - 1)


def same(first: Any, second: Any) -> bool:
    """Whether two expressions compute one value."""
    if isinstance(first, Node) and isinstance(second, Node) and first is not second:
        is_alike = first.target == second.target and not (first.kwargs or second.kwargs)
        is_pure = first.meta.get("pure") and first.meta["epoch"] == second.meta["epoch"]
        return bool(is_alike and is_pure) and same(first.args, second.args)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, slice) and isinstance(second, slice):
        return same(*((x.start, x.stop, x.step) for x in (first, second)))
    return bool(first == second)

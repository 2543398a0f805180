"""The pattern that makes one kernel of a linear attention layer's convolution, rule and norm."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from ..models.patterns import Part, Rewriting
from ..models.patterns._nodes import is_undisturbed
from ..models.patterns.linear_attention import Convolution, DeltaRule, GatedNorm
from ..models.recording.facts import name_of


@dataclass(frozen=True, eq=False)
class Mixer(Part):
    """The step's tokens are the one row of a batch, and the cache has put none in front of them."""

    eps: float
    heads: int  # of the values

    def gives(self) -> str:
        return "causal_conv1d, gated_delta_rule and gated_rms_norm in one kernel"

    def __call__(self, states: Any, input: Tensor, gate: Tensor, *others: Tensor) -> Tensor:
        g, beta, *parameters = others
        heads = gate.reshape(input.shape[2], self.heads, -1)
        return states.mix(input[0].T, heads, g[0], beta[0], *parameters, self.eps).view(gate.shape)


def _before_reshape(value: Any) -> tuple[Any, Any]:
    """The tensor, and the last of its new sizes."""
    is_reshaped = isinstance(value, Node) and name_of(value) in ("view", "reshape")
    return (value.args[0], value.args[1][-1]) if is_reshaped else (None, None)


def _before_cut(value: Any) -> Any:
    """transformers drops what its cache has put in front, with `[:, :, -tokens:]`."""
    match value:
        case Node(
            target=operator.getitem, args=(whole, (*others, slice(start=Node() as start) as cut))
        ):
            is_last = name_of(start) == "neg" and cut.stop is cut.step is None
            return whole if is_last and others == [slice(None)] * 2 else value
    return value


def _convolution_of(rule: Node, row: Any) -> tuple[Node, int] | None:
    """And the number of value heads, if its channels are the queries, the keys and the values.

    `row` is the length of the norm's rows, which must be a head's. None says that it is.
    """
    parts, sizes = zip(*map(_before_reshape, rule.args[:3]), strict=True)
    match parts:
        case (
            Node(target=operator.getitem, args=(split, 0)),
            Node(target=operator.getitem, args=(of_keys, 1)),
            Node(target=operator.getitem, args=(of_values, 2)),
        ) if split is of_keys is of_values and type(sizes[2]) is int and row in (None, sizes[2]):
            match split:
                case Node(
                    target="split",
                    args=(Node(target="transpose", args=(mixed, 1, 2)), [_, _, int(width)], -1),
                ) if isinstance(_before_cut(mixed).target, Convolution):
                    return _before_cut(mixed), width // sizes[2]
    return None


def _serves_only(convolution: Node, rule: Node, norm: Node) -> bool:
    """Whether all that follows from the convolution goes into the norm's input, and can then go."""
    waiting, seen = [convolution], {convolution}
    while waiting:
        new = waiting.pop().users.keys() - seen - {norm}
        seen |= new
        waiting += new
    is_idle = all(x.meta.get("pure") for x in seen - {convolution, rule})
    return is_idle and seen.isdisjoint((*norm.args[1:], *rule.args[3:5]))


def fuse_mixers(rewriting: Rewriting) -> None:
    """It follows `fuse_gates`."""
    for node in rewriting.nodes():
        part = node.target
        if not (isinstance(part, GatedNorm) and part.activation == "silu"):
            continue
        output, row = _before_reshape(node.args[0])
        if isinstance(row, Node) and (row.target, row.args) == ("size", (output, -1)):
            row = None
        match output:
            case Node(target=operator.getitem, args=(Node(target=DeltaRule()) as rule, 0)):
                found = _convolution_of(rule, row)
            case _:
                continue
        if found is None or not _serves_only(convolution := found[0], rule, node):
            continue
        input, filter, bias, activation, *_, states = convolution.args
        arguments: Any = rule.args
        g, beta, _, normalises, _, _, own_states, gates, _ = arguments[3:]
        is_usual = bias is None and activation == "silu" and normalises is True and bool(gates)
        _, gate, weight = node.args
        inputs = states, input, gate, g, beta, filter, *(gates or ()), weight
        if is_usual and states is own_states is not None and is_undisturbed(node, inputs):
            convolution.meta["pure"] = rule.meta["pure"] = True
            mixer = Mixer(part.norm.eps or 0.0, found[1])
            rewriting.replace(node, mixer, *inputs).meta["pure"] = False

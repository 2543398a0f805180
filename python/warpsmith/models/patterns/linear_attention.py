"""The parts of a linear attention layer: its convolution, its delta rule, and its gated norm."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...ops.gated_norm import GATED_NORM
from .. import _linear_attention
from ..recording import HANDLERS, Recorder, Symbol
from ..recording.facts import dtype_of, name_of
from ..recording.forms import activate, cast
from ._nodes import Part, Rewriting, is_parameter, is_sole, is_undisturbed, operands, uncast
from .norm import Norm

_GATES, _END = 10, 11  # among the arguments of `advance`


class Convolution(Part):
    __call__ = staticmethod(_linear_attention.convolve)

    def gives(self) -> str:
        return "causal_conv1d"


class DeltaRule(Part):
    __call__ = staticmethod(_linear_attention.advance)

    def gives(self) -> str:
        return "gated_delta_rule"


@dataclass(frozen=True, eq=False)
class GatedNorm(Part):
    """Its result has the input's dtype."""

    norm: Norm
    activation: str

    def gives(self) -> str:
        return "gated_rms_norm"

    def __call__(self, input: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        if gate.shape == input.shape and weight.shape == input.shape[-1:]:
            return GATED_NORM.call(input, gate, weight, self.norm.eps, self.activation, None)
        gate = getattr(F, self.activation)(gate.float())
        return (self.norm(input, weight, None) * gate).to(input.dtype)


def _record_convolution(recorder: Recorder, *args: Any) -> Symbol:
    given = recorder.tape.argument(args)
    node = recorder.tape.add(Convolution(), given, rank=3, dtype=dtype_of(given[0]), kind=Tensor)
    return Symbol(recorder.tape, node)


def _record_rule(recorder: Recorder, *args: Any) -> tuple[Symbol, Symbol]:
    tape, given = recorder.tape, recorder.tape.argument(args)
    pair = tape.add(DeltaRule(), given, kind=tuple)
    output = tape.add(
        operator.getitem, (pair, 0), rank=4, dtype=dtype_of(given[0]), kind=Tensor, pure=True
    )
    return Symbol(tape, output), Symbol(tape, tape.add(operator.getitem, (pair, 1), pure=True))


HANDLERS[_linear_attention.convolve] = _record_convolution
HANDLERS[_linear_attention.advance] = _record_rule


def _rules(rewriting: Rewriting) -> list[Node]:
    return [node for node in rewriting.nodes() if isinstance(node.target, DeltaRule)]


def _change(rewriting: Rewriting, rule: Node, changes: dict[int, Any]) -> None:
    if is_undisturbed(rule, [changes.get(i, x) for i, x in enumerate(rule.args)][:5]):
        rule.args = tuple(changes.get(i, x) for i, x in enumerate(rule.args))
        rewriting.prune()


def _before_cut(value: Any) -> tuple[Any, Any]:
    """The tokens and their number, if the value is the first of them."""
    match value:
        case Node(
            target=operator.getitem,
            args=(Node(target=torch.tensor_split, args=(whole, [end]), kwargs={"dim": 1}), 0),
        ):
            return whole, end
    return None, None


def _before_repeat(value: Any) -> tuple[Any, Any]:
    match value:
        case Node(target="repeat_interleave", args=(heads, int(times)), kwargs={"dim": 2}):
            return heads, times
    return None, None


def spare_copies(rewriting: Rewriting) -> None:
    """transformers repeats key heads, mostly cuts off no tokens, and joins an output to nothing."""
    for rule in _rules(rewriting):
        wholes, ends = zip(*map(_before_cut, rule.args[:5]), strict=True)
        if None not in wholes and len(set(ends)) == 1:
            _change(rewriting, rule, {**dict(enumerate(wholes)), _END: ends[0]})
        heads, times = zip(*map(_before_repeat, rule.args[:2]), strict=True)
        if None not in heads and times[0] == times[1]:
            _change(rewriting, rule, dict(enumerate(heads)))
        for output in list(rule.users):
            for user in list(output.users):
                if user.target is torch.cat and user.args[0] == [output] and is_sole(output, user):
                    rewriting.forward(user, output)


def _gate_parameters(g: Any) -> tuple[Any, Node, Node] | None:
    """From `-exp(a_log) * softplus(a + dt_bias)`."""
    for pair in operands(g, operator.mul):
        match pair:
            case (
                Node(target=operator.neg, args=(Node(target="exp", args=(a_log,)),)),
                Node(target=F.softplus, args=(total,), kwargs=options),
            ) if not options:
                for a, bias in operands(total, operator.add):
                    parameters = uncast(a_log), uncast(bias)
                    if all(is_parameter(x) and x.meta.get("rank") == 1 for x in parameters):
                        return uncast(a), *parameters
    return None


def fuse_gates(rewriting: Rewriting) -> None:
    """For a decoding step, whose kernel can activate the gates itself."""
    for rule in _rules(rewriting):
        g, beta = rule.args[3:5]
        found = _gate_parameters(g)
        if found is not None and isinstance(beta, Node) and name_of(beta) == "sigmoid":
            _change(rewriting, rule, {3: found[0], 4: beta.args[0], _GATES: found[1:]})


def _gate_of(value: Any) -> tuple[Any, str] | None:
    match value:
        case Node(args=(gate, "silu")) if value.target is activate:
            return uncast(gate), "silu"
        case Node(target="sigmoid", args=(gate,)):
            return uncast(gate), "sigmoid"
    return None


def _has_dtype_of(root: Node, input: Any) -> bool:
    if dtype_of(root) is not None:
        return dtype_of(root) is dtype_of(input)
    wanted = root.args[1] if root.target is cast else None
    return isinstance(wanted, Node) and wanted.args == (input, "dtype")


def fuse_gated_norms(rewriting: Rewriting) -> None:
    for root in rewriting.nodes():
        for normed, activated in operands(uncast(root), operator.mul):
            match normed := uncast(normed):
                case Node(
                    target=Norm(centres=False, offset=0.0, shape=None, keeps_layout=False) as norm,
                    args=(input, Node() as weight, None),
                ) if is_sole(normed, root) and _has_dtype_of(root, input):
                    found = _gate_of(uncast(activated))
                    if found and is_undisturbed(root, (input, found[0], weight)):
                        rewriting.replace(root, GatedNorm(norm, found[1]), input, found[0], weight)
                        break

"""The gated delta rule: the linear attention of Qwen3.5 and Qwen3-Next."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks, _sequences
from ._attention_call import check_options
from ._checks import BadArgument
from ._delta_formulas import Tokens, by_chunks, by_packed_chunks, token_by_token
from ._op import Op
from ._outputs import NOTHING, Output

NORM_EPSILON = 1e-6
_VARIANTS = {
    "recurrent": "one token after another, in float32",
    "chunked": "64 tokens at a time, on the tensor cores of Ampere and later",
    "wgmma": "the same on Hopper's asynchronous products",
}


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs a state `S` over each sequence, and returns the output and the final states.

    For each token: `S *= exp(g); S += outer(k, beta * (v - k @ S)); output = scale * q @ S`.

    `q` and `k` are `[B, T, Hk, Dk]`, and `v` is `[B, T, Hv, Dv]`, where Hk divides Hv. `g` and
    `beta` are `[B, T, Hv]`. States are float32 `[sequences, Hv, Dk, Dv]`, and `scale` is
    `Dk ** -0.5` by default. With `use_qk_l2norm`, each query and key is first divided by
    `sqrt(sum(x * x) + 1e-6)`. With `cu_seqlens`, B is 1, and the sequences lie end to end.
    """
    return RULE.call(q, k, v, g, beta, scale, initial_state, use_qk_l2norm, cu_seqlens, variant)


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    use_qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`gated_delta_rule` for one token of each sequence, which updates `states[slots]` in place.

    The tensors have no dimension T. A slot of -1 gives zeros, and changes nothing. With
    `cu_seqlens`, the first dimension has any number of tokens for each sequence, end to end.

    With `a_log` and `dt_bias`, both `[Hv]`, the gates are `-exp(a_log) * softplus(g + dt_bias)` and
    `sigmoid(beta)`, as Qwen's models compute them.
    """
    options = scale, use_qk_l2norm, cu_seqlens, a_log, dt_bias
    return STEP.call(q, k, v, g, beta, states, slots, *options, variant)


def _check_tokens(tensors: tuple[Tensor, ...], leading: tuple[str, ...]) -> tuple[int, int, int]:
    """Returns the shape of one sequence's state."""
    q, k, v, g, beta = tensors
    _checks.tensor("q", q)
    for name, tensor in zip(("q", "k", "v", "g", "beta"), tensors, strict=True):
        _checks.beside(q, name, tensor, promotes=True, first="q")
        _checks.floating(name, tensor.dtype)
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            wanted = f"the same dtype as `q`, {q.dtype}"
            raise BadArgument(RuntimeError, name, f"has dtype {tensor.dtype}", wanted)
    if q.dim() != len(leading) + 2 or q.shape[-2] == 0:
        raise _checks.bad_shape("q", q, f"[{', '.join(leading)}, heads, head size]")
    if k.shape != q.shape:
        raise _checks.bad_shape("k", k, f"that of `q`, {tuple(q.shape)}")
    if v.dim() != q.dim() or v.shape[:-2] != q.shape[:-2] or v.shape[-2] % q.shape[-2]:
        wanted = f"{tuple(q.shape[:-2])}, then a multiple of {q.shape[-2]} heads, and a head size"
        raise _checks.bad_shape("v", v, wanted)
    for name, gate in (("g", g), ("beta", beta)):
        if gate.shape != v.shape[:-1]:
            raise _checks.bad_shape(name, gate, f"one for each value head, {tuple(v.shape[:-1])}")
    return v.shape[-2], k.shape[-1], v.shape[-1]


def _check_options(scale: Any, normalises: Any) -> None:
    check_options(scale, None)
    _checks.instance("use_qk_l2norm", normalises, bool, "True or False")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _describe(*arguments: Any) -> list[Output]:
    q, _, v, _, _, scale, initial, normalises, bounds = arguments
    shape = _check_tokens(arguments[:5], ("batch", "tokens"))
    _check_options(scale, normalises)
    count = _sequences.count_sequences("q", q, bounds)
    if initial is not None:
        _sequences.check_shaped("q", q, "initial_state", initial, (count, *shape))
    return [Output(v.shape, v.dtype), Output((count, *shape), _wide(v.dtype))]


def widened(*arguments: Any) -> tuple[Tokens, Tensor]:
    """The op's arguments as the formulas take them."""
    q, k, v, g, beta, scale, state, normalises, bounds = arguments
    wide, group = _wide(v.dtype), v.shape[2] // k.shape[2]
    q, k = q.to(wide), k.to(wide)
    if normalises:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    q = q * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    q, k = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (q, k))
    parts = q, k, v, g[..., None], beta[..., None]
    if state is None:
        count = v.shape[0] if bounds is None else bounds.shape[0] - 1
        state = q.new_zeros(count, v.shape[2], k.shape[3], v.shape[3])
    return Tokens(*(x.to(wide).transpose(1, 2) for x in parts)), state.to(wide, copy=True)


def _reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    v, bounds = arguments[2], arguments[-1]
    with _checks.without_autocast(v):
        tokens, state = widened(*arguments)
        if bounds is None:
            formula: Callable[..., Any] = token_by_token if v.shape[1] == 1 else by_chunks
            output, state = formula(tokens, state)
        else:
            output, state = by_packed_chunks(Tokens(*(x[0] for x in tokens)), state, bounds)
            output = output[None]
    return output.transpose(1, 2).to(v.dtype), state


def _describe_keeping(*arguments: Any) -> list[Output]:
    return [*_describe(*arguments), Output((0,), torch.uint8)]


def _keeping(*arguments: Any) -> tuple[Tensor, ...]:
    """Only the kernels have records of the chunks, without which the backward pass makes them."""
    return *_reference(*arguments), arguments[0].new_empty(0, dtype=torch.uint8)


def _describe_backward(grad: Tensor, of_state: Any, records: Any, *arguments: Any) -> list[Output]:
    of_initial = NOTHING if arguments[6] is None else _describe(*arguments)[1]
    return [*_sequences.describe_gradients(arguments[:5]), of_initial]


def _backward(grad: Tensor, of_state: Any, records: Any, *arguments: Any) -> tuple[Tensor, ...]:
    *tokens, scale, initial, normalises, bounds = arguments
    initial = None if initial is None else initial.to(_wide(grad.dtype))
    return _sequences.gradients(
        lambda *x: _reference(*x[:5], scale, x[5], normalises, bounds),
        [*tokens, initial],
        [grad, of_state],
    )


def _describe_step(*arguments: Any) -> Output:
    q, _, v, _, _, states, slots, scale, normalises, bounds, a_log, dt_bias = arguments
    shape = _check_tokens(arguments[:5], ("tokens",))
    _check_options(scale, normalises)
    _checks.tensor("states", states)
    _sequences.check_shaped("q", q, "states", states, (*states.shape[:1], *shape))
    if states.dtype != _wide(v.dtype):
        raise BadArgument(RuntimeError, "states", f"has dtype {states.dtype}", str(_wide(v.dtype)))
    count = _sequences.count_sequences("q", _sequences.as_samples(q, bounds), bounds)
    _sequences.check_slots("q", q, slots, count, states)
    if a_log is not None or dt_bias is not None:
        for name, parameter in (("a_log", a_log), ("dt_bias", dt_bias)):
            _sequences.check_shaped("q", q, name, parameter, shape[:1])
    return Output(v.shape, v.dtype)


def activated(g: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    wide = _wide(g.dtype)
    return -a_log.to(wide).exp() * F.softplus(g.to(wide) + dt_bias.to(wide)), beta.to(
        wide
    ).sigmoid()


def step_with(rule: Callable[..., Any], *arguments: Any) -> Tensor:
    q, k, v, g, beta, states, slots, scale, normalises, bounds, a_log, dt_bias = arguments
    if a_log is not None:
        g, beta = activated(g, beta, a_log, dt_bias)
    tokens = [_sequences.as_samples(x, bounds) for x in (q, k, v, g, beta)]
    return _sequences.in_slots(
        lambda own: rule(*tokens, scale, own, normalises, bounds), states, slots, bounds
    )


def _step(*arguments: Any) -> Tensor:
    return step_with(_reference, *arguments)


_TOKENS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta"
_OPTIONS = (
    "float? scale=None, Tensor? initial_state=None, bool use_qk_l2norm=False,"
    " Tensor? cu_seqlens=None, *, str? variant=None"
)
RULE = Op(
    f"gated_delta_rule({_TOKENS}, {_OPTIONS}) -> (Tensor, Tensor)", _describe, _reference, _VARIANTS
)
Op(
    f"_gated_delta_rule_keeping({_TOKENS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _describe_keeping,
    _keeping,
    _VARIANTS,
    shown_as=RULE.name,
)
Op(
    "_gated_delta_rule_backward(Tensor grad, Tensor? state_grad, Tensor? records,"
    f" {_TOKENS}, {_OPTIONS}) -> ({', '.join(['Tensor'] * 6)})",
    _describe_backward,
    _backward,
    _VARIANTS,
)
STEP = Op(
    f"gated_delta_step({_TOKENS}, Tensor(a!) states, Tensor slots, *, float? scale=None,"
    " bool use_qk_l2norm=False, Tensor? cu_seqlens=None, Tensor? a_log=None, Tensor? dt_bias=None,"
    " str? variant=None) -> Tensor",
    _describe_step,
    _step,
    _VARIANTS,
)

"""Our kernels in place of those that transformers names for linear attention.

Its layers call module-level functions, each declared to stand for a kernel of causal-conv1d or
flash-linear-attention. A recording follows our stand-ins instead. Where nothing can be recorded,
the layer's own code runs in a scope that has them. Other models never see the change.
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.causal_conv import CONV
from ..ops.gated_delta import RULE, activated
from ._patching import behind_hub, is_original

# The keyword by which the engine's states travel through a model's `forward` to these functions.
STATES = "warpsmith_states"
# transformers' keywords for a packed batch: where its samples begin, and each token's sample.
BOUNDS, SAMPLES = "cu_seq_lens_q", "seq_idx"
NO_WAY_BACK = "the state of linear attention cannot be taken back to an earlier token"


class States(Protocol):
    """Runs each call on the states that it keeps. Tokens come first, and there is no batch."""

    def convolve(self, input: Tensor, weight: Tensor, bias: Any, activation: Any) -> Tensor: ...
    def advance(self, tokens: list[Tensor], normalises: bool, gates: Any) -> Tensor: ...


def _packing(bounds: Tensor | None) -> Tensor | None:
    """One sequence needs no bounds, and a cache may have put earlier tokens in front of it."""
    return None if bounds is None or bounds.shape[0] == 2 else bounds


def _in_one_row(batch: Tensor, bounds: Tensor | None) -> Tensor:
    return batch if bounds is None else batch.flatten(0, 1)[None]


def _within_samples(tokens: Tensor, weight: Tensor, bias: Tensor | None, samples: Tensor) -> Tensor:
    """The convolution where only each token's sample is known. A compiler fuses it."""
    length, sums = tokens.shape[1], 0 if bias is None else bias.float()
    places = torch.arange(length, device=tokens.device)
    samples = samples[:, (places + samples.shape[1] - length).clamp(min=0)]
    for back, tap in enumerate(weight.float().flip(1).unbind(1)):
        is_own = (places >= back) & (samples == samples.roll(back, 1))
        sums = sums + tokens.roll(back, 1).where(is_own[..., None], 0) * tap
    return sums  # type: ignore[return-value]


def convolve(*arguments: Any) -> Tensor:
    """From `[B, C, T]` to the same."""
    input, weight, bias, activation, bounds, samples, states = arguments
    tokens, width = input.transpose(1, 2), weight.shape[1]
    own = "silu" if activation in ("silu", "swish") else None
    if states is not None:
        output = states.convolve(tokens[0], weight, bias, own)
    elif bounds is None and samples is not None:
        output, own = _within_samples(tokens, weight, bias, samples), None
    else:
        if (bounds := _packing(bounds)) is not None and tokens.shape[:2] == (1, width):
            bounds = bounds + (width - bounds[-1])  # a cache pads a shorter input
        output, _ = CONV.call(_in_one_row(tokens, bounds), weight, bias, own, None, bounds, None)
    if own is None and activation is not None:
        from transformers.activations import ACT2FN

        output = ACT2FN[activation](output)
    return output.to(input.dtype).view(tokens.shape).transpose(1, 2)


def advance(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """With `gates`, which are `a_log` and `dt_bias`, g and beta are yet to be activated. Only the
    tokens before `end` count.
    """
    *tokens, initial, normalises, bounds, samples, states, gates, end = arguments
    if end is not None and end != tokens[0].shape[1]:
        tokens = [x[:, :end] for x in tokens]
    q, k, v, g, beta = tokens
    k, v = k.to(q.dtype), v.to(q.dtype)
    if states is not None:
        return states.advance([x[0] for x in (q, k, v, g, beta)], normalises, gates)[None], None
    if gates:
        g, beta = activated(g, beta, *gates)
    if bounds is None and samples is not None and g.shape[1] > 1:
        begins = F.pad(samples[:, : g.shape[1]].diff() != 0, (1, 0))
        g = g.masked_fill(begins[..., None], -math.inf)
    bounds = _packing(bounds)
    tokens = [_in_one_row(x, bounds) for x in (q, k, v, g, beta)]
    output, last = RULE.call(*tokens, None, initial, bool(normalises), bounds, None)
    return output.view(v.shape), last


def _causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    if dilation != 1:
        raise NotImplementedError("a dilated convolution")
    others = kwargs.get(BOUNDS), kwargs.get(SAMPLES), kwargs.get(STATES)
    return convolve(hidden_states, weight, bias, activation, *others)


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    options = initial_state, use_qk_l2norm_in_kernel, cu_seqlens, kwargs.get(SAMPLES)
    output, state = advance(query, key, value, g, beta, *options, kwargs.get(STATES), (), None)
    return output, state if output_final_state else None


_BY_KERNEL: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d_fn,
    "chunk_gated_delta_rule": _gated_delta_rule,
    "fused_recurrent_gated_delta_rule": _gated_delta_rule,
}


def _closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


@functools.cache
def _declared_stand_in(function: FunctionType) -> Callable[..., Any] | None:
    if function.__globals__.get("__name__") != "transformers.integrations.hub_kernels":
        return None
    ours = _BY_KERNEL.get(_closure_of(function).get("func_name", ""))
    if ours is None or not is_original(function):
        return None
    # A later release may give it an option that ours would ignore.
    theirs, known = (inspect.signature(x).parameters.keys() for x in (function, ours))
    return ours if theirs <= known else None


@functools.cache
def _is_beside_a_rule(function: FunctionType) -> bool:
    neighbours = map(behind_hub, list(inspect.unwrap(function).__globals__.values()))
    functions = (x for x in neighbours if type(x) is FunctionType)
    return any(_declared_stand_in(x) is _gated_delta_rule for x in functions)


def is_in_hybrid_family(function: Any) -> bool:
    """Whether the module that defines the function has a gated delta rule."""
    return type(function) is FunctionType and _is_beside_a_rule(function)


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    ours = _declared_stand_in(function) if type(function) is FunctionType else None
    return ours if ours is not None and is_in_hybrid_family(function) else None


class _Rebound:
    """A `forward`, with its decorators and its helpers, in a scope that has the stand-ins."""

    def __init__(self, forward: FunctionType) -> None:
        self._globals = inspect.unwrap(forward).__globals__
        # With a `__name__`, Dynamo would look each name up in the module of that name.
        self._scope = {k: x for k, x in self._globals.items() if k != "__name__"}
        self._seen: dict[str, Any] = {}
        self._is_dilated = self.has_rule = False
        self.forward = self._copy_of(forward)
        self.has_rule &= not self._is_dilated

    def _copy_of(self, function: Any) -> FunctionType:
        code, cells, scope = function.__code__, function.__closure__, function.__globals__
        if (inner := getattr(function, "__wrapped__", None)) is not None:
            cells = cells and tuple(
                CellType(self._copy_of(inner)) if x.cell_contents is inner else x for x in cells
            )
        else:
            scope = self._scope
            self._is_dilated |= any(type(x) is tuple and "dilation" in x for x in code.co_consts)
            for name in code.co_names:
                if name in self._globals and name not in self._seen:
                    self._follow(name)
        copy = FunctionType(code, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _follow(self, name: str) -> None:
        value = behind_hub(self._seen.setdefault(name, self._globals[name]))
        if (ours := stand_in_for(value)) is not None:
            self._scope[name] = ours
            self.has_rule |= ours is _gated_delta_rule
        elif type(value) is FunctionType and value.__globals__ is self._globals:
            self._scope[name] = self._copy_of(value)

    def is_current(self) -> bool:
        return all(self._globals.get(name) is value for name, value in self._seen.items())


_rebound: dict[Any, _Rebound | None] = {}


def with_stand_ins(forward: Any) -> Any:
    """The `forward` itself, unless it is a layer's that calls a gated delta rule."""
    if forward not in _rebound or ((known := _rebound[forward]) and not known.is_current()):
        made = _Rebound(forward) if is_in_hybrid_family(forward) else None
        known = _rebound[forward] = made if made is not None and made.has_rule else None
    return forward if known is None else known.forward


def is_linear_attention(module: torch.nn.Module) -> bool:
    return with_stand_ins(type(module).forward) is not type(module).forward

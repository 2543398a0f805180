"""The short convolution that comes before linear attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks, _sequences
from ._checks import BadArgument
from ._op import Op
from ._outputs import Output
from ._sequences import Packing, rows_at

PACKS = {
    "scalar": "a thread takes one channel",
    "vectorized": "a thread takes several channels with each load",
}


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolves each channel of `[B, T, C]` with its row of `weight`, `[C, width]`, whose last tap
    meets the token itself. Returns the output and the final states, both in the input's dtype.

    A state is a sequence's last inputs, `[sequences, width - 1, C]`. `activation` is None or
    "silu". With `cu_seqlens`, B is 1, and the sequences lie end to end.
    """
    return CONV.call(input, weight, bias, activation, initial_state, cu_seqlens, variant)


def causal_conv1d_step(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    slots: Tensor,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`causal_conv1d` for one token of each sequence, `[B, C]`. It writes `states[slots]`.

    A slot of -1 gives zeros, and changes nothing. With `cu_seqlens`, the input has any number of
    tokens for each sequence, end to end.
    """
    return CONV_STEP.call(input, weight, bias, states, slots, activation, cu_seqlens, variant)


def _check_filter(input: Tensor, weight: Tensor, bias: Any, activation: Any, *leading: str) -> None:
    _checks.tensor("input", input)
    _checks.floating("input", input.dtype)
    if input.dim() != len(leading) + 1:
        raise _checks.bad_shape("input", input, f"[{', '.join(leading)}, channels]")
    _checks.beside(input, "weight", weight, promotes=True)
    _checks.floating("weight", weight.dtype)
    if weight.dim() != 2 or weight.shape[0] != input.shape[-1] or weight.shape[1] == 0:
        raise _checks.bad_shape("weight", weight, f"({input.shape[-1]}, width)")
    if bias is not None:
        _sequences.check_shaped("input", input, "bias", bias, input.shape[-1:])
    if activation not in (None, "silu"):
        raise BadArgument(ValueError, "activation", f"is {activation!r}", "None or 'silu'")


def _check_state(input: Tensor, name: str, state: Tensor, shape: tuple[int, ...]) -> None:
    _sequences.check_shaped("input", input, name, state, shape)
    if state.dtype != input.dtype:
        wanted = f"the same dtype as `input`, {input.dtype}"
        raise BadArgument(RuntimeError, name, f"has dtype {state.dtype}", wanted)


def _describe(
    input: Tensor, weight: Tensor, bias: Any, activation: Any, initial: Any, bounds: Any
) -> list[Output]:
    _check_filter(input, weight, bias, activation, "batch", "tokens")
    shape = _sequences.count_sequences("input", input, bounds), weight.shape[1] - 1, input.shape[2]
    if initial is not None:
        _check_state(input, "initial_state", initial, shape)
    return [Output(input.shape, input.dtype), Output(shape, input.dtype)]


def _packed_windows(row: Tensor, states: Tensor, packing: Packing) -> tuple[list[Tensor], Tensor]:
    """What each tap meets, and the final states."""
    kept = states.shape[1]
    known = torch.cat([row, states.flatten(0, 1)])

    def inputs(owners: Tensor, positions: Tensor) -> Tensor:
        in_state = row.shape[0] + (owners + 1) * kept
        places = positions + packing.starts[owners].where(positions >= 0, in_state)
        return rows_at(known, places, owners < packing.count)

    owners = torch.arange(packing.count, device=row.device)[:, None]
    last = inputs(owners, packing.lengths[owners] + torch.arange(-kept, 0, device=row.device))
    return [inputs(packing.owners, packing.positions + i) for i in range(-kept, 1)], last


def _reference(
    input: Tensor, weight: Tensor, bias: Any, activation: Any, initial: Any, bounds: Any
) -> tuple[Tensor, Tensor]:
    (batch, tokens, channels), width = input.shape, weight.shape[1]
    wide = torch.promote_types(input.dtype, torch.float32)
    if initial is None:
        count = batch if bounds is None else bounds.shape[0] - 1
        initial = input.new_zeros(count, width - 1, channels)
    packing = None if bounds is None else Packing(bounds, tokens)
    if packing is None:
        whole = torch.cat([initial.to(wide), input.to(wide)], 1)
        windows, last = [whole[:, i : i + tokens] for i in range(width)], whole[:, tokens:]
    else:
        windows, last = _packed_windows(input[0].to(wide), initial.to(wide), packing)
    taps = weight.to(wide).unbind(1)
    sums = windows[0] * taps[0] if bias is None else bias.to(wide).addcmul(windows[0], taps[0])
    for window, tap in zip(windows[1:], taps[1:], strict=True):
        sums = sums + window * tap
    output = (F.silu(sums) if activation else sums).to(input.dtype)
    output = output if packing is None else packing.blanked(output)[None]
    return output, last.to(input.dtype, copy=True)


def _describe_backward(grad: Tensor, of_state: Any, *arguments: Any) -> list[Output]:
    return _sequences.describe_gradients([*arguments[:3], arguments[4]])


def _backward(grad: Tensor, of_state: Any, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, activation, initial, bounds = arguments
    return _sequences.gradients(
        lambda input, weight, bias, state: _reference(
            input, weight, bias, activation, state, bounds
        ),
        [*tensors, initial],
        [grad, of_state],
    )


def _describe_step(*arguments: Any) -> Output:
    input, weight, bias, states, slots, activation, bounds = arguments
    _check_filter(input, weight, bias, activation, "tokens")
    _checks.tensor("states", states)
    _check_state(input, "states", states, (*states.shape[:1], weight.shape[1] - 1, input.shape[1]))
    count = _sequences.count_sequences("input", _sequences.as_samples(input, bounds), bounds)
    _sequences.check_slots("input", input, slots, count, states)
    return Output(input.shape, input.dtype)


def _step(*arguments: Any) -> Tensor:
    input, weight, bias, states, slots, activation, bounds = arguments
    batch = _sequences.as_samples(input, bounds)
    return _sequences.in_slots(
        lambda own: _reference(batch, weight, bias, activation, own, bounds), states, slots, bounds
    )


_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias=None, str? activation=None,"
    " Tensor? initial_state=None, Tensor? cu_seqlens=None, *, str? variant=None"
)
CONV = Op(f"causal_conv1d({_ARGUMENTS}) -> (Tensor, Tensor)", _describe, _reference, PACKS)
Op(
    f"_causal_conv1d_backward(Tensor grad, Tensor? state_grad, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _describe_backward,
    _backward,
    PACKS,
)
CONV_STEP = Op(
    "causal_conv1d_step(Tensor input, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor slots,"
    " *, str? activation=None, Tensor? cu_seqlens=None, str? variant=None) -> Tensor",
    _describe_step,
    _step,
    PACKS,
)

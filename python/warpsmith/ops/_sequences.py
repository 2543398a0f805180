"""What the ops of linear attention share: packed sequences, and states that lie in slots.

Nothing here reads a GPU's values, so the references neither wait nor spoil a trace.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._attention_call import check_indices
from ._checks import BadArgument
from ._outputs import NOTHING, Output


def count_sequences(first: str, tokens: Tensor, bounds: Tensor | None) -> int:
    """Checks `cu_seqlens` against `[B, T, ...]`."""
    if bounds is None:
        return tokens.shape[0]
    check_indices(first, tokens, "cu_seqlens", bounds)
    if bounds.dim() != 1 or bounds.shape[0] == 0:
        raise _checks.bad_shape("cu_seqlens", bounds, "[sequences + 1]")
    if tokens.shape[0] != 1:
        raise _checks.bad_shape(first, tokens, "a batch of 1, with `cu_seqlens`")
    if _checks.is_readable(bounds):
        is_bad = (bounds.diff(prepend=bounds.new_zeros(1)) < 0) | (bounds > tokens.shape[1])
        wanted = f"starts that never fall, from 0 to the {tokens.shape[1]} tokens"
        _checks.refuse_any("cu_seqlens", bounds, is_bad, wanted)
    return bounds.shape[0] - 1


def check_shaped(first: str, tokens: Tensor, name: str, state: Any, shape: Sequence[int]) -> None:
    _checks.beside(tokens, name, state, promotes=True, first=first)
    _checks.floating(name, state.dtype)
    if tuple(state.shape) != tuple(shape):
        raise _checks.bad_shape(name, state, str(tuple(shape)))


def check_slots(first: str, tokens: Tensor, slots: Tensor, sequences: int, states: Tensor) -> None:
    check_indices(first, tokens, "slots", slots)
    if tuple(slots.shape) != (sequences,):
        raise _checks.bad_shape("slots", slots, f"one for each of the {sequences} sequences")
    if _checks.is_readable(slots):
        wanted = f"slots from 0 to {len(states) - 1}, or -1"
        _checks.refuse_any("slots", slots, (slots < -1) | (slots >= len(states)), wanted)
        used = slots[slots >= 0].sort().values
        if len(twice := used[1:][used.diff() == 0]):
            raise BadArgument(
                IndexError, "slots", f"holds {int(twice[0])} twice", "each at most once"
            )


def as_samples(tokens: Tensor, bounds: Tensor | None) -> Tensor:
    """A step's tokens as a batch: one for each sample or, if they are packed, all in one."""
    return tokens.unsqueeze(0 if bounds is not None else 1)


def by_row(values: Tensor, like: Tensor) -> Tensor:
    """So that it broadcasts over the further dimensions of `like`."""
    return values.reshape(*values.shape, *[1] * (like.dim() - values.dim()))


class Packing:
    """The sequences of a row of tokens. The tokens outside them count as one more, an empty one."""

    def __init__(self, bounds: Tensor, tokens: int) -> None:
        bounds = bounds.long()
        self.count = bounds.shape[0] - 1
        self._is_sound = (bounds.diff(prepend=bounds.new_zeros(1)) >= 0).all() & (
            bounds[-1] <= tokens
        )
        bounds = bounds.where(self._is_sound, 0)
        self.starts, self.lengths = bounds, F.pad(bounds.diff(), (0, 1))
        places = torch.arange(tokens, device=bounds.device)
        self.is_inside = (places >= bounds[0]) & (places < bounds[-1])
        owners = torch.searchsorted(bounds, places, right=True) - 1
        self.owners = owners.where(self.is_inside, self.count)
        self.positions = (places - bounds[self.owners]).where(self.is_inside, 0)

    def blanked(self, tokens: Tensor) -> Tensor:
        """Zeros outside the sequences, and NaN if their bounds make no sense."""
        inside = tokens.where(by_row(self.is_inside, tokens), 0)
        return inside * torch.where(self._is_sound, 1, math.nan).to(tokens.dtype)


def rows_at(rows: Tensor, places: Tensor, exists: Tensor) -> Tensor:
    """`rows[places]`, with zeros where a place does not exist."""
    padded = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    return padded[places.where(exists, rows.shape[0])]


def in_slots(
    run: Callable[[Tensor], tuple[Tensor, Tensor]],
    states: Tensor,
    slots: Tensor,
    bounds: Tensor | None,
) -> Tensor:
    """`run` takes the sequences' states, and gives a batch's output and their new states."""
    count = states.shape[0]
    is_wanted = (slots >= 0) & (slots < count)
    places = slots.long().where(is_wanted, 0)
    own = states[places] if count else states.new_zeros(slots.shape[0], *states.shape[1:])
    output, last = run(own)
    if count and slots.shape[0]:
        # Leaving sequences out would wait for the GPU. So a skipped one repeats a wanted one's
        # write or, if there is none, writes back what is there.
        sources = torch.arange(slots.shape[0], device=slots.device)
        sources = sources.where(is_wanted, is_wanted.int().argmax())
        states.index_put_((places[sources],), last[sources].to(own).where(is_wanted.any(), own))
    output = output.flatten(0, 1)
    if bounds is not None:
        owners = Packing(bounds, output.shape[0]).owners
        slots, is_wanted = (
            F.pad(slots, (0, 1))[owners],
            F.pad(is_wanted, (0, 1), value=True)[owners],
        )
    blanks = torch.where(slots == -1, 0, math.nan).to(output.dtype)
    return output.where(by_row(is_wanted, output), by_row(blanks, output))


def describe_gradients(inputs: Sequence[Tensor | None]) -> list[Output]:
    return [NOTHING if x is None else Output(x.shape, x.dtype) for x in inputs]


def gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Of a function with a result for each of `grads`. They can be differentiated again."""
    given = {i: x for i, x in enumerate(inputs) if x is not None}

    def of_given(given: dict[int, Tensor]) -> Any:
        return function(*map(given.get, range(len(inputs))))

    results, backward, *_ = torch.func.vjp(of_given, given)
    pairs = zip(results, grads, strict=True)
    (found,) = backward(tuple(torch.zeros_like(x) if grad is None else grad for x, grad in pairs))
    return tuple(found.get(i, NOTHING.empty(results[0].device)) for i in range(len(inputs)))

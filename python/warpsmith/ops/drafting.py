"""Drafts from a text's own n-grams: on the host, and as the private op that ends a step."""

from array import array
from itertools import pairwise

import torch
from torch import Tensor

from ._op import Op
from .sampling import POSITION

_NGRAMS = (12, 6, 3, 2)
_TOKEN_BYTES = 4


def continuation(tokens: "array[int]", length: int) -> list[int]:
    """What followed the last few tokens when they last came, or nothing."""
    text = tokens.tobytes()
    for size in _NGRAMS:
        ending, end = text[-size * _TOKEN_BYTES :], len(text) - _TOKEN_BYTES
        while (place := text.rfind(ending, 0, end)) > 0 and place % _TOKEN_BYTES:
            end = place + len(ending) - 1
        if place >= 0:
            # If that runs into the end, the text repeats itself.
            following = tokens[place // _TOKEN_BYTES + size :][:length].tolist()
            return (following * length)[:length]
    return []


def _redraft(
    chosen: Tensor,
    starts: Tensor,
    history: Tensor,
    pages: Tensor,
    page_size: int,
    inputs: Tensor,
    draws: Tensor,
    lengths: Tensor,
    slots: Tensor,
    outbox: Tensor,
    turn: Tensor,
) -> None:
    for row, (first, end) in enumerate(pairwise(starts.tolist())):
        count = end - first
        if not (
            0 <= first < end <= len(chosen) and 0 <= inputs[1, first] < history.shape[1] - count
        ):
            continue
        right = int((inputs[0, first + 1 : end] == chosen[first : end - 1]).cumprod(0).sum())
        length = int(inputs[1, first]) + right + 2
        history[row, length - right - 1 : length] = chosen[first : first + right + 1]
        text = array("i", history[row, :length].tolist())
        tokens = [text[-1], *(continuation(text, count - 1) or [text[-1]] * (count - 1))]
        positions = torch.arange(count, device=inputs.device) + length - 1
        outbox[int(turn) % len(outbox), first:end] = outbox.new_tensor(tokens)
        inputs[:, first:end] = torch.stack([inputs.new_tensor(tokens), positions])
        draws[first:end, POSITION] = positions + 1
        own = pages[:, row, (positions // page_size).clamp(max=pages.shape[2] - 1)]
        slots[:, first:end] = own * page_size + positions % page_size
        lengths[row] = length - 1 + count


REDRAFT = Op(
    "_redraft(Tensor chosen, Tensor starts, Tensor(a!) history, Tensor pages, int page_size,"
    " Tensor(b!) inputs, Tensor(c!) draws, Tensor(d!) lengths, Tensor(e!) slots, Tensor(f!) outbox,"
    " Tensor turn, *, str? variant=None) -> ()",
    lambda *_: [],
    _redraft,
    {"block": "a block takes one sequence"},
)

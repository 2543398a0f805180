"""The states of linear attention. A sequence has one slot of them, for as long as it runs.

Such a state sums up all earlier tokens, and cannot be taken back to fewer. So a sequence that is
set back starts from zeros, and neither a shared prefix nor a draft that may be wrong can use them.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.causal_conv import CONV_STEP
from ..ops.gated_delta import STEP
from ..ops.mixing import MIX, in_three_calls


class StateKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class StateMemory:
    """`kinds` has an entry for each call that a pass through the model makes."""

    def __init__(self, kinds: list[StateKind], device: torch.device) -> None:
        self._kinds, self.slots = kinds, 0
        self.slot_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in kinds)
        # Those of one kind are stacked, so that one kernel clears a slot in all layers.
        self._stacks = {
            kind: torch.empty(count, 0, *kind.shape, dtype=kind.dtype, device=device)
            for kind, count in Counter(kinds).items()
        }

    def grow(self, slots: int) -> None:
        for kind, old in self._stacks.items():
            new = self._stacks[kind] = old.new_empty(len(old), slots, *kind.shape)
            new[:, : self.slots] = old
        self.slots = slots

    def clear(self, slot: int) -> None:
        for stack in self._stacks.values():
            stack[:, slot].zero_()

    def by_call(self) -> list[Tensor]:
        layers = {kind: iter(stack) for kind, stack in self._stacks.items()}
        return [next(layers[kind]) for kind in self._kinds]


class StepStates:
    """One pass through the model. Without `starts`, each of the slots has one token."""

    def __init__(self, memory: StateMemory, slots: Tensor, starts: Tensor | None) -> None:
        self._states, self._slots, self._starts = iter(memory.by_call()), slots, starts

    def convolve(self, input: Tensor, weight: Tensor, bias: Any, activation: Any) -> Tensor:
        own = next(self._states), self._slots
        return CONV_STEP.call(input, weight, bias, *own, activation, self._starts, None)

    def advance(self, tokens: list[Tensor], normalises: bool, gates: Any) -> Tensor:
        options = None, bool(normalises), self._starts, *(gates or (None, None))
        return STEP.call(*tokens, next(self._states), self._slots, *options, None)

    def mix(self, *arguments: Any) -> Tensor:
        """Both of those, and the gated norm."""
        arguments = *arguments, next(self._states), next(self._states), self._slots
        output = MIX.attempt(*arguments, None) if self._starts is None else None
        return in_three_calls(*arguments, starts=self._starts) if output is None else output

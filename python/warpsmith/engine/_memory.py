"""The KV caches and states of all layers, which grow as sequences need them, within a budget."""

import math

import psutil
import torch

from ._cache import KvCache
from ._pages import PAGE_SIZE
from ._states import StateMemory
from ._survey import Survey

_DEFAULT_SHARE = 0.9
# Unless the user has set the budget, idle pages are evicted once the caches take this much of it.
_SHARE_FOR_IDLE_PAGES = 0.1
_SHARE_FOR_STATES = 0.5
# Every growth means new graphs, so the caches get all that the requests may need, up to the larger
# of these bytes and this share of the budget.
_BYTES_AT_ONCE = 1 << 29
_SHARE_AT_ONCE = 0.05


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class KvMemory:
    """`most` is the user's budget: bytes, a share of what is free, or None."""

    def __init__(
        self, survey: Survey, device: torch.device, dtype: torch.dtype | None, most: float | None
    ) -> None:
        self._device, self._most = device, most
        self.windows = list(dict.fromkeys(x.window for x in survey.layers))
        self.groups = [self.windows.index(x.window) for x in survey.layers]  # of each layer
        self.caches = [
            KvCache.empty(
                (0, PAGE_SIZE, x.heads), (x.key_size, x.value_size), dtype or x.dtype, device
            )
            for x in survey.layers
        ]
        self.states = StateMemory(survey.states, device)
        self.page_bytes, self.pages = [0] * len(self.windows), [0] * len(self.windows)
        for group, cache in zip(self.groups, self.caches, strict=True):
            parts = cache.keys, cache.values
            self.page_bytes[group] += sum(math.prod(x.shape[1:]) * x.itemsize for x in parts)
        # Asking the driver takes time, so this holds until `look_again`.
        self._budget: float | None = None

    def bytes_of(self, pages: list[int], slots: int) -> int:
        of_pages = sum(x * y for x, y in zip(pages, self.page_bytes, strict=True))
        return of_pages + slots * self.states.slot_bytes

    def _held(self) -> int:
        return self.bytes_of(self.pages, self.states.slots)

    def look_again(self) -> None:
        self._budget = None

    def budget(self, working: int) -> float:
        """`working` is what a step needs besides."""
        if (budget := self._budget) is None:
            free = free_bytes(self._device) + self._held()
            most = _DEFAULT_SHARE if self._most is None else self._most
            share = most * free if isinstance(most, float) else most
            budget = self._budget = min(share, max(free - working, free / 2))
        return budget

    def pages_within_budget(self, group: int, working: int, *, for_idle_pages: bool) -> int:
        """The most that one group may have, as the others are now."""
        share = _SHARE_FOR_IDLE_PAGES if for_idle_pages and self._most is None else 1
        room = share * self.budget(working) - self._held()
        return self.pages[group] + int(room) // self.page_bytes[group]

    def slots_within_budget(self, working: int, pages: list[int]) -> int:
        """The most states that leave room for those pages. There is always one."""
        budget, pages = self.budget(working), list(map(max, pages, self.pages))
        room = min(_SHARE_FOR_STATES * budget, budget - self.bytes_of(pages, 0))
        return max(int(room) // self.states.slot_bytes, 1)

    def ample(self, group: int, least: int, demand: int, most: int) -> int:
        """A size that will last a while."""
        if len(self.pages) > 1:  # the other groups may need room too
            most = min(most, max(least, (self.pages[group] + most) // 2))
        at_once = max(_BYTES_AT_ONCE // self.page_bytes[group], int(_SHARE_AT_ONCE * most))
        return min(power_of_two(max(least, min(demand, at_once))), most)

    def grow(self, group: int, pages: int) -> None:
        held = self.pages[group] * self.page_bytes[group]
        for layer, own in enumerate(self.groups):
            if own == group:
                self.caches[layer] = self.caches[layer].grown(pages)
        self.pages[group] = pages
        if held > _BYTES_AT_ONCE and self._device.type == "cuda":
            torch.cuda.empty_cache()  # the old caches are too small for anything that follows

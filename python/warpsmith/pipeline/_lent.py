"""Uploads pinned batches that the source may overwrite once it is asked for the next one.

The bus idles from the end of one such upload to the start of the next, so that stretch is kept
short: the memory for the next batch is allocated beforehand, and one call of the library queues
all the copies. kernels/runtime/transfers.h explains the tail.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._staging import Copier, is_dense, is_plain

# The tail covers the host's pause. On an H100, tails of a sixth, a tenth and a twentieth of 32 MiB
# made 48 batches take 36.0, 35.0 and 34.4 ms.
_TAIL_SHARE = 4
_MOST_TAIL_BYTES = 3 << 19
_LEAST_BYTES = 4 << 20


class _Room(NamedTuple):
    layout: list[Hashable]
    targets: list[Tensor]
    tail: Tensor


def place_of(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class LentUploader:
    """For one stream, which must be the current one."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._room: _Room | None = None
        self._is_hopeless = False
        self.released = stream.record_event()

    def forget(self) -> None:
        self._room, self._is_hopeless = None, False

    def _room_for(self, tensors: Sequence[Tensor], layout: list[Hashable]) -> _Room:
        targets = [torch.empty_like(x, device=self._stream.device) for x in tensors]
        tail = min(tensors[-1].nbytes // _TAIL_SHARE, _MOST_TAIL_BYTES)
        return _Room(layout, targets, torch.empty(tail, dtype=torch.uint8, pin_memory=True))

    def send(
        self, tensors: list[Tensor], copier: Copier
    ) -> tuple[dict[Hashable, Tensor], Tensor] | None:
        """The copies on the GPU by `place_of` their sources, and memory to hold until they are
        there. None if the tensors are not all pinned, or are small.
        """
        if self._is_hopeless or not tensors or not all(x.is_cpu and is_plain(x) for x in tensors):
            return None
        tensors = sorted(tensors, key=lambda x: x.nbytes)
        layout: list[Hashable] = [(x.shape, x.stride(), x.dtype) for x in tensors]
        room, self._room = self._room, None
        if room is None or room.layout != layout:
            is_worthwhile = tensors[-1].nbytes >= _LEAST_BYTES and tensors[-1].is_pinned()
            if not (is_worthwhile and all(map(is_dense, tensors))):
                return None
            room = self._room_for(tensors, layout)
        pairs = list(zip(room.targets, tensors, strict=True))
        if not copier.upload(pairs, room.tail, self._stream, self.released):
            self._is_hopeless = True
            return None
        self._room = self._room_for(tensors, layout)
        return {place_of(source): target for target, source in pairs}, room.tail

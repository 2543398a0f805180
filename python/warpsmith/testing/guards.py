"""Tensors with a band of known bytes on either side, which shows a kernel's stray writes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# More than a block of 1024 threads with a vector each can overrun.
_BAND_BYTES = 64 << 10
# NaN in every floating-point dtype, so that a stray read spoils the result.
_POISON = 0xFF
# Another value, or a kernel that copied an input's band over an output's would go unseen.
_AROUND_OUTPUTS = 0xA5

_aten = torch.ops.aten
_UNWRITTEN = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.empty_permuted,
    _aten.new_empty,
    _aten.new_empty_strided,
)
_FILLED = (
    *(_aten.zeros, _aten.zeros_like, _aten.new_zeros, _aten.ones, _aten.ones_like, _aten.new_ones),
    *(_aten.full, _aten.full_like, _aten.new_full, _aten.clone),
)


class _Banded(NamedTuple):
    memory: Tensor
    filler: int
    what: str
    element_size: int


def _bytes_of(tensor: Tensor) -> Tensor:
    """Its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Guards(TorchDispatchMode):
    """Within this, each new tensor has bands, and an empty one holds NaN. C++ code's do too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._banded: list[_Banded] = []

    def _moved(self, tensor: Tensor, filler: int, what: str, keep_values: bool) -> Tensor:
        original = _bytes_of(tensor)
        memory = original.new_full((len(original) + 2 * _BAND_BYTES,), filler)
        memory[_BAND_BYTES:-_BAND_BYTES] = original if keep_values else _POISON
        self._banded.append(_Banded(memory, filler, what, tensor.element_size()))
        offset = _BAND_BYTES // tensor.element_size() + tensor.storage_offset()
        return tensor.new_empty(0).set_(
            memory.untyped_storage(), offset, tensor.shape, tensor.stride()
        )

    def input(self, tensor: Tensor, what: str) -> Tensor:
        """A copy with bands, and the same strides and alignment."""
        return self._moved(tensor, _POISON, what, keep_values=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **(kwargs or {}))
        if func.namespace not in ("aten", "prim", "profiler"):
            # A custom op allocates its outputs inside, where this mode would otherwise be off.
            leaves = torch.utils._pytree.tree_leaves((args, kwargs))
            on_gpu = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves)
            key = torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        is_filled = func.overloadpacket in _FILLED
        is_new = (is_filled or func.overloadpacket in _UNWRITTEN) and "out" not in (kwargs or {})
        if is_new and not result.is_meta and result.layout == torch.strided:
            what = f"a new tensor of shape {tuple(result.shape)}"
            return self._moved(result, _AROUND_OUTPUTS, what, keep_values=is_filled)
        return result

    def assert_intact(self) -> None:
        for memory, filler, what, element_size in self._banded:
            bands = {
                "before the start": memory[:_BAND_BYTES].flip(0),
                "past the end": memory[-_BAND_BYTES:],
            }
            for side, band in bands.items():
                if len(changed := (band != filler).nonzero()):
                    reach = int(changed[-1]) // element_size + 1
                    raise AssertionError(f"it writes up to {reach} elements {side} of {what}")

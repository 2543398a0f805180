"""Runs a model on calibration batches, one block at a time, and gathers its layers' Hessians.

The model's own forward does the running, so each block gets its masks and positions as usual. The
blocks that are done return a kept output at once, and an exception ends the pass after the block
at hand. So each batch passes through each block twice. Only the first also runs from the start,
to check that the shortcut changes nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops._checks import BadArgument

Batch = Tensor | Mapping[str, Any]
# Bounds the float32 copy of a layer's inputs.
_INPUTS_AT_ONCE = 2**25


class _PassEnded(Exception):  # noqa: N818
    """Its argument is the output of the block at hand."""


def batches_from(given: Iterable[Batch] | Batch) -> list[Batch]:
    wanted = "tensors of tokens, or dicts for model(**batch)"
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise BadArgument(TypeError, "calibration", f"is of type {type(given).__name__}", wanted)
    is_whole = isinstance(given, Mapping) or (isinstance(given, Tensor) and given.dim() < 2)
    batches: list[Any] = [given] if is_whole else list(given)
    if isinstance(given, Tensor) and not is_whole:
        batches = list(given.split(1))
    if not batches:
        raise BadArgument(ValueError, "calibration", "is empty", wanted)
    for batch in batches:
        if not isinstance(batch, Tensor | Mapping):
            raise BadArgument(TypeError, "calibration", f"has a {type(batch).__name__}", wanted)
    return batches


def _moved(value: Any, device: torch.device | str) -> Any:
    """A copy, since the next block may change its input in place."""
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), value)


def _with_batch_axis(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 and not tensor.is_floating_point() else tensor


def _are_close(first: Any, second: Any) -> bool:
    ours, theirs = ([x for x in tree_leaves(y) if isinstance(x, Tensor)] for y in (first, second))
    return [x.shape for x in ours] == [x.shape for x in theirs] and all(
        torch.equal(x, y) or (x.float() - y.float()).norm() <= 1e-3 * y.float().norm()
        for x, y in zip(ours, theirs, strict=True)
    )


@contextlib.contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module).pop("forward") if own is None else vars(module).update(forward=own)


class _Hessians:
    """A hook for layers, which sums XᵀX over the tokens that are not padding."""

    def __init__(self) -> None:
        self.sums: dict[nn.Module, Tensor] = {}
        self.mask: Any = None

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        input = args[0] if args else next(iter(kwargs.values()))
        rows = input.reshape(-1, input.shape[-1])
        if isinstance(self.mask, Tensor) and self.mask.shape == input.shape[:-1]:
            rows = rows[self.mask.flatten().bool().to(rows.device)]
        if len(rows) and layer not in self.sums:
            self.sums[layer] = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
        with torch.autocast(rows.device.type, enabled=False):
            for part in rows.split(max(1, _INPUTS_AT_ONCE // rows.shape[1])) if len(rows) else ():
                wide = part.float()
                self.sums[layer].addmm_(wide.T, wide)


class Calibration:
    """A block is a member of a ModuleList or a Sequential, or else a layer that is in none."""

    def __init__(self, model: nn.Module, batches: list[Batch], layers: Collection[str]) -> None:
        self._model, self._batches = model, batches
        self._device = next(model.parameters()).device
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        self._layers: dict[str, list[str]] = {}
        for name in layers:
            self._layers.setdefault(self._block_of(name), []).append(name)
        # By the name of a list: its blocks that are done, and the last one's output for each batch.
        self._done: dict[str, tuple[list[str], list[Any]]] = {}
        self._may_skip = True
        calls = self._calls()
        self.blocks = list(dict.fromkeys([*calls, *self._layers]))
        self._repeated = {name for name in self.blocks if calls.count(name) != 1}

    def _block_of(self, layer: str) -> str:
        parts = layer.split(".")
        for end in range(len(parts)):
            parent = self._model.get_submodule(".".join(parts[:end]))
            child = parent.get_submodule(parts[end])
            lists = (nn.ModuleList, nn.Sequential)
            if isinstance(parent, lists) and not isinstance(child, lists):
                return ".".join(parts[: end + 1])
        return layer

    def _forward(self, index: int) -> None:
        batch = self._batches[index]
        if isinstance(batch, Tensor):
            self._model(_with_batch_axis(batch).to(self._device), **self._options)
            return
        moved = tree_map_only(Tensor, lambda x: x.to(self._device), dict(batch))
        if isinstance(tokens := moved.get("input_ids"), Tensor) and tokens.dim() == 1:
            moved = tree_map_only(Tensor, _with_batch_axis, moved)
        self._model(**moved | self._options)

    def _calls(self) -> list[str]:
        """The blocks, as the first batch meets them."""
        calls: list[str] = []
        with contextlib.ExitStack() as stack:
            for name in self._layers:
                note = partial(lambda name, *_: calls.append(name), name)
                stack.enter_context(self._model.get_submodule(name).register_forward_pre_hook(note))
            self._forward(0)
        return calls

    def _output_of(self, block: str, index: int, *, skips: bool = True) -> Any:
        """For one batch. It is None where the block does not run exactly once."""

        def end(_: nn.Module, args: Any, output: Any) -> None:
            raise _PassEnded(output)

        with contextlib.ExitStack() as stack:
            for names, outputs in self._done.values() if skips else ():
                kept = _moved(outputs[index], self._device)
                for name in names if kept is not None else ():
                    give = partial(lambda kept, *_, **__: kept, kept)
                    # Only the last one's output counts, so no other may change it.
                    if name != names[-1]:
                        give = partial(lambda kept, *_, **__: _moved(kept, self._device), kept)
                    stack.enter_context(_forward_replaced(self._model.get_submodule(name), give))
            if block not in self._repeated:
                stack.enter_context(self._model.get_submodule(block).register_forward_hook(end))
            try:
                self._forward(index)
            except _PassEnded as ended:
                return ended.args[0]
        return None

    def _check_skipping(self, block: str) -> None:
        """It is wrong where blocks pass anything on but their outputs, each to the next."""
        expected = self._output_of(block, 0, skips=False)
        try:
            self._may_skip = expected is not None and _are_close(
                self._output_of(block, 0), expected
            )
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            self._may_skip = False
        if not self._may_skip:
            self._done.clear()

    def hessians(self, block: str) -> dict[str, Tensor | None]:
        """Of the block's layers, by name. A layer that no token reaches has none."""
        if self._done:
            self._check_skipping(block)
        hook, layers = _Hessians(), {x: self._model.get_submodule(x) for x in self._layers[block]}
        with contextlib.ExitStack() as stack:
            for layer in layers.values():
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            for index, batch in enumerate(self._batches):
                mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
                hook.mask = _with_batch_axis(mask) if isinstance(mask, Tensor) else None
                self._output_of(block, index)
        return {name: hook.sums.get(layer) for name, layer in layers.items()}

    def finish(self, block: str) -> None:
        """Once its layers are quantised, so that later blocks see and correct its errors."""
        if not self._may_skip or block in self._repeated or block == self.blocks[-1]:
            return
        parent = block.rpartition(".")[0]
        is_listed = isinstance(self._model.get_submodule(parent), nn.ModuleList | nn.Sequential)
        if is_listed:
            outputs = [_moved(self._output_of(block, i), "cpu") for i in range(len(self._batches))]
            self._done[parent] = [*self._done.get(parent, ([], []))[0], block], outputs

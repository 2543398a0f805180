"""Packed batches: samples end to end in a row, which `position_ids` tell apart.

transformers would build a mask of all tokens by all tokens for them. For such a call the model's
body asks our mask function, which gives a `PackedMask`, and attention is `varlen_attention`.
Linear attention has no mask, so its layers are told where the samples begin.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._linear_attention import BOUNDS, SAMPLES, is_in_hybrid_family
from ._patching import as_forward, forward_with
from ._rules import Rule
from .interfaces import ConfigView

_MAKERS = {"create_causal_mask", "create_sliding_window_causal_mask"}


def _may_be_packed(body: Any, given: dict[str, Any]) -> bool:
    """transformers looks for samples only where there is neither a mask nor a cache."""
    others = (given.get(x) for x in ("attention_mask", "past_key_values", "cache"))
    if given.get("position_ids") is None or any(x is not None for x in others):
        return False
    if (caches := given.get("use_cache")) is None:
        caches = getattr(body.config, "use_cache", False)
    is_checkpointed = body.training and getattr(body, "gradient_checkpointing", False)
    return is_checkpointed or not caches


def _samples_in(given: dict[str, Any]) -> dict[str, Tensor]:
    """The keyword that tells linear attention of them. Bounds count through the rows."""
    positions = given["position_ids"]
    if positions.dim() == 3 and positions.shape[0] == 4:  # the text's, and then three for pictures
        positions = positions[0]
    if positions.dim() != 2 or given.get(BOUNDS) is not None:
        return {}
    inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    begins = F.pad(positions.expand(inputs.shape[0], -1).diff() != 1, (1, 0), value=True)
    if torch.compiler.is_compiling():  # no shape may depend on the positions
        return {SAMPLES: begins.cumsum(1)}
    starts = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    return {BOUNDS: starts} if len(starts) > len(inputs) + 1 else {}


def _specialise(kind: Any) -> Callable[..., Any]:
    signature = inspect.signature(kind.forward)
    names = list(signature.parameters)[1:]
    is_hybrid = is_in_hybrid_family(kind.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if is_hybrid and _may_be_packed(self, given):
            kwargs = {**kwargs, **_samples_in(given)}
        is_ours = not torch.compiler.is_compiling() and _may_be_packed(self, given)
        if is_ours and self.config._attn_implementation == "sdpa":
            return forward_with(self, {"config": ConfigView(self.config)}, args, kwargs)
        return type(self).forward(self, *args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return as_forward(forward)


@functools.cache
def rule_for(kind: Any) -> Rule | None:
    """For a body that makes causal masks, and does nothing else by the kind of attention."""
    names = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
    if not _MAKERS.intersection(names) or "_attn_implementation" in names:
        return None
    return Rule(_specialise(kind), lambda _: "varlen_attention, on a packed batch")

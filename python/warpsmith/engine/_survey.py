"""Runs a model on three tokens, to see whether the engine can serve it and what it must cache.

A model can carry state from token to token only through its cache. If all that it does with the
cache is to store keys and values and attend to them, then our pages can stand in for it. So can our
states, if it stores nothing else but the inputs of our convolution and the delta rule's results.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._capture import HostWork
from ..models._linear_attention import STATES, is_linear_attention, with_stand_ins
from ._attention import PagedCache, Window, current_step, mask_of, taking
from ._states import StateKind
from ._twin import is_rotary, logits_of, twin_of
from ._unsupported import Unsupported

_NAME = "warpsmith_survey"
# Out of order, as packed ones are.
_POSITIONS = (1, 0, 2)
# What an attention function may be given, besides what ours uses.
_IDLE_KEYWORDS = (
    "position_ids",
    "sliding_window",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    STATES,
)
_WIDEST_HEAD = 256
_OTHER_STATE = "it keeps other state than keys, values and those of the gated delta rule"
_EVAL = "Call model.eval() first."
_FIXED_ANGLES = ("default", "linear", "llama3", "yarn", "proportional")


class LayerCache(NamedTuple):
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None


@dataclass
class Survey:
    layers: list[LayerCache] = field(default_factory=list)
    states: list[StateKind] = field(default_factory=list)
    vocabulary: int = 0
    # Of a token's queries, keys and values together.
    heads_width: int = 0
    largest_group: int = 1  # of the heads of queries that share a head of keys
    # Of a sequence. Longer ones have no positions, or other angles than those of our tables.
    longest: int | None = None
    has_rotary: bool = False
    can_capture: bool = True
    token_bytes: int = 0  # about the most that a step holds at once, for each token
    weight_bytes: int = 0
    _stored: tuple[Tensor, Tensor] | None = None
    _kept_inputs: Tensor | None = None

    @functools.cached_property
    def has_wide_heads(self) -> bool:
        """The kernels that read pages take such heads slowly, with several queries a sequence."""
        return any(max(x.key_size, x.value_size) > _WIDEST_HEAD for x in self.layers)


class _WatchedCache(PagedCache):
    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        survey = current_step.get()
        if survey._stored is not None:
            raise Unsupported("its attention does not go through transformers' interface")
        survey._stored = key, value
        return key, value

    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        survey = current_step.get()
        if survey._kept_inputs is not None:
            raise Unsupported(_OTHER_STATE)
        survey._kept_inputs = inputs
        return inputs

    def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> None:
        if state is not None:  # ours gives none
            raise Unsupported(_OTHER_STATE)


class _WatchedStates:
    def convolve(self, input: Tensor, weight: Tensor, bias: Any, activation: Any) -> Tensor:
        survey = current_step.get()
        kept, survey._kept_inputs = survey._kept_inputs, None
        if kept is None or not kept[0].T.is_set_to(input):
            raise Unsupported("it convolves other inputs than it has just cached")
        survey.states.append(StateKind((weight.shape[1] - 1, input.shape[1]), input.dtype))
        return input.contiguous()

    def advance(self, tokens: list[Tensor], normalises: bool, gates: Any) -> Tensor:
        _, k, v, *_ = tokens
        shape = v.shape[1], k.shape[2], v.shape[2]
        current_step.get().states.append(StateKind(shape, torch.float32))
        return v.contiguous()


def _is_window(mask: Any) -> bool:
    """Whether transformers' own rule shows what a causal window of that size does."""
    if not isinstance(mask, Window):
        return False
    size = mask.size or 2**30
    queries = torch.tensor([0, 3, size - 1, size, size + 3, 3 * size + 1], device="cpu")[:, None]
    behind = torch.tensor([-2, -1, 0, 1, 2, size - 1, size, size + 1], device="cpu")
    keys, zero = (queries - behind).clamp(min=0), torch.zeros((), dtype=torch.long, device="cpu")
    expected = (keys <= queries) & ((keys > queries - size) | (mask.size is None))
    return torch.equal(mask.shows(zero, zero, queries, keys), expected)


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    survey = current_step.get()
    stored, survey._stored = survey._stored, None
    if stored is None or stored[0] is not key or stored[1] is not value:
        raise Unsupported("it attends to other keys or values than it has just cached")
    if dropout:
        raise Unsupported("it is in training mode, with dropout", _EVAL)
    if (
        is_causal is False
        or not getattr(module, "is_causal", True)
        or not _is_window(attention_mask)
    ):
        raise Unsupported("its attention is neither causal nor a sliding window")
    for name, given in kwargs.items():
        if given is not None and given is not False and name not in _IDLE_KEYWORDS:
            raise Unsupported(f"its attention is given `{name}`")
    sizes = key.shape[1], key.shape[3], value.shape[3]
    survey.largest_group = max(survey.largest_group, query.shape[1] // key.shape[1])
    survey.layers.append(LayerCache(*sizes, value.dtype, attention_mask.size))
    width = sum(x.shape[1] * x.shape[3] for x in (query, key, value))
    survey.heads_width = max(survey.heads_width, width)
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


ALL_ATTENTION_FUNCTIONS.register(_NAME, _attention_forward)
ALL_MASK_ATTENTION_FUNCTIONS.register(_NAME, mask_of)


def _longest_with_fixed_angles(config: Any) -> int | None:
    """Some rules change all angles once a sequence has grown past the trained length."""
    parameters = getattr(config, "rope_parameters", None) or {}
    rules = [x for x in parameters.values() if isinstance(x, dict)] or [parameters]
    lengths = [
        rule.get("original_max_position_embeddings", config.max_position_embeddings) - 1
        for rule in rules
        if rule.get("rope_type", "default") not in _FIXED_ANGLES
    ]
    return min(lengths, default=None)


def _rotary_forward(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The engine will look the tables up by position."""
    survey = current_step.get()
    with torch.utils._python_dispatch._disable_current_modes():
        tables = type(self).forward(self, x, position_ids, *args, **kwargs)
        is_given = bool((position_ids.cpu() == torch.tensor(_POSITIONS, device="cpu")).all())
    parts = tables if isinstance(tables, tuple) else (tables,)
    is_alike = len({(part.shape, part.dtype) for part in parts}) == 1
    if not (is_given and is_alike and parts[0].shape[-2] == len(_POSITIONS)):
        raise Unsupported("its rotary tables are not those of the positions that it is given")
    if hasattr(self, "rope_type"):  # the others look their angles up, in a table that ends
        lengths = (survey.longest, _longest_with_fixed_angles(getattr(self, "config", None)))
        survey.has_rotary, survey.longest = True, min(filter(None, lengths), default=None)
    return tables


def _forward_for(module: nn.Module) -> Any:
    if is_linear_attention(module):
        return with_stand_ins(type(module).forward)
    return _rotary_forward if is_rotary(module) else None


def survey_of(model: nn.Module, device: torch.device, *, evaluates: bool) -> Survey:
    survey, watcher = Survey(), HostWork()
    positions = torch.tensor(_POSITIONS, device=device)
    try:
        twin = twin_of(model, _NAME, _forward_for, evaluates=evaluates)
        states = _WatchedStates() if any(map(is_linear_attention, model.modules())) else None
        with (
            taking(survey),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            watcher,
        ):
            logits = logits_of(twin, positions, positions, _WatchedCache(), states)
        survey.vocabulary = logits.shape[-1]
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"it does not run on packed tokens ({error})") from None
    if watcher.is_random:
        raise Unsupported("it is in training mode, with dropout", _EVAL)
    if survey._kept_inputs is not None:
        raise Unsupported(_OTHER_STATE)
    if survey._stored is not None or not survey.layers:
        raise Unsupported("its attention does not go through transformers' interface")
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]
    attending = (x for x in DynamicCache(config=config).layers if hasattr(x, "keys"))
    for ours, own in zip(survey.layers, attending, strict=False):
        if getattr(own, "sliding_window", None) not in (None, ours.window):
            raise Unsupported("its cache drops keys that its mask would show")
    survey.can_capture = watcher.obstacle is None
    if not survey.has_rotary:
        survey.longest = getattr(config, "max_position_embeddings", None)
    return survey

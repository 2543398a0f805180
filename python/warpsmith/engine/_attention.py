"""How a model's own `forward` reaches the KV cache: through transformers' attention interface.

The model gets a step's tokens packed into one row, with their positions. Its cache object keeps
nothing, its masks are only windows, and our attention function reads and writes the pages.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..models.interfaces import STATE_QUESTIONS
from ..models.patterns import Part
from ..models.recording import HANDLERS, METHOD_HANDLERS, Symbol
from ..ops._attention_call import default_scale
from ..ops.attention import varlen_attention
from ..ops.decoding import Bundles, Paged, Scoring, attend_in_bundles
from ._cache import KvCache

NAME = "warpsmith_paged"


@dataclass(frozen=True)
class Window:
    """Stands for a causal mask. A query sees `size` keys, or all."""

    size: int | None
    # transformers' own rule, from a sample, a head, a query and a key.
    shows: Callable[..., Any]


class _NoLength:
    """The sequences differ in length, so a model that computes with one cannot be packed."""

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("it uses its cache's length, and not `position_ids`")

    __bool__ = __eq__ = __gt__ = __index__ = __add__ = __radd__ = __hash__ = _refuse


class _NoLayers(list[Any]):
    def __getitem__(self, _: Any) -> Any:
        raise TypeError("it keeps other state than keys and values")


class PagedCache(Cache):
    def __init__(self) -> None:
        self.layers = _NoLayers()

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    # Linear attention takes each step for its first, and our functions bring the states.
    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        return inputs

    def update_recurrent_state(self, *_: Any, **__: Any) -> Any:
        return None

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return _NoLength()

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        return _NoLength(), _NoLength()


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


for _name, _answer in STATE_QUESTIONS.items():
    setattr(PagedCache, _name, _always(_answer))
    METHOD_HANDLERS[PagedCache, _name] = _always(_answer)


class Packing(NamedTuple):
    """Sequences end to end."""

    starts: Tensor
    longest: int
    slots: Tensor | None = None


@dataclass
class Step:
    """One pass through the model. Its attention calls take the layers' caches in turn."""

    caches: list[KvCache]
    groups: list[int]  # of each layer
    # The rotary tables of all positions, by the call that makes them, and other constants.
    tables: dict[Any, Tensor]
    capacity: int
    applies_softcap: bool
    positions: Tensor
    slots: Tensor  # [groups, tokens]
    pages: Tensor  # [groups, sequences, entries]
    lengths: Tensor
    layer: int = field(default=0, init=False)

    def own(self, by_group: Tensor) -> Tensor:
        return by_group[self.groups[self.layer]]

    def scoring(self, q: Tensor, window: Window, scale: Any, softcap: Any, sinks: Any) -> Scoring:
        scale = default_scale(q) if scale is None else float(scale)
        softcap = float(softcap) if softcap and self.applies_softcap else None
        return Scoring(scale, window.size, softcap, sinks)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """On `[tokens, H, D]`."""
        self.caches[self.layer].append(k, v, self.own(self.slots))
        return self.attend_to_stored(q, scoring)

    def attend_to_stored(self, q: Tensor, scoring: Scoring) -> Tensor:
        raise NotImplementedError


@dataclass
class Decode(Step):
    """One new token of each sequence."""

    arrivals: Tensor
    is_fused: bool = True  # one kernel is to store the newest tokens and to attend
    bundles: Bundles | None = None  # by the pages of the layers that have no window
    earlier: Tensor | None = None  # as for `decoding.attend`

    def bundles_for(self, scoring: Scoring) -> Bundles | None:
        return self.bundles if scoring.window is None and scoring.sinks is None else None

    def paged(self) -> Paged:
        keys, values, *_ = self.caches[self.layer]
        count = self.lengths.shape[0]
        arrivals = self.arrivals[: count * keys.shape[2]].view(count, -1)
        return Paged(keys, values, self.own(self.pages), self.lengths, arrivals)

    def attend_to_stored(self, q: Tensor, scoring: Scoring) -> Tensor:
        cache, places, output = self.caches[self.layer], (self.own(self.pages), self.lengths), None
        if bundles := self.bundles_for(scoring):
            output = attend_in_bundles(q, cache, *places, bundles, scoring)
        return cache.attend(q, *places, **scoring._asdict()) if output is None else output


@dataclass
class Extend(Step):
    """Any number of tokens of each sequence. No shape depends on those, so a graph can hold it."""

    starts: Tensor
    most_queries: int
    # If a few drafts are all that it runs: a step in which each token is a sequence.
    spread: Decode | None = None

    def attend_to_stored(self, q: Tensor, scoring: Scoring) -> Tensor:
        packing = {"cu_seqlens_q": self.starts, "max_seqlen_q": self.most_queries}
        cache = self.caches[self.layer]
        return cache.attend(q, self.own(self.pages), self.lengths, **packing, **scoring._asdict())


@dataclass
class Prefill(Step):
    """Many tokens, for the fastest kernel, which reads no pages. The first sequences decode."""

    decoding: int
    queries: Packing  # of the others
    # For each group, those sequences' keys. None if they are just this step's.
    keys: list[Packing] | None
    fits_scales: bool

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        cache, count, options = self.caches[self.layer], self.decoding, scoring._asdict()
        if self.fits_scales:
            cache.fit_scales(k, v)
        cache.append(k, v, self.own(self.slots))
        seen = self.queries if self.keys is None else self.keys[self.groups[self.layer]]
        k, v = (k[count:], v[count:]) if seen.slots is None else cache.read(seen.slots, v.dtype)
        lengths = self.queries.starts, seen.starts, self.queries.longest, seen.longest
        output = varlen_attention(q[count:], k, v, *lengths, is_causal=True, **options)
        if count == 0:
            return output
        pages = self.own(self.pages)[:count]
        return torch.cat([cache.attend(q[:count], pages, self.lengths[:count], **options), output])


current_step: ContextVar[Any] = ContextVar("step")


@contextlib.contextmanager
def taking(step: Any) -> Iterator[None]:
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


def by_token(heads: Tensor) -> Tensor:
    """From `[1, H, tokens, D]`."""
    return heads[0].transpose(0, 1)


def attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """The options are those of `Step.scoring`."""
    step = current_step.get()
    # A rotation in float32 may have widened the queries and the keys.
    heads = (by_token(x).to(v.dtype) for x in (q, k, v))
    output = step.attend(*heads, step.scoring(q, *options))
    step.layer += 1
    return output[None]


class PagedAttention(Part):
    __call__ = staticmethod(attend)

    def gives(self) -> str:
        return "paged_attention"


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    return attend(query, key, value, attention_mask, scaling, softcap, s_aux), None


def mask_of(mask_function: Any, local_size: int | None = None, **_: Any) -> Window:
    return Window(local_size, mask_function)


def _record_attend(recorder: Any, *args: Any) -> Symbol:
    given = recorder.tape.argument(args)
    dtype = given[2].meta.get("dtype")
    node = recorder.tape.add(PagedAttention(), given, rank=4, dtype=dtype, kind=Tensor)
    return Symbol(recorder.tape, node)


ALL_ATTENTION_FUNCTIONS.register(NAME, _attention_forward)
ALL_MASK_ATTENTION_FUNCTIONS.register(NAME, mask_of)
HANDLERS[attend] = _record_attend
METHOD_HANDLERS[PagedCache, "update"] = lambda _, __, key, value, *args, **kwargs: (key, value)
METHOD_HANDLERS[PagedCache, "update_conv_state"] = lambda _, __, inputs, *args, **kwargs: inputs
METHOD_HANDLERS[PagedCache, "update_recurrent_state"] = _always(None)

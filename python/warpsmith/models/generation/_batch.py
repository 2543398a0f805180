"""The sequences being decoded: their state on the GPU, and the graph that moves it on a token."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._capture import capturing
from ...ops import decoding
from ...ops.attention import varlen_attention
from ...ops.decoding import LENGTHS, SLOTS, STEPS
from ...ops.paged_attention import paged_attention
from ._network import Network, Places
from ._request import Request

PAGE_SIZE = 16
# PyTorch's generator and allocator take part in one capture at a time.
_capture_turn = threading.Lock()


class Form(NamedTuple):
    """All about a request that its graph depends on."""

    sequences: int
    capacity: int  # in tokens, of the longest sequence
    rule: decoding.Rule
    pad_token: int


def pages_of(request: Request) -> Tensor:
    """That each sequence needs. Its last token is never stored."""
    return (request.lengths + request.new_tokens - 2) // PAGE_SIZE + 1


class Batch:
    def __init__(self, network: Network, form: Form, caches: Tensor) -> None:
        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=network.device)

        count = form.sequences
        self.form = form
        self.caches = caches
        self.tokens = zeros(form.capacity, count, dtype=torch.int64)
        self.progress = zeros(4, count, dtype=torch.int32)
        self.pages = zeros(count, form.capacity // PAGE_SIZE, dtype=torch.int32)
        self.hidden = zeros(count, network.embedding.shape[1], dtype=network.dtype)
        self.angles = zeros(count, network.head_size, dtype=torch.float32)
        self.all_angles = zeros(form.capacity, network.head_size, dtype=torch.float32)
        self.seed = zeros(dtype=torch.int64)
        has_penalty = form.rule.repetition_penalty != 1
        self.seen = zeros(count, network.vocabulary, dtype=torch.bool) if has_penalty else None
        self.logits = zeros(0, dtype=network.dtype)  # the latest
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_logits = self.logits
        self._is_warm = False

    def prefill(self, network: Network, request: Request, seed: int) -> None:
        """Runs the prompts, packed end to end, and chooses the first tokens."""
        prompts, lengths, needed = request.prompts, request.lengths, pages_of(request)
        entries = torch.arange(self.pages.shape[1], device="cpu")
        pages = ((needed.cumsum(0) - needed)[:, None] + entries).where(
            entries < needed[:, None], -1
        )
        positions = torch.arange(-prompts.shape[1], 0, device="cpu") + lengths[:, None]
        is_token = positions >= 0
        slots = (
            pages.gather(1, positions.clamp(min=0) // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        )
        packed = torch.stack([prompts, positions, slots])[:, is_token]
        tokens, positions, slots = packed.to(network.device)
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int().to(network.device)
        progress = lengths.new_zeros(self.progress.shape)
        progress[LENGTHS] = lengths
        self.progress.copy_(progress)
        self.pages.copy_(pages)
        self.seed.fill_(seed)
        self.all_angles.copy_(network.angles(self.form.capacity))
        if self.seen is not None:  # padding counts, as it does in transformers
            self.seen.zero_().scatter_(1, prompts.to(network.device), True)
        longest = int(lengths.max())

        def attend(layer: int, q: Tensor, k: Any, v: Any) -> Tensor:
            scale, window = network.scales[layer], network.windows[layer]
            return varlen_attention(
                q,
                k,
                v,
                starts,
                starts,
                longest,
                longest,
                is_causal=True,
                scale=scale,
                window=window,
            )

        places = Places(self.all_angles[positions], slots, self.caches)
        hidden = network.hidden(network.embed(tokens), places, attend, is_step=False)
        self._choose(network, hidden[starts[1:] - 1])

    def _choose(self, network: Network, hidden: Tensor) -> None:
        rule = self.form.rule
        self.logits = network.logits(hidden)
        chosen = decoding.sample(self.logits, self.seen, self.seed, self.progress[STEPS], rule)
        decoding.ADVANCE.call(
            chosen,
            *(self.progress, self.tokens, self.seen, self.pages),
            *(network.embedding, self.all_angles, self.hidden, self.angles),
            *(PAGE_SIZE, rule.end_tokens, self.form.pad_token, None),
        )

    def _step(self, network: Network) -> None:
        def attend(layer: int, q: Tensor, *_: object) -> Tensor:
            return paged_attention(
                q,
                self.caches[layer, 0],
                self.caches[layer, 1],
                self.pages,
                self.progress[LENGTHS],
                scale=network.scales[layer],
                window=network.windows[layer],
            )

        places = Places(self.angles, self.progress[SLOTS], self.caches)
        self._choose(network, network.hidden(self.hidden, places, attend, is_step=True))

    def step(self, network: Network, side: torch.cuda.Stream | None) -> None:
        """The first runs as it is, which loads its kernels. `side` is a stream to capture on."""
        if side is None or not self._is_warm:
            self._step(network)
            self._is_warm = True
            return
        if self._graph is None:
            self._capture(network, side)
        assert self._graph is not None
        self._graph.replay()
        self.logits = self._graph_logits

    def _capture(self, network: Network, side: torch.cuda.Stream) -> None:
        graph = torch.cuda.CUDAGraph()
        with _capture_turn, torch.cuda.stream(side), capturing(graph):
            self._step(network)
        self._graph, self._graph_logits = graph, self.logits

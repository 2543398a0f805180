"""What `generate` keeps for a model between calls, and the loop that the host runs."""

import contextlib
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Generator, Hashable, Iterator

import torch
from torch import Tensor

from ... import _observe
from ._batch import PAGE_SIZE, Batch, Form, pages_of, power_of_two, prefilled_tokens
from ._network import Network
from ._request import Request
from ._unsupported import Unsupported

_MOST_BATCHES = 8
# Steps that are queued beyond the one whose tokens the host waits for, so that the GPU never does.
_STEPS_AHEAD = 3
_LEAST_CAPACITY = 256


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Session:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_busy = False
        self._fingerprint: Hashable = None
        self._caches: Tensor | None = None
        self._batches: OrderedDict[Form, Batch] = OrderedDict()
        self._side: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator["Session"]:
        with self._lock:
            if self._is_busy:
                raise Unsupported("it is called from within another call, on the same model")
            self._is_busy = True
            try:
                yield self
            finally:
                self._is_busy = False

    def clear(self) -> None:
        with self._lock:
            self._batches.clear()
            self._caches = self._side = None

    def _reserve(self, network: Network, request: Request) -> Tensor:
        """A cache that is large enough. It grows in powers of two, while there is room for that."""
        pages = int(pages_of(request).sum())
        page = (PAGE_SIZE, network.key_heads, network.head_size)
        page_bytes = len(network.layers) * 2 * math.prod(page) * network.dtype.itemsize
        working = network.activation_bytes(prefilled_tokens(request))
        # One layer's keys, gathered for a chunk.
        working += pages * page_bytes // len(network.layers)
        working += 16 * len(request.prompts) * network.vocabulary
        held = 0 if self._caches is None else self._caches.shape[2]
        free = free_bytes(network.device) + held * page_bytes
        if (needed := pages * page_bytes + working) > free:
            raise torch.OutOfMemoryError(
                f"warpsmith.generate: {len(request.prompts)} sequences of up to"
                f" {int(request.lengths.max())} + {request.new_tokens} tokens need"
                f" {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free; ask for fewer"
                " sequences or a smaller `max_new_tokens`"
            )
        if self._caches is None or held < pages or held * page_bytes + working > free:
            self.clear()
            if 2 * (power_of_two(pages) * page_bytes + working) <= free:
                pages = power_of_two(pages)
            shape = (len(network.layers), 2, pages, *page)
            self._caches = torch.empty(shape, dtype=network.dtype, device=network.device)
        return self._caches

    def batch_for(self, network: Network, request: Request) -> Batch:
        known = len(network.embedding)
        if request.prompts.min() < 0 or request.prompts.max() >= known:
            raise IndexError(f"warpsmith.generate: `input_ids` has tokens outside 0 to {known - 1}")
        if network.fingerprint != self._fingerprint:
            self.clear()
            self._fingerprint = network.fingerprint
        caches = self._reserve(network, request)
        longest = int(request.lengths.max()) + request.new_tokens
        capacity = max(power_of_two(longest), _LEAST_CAPACITY)
        form = Form(len(request.prompts), capacity, request.rule, request.pad_token)
        if form not in self._batches:
            if len(self._batches) == _MOST_BATCHES:
                self._batches.popitem(last=False)
            self._batches[form] = Batch(network, form, caches)
        self._batches.move_to_end(form)
        return self._batches[form]

    def generate(self, network: Network, request: Request, seed: int) -> Tensor:
        batch, streamer = self.batch_for(network, request), request.streamer
        _observe.note("generate", "reference" if network.is_reference else "graph")
        end_tokens = set(request.rule.end_tokens)
        running = list(range(len(request.prompts)))
        generated = []
        if streamer is not None:
            streamer.put(request.prompts)
        with contextlib.closing(self._tokens(network, request, batch, seed)) as stream:
            for tokens in stream:
                generated.append(tokens.clone())
                if streamer is not None:
                    streamer.put(tokens.clone())
                chosen = tokens.tolist()
                running = [i for i in running if chosen[i] not in end_tokens]
                if not running:
                    break
        if streamer is not None:
            streamer.end()
        return torch.cat([request.prompts, torch.stack(generated, 1)], 1).to(request.device)

    def _tokens(
        self, network: Network, request: Request, batch: Batch, seed: int
    ) -> Generator[Tensor, None, None]:
        """Each step's, on the CPU."""
        if network.is_reference:
            for step in range(request.new_tokens):
                batch.step(network) if step else batch.prefill(network, request, seed)
                yield batch.tokens[step].cpu()
            return
        with torch.cuda.device(network.device):
            side = self._side = self._side or torch.cuda.Stream()
            main = torch.cuda.current_stream()
            shape = (_STEPS_AHEAD + 1, len(request.prompts))
            landed = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=True)
            on_their_way: deque[tuple[torch.cuda.Event, Tensor]] = deque()
            try:
                for step in range(request.new_tokens + _STEPS_AHEAD):
                    if step < request.new_tokens:
                        if step == 0:
                            batch.prefill(network, request, seed)
                        else:
                            batch.step(network)
                        # A copy between two graphs of one stream would hold the second up.
                        side.wait_stream(main)
                        with torch.cuda.stream(side):
                            row = landed[step % len(landed)]
                            row.copy_(batch.tokens[step], non_blocking=True)
                        on_their_way.append((side.record_event(), row))
                    if step >= _STEPS_AHEAD:
                        arrival, row = on_their_way.popleft()
                        arrival.synchronize()
                        yield row
            finally:
                # The next call may come on another stream.
                side.synchronize()

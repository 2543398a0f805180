"""What `generate` keeps for a model between calls, and the loop that the host runs."""

import contextlib
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Generator, Hashable, Iterator

import torch
from torch import Tensor

from .. import _observe
from ._cache import KvCache
from ._request import Request
from ._runner import Runner
from ._state import PAGE_SIZE, DecodingState, GraphKey, pages_of, power_of_two, prefilled_tokens
from ._survey import Survey
from ._unsupported import Unsupported

_MOST_STATES = 8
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
        # Or why the engine cannot serve the model.
        self._survey: Survey | tuple[str, str] | None = None
        self._caches: list[KvCache] = []
        self._kv_dtype: torch.dtype | None = None
        self._states: OrderedDict[GraphKey, DecodingState] = OrderedDict()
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
            self._states.clear()
            self._caches, self._side = [], None

    def survey(self, runner: Runner) -> Survey:
        """Of the model as it is now."""
        if (fingerprint := runner.fingerprint()) != self._fingerprint or self._survey is None:
            self.clear()
            self._survey = None
            try:
                self._survey = runner.survey()
            except Unsupported as unsupported:
                self._survey = str(unsupported), unsupported.remedy
            self._fingerprint = fingerprint
        if isinstance(self._survey, tuple):
            raise Unsupported(*self._survey)
        return self._survey

    def _reserve(self, runner: Runner, survey: Survey, request: Request) -> None:
        """A cache that is large enough. It grows in powers of two, while there is room for that."""
        if request.kv_dtype != self._kv_dtype:
            self.clear()
            self._kv_dtype = request.kv_dtype
        pages = int(pages_of(request).sum())
        of_layers = [
            PAGE_SIZE * x.heads * (x.key_size + x.value_size) * (self._kv_dtype or x.dtype).itemsize
            for x in survey.layers
        ]
        page_bytes = sum(of_layers)
        working = runner.activation_bytes(survey, prefilled_tokens(request))
        if request.chunk < request.lengths.max():  # one layer's keys and values, read back
            working += pages * max(of_layers) * (1 if self._kv_dtype is None else 8)
        working += 16 * len(request.prompts) * survey.vocabulary
        held = len(self._caches[0][0]) if self._caches else 0
        free = free_bytes(runner.device) + held * page_bytes
        if (needed := pages * page_bytes + working) > free:
            raise torch.OutOfMemoryError(
                f"warpsmith.generate: {len(request.prompts)} sequences of up to"
                f" {int(request.lengths.max())} + {request.new_tokens} tokens need"
                f" {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free; ask for fewer"
                " sequences or a smaller `max_new_tokens`"
            )
        if held < pages or held * page_bytes + working > free:
            self.clear()
            if 2 * (power_of_two(pages) * page_bytes + working) <= free:
                pages = power_of_two(pages)
            self._caches = [
                KvCache.empty(
                    (pages, PAGE_SIZE, x.heads),
                    (x.key_size, x.value_size),
                    self._kv_dtype or x.dtype,
                    runner.device,
                )
                for x in survey.layers
            ]

    def state_for(self, runner: Runner, survey: Survey, request: Request) -> DecodingState:
        known = len(runner.embedding)
        if request.prompts.min() < 0 or request.prompts.max() >= known:
            raise IndexError(f"warpsmith.generate: `input_ids` has tokens outside 0 to {known - 1}")
        longest = int(request.lengths.max()) + request.new_tokens
        if survey.longest is not None and longest - 1 > survey.longest:
            remedy = "Ask for fewer tokens."
            raise Unsupported(f"its positions change or end after {survey.longest} tokens", remedy)
        self._reserve(runner, survey, request)
        capacity = max(power_of_two(longest), _LEAST_CAPACITY)
        key = GraphKey(len(request.prompts), capacity, request.rule, request.pad_token)
        if key not in self._states:
            if len(self._states) == _MOST_STATES:
                self._states.popitem(last=False)
            self._states[key] = DecodingState(runner, survey, key, self._caches)
        self._states.move_to_end(key)
        return self._states[key]

    def generate(self, runner: Runner, request: Request, state: DecodingState, seed: int) -> Tensor:
        streamer = request.streamer
        _observe.note("generate", "reference" if runner.is_reference else "graph")
        end_tokens = set(request.rule.end_tokens)
        running = list(range(len(request.prompts)))
        generated = []
        if streamer is not None:
            streamer.put(request.prompts)
        with contextlib.closing(self._tokens(runner, request, state, seed)) as stream:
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
        self, runner: Runner, request: Request, state: DecodingState, seed: int
    ) -> Generator[Tensor, None, None]:
        """Each step's, on the CPU."""
        if runner.is_reference:
            for step in range(request.new_tokens):
                state.step(runner) if step else state.prefill(runner, request, seed)
                yield state.tokens[step].cpu()
            return
        with torch.cuda.device(runner.device):
            side = self._side = self._side or torch.cuda.Stream()
            main = torch.cuda.current_stream()
            shape = (_STEPS_AHEAD + 1, len(request.prompts))
            landed = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=True)
            on_their_way: deque[tuple[torch.cuda.Event, Tensor]] = deque()
            try:
                for step in range(request.new_tokens + _STEPS_AHEAD):
                    if step < request.new_tokens:
                        if step == 0:
                            state.prefill(runner, request, seed)
                        else:
                            state.step(runner)
                        # A copy between two graphs of one stream would hold the second up.
                        side.wait_stream(main)
                        with torch.cuda.stream(side):
                            row = landed[step % len(landed)]
                            row.copy_(state.tokens[step], non_blocking=True)
                        on_their_way.append((side.record_event(), row))
                    if step >= _STEPS_AHEAD:
                        arrival, row = on_their_way.popleft()
                        arrival.synchronize()
                        yield row
            finally:
                # The next call may come on another stream.
                side.synchronize()

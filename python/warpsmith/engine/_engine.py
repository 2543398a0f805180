"""`Engine`: many requests at once, on the caller's own model."""

import numbers
import threading
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import as_completed, wait
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..errors import FallbackWarning
from ..models._patching import check_model
from ..ops._rounding import FP8
from ..ops.sampling import stream_of
from ._generate import language_model_in
from ._options import BadRequest, ignored_defaults, read_options
from ._sequence import Sequence
from ._unsupported import Unsupported

if TYPE_CHECKING:
    from ._requests import Request, Result

_LARGEST_BATCH = 4096
_SECONDS_BEFORE_PROGRESS = 3


class Stats(NamedTuple):
    """Counts are since the engine was made."""

    tokens: int
    tokens_per_second: float  # of the time in which it had requests
    running: int
    waiting: int
    pages: int
    pages_in_use: int
    prefix_hits: int  # tokens that were not computed again
    set_backs: int
    drafts: int
    drafts_accepted: int


def _require(name: str, value: Any, holds: bool, wanted: str) -> None:
    if not holds:
        raise ValueError(f"warpsmith.Engine: `{name}` is {value!r:.80}; wanted {wanted}")


class Engine:
    """Generates text for many prompts at once. Requests join and leave the batch at every step.

    Args:
        model: A language model of transformers, with or without PEFT's adapters. It is not copied,
            and runs as in evaluation mode.
        tokenizer: It allows text, chats and stop strings.
        max_memory: The most that the KV cache takes: bytes, or a float that is a share of the free
            memory. It grows as it is needed, by default up to 0.9.
        max_batch: The most sequences in one step. The others wait.
        prefix_cache: Whether prompts reuse the keys and values of earlier ones that begin alike.
        kv_dtype: None, or `torch.float8_e4m3fn` for a KV cache of half the size.
        draft: For speculative decoding: "ngram", or a smaller model with the same vocabulary.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        *,
        max_memory: float | None = None,
        max_batch: int = 256,
        prefix_cache: bool = True,
        kv_dtype: torch.dtype | None = None,
        draft: nn.Module | str | None = None,
    ) -> None:
        check_model("Engine", model)
        is_bytes = isinstance(max_memory, numbers.Real) and 1 < max_memory < 2**63
        is_share = isinstance(max_memory, float) and 0 < max_memory <= 1
        wanted = "None, a number of bytes above 1, or a share as a float above 0 and up to 1.0"
        _require("max_memory", max_memory, max_memory is None or is_bytes or is_share, wanted)
        is_count = type(max_batch) is int and 1 <= max_batch <= _LARGEST_BATCH
        _require("max_batch", max_batch, is_count, f"1 to {_LARGEST_BATCH}")
        _require("kv_dtype", kv_dtype, kv_dtype in (None, FP8), f"None or {FP8}")
        is_model = isinstance(draft, nn.Module)
        _require("draft", draft, is_model or draft in (None, "ngram"), 'None, "ngram" or a model')
        is_tokenizer = tokenizer is None or all(
            hasattr(tokenizer, x) for x in ("vocab_size", "decode")
        )
        _require("tokenizer", tokenizer, is_tokenizer, "None or a tokenizer of transformers")
        try:
            self._model = language_model_in(model)
            inner = language_model_in(draft) if isinstance(draft, nn.Module) else draft
        except Unsupported as unsupported:
            raise unsupported.for_engine() from None
        from ._loop import Loop
        from ._server import Server

        most = int(max_memory) if is_bytes and max_memory else max_memory
        loop = Loop(max_batch, kv_dtype, most, shares_pages=bool(prefix_cache))
        self._server, self._tokenizer = Server(self._model, inner, loop), tokenizer
        self._trained_length = _trained_length(self._model.config.get_text_config())
        self._reading = threading.Lock()  # a tokenizer takes one caller at a time
        if ignored := ignored_defaults(self._model.generation_config):
            cause = f"warpsmith.Engine does not apply the model's default `{'`, `'.join(ignored)}`."
            warnings.warn(f"{cause} warpsmith.generate does.", FallbackWarning, stacklevel=2)

    def _check_adapter(self, name: str) -> None:
        from ._twin import NO_ADAPTER, is_adapted

        names = [*getattr(self._model, "peft_config", ()), NO_ADAPTER]
        if name not in names:
            raise BadRequest(ValueError, f"`adapter` is {name!r}", f"None or one of {names}")
        # PEFT merges all layers or none, so the first tells.
        if getattr(next(filter(is_adapted, self._model.modules()), None), "merged_adapters", None):
            raise BadRequest(ValueError, f"`adapter` is {name!r}", "None while adapters are merged")

    def _check_length(self, prompt: int, new: int) -> None:
        loop = self._server.loop
        known = loop.survey.longest and loop.survey.longest + 1
        longest = min(filter(None, (known, self._trained_length)), default=None)
        if longest is not None and prompt + new > longest:
            came = f"the prompt and `max_new_tokens` are {prompt} + {new} tokens"
            raise BadRequest(ValueError, came, f"at most the model's {longest}")
        if shortage := loop.shortage(prompt + new):
            wanted = "fewer tokens, or a larger `max_memory`"
            raise BadRequest(ValueError, f"{prompt} + {new} tokens {shortage}", wanted)

    def _request(self, prompt: Any, given: Mapping[str, Any]) -> "Request":
        from ._requests import Request
        from ._text import StopStrings, tokens_of

        with self._reading:
            tokens = tokens_of(prompt, self._tokenizer, self._server.known_tokens)
        settings, strings, seed, n = read_options(given, self._model.generation_config, len(tokens))
        if strings and self._tokenizer is None:
            raise BadRequest(ValueError, "`stop_strings` is given", "a tokenizer for the engine")
        if settings.adapter is not None:
            self._check_adapter(settings.adapter)
        self._check_length(len(tokens), settings.new_tokens)
        if seed is None and settings.rule.temperature > 0:
            seed = int(torch.randint(2**62, (), device="cpu"))
        sequences = [Sequence(tokens, settings, stream_of(int(seed or 0), i)) for i in range(n)]
        for sequence in sequences if strings else ():
            sequence.stops = StopStrings(self._tokenizer, strings, sequence.tokens)
        return Request(sequences, self._tokenizer, self._server.cancel)

    def submit(self, prompt: Any, **options: Any) -> "Request":
        """Starts on one prompt, and returns at once. Any thread may call it.

        The prompt and the options are as for `generate`.
        """
        try:
            request = self._request(prompt, options)
        except BadRequest as bad:
            raise bad.kind(f"warpsmith.Engine.submit: {bad}") from None
        self._server.add([request])
        return request

    def generate(
        self,
        prompts: Iterable[Any],
        options: Iterable[Mapping[str, Any] | None] | None = None,
        **shared: Any,
    ) -> list["Result"]:
        """One result for each prompt, in their order. A bad one raises before any work begins.

        Args:
            prompts: Each is a list of token ids or, with a tokenizer, text or chat messages.
            options: A dictionary for each prompt. It goes over `shared`, and that over the model's
                `generation_config`.
            shared: transformers' `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`,
                `top_k`, `top_p`, `min_p`, `repetition_penalty`, `eos_token_id` and `stop_strings`;
                and `seed`, `n`, `log_probs` and `adapter`.
        """
        name = "warpsmith.Engine.generate"
        if isinstance(prompts, str | Mapping):
            came = f"`prompts` is a {type(prompts).__name__}"
            raise TypeError(f"{name}: {came}; wanted a list of texts, of chats or of lists of ids")
        if isinstance(options, Mapping):
            wanted = "a list with one for each prompt, or keywords for all"
            raise TypeError(f"{name}: `options` is one dictionary; wanted {wanted}")
        prompts = list(prompts)
        each = [None] * len(prompts) if options is None else list(options)
        if len(each) != len(prompts):
            came = f"`options` has {len(each)} entries"
            raise ValueError(f"{name}: {came}; wanted one for each of the {len(prompts)} prompts")
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                if not isinstance(own, Mapping | None):
                    raise BadRequest(TypeError, f"its options are {own!r:.60}", "a dictionary")
                requests.append(self._request(prompt, {**shared, **(own or {})}))
            except BadRequest as bad:
                raise bad.kind(f"{name}: in prompt {index}, {bad}") from None
        self._wait_for(requests)
        return [request.result() for request in requests]

    def _wait_for(self, requests: list["Request"]) -> None:
        from transformers.utils.logging import tqdm

        ends = [request._end for request in requests]
        self._server.add(requests)
        try:
            progress = {
                "desc": "Generating",
                "unit": "prompt",
                "delay": _SECONDS_BEFORE_PROGRESS,
                "mininterval": 1,
            }
            for end in tqdm(as_completed(ends), total=len(ends), leave=False, **progress):
                end.result()
        except BaseException:
            for request in requests:
                request.cancel()
            wait(ends)
            raise

    def stats(self) -> Stats:
        """What the engine has done, and what it holds now."""
        loop, seconds = self._server.loop, self._server.seconds
        totals, scheduler = loop.totals, loop.scheduler
        return Stats(
            totals.tokens,
            totals.tokens / seconds if seconds else 0.0,
            len(scheduler.running),
            len(scheduler.waiting),
            sum(pool.size for pool in scheduler.pools),
            sum(pool.in_use for pool in scheduler.pools),
            totals.prefix_hits,
            totals.set_backs,
            totals.drafts,
            totals.drafts_accepted,
        )

    def release(self) -> None:
        """Waits for the requests in hand, and then frees the KV cache and the CUDA graphs. The next
        request takes them again.
        """
        self._server.release()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._server.cancel_all()
        self.release()


def _trained_length(config: Any) -> int | None:
    """Scaled angles reach further than the config's own length says."""
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    stretched = (rope.get("factor") or 0) * (
        rope.get("original_max_position_embeddings") or length or 0
    )
    return length and max(length, int(stretched))

"""What a call of `generate` asks for. transformers itself works that out, from its options and the
model's defaults, and then hands us what it would have given its own loop.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..ops.sampling import MOST_END_TOKENS, Rule
from ._own_loop import own_generate
from ._sequence import Settings
from ._unsupported import Unsupported

_OWN_OPTIONS = ("attention_mask", "generation_config", "streamer")
# These do nothing by themselves. The options that need a tokenizer are not for our loop.
_IDLE_OPTIONS = ("tokenizer", "assistant_tokenizer", "trust_remote_code")
_WITH_TOKENIZER = ("stop_strings", "token_healing")
# Those that transformers adds to the model's arguments.
_PREPARED = {
    "attention_mask",
    "position_ids",
    "cache",
    "past_key_values",
    "cache_position",
    "use_cache",
    "logits_to_keep",
}
_MOST_REMEMBERED = 64
_PAD_LEFT = 'Make the tokenizer with padding_side="left".'
# In the order in which the kernel applies them.
_PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": None,
    "MinNewTokensLengthLogitsProcessor": None,
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}


class Call(NamedTuple):
    prompts: Tensor  # on the CPU, padded on the left, and repeated for each sequence to return
    lengths: list[int]
    settings: Settings
    pad_token: int | None
    penalised: Tensor | None  # which of the prompts' tokens the repetition penalty counts
    most_drafts: int | None  # from the prompt's own n-grams
    repeats: int
    # Whether all but the first two fields hold for prompts of any length.
    is_general: bool


def _rule_of(processors: Any, config: Any, prompt_length: int) -> Rule:
    names = [type(processor).__name__ for processor in processors]
    if names != [name for name in _PROCESSORS if name in names]:
        unknown = [name for name in names if name not in _PROCESSORS] or ["another order"]
        raise Unsupported(f"the options need {', '.join(unknown)}")
    ends = config._eos_token_tensor
    options: dict[str, Any] = {
        "end_tokens": () if ends is None else tuple(ends.flatten().tolist()),
        "temperature": float(bool(config.do_sample)),
        "least_steps": max((config.min_length or 0) - prompt_length, config.min_new_tokens or 0, 0),
    }
    if len(options["end_tokens"]) > MOST_END_TOKENS:
        raise Unsupported(f"there are more than {MOST_END_TOKENS} end tokens")
    for name, processor in zip(names, processors, strict=True):
        if (fields := _PROCESSORS[name]) is not None:
            kind = int if fields[0] == "top_k" else float
            options[fields[0]] = kind(getattr(processor, fields[1]))
    return Rule(**options)


def _penalised(processors: Any, prompts: Tensor) -> Tensor:
    """Some releases of transformers count the padding, and others leave it out."""
    starts = (getattr(processor, "prompt_ignore_length", None) for processor in processors)
    start = torch.as_tensor(next((x for x in starts if x is not None), 0)).cpu()
    return (torch.arange(prompts.shape[1], device="cpu") >= start.reshape(-1, 1)).expand_as(prompts)


def _is_idle(name: str, value: object) -> bool:
    is_empty = value is None or value is False or (isinstance(value, list | dict) and not value)
    return is_empty or name in _IDLE_OPTIONS


def _check_loop(config: Any, criteria: Any, arguments: dict[str, Any]) -> None:
    mode = config.get_generation_mode().value
    others = (getattr(config, name, None) for name in ("assistant_early_exit", "use_mtp"))
    if mode == "assisted_generation" and not any(others):
        if (count := config.prompt_lookup_num_tokens) < 1:
            came = f"`prompt_lookup_num_tokens` is {count}"
            raise ValueError(f"warpsmith.generate: {came}; wanted at least 1")
    elif mode not in ("greedy_search", "sample"):
        raise Unsupported(f"the mode is {mode}")
    if config.prefill_chunk_size is not None and config.prefill_chunk_size < 1:
        came = config.prefill_chunk_size
        raise ValueError(f"warpsmith.generate: `prefill_chunk_size` is {came}; wanted at least 1")
    if config.return_dict_in_generate:
        raise Unsupported("`return_dict_in_generate` returns the model's own kind of cache")
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        raise Unsupported(f"the cache is {config.cache_implementation!r}")
    unknown = {type(criterion).__name__ for criterion in criteria}
    unknown -= {"MaxLengthCriteria", "EosTokenCriteria"}
    given = {name for name, value in arguments.items() if not _is_idle(name, value)}
    if unknown := unknown | (given - _PREPARED):
        raise Unsupported(f"the options need {', '.join(sorted(unknown))}")


def _lengths_of(prompts: Tensor, mask: Tensor | None) -> list[int]:
    if mask is None:
        return [prompts.shape[1]] * prompts.shape[0]
    mask = mask.cpu().long()
    if mask.shape != prompts.shape:
        raise ValueError(
            f"warpsmith.generate: `attention_mask` has shape {tuple(mask.shape)};"
            f" wanted that of `input_ids`, {tuple(prompts.shape)}"
        )
    lengths = mask.sum(1)
    padded_left = torch.arange(mask.shape[1], 0, -1, device="cpu") <= lengths[:, None]
    if not torch.equal(mask, padded_left.long()) or not lengths.all():
        raise Unsupported("the prompts are not padded on the left alone", _PAD_LEFT)
    return lengths.tolist()


def _ask_transformers(model: Any, input_ids: Tensor, options: dict[str, Any]) -> Call:
    for name, value in options.items():
        is_known = name in _OWN_OPTIONS or hasattr(model.generation_config, name)
        if not (is_known or _is_idle(name, value)):
            raise Unsupported(f"`{name}` is given")
    configs = options.get("generation_config"), model.generation_config
    for name in _WITH_TOKENIZER:
        if options.get(name, any(getattr(config, name, None) for config in configs)):
            raise Unsupported(f"`{name}` is given")
    if options.get("cache_implementation") == "paged":
        raise Unsupported("the cache is 'paged'")

    def in_place_of_the_loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Call:
        _check_loop(generation_config, stopping_criteria, model_kwargs)
        config, prompts = generation_config, input_ids.cpu().long()
        rule, pad = _rule_of(logits_processor, config, prompts.shape[1]), config._pad_token_tensor
        settings = Settings(
            config.max_length - prompts.shape[1], rule, chunk=config.prefill_chunk_size or 2**31
        )
        has_penalty = rule.repetition_penalty != 1
        has_own_lengths = config.max_new_tokens is not None and (
            not config.min_length or config.min_new_tokens is not None
        )
        return Call(
            prompts,
            _lengths_of(prompts, model_kwargs.get("attention_mask")),
            settings,
            None if pad is None else int(pad),
            _penalised(logits_processor, prompts) if has_penalty else None,
            config.prompt_lookup_num_tokens,
            config.num_return_sequences or 1,
            has_own_lengths and not has_penalty,
        )

    rest = {name: value for name, value in options.items() if name != "streamer"}
    return own_generate(model)(input_ids, **{**rest, "custom_generate": in_place_of_the_loop})  # type: ignore[no-any-return]


def _frozen(value: Any) -> Any:
    """It raises TypeError for anything whose contents it cannot see."""
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    if type(value) in (list, tuple):
        return tuple(map(_frozen, value))
    if type(value) is GenerationConfig:
        value = {name: x for name, x in vars(value).items() if x is not None}
    if type(value) is dict:
        return tuple(value), _frozen(list(value.values()))
    raise TypeError


class CallReader:
    """transformers takes milliseconds to read the options, so its answers are remembered."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Call] = {}

    def read(self, model: Any, input_ids: Tensor | None, options: dict[str, Any]) -> Call:
        if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or input_ids.numel() == 0:
            raise Unsupported("`input_ids` is not a matrix of tokens")
        if input_ids.dtype not in (torch.int32, torch.int64):
            came = f"`input_ids` has dtype {input_ids.dtype}"
            raise TypeError(f"warpsmith.generate: {came}; wanted int64")
        plain = {
            name: x for name, x in options.items() if name not in ("attention_mask", "streamer")
        }
        try:
            key = _frozen([plain, model.generation_config])
        except TypeError:
            return _ask_transformers(model, input_ids, options)
        if (known := self._known.get(key)) is not None:
            prompts, mask = input_ids.cpu().long(), options.get("attention_mask")
            # Without a mask, transformers may take some tokens for padding.
            if isinstance(mask, Tensor) or (mask is None and not _has_padding(prompts, known)):
                lengths = [x for x in _lengths_of(prompts, mask) for _ in range(known.repeats)]
                if known.repeats > 1:
                    prompts = prompts.repeat_interleave(known.repeats, 0)
                return known._replace(prompts=prompts, lengths=lengths)
        call = _ask_transformers(model, input_ids, options)
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        if call.is_general:
            self._known[key] = call._replace(prompts=call.prompts.new_empty(0), lengths=[])
        return call


def _has_padding(prompts: Tensor, call: Call) -> bool:
    return call.pad_token is not None and bool((prompts == call.pad_token).any())

"""What a call of `generate` asks for. transformers itself works that out, from its options and the
model's defaults, and then hands us what it would have given its own loop.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.decoding import MOST_END_TOKENS, Rule
from ._own_loop import own_generate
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


@dataclass(frozen=True)
class Request:
    device: torch.device  # of the result
    prompts: Tensor  # on the CPU, padded on the left, and repeated for each sequence to return
    lengths: Tensor
    new_tokens: int
    rule: Rule
    pad_token: int
    streamer: Any
    penalised: Tensor  # which of the prompts' tokens the repetition penalty counts
    chunk: int  # the most positions of each prompt to run at once
    kv_dtype: torch.dtype | None = None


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
    if mode not in ("greedy_search", "sample"):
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


def _lengths_of(prompts: Tensor, mask: Tensor | None) -> Tensor:
    mask = torch.ones_like(prompts) if mask is None else mask.cpu().long()
    if mask.shape != prompts.shape:
        raise ValueError(
            f"warpsmith.generate: `attention_mask` has shape {tuple(mask.shape)};"
            f" wanted that of `input_ids`, {tuple(prompts.shape)}"
        )
    lengths = mask.sum(1)
    padded_left = torch.arange(mask.shape[1], 0, -1, device="cpu") <= lengths[:, None]
    if not torch.equal(mask, padded_left.long()) or not lengths.all():
        raise Unsupported("the prompts are not padded on the left alone", _PAD_LEFT)
    return lengths


def read_request(model: Any, input_ids: Tensor | None, options: dict[str, Any]) -> Request:
    if not isinstance(input_ids, Tensor) or input_ids.dim() != 2 or input_ids.numel() == 0:
        raise Unsupported("`input_ids` is not a matrix of tokens")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"warpsmith.generate: `input_ids` has dtype {input_ids.dtype}; wanted int64"
        )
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
    ) -> Request:
        _check_loop(generation_config, stopping_criteria, model_kwargs)
        prompts, pad = input_ids.cpu().long(), generation_config._pad_token_tensor
        return Request(
            input_ids.device,
            prompts,
            _lengths_of(prompts, model_kwargs.get("attention_mask")),
            generation_config.max_length - prompts.shape[1],
            _rule_of(logits_processor, generation_config, prompts.shape[1]),
            0 if pad is None else int(pad),
            options.get("streamer"),
            _penalised(logits_processor, prompts),
            generation_config.prefill_chunk_size or prompts.shape[1],
        )

    rest = {name: value for name, value in options.items() if name != "streamer"}
    return own_generate(model)(input_ids, **{**rest, "custom_generate": in_place_of_the_loop})

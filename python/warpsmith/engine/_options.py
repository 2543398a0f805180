"""A request's options, over the model's defaults. A bad one is refused before any work begins."""

import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..ops.sampling import MOST_END_TOKENS, Rule
from ._sequence import Settings

MOST_COMPLETIONS = 4096


class BadRequest(Exception):  # noqa: N818 (the caller raises `kind`, and says which request it was)
    def __init__(self, kind: type[Exception], came: str, wanted: str) -> None:
        super().__init__(f"{came}; wanted {wanted}")
        self.kind = kind


def _is_whole(x: Any) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def _is_real(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x)


def _each(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple | set | frozenset) else [x]


class _Option(NamedTuple):
    default: Any  # transformers' own, where it has the option
    holds: Callable[[Any], bool]
    wanted: str


def _count(default: int, least: int) -> _Option:
    return _Option(default, lambda x: _is_whole(x) and x >= least, f"an integer, {least} or more")


def _share(default: float) -> _Option:
    return _Option(default, lambda x: _is_real(x) and 0 <= x <= 1, "a number from 0 to 1")


_FLAG = _Option(False, lambda x: isinstance(x, bool), "True or False")
_OPTIONS = {
    "max_new_tokens": _count(20, 1),
    "min_new_tokens": _count(0, 0),
    "do_sample": _FLAG,
    "temperature": _Option(1.0, lambda x: _is_real(x) and x >= 0, "a finite number, 0 or more"),
    "top_k": _count(50, 0),
    "top_p": _share(1.0),
    "min_p": _share(0.0),
    "repetition_penalty": _Option(
        1.0, lambda x: _is_real(x) and 1e-30 < x < 1e30, "a positive number"
    ),
    "eos_token_id": _Option(
        (), lambda x: all(map(_is_whole, _each(x))), "a token or a list of them"
    ),
    "stop_strings": _Option(
        (),
        lambda x: all(isinstance(y, str) and y for y in _each(x)),
        "text or a list of it, none empty",
    ),
    "seed": _Option(None, _is_whole, "an integer"),
    "n": _Option(
        1, lambda x: _is_whole(x) and 1 <= x <= MOST_COMPLETIONS, f"1 to {MOST_COMPLETIONS}"
    ),
    "log_probs": _FLAG,
    "adapter": _Option(None, lambda x: isinstance(x, str), "an adapter's name"),
}
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# A model's defaults that would change its tokens, with the values at which they do not.
_IGNORED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "guidance_scale", "top_h")),
}


class Options(NamedTuple):
    settings: Settings
    stop_strings: list[str]
    seed: int | None
    n: int


def ignored_defaults(config: Any) -> list[str]:
    return [
        name
        for name, idle in _IGNORED.items()
        if getattr(config, name, None) not in (None, idle, [])
    ]


def read_options(given: Mapping[str, Any], config: Any, prompt_length: int) -> Options:
    """None turns an option off, even if the model's `generation_config` has it."""
    if unknown := given.keys() - _OPTIONS.keys():
        raise BadRequest(
            TypeError, f"`{min(map(str, unknown))}` is given", "only " + ", ".join(_OPTIONS)
        )
    x: dict[str, Any] = {}
    for name, (default, holds, wanted) in _OPTIONS.items():
        value = given[name] if name in given else getattr(config, name, None)
        if value is not None and not holds(value):
            raise BadRequest(ValueError, f"`{name}` is {value!r}", wanted)
        is_off = name == "top_k" and name in given
        x[name] = value if value is not None else 0 if is_off else default
    has_limit = given.get("max_new_tokens") or getattr(config, "max_new_tokens", None)
    if not has_limit and (most := getattr(config, "max_length", None)):
        if most <= prompt_length:
            came = f"the prompt has {prompt_length} tokens, and the model's `max_length` is {most}"
            raise BadRequest(ValueError, came, "`max_new_tokens`")
        x["max_new_tokens"] = most - prompt_length
    ends = tuple(map(int, _each(x["eos_token_id"])))
    if x["min_new_tokens"] and len(ends) > MOST_END_TOKENS:
        wanted = f"at most {MOST_END_TOKENS} with `min_new_tokens`"
        raise BadRequest(ValueError, f"`eos_token_id` has {len(ends)} tokens", wanted)
    # Otherwise a forgotten `do_sample` would quietly give one text n times.
    if not x["do_sample"] and x["n"] > 1:
        raise BadRequest(ValueError, f"`n` is {x['n']}", "1, or do_sample=True")
    may_have_forgotten = not x["do_sample"] and "do_sample" not in given and x["temperature"] > 0
    if may_have_forgotten and (idle := [name for name in _FOR_SAMPLING if given.get(name)]):
        cause = f"warpsmith.Engine decodes greedily, and so ignores `{'`, `'.join(idle)}`."
        warnings.warn(f"{cause} Pass do_sample=True to sample.", stacklevel=4)
    filters: Any = float(x["temperature"]), int(x["top_k"]), float(x["top_p"]), float(x["min_p"])
    rule = Rule(
        float(x["repetition_penalty"]), ends, int(x["min_new_tokens"]), *filters * x["do_sample"]
    )
    settings = Settings(int(x["max_new_tokens"]), rule, x["log_probs"], x["adapter"])
    return Options(settings, _each(x["stop_strings"]), x["seed"], int(x["n"]))

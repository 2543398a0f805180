"""Attention, through transformers' `AttentionInterface`, which every family's own code calls.

Only the attention modules are told to use our entry. The model's config still says "sdpa", so the
model makes that implementation's masks, and other models and saved files are not affected.
"""

import dis
import functools
import inspect
from collections.abc import Sequence
from types import CodeType
from typing import Any

from torch import Tensor, nn
from transformers import cache_utils
from transformers.activations import ClassInstantier
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from ..ops._op import constant_when_compiled
from ._masks import make_mask
from ._patching import is_original
from .patterns.attention import attend
from .recording import (
    HANDLERS,
    METHOD_HANDLERS,
    Recorder,
    Symbol,
    Unrecognized,
    evaluated,
    facts,
    wrap,
)

NAME = "warpsmith"
GIVES = "scaled_dot_product_attention"
# Keywords that change the result, or that "sdpa" answers with an error or a warning.
_NOT_OURS = ("cache", "head_mask", "output_attentions", "s_aux", "softcap")
# What a linear attention layer asks its cache, and the answers of one that holds nothing yet.
STATE_QUESTIONS = {
    "has_previous_state": False,
    "get_conv_state": None,
    "get_recurrent_state": None,
    "get_recurrent_states_to_keep": 0,
}
_STATE_UPDATES = ("update_conv_state", "update_recurrent_state")


class ConfigView:
    """A module's config, with our name in place of "sdpa". Users' pickles name this class."""

    __slots__ = ("shared",)
    shared: Any

    def __init__(self, config: Any) -> None:
        object.__setattr__(self, "shared", config)

    @property
    def _attn_implementation(self) -> Any:
        chosen = self.shared._attn_implementation
        return NAME if chosen == "sdpa" else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.shared, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self.shared,)


@constant_when_compiled
def is_sdpa_original() -> bool:
    return is_original(ALL_ATTENTION_FUNCTIONS["sdpa"])


def any_given(keywords: dict[str, Any], names: Sequence[str]) -> bool:
    for name in names:  # noqa: SIM110 (a generator would cost every layer's call)
        if keywords.get(name) is not None and keywords[name] is not False:
            return True
    return False


def reason_to_leave(module: Any) -> str | None:
    """The model makes its masks for one implementation, and we read those of "sdpa"."""
    chosen = (module.config.shared if is_installed(module) else module.config)._attn_implementation
    return None if chosen == "sdpa" else f"its attention is {chosen!r}; ours stands in for 'sdpa'"


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' own for "sdpa"."""
    if any_given(kwargs, _NOT_OURS) or not is_sdpa_original():
        kwargs = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **kwargs}
        if position_bias is not None:
            kwargs["position_bias"] = position_bias
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **kwargs)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return attend(query, key, value, attention_mask, dropout, causal, scaling, position_bias), None


ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)
ALL_MASK_ATTENTION_FUNCTIONS.register(NAME, make_mask)


def _interface(recorder: Recorder, method: Any, *args: Any) -> Any:
    """A recording follows our functions and the plain formula, and calls the others as they are."""
    function = recorder.evaluate(method, *args)
    real = function._view_value
    if real.__module__.startswith("warpsmith.") or real.__name__ == "eager_attention_forward":
        return function
    return lambda *args, **kwargs: recorder.call_unrecorded(function, args, kwargs)


def _update(
    recorder: Recorder, cache: Symbol, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """These caches change nothing but themselves."""
    tape = recorder.tape
    given = tape.argument((cache, key, value, *args))
    update = tape.add("update", given, tape.argument(kwargs), kind=tuple)
    update.meta.update(rank=facts.rank_of(given[1]), dtype=facts.dtype_of(given[1]))
    return tuple(Symbol(tape, update)[i] for i in range(2))


def _ask_cache(name: str, recorder: Recorder, cache: Symbol, *args: Any, **kwargs: Any) -> Any:
    """The guards ask before the layer runs, so the layer must not have changed the answer yet."""
    is_written = any(node.target in _STATE_UPDATES for node in recorder.tape.graph.nodes)
    if is_written and name.endswith("_state"):
        raise Unrecognized("reads a cache that it has written to")
    expression, answer = recorder.tape.method_call(cache._node, name, args, kwargs)
    return wrap(recorder, answer, expression)


def _update_state(name: str, recorder: Recorder, *args: Any, **kwargs: Any) -> Symbol:
    tape = recorder.tape
    given = tape.argument(args)
    known = {"rank": facts.rank_of(given[1]), "dtype": facts.dtype_of(given[1])}
    return Symbol(tape, tape.add(name, given, tape.argument(kwargs), **known))


def follow(method: Any) -> None:
    """Lets recordings look a function up through this method of one of transformers' registries."""
    HANDLERS[method] = lambda recorder, *args: _interface(recorder, method, *args)


follow(AttentionInterface.get_interface)
follow(AttentionInterface.__getitem__)
for _cache in (cache_utils.DynamicCache, cache_utils.StaticCache):
    METHOD_HANDLERS[_cache, "update"] = _update
    for _name in STATE_QUESTIONS:
        METHOD_HANDLERS[_cache, _name] = functools.partial(_ask_cache, _name)
    for _name in _STATE_UPDATES:
        METHOD_HANDLERS[_cache, _name] = functools.partial(_update_state, _name)
evaluated(ClassInstantier.__getitem__)  # as in ACT2FN["silu"]
evaluated(is_sdpa_original)


def _may_ask_for_sdpa(code: CodeType) -> bool:
    """Itself, or in a function that it gives the config to. Our name would take another path."""
    groups = (x if isinstance(x, tuple | frozenset) else [x] for x in code.co_consts)
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    return any("sdpa" in group for group in groups) or any(
        (step.opname, step.argval) == ("LOAD_ATTR", "config")
        and steps[i + 1].opname != "LOAD_ATTR"
        and not {"getattr", "hasattr"} & {str(x.argval) for x in steps[i - 3 : i]}
        for i, step in enumerate(steps)
    )


@functools.cache
def _calls_the_interface(kind: Any) -> bool:
    methods = inspect.getmembers(kind, inspect.isfunction)
    functions = (inspect.unwrap(method) for name, method in methods if name != "__init__")
    codes = [
        x.__code__
        for x in functions
        if inspect.isfunction(x) and not x.__module__.startswith("torch.")
    ]
    calls = any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)
    return calls and not any(map(_may_ask_for_sdpa, codes))


def is_attention(module: nn.Module) -> bool:
    kind: Any = type(module)
    is_model = hasattr(kind, "base_model_prefix")
    return "config" in vars(module) and not is_model and _calls_the_interface(kind)


def is_installed(module: nn.Module) -> bool:
    return isinstance(vars(module).get("config"), ConfigView)


def install(module: nn.Module) -> None:
    if not is_installed(module):
        vars(module)["config"] = ConfigView(module.config)


def uninstall(module: nn.Module) -> None:
    if is_installed(module):
        vars(module)["config"] = vars(module)["config"].shared

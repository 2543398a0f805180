"""Attention, through transformers' `AttentionInterface`, which every family's own code calls.

Only the attention modules are told to use our entry. The model's config still says "sdpa", so the
model makes that implementation's masks, and other models and saved files are not affected.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Sequence
from types import CodeType
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...ops._op import constant_when_compiled
from ...ops.attention import scaled_dot_product_attention
from .._guards import is_in_torch
from .._parts import leaves_attention
from .._patching import is_original

NAME = "warpsmith"
# Keywords that change the result, or that "sdpa" answers with an error or a warning.
_NOT_OURS = ("cache", "head_mask", "output_attentions", "position_bias", "s_aux", "softcap")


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


def refusal(module: Any) -> str | None:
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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' own for "sdpa". Padding, windows and packed samples are all in the mask."""
    if any_given(kwargs, _NOT_OURS) or not is_sdpa_original() or leaves_attention(query, dropout):
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, **kwargs}
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)
    asked = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = False
    if attention_mask is None and asked and query.shape[2] > 1:
        is_causal = True
    if is_causal and key.shape[2] > query.shape[2]:  # a static cache's empty places
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    is_grouped = getattr(module, "num_key_value_groups", 1) > 1
    output = scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scaling, is_grouped
    )
    return output.transpose(1, 2).contiguous(), None


def _mask(*args: Any, **kwargs: Any) -> Any:
    return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](*args, **kwargs)


ALL_ATTENTION_FUNCTIONS.register(NAME, attention_forward)
ALL_MASK_ATTENTION_FUNCTIONS.register(NAME, _mask)


def _may_ask_for_sdpa(code: CodeType) -> bool:
    """Itself, or in a function that it gives the config to. Our name would take another path."""
    groups = (x if isinstance(x, tuple | frozenset) else [x] for x in code.co_consts)
    instructions = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    return any("sdpa" in group for group in groups) or any(
        (one.opname, one.argval) == ("LOAD_ATTR", "config") and following.opname != "LOAD_ATTR"
        for one, following in itertools.pairwise(instructions)
    )


@functools.cache
def _calls_the_interface(kind: Any) -> bool:
    methods = inspect.getmembers(kind, inspect.isfunction)
    functions = (inspect.unwrap(method) for name, method in methods if name != "__init__")
    codes = [
        x.__code__ for x in functions if inspect.isfunction(x) and not is_in_torch(x.__globals__)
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

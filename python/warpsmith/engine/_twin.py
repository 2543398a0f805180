"""A copy of a model that shares its tensors. The engine changes that, and never the model."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from ..models import experts_interface
from ..models._bound import BoundMethod
from ..models._experts import is_experts
from ..models._linear_attention import STATES
from ..models.interfaces import ConfigView

# PEFT's name for the base model alone.
NO_ADAPTER = "__base__"


def is_adapted(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and hasattr(module, "_active_adapter")


def is_rotary(module: nn.Module) -> bool:
    if not type(module).__name__.endswith("RotaryEmbedding"):
        return False
    return list(inspect.signature(type(module).forward).parameters)[2:3] == ["position_ids"]


def _use_adapter(twin: Any, adapter: str) -> None:
    """As PEFT's `set_adapter`, which would also change which of the shared weights train."""
    names = [] if adapter == NO_ADAPTER else [adapter]
    if hasattr(twin, "_adapters"):  # a wrapper, which may have nothing saved for that adapter
        names = [name for name in names if name in twin._adapters]
    vars(twin).update(_active_adapter=names, _disable_adapters=not names)


def twin_of(
    model: nn.Module,
    attention: str,
    forward_for: Callable[[nn.Module], Any],
    *,
    evaluates: bool,
    adapter: str | None = None,
) -> Any:
    """Its configs name that attention function. It has no hooks, and no patches on instances."""
    made: dict[int, Any] = {}

    def of_config(config: Any) -> Any:
        config = config.shared if isinstance(config, ConfigView) else config
        if id(config) not in made and hasattr(config, "sub_configs"):
            twin = made[id(config)] = copy.copy(config)
            for name in config.sub_configs:
                setattr(twin, name, of_config(getattr(config, name, None)))
            twin._attn_implementation_internal = attention
        return made.get(id(config), config)

    def of_module(module: Any) -> Any:
        if module is None or id(module) in made:
            return made.get(id(module))
        twin = made[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update(
            vars(module),
            _modules={name: of_module(child) for name, child in module._modules.items()},
            _buffers=dict(module._buffers),
            _forward_hooks=OrderedDict(),
            _forward_pre_hooks=OrderedDict(),
        )
        for name in ("forward", "_compiled_call_impl"):
            state.pop(name, None)
        for name in ("config", "text_config"):
            if name in state:
                state[name] = of_config(state[name])
        if is_experts(module):
            experts_interface.install(twin)
        if "gradient_checkpointing" in state:
            state["gradient_checkpointing"] = False
        if evaluates:
            state["training"] = False
        if adapter is not None and is_adapted(module):
            _use_adapter(twin, adapter)
        if forward := forward_for(module):
            state["forward"] = BoundMethod(forward, twin, "forward")
        return twin

    try:
        return of_module(model)
    finally:
        made.clear()  # the two functions refer to themselves, and would keep the twin alive


def logits_of(
    twin: Any, tokens: Any, positions: Any, cache: Any, states: Any, kept: Any = None
) -> Any:
    """`[tokens, vocabulary]`, or those of the tokens whose indices are `kept`."""
    names = inspect.signature(type(twin).forward).parameters
    keywords = {"cache" if "cache" in names else "past_key_values": cache, "use_cache": True}
    if states is not None:
        keywords[STATES] = states
    if kept is not None and "logits_to_keep" in names:
        keywords["logits_to_keep"], kept = kept, None
    output = twin(
        input_ids=tokens[None], position_ids=positions[None], return_dict=True, **keywords
    )
    return output.logits[0] if kept is None else output.logits[0, kept]

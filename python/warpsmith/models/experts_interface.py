"""`moe`, through transformers' `ExpertsInterface`, which every family's experts call.

Only those modules are told to use our entry. What it does not take goes to the implementation that
the model's config names.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..ops._checks import product_dtype
from ..ops._op import constant_when_compiled, is_plain
from ..ops.moe import MOE, Gate, moe_arguments
from . import interfaces
from ._experts import STACKS, is_quantized, stack_in
from ._gates import NotedGate, gate_of
from ._patching import is_original
from .interfaces import NAME, ConfigView
from .patterns.experts import Experts
from .recording import HANDLERS, Recorder, Symbol, facts

GIVES = "moe"
# They all compute the module's own formula, in PyTorch.
_PLAIN = (None, "eager", "auto", "batched_mm", "grouped_mm")


class ExpertsConfigView(ConfigView):
    """Users' pickles name this class."""

    __slots__ = ("noted",)
    noted: NotedGate
    _experts_implementation = NAME

    def __init__(self, config: Any, noted: NotedGate) -> None:
        super().__init__(config)
        object.__setattr__(self, "noted", noted)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertsConfigView, (self.shared, self.noted)


def _gate(module: Any) -> Gate | None:
    if torch.compiler.is_dynamo_compiling():
        return module.config.noted.for_compiler(module)  # type: ignore[no-any-return]
    return gate_of(module)


def refusal(module: Any) -> str | None:
    """Why `moe` is not what the module computes, or None."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "its experts have no gate, or have a norm of their own"
    return None if _gate(module) else "its experts' gate is not one that `moe` has"


def _chosen(module: Any) -> Any:
    config = module.config
    return (config.shared if isinstance(config, ConfigView) else config)._experts_implementation


@constant_when_compiled
def _is_plain_choice(name: Any) -> bool:
    return name in _PLAIN and (name in _PLAIN[:2] or is_original(ALL_EXPERTS_FUNCTIONS[name]))


def reason_to_leave(module: Any) -> str | None:
    if is_quantized(module) or _is_plain_choice(_chosen(module)):
        return refusal(module)
    return f"its experts run {_chosen(module)!r}, which is not transformers' own PyTorch code"


def _fits(stack: Any, input: Tensor) -> bool:
    return not isinstance(stack, Tensor) or (
        is_plain(stack) and product_dtype(stack) == product_dtype(input)
    )


def arguments_for(
    module: Any, input: Tensor, experts: Tensor, weights: Tensor, residual: Tensor | None
) -> list[Any] | None:
    """Those of the op `moe` without its variant, if it takes the call."""
    if reason_to_leave(module):
        return None
    gate_up, down = (stack_in(module, name) for name in STACKS)
    if not (_fits(gate_up, input) and _fits(down, input)):
        return None
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    return moe_arguments(input, gate_up, down, (experts, weights, *biases, residual), _gate(module))


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    """As transformers' own, it returns the input's dtype under autocast too."""
    given = hidden_states, top_k_index, top_k_weights
    output: Tensor
    if arguments := arguments_for(module, *given, residual):
        output = MOE.call(*arguments, None)
        return output if residual is not None else output.to(hidden_states.dtype)
    if is_quantized(module):
        cause = reason_to_leave(module)
        raise RuntimeError(f"warpsmith cannot run this quantised {type(module).__name__}: {cause}")
    own = ALL_EXPERTS_FUNCTIONS.get(_chosen(module), type(module).forward.__wrapped__)
    output = own(module, *given)
    return output if residual is None else residual + output


def _as_one_node(recorder: Recorder, module: Any, *args: Any, **kwargs: Any) -> Symbol:
    """The module then decides at each call, so the recording needs no guard on it."""
    tape = recorder.tape
    names = "hidden_states", "top_k_index", "top_k_weights"
    given = tape.argument((module, *args, *(kwargs[name] for name in names[len(args) :])))
    node = tape.add(Experts(experts_forward), given, pure=True, kind=Tensor, rank=2)
    node.meta["dtype"] = facts.dtype_of(given[1])
    return Symbol(tape, node)


ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
HANDLERS[experts_forward] = _as_one_node
interfaces.follow(type(ALL_EXPERTS_FUNCTIONS).get_interface)


def is_installed(module: Any) -> bool:
    return isinstance(module.config, ExpertsConfigView)


def install(module: Any) -> None:
    config = module.config.shared if is_installed(module) else module.config
    vars(module)["config"] = ExpertsConfigView(config, NotedGate.of(module))


def uninstall(module: Any) -> None:
    """Quantised experts have no other implementation."""
    if is_installed(module) and not is_quantized(module):
        vars(module)["config"] = module.config.shared

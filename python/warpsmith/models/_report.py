"""What `explain` says of a model: first what costs time or memory, then what runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from . import _lora, _patching
from ._experts import is_experts
from ._linear_attention import NO_WAY_BACK, is_linear_attention
from ._optimize import interface_of, reason_to_leave, rule_for
from ._quantize import unquantized_weights
from ._quantized_linear import QuantizedLinear
from ._quantized_module import QuantizedModule, QuantizedStack
from ._rules import FUSES_LOSS, NO_WORK, Rule, release_refusal

_NO_RULE = "there is no rule for this exact type"
_IDLE = (nn.Dropout, nn.Identity, nn.Flatten, nn.ReLU)
_MOST_KINDS = 12
# Each says what costs a model on a GPU time, or gives None. The engine adds its own.
COSTS: list[Callable[[nn.Module], str | None]] = []


class Entry(NamedTuple):
    type: str
    reason: str


def _grouped(entries: dict[str, Entry]) -> list[str]:
    first = {entry: name or "the model" for name, entry in reversed(entries.items())}
    lines = [
        f"  {count:>4} {entry.type} ({first[entry]}{', …' * (count > 1)}): {entry.reason}"
        for entry, count in Counter(entries.values()).most_common()
    ]
    more = [f"       and {len(lines) - _MOST_KINDS} more kinds"] * (len(lines) > _MOST_KINDS)
    return lines[:_MOST_KINDS] + more


@dataclass(frozen=True, repr=False)
class ModelReport:
    """By name: the modules replaced, with what they now run; those left, with the cause; and, in a
    quantised model, the bytes of each weight that is not. `costs` has what slows the model down.
    """

    replaced: dict[str, Entry] = field(default_factory=dict)
    left: dict[str, Entry] = field(default_factory=dict)
    costs: list[str] = field(default_factory=list)
    unquantized: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, name: str) -> object:
        return vars(self)[name]

    def _unquantized_lines(self) -> Iterator[str]:
        kinds: dict[tuple[str, ...], list[str]] = {}
        for name in self.unquantized:
            kind = tuple(part for part in name.split(".") if not part.isdecimal())
            kinds.setdefault(kind, []).append(name)
        sizes = [(sum(map(self.unquantized.__getitem__, names)), names) for names in kinds.values()]
        for size, names in sorted(sizes, reverse=True)[:_MOST_KINDS]:
            yield f"  {len(names):>4} ({names[0]}{', …' * (len(names) > 1)}): {size:,} bytes"

    def __repr__(self) -> str:
        working = {name: entry for name, entry in self.left.items() if entry.reason != NO_WORK}
        sections = {
            "What costs time": [f"  - {cost}" for cost in self.costs],
            "Not quantised": list(self._unquantized_lines()),
            "Left": _grouped(working),
            "Replaced": _grouped(self.replaced),
        }
        lines = (line for title, body in sections.items() if body for line in (f"{title}:", *body))
        return "\n".join(lines) or "Nothing in this model does work that could be replaced."


def _is_adapter(module: nn.Module) -> bool:
    return bool(getattr(type(module), "adapter_layer_names", ()))


def _adapter_refusal(module: nn.Module) -> str | None:
    is_lora = _lora.is_lora(module)
    return _lora.refusal(module) if is_lora else "its adapter is not LoRA on a linear layer"


def _modules_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """An adapter counts as one module."""
    inside = None
    for name, module in model.named_modules():
        if inside is not None and name.startswith(inside):
            continue
        inside = f"{name}." if _is_adapter(module) else None
        if type(module) not in (nn.ModuleList, nn.ModuleDict, QuantizedStack):
            yield name, module


def _entry_for(module: nn.Module, rule: Rule | None) -> tuple[bool, str]:
    """Whether our code runs in it, and which, or why not."""
    if isinstance(module, QuantizedLinear):
        return False, "it runs `quantized_linear` already"
    if _is_adapter(module):
        cause = _adapter_refusal(module)
        return False, cause or "it runs within the module that holds it, if that is replaced"
    is_on = _patching.is_installed(module)
    if (interface := interface_of(module)) and interface.is_installed(module) and not is_on:
        cause = interface.reason_to_leave(module)
        return cause is None, cause or interface.GIVES
    if is_experts(module):
        return False, "`optimize` was not asked to replace it"
    if rule is None:
        if refusal := release_refusal(type(module).__module__.partition(".")[0]):
            return False, refusal
        holds_others = bool(module._modules) and not list(_patching.own_tensors(module))
        is_shell = hasattr(type(module), "get_input_embeddings") or hasattr(module, "peft_config")
        return False, NO_WORK if type(module) in _IDLE or (holds_others and is_shell) else _NO_RULE
    is_on = is_on and (FUSES_LOSS in vars(module)) == rule.is_loss
    is_obeyed = rule.is_recorded or _patching.is_original(type(module).forward)
    if is_on and is_obeyed and not rule.refusal(module):
        return True, rule.gives(module)
    if reason := reason_to_leave(module, rule):
        return False, reason
    if _patching.was_installed(module):
        return False, "something has taken our `forward` out; call `optimize` again"
    return False, "`optimize` was not asked to replace it"


def _costs_of(model: nn.Module, modules: dict[str, nn.Module]) -> Iterator[str]:
    def some(names: list[str]) -> str:
        return f"`{names[0]}`" + f" and {len(names) - 1} more" * (len(names) > 1)

    adapted = [name for name, x in modules.items() if _is_adapter(x) and _adapter_refusal(x)]
    if adapted:
        yield f"These layers' adapters are not fused: {some(adapted)}. For inference, merge them."
    if hooked := [name for name, module in modules.items() if name and _patching.has_hooks(module)]:
        yield f"Modules with hooks are not fused: {some(hooked)}."
    if _patching.has_global_hooks():
        yield "There is a global module hook, so no two layers are fused."
    for module in modules.values():
        rule = rule_for(module)
        if rule and (cause := rule.obstacle(module)):
            yield f"Training makes the whole logits: {cause}."
    if any(map(is_linear_attention, modules.values())):
        yield f"The engine's prefix cache and speculative decoding are off: {NO_WAY_BACK}."
    weights = [x for x in model.parameters() if x.is_floating_point()]
    largest = max(weights, key=torch.numel, default=None)
    if largest is not None and not largest.is_cuda:
        yield f"The model is on {largest.device}, where PyTorch's own kernels run."
    elif largest is not None:
        if largest.dtype == torch.float32:
            yield "Most float32 work stays with PyTorch. Use 16-bit weights, or autocast."
        yield from filter(None, (find(model) for find in COSTS))


def explain_model(model: nn.Module) -> ModelReport:
    modules = dict(_modules_of(model))
    report = ModelReport(costs=list(dict.fromkeys(_costs_of(model, modules))))
    for name, module in modules.items():
        is_replaced, reason = _entry_for(module, rule_for(module))
        (report.replaced if is_replaced else report.left)[name] = Entry(
            type(module).__name__, reason
        )
    if any(isinstance(module, QuantizedModule) for module in model.modules()):
        report.unquantized.update(unquantized_weights(model))
    return report

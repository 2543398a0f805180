"""`optimize`, `restore`, and the report on what they did."""

import functools
import importlib
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from . import _patching
from ._patching import Model
from ._quantize import QuantizedLinear
from ._rules import FUSES_LOSS, Rule, release_refusal
from .generation import forget_session

# The files of families/, by the package whose modules they know.
_FAMILIES = {
    "torch": ["plain"],
    "transformers": ["llama", "gpt2", "bert"],
    "timm": ["vit", "convnext"],
}


@functools.cache
def _rules_for(package: str) -> dict[str, Rule]:
    files = (f"{__package__}.families.{name}" for name in _FAMILIES.get(package, ()))
    rules = (rule for file in files for rule in importlib.import_module(file).RULES)
    return {name: rule for rule in rules for name in rule.types}


def _rule_for(module: nn.Module) -> Rule | None:
    kind = type(module)
    # FSDP2 gives a module a subclass that adds methods of its own, and no `forward`.
    if [base.__name__ for base in kind.__bases__[:-1]] == ["FSDPModule"]:
        kind = kind.__bases__[-1]
    package = kind.__module__.partition(".")[0]
    rules = {} if release_refusal(package) else _rules_for(package)
    return rules.get(f"{kind.__module__}.{kind.__qualname__}")


def _reason_to_leave(module: nn.Module, rule: Rule | None) -> str | None:
    if rule is None:
        if isinstance(module, QuantizedLinear):
            return "it runs `quantized_linear` already"
        package = type(module).__module__.partition(".")[0]
        return release_refusal(package) or "there is no rule for this exact type"
    if _patching.has_foreign_forward(module):
        return "something else has replaced its `forward`"
    return rule.reason_to_leave(module)


def optimize(model: Model, *, fused_loss: bool = True) -> Model:
    """Puts our fused ops into this one model, in place, and returns it. Nothing is compiled.

    Parameters and state dict keys stay as they are. `explain(model)` says what was replaced, and
    `restore` undoes it. With `fused_loss`, a causal language model in training mode that is given
    labels computes its `.logits` only if they are read.
    """
    _patching.check_model("optimize", model)
    for module in model.modules():
        rule = _rule_for(module)
        if rule is None:
            continue
        if rule.is_loss and not fused_loss:
            _restore_one(module)
            continue
        if _reason_to_leave(module, rule) is None:
            forward = rule.forward(type(module)) if rule.is_loss else rule.forward
            _patching.install(module, forward)
        if rule.is_loss and _patching.is_installed(module):
            module.__dict__[FUSES_LOSS] = True
    if not any(
        _patching.is_installed(m) or isinstance(m, QuantizedLinear) for m in model.modules()
    ):
        warnings.warn(
            f"warpsmith.optimize replaced nothing in this {type(model).__name__};"
            " warpsmith.explain(model) says why",
            stacklevel=2,
        )
    return model


def _restore_one(module: nn.Module) -> None:
    _patching.uninstall(module)
    # Trainers wrap a model's `forward`, which then cannot be taken out, but can be switched off.
    module.__dict__.pop(FUSES_LOSS, None)


def restore(model: Model) -> Model:
    """Undoes `optimize`, and frees the graphs and the cache that `generate` kept."""
    _patching.check_model("restore", model)
    for module in model.modules():
        _restore_one(module)
        forget_session(module)
    return model


class Entry(NamedTuple):
    type: str
    reason: str


@dataclass(frozen=True, repr=False)
class ModelReport:
    """Modules by name: those replaced, with what they now run, and those left, with the cause."""

    replaced: dict[str, Entry]
    left: dict[str, Entry]

    def __getitem__(self, name: str) -> dict[str, Entry]:
        return {"replaced": self.replaced, "left": self.left}[name]

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left", self.left)):
            lines.append(f"{title}: {len(entries)} modules")
            first = {entry: name for name, entry in reversed(entries.items())}
            for entry, count in Counter(entries.values()).items():
                where = (first[entry] or "the model") + (", …" if count > 1 else "")
                lines.append(f"  {count:>4} {entry.type} ({where}): {entry.reason}")
        return "\n".join(lines)


def explain_model(model: nn.Module) -> ModelReport:
    report = ModelReport({}, {})
    for name, module in model.named_modules():
        if type(module) in (nn.ModuleList, nn.ModuleDict):
            continue
        rule, kind = _rule_for(module), type(module).__name__
        if rule and _patching.is_installed(module) and (FUSES_LOSS in vars(module)) == rule.is_loss:
            report.replaced[name] = Entry(kind, rule.gives)
            continue
        unasked = "`optimize` was not asked to replace it"
        report.left[name] = Entry(kind, _reason_to_leave(module, rule) or unasked)
    return report

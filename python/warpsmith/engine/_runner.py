"""Runs a model's own `forward` on the tokens of one step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend
from ..models._experts import is_experts, stack_in
from ..models._fingerprint import Watch, fingerprint
from ..models._programs import EAGER, Programs, is_recordable
from ..models._quantized_linear import QuantizedLinear
from . import _fused
from ._attention import NAME, PagedCache, Prefill, Step, current_step, taking
from ._model import check_outside, checked_modules, kernel_refusal
from ._survey import Survey, survey_of
from ._twin import is_rotary, logits_of, twin_of
from ._unsupported import Unsupported

_DECODING = Programs(_fused.PASSES)
_USUAL_TOP_K = 8
_LAYERS = (nn.Linear, QuantizedLinear, nn.LayerNorm, nn.RMSNorm)
# `optimize`, trainers and transformers' own loop change these, and the twin does without them.
_NOT_IN_TWIN = (
    *("forward", "generate", "_forward_hooks", "_forward_pre_hooks", "_original_forward"),
    *("_replicate_for_data_parallel", "_cache", "rope_deltas", "generation_config"),
)


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    programs = EAGER if isinstance(current_step.get(), Prefill) else _DECODING
    return programs.forward(self, args, kwargs)


def _looked_up(self: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A rotary module's tables, in one kernel where its own code has about eight."""
    step = current_step.get()
    key = vars(self)["_warpsmith_place"], args, tuple(kwargs.items())
    if key not in step.tables:
        every = torch.arange(step.capacity, device=x.device).expand(*position_ids.shape[:-1], -1)
        made = type(self).forward(self, x, every, *args, **kwargs)
        step.tables[key] = torch.stack(made if isinstance(made, tuple) else (made,))
    tables = step.tables[key].index_select(-2, step.positions).unbind()
    return tables if len(tables) > 1 else tables[0]


def _forward_for(module: nn.Module) -> Callable[..., Any] | None:
    if is_rotary(module):
        return _looked_up
    kind: Any = type(module)
    is_recorded = kind in _LAYERS or (is_recordable(kind) and not is_experts(module))
    return _forward if is_recorded else None


def _versions_of(buffers: list[Tensor]) -> tuple[int, ...]:
    return tuple(x._version for x in buffers if not x.is_inference())


class Runner:
    """Made anew whenever requests come, so that nothing that is kept holds the model.

    If it `evaluates`, the model runs as in evaluation mode, whichever it is in.
    """

    def __init__(self, model: Any, *, evaluates: bool = False) -> None:
        self.model, self._evaluates = model, evaluates
        embedding = model.get_input_embeddings()
        weight: Tensor = (
            embedding.weight if type(embedding) is nn.Embedding else _plain_weight(embedding)
        )
        self.known_tokens, self._hidden = weight.shape
        self.device, self.dtype = weight.device, weight.dtype
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Unsupported(f"the model is {self.dtype}")
        is_reference = _backend.current() == "reference"
        self.has_kernels = not is_reference and kernel_refusal(self.device) is None
        self._twins: dict[str | None, Any] = {}

    @functools.cached_property
    def applies_softcap(self) -> bool:
        """transformers' "sdpa" has none, and we are to give what the model's own loop does."""
        return bool(self.model.config.get_text_config()._attn_implementation != "sdpa")

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        return checked_modules(self.model, self.device)

    def tensors(self) -> list[Tensor]:
        """All that the logits depend on."""
        members = ((x._parameters.values(), x._buffers.values()) for x in self.modules)
        tensors = {id(x): x for pair in members for part in pair for x in part if x is not None}
        return [x for x in tensors.values() if x.device == self.device]

    def survey(self) -> Survey:
        check_outside(self.model, self.device)
        head = self.model.get_output_embeddings()
        outside = {id(x) for x in head.modules()} if head is not None else set()
        inner = max(vars(x).get("out_features", 0) for x in self.modules if id(x) not in outside)
        survey = survey_of(self.model, self.device, evaluates=self._evaluates)
        widths = 4 * self._hidden + 2 * survey.heads_width + 3 * max(inner, 4 * self._hidden)
        if experts := next(filter(is_experts, self.modules), None):
            # Each of a token's slots has its activations, and its result.
            top_k = getattr(experts.config, "num_experts_per_tok", _USUAL_TOP_K)
            widths += top_k * sum(stack_in(experts, "down_proj").shape[1:])
        survey.token_bytes = widths * self.dtype.itemsize
        survey.weight_bytes = sum(x.nbytes for x in self.tensors())
        return survey

    def _twin(self, adapter: str | None) -> Any:
        if adapter not in self._twins:
            options = {"evaluates": self._evaluates, "adapter": adapter}
            twin = twin_of(self.model, NAME, _forward_for, **options)  # type: ignore[arg-type]
            for place, module in enumerate(filter(is_rotary, twin.modules())):
                vars(module)["_warpsmith_place"] = place
            self._twins[adapter] = twin
        return self._twins[adapter]

    def logits(
        self, step: Step, states: Any, tokens: Tensor, kept: Tensor | None, adapter: str | None
    ) -> Tensor:
        with taking(step):
            return logits_of(
                self._twin(adapter), tokens, step.positions, PagedCache(), states, kept
            )


def _plain_weight(embedding: Any) -> Any:
    """PEFT's wrappers would compute theirs."""
    return max(embedding.parameters(), key=Tensor.numel)


class Inspector:
    """Tells whether a model is still the one that was surveyed, in all but its tensors' values."""

    def __init__(self) -> None:
        self._fingerprint: Hashable = None
        self._watch: Watch | None = None
        self._children: list[nn.Module] = []
        self._buffers: list[Tensor] = []
        self._rest: Any = None

    def _cheap_facts(self) -> Any:
        # The rotary tables are made once, so a change in place to what they come from counts too.
        return list(map(type, self._children)), _versions_of(self._buffers)

    def has_changed(self, runner: Runner) -> bool:
        """Since the last call. It raises if the model is not one that graphs can hold."""
        check_outside(runner.model, runner.device)
        if self._watch and self._watch.is_same(runner.model) and self._cheap_facts() == self._rest:
            return False
        self.let_go()
        modules = runner.modules
        self._children = modules[1:]
        self._buffers = [x for module in modules if is_rotary(module) for x in module.buffers()]
        self._watch, self._rest = Watch(runner.model), self._cheap_facts()
        before, self._fingerprint = (
            self._fingerprint,
            (fingerprint(modules, _NOT_IN_TWIN), self._rest),
        )
        return self._fingerprint != before

    def let_go(self) -> None:
        """Of the model's modules."""
        self._watch, self._children, self._buffers = None, [], []

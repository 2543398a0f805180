"""Runs a model's own `forward` on the tokens of one step."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backend
from ..models._experts import is_experts, stack_in
from ..models._fingerprint import fingerprint
from ..models._programs import EAGER, Programs, is_recordable
from ..models._quantized_linear import QuantizedLinear
from . import _fused
from ._attention import NAME, Decode, PagedCache, Step, current_step, taking
from ._model import check_device, checked_modules
from ._survey import Survey, survey_of
from ._twin import is_rotary, logits_of, twin_of

_DECODING = Programs(_fused.PASSES)
_USUAL_TOP_K = 8
_LAYERS = (nn.Linear, QuantizedLinear, nn.LayerNorm, nn.RMSNorm)
# `optimize`, trainers and transformers' own loop change these, and the twin does without them.
_NOT_IN_TWIN = (
    *("forward", "generate", "_forward_hooks", "_forward_pre_hooks", "_original_forward"),
    *("_replicate_for_data_parallel", "_cache", "rope_deltas", "generation_config"),
)


def _forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    programs = _DECODING if isinstance(current_step.get(), Decode) else EAGER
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


class Runner:
    """Made anew for each call, so that nothing that is kept holds the model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.embedding = model.get_input_embeddings().weight
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.is_reference = _backend.current() == "reference"
        check_device(self.device, self.dtype)
        self._modules = checked_modules(model, self.device)
        # transformers' "sdpa" has no soft cap, and we are to give what the model's own loop does.
        self.applies_softcap = model.config.get_text_config()._attn_implementation != "sdpa"

    def fingerprint(self) -> Hashable:
        # The rotary tables are made once, so a change in place to what they come from counts too.
        buffers = (x for module in self._modules if is_rotary(module) for x in module.buffers())
        versions = tuple(x._version for x in buffers if not x.is_inference())
        return fingerprint(self._modules, _NOT_IN_TWIN), versions

    def survey(self) -> Survey:
        return survey_of(self._model, self.device)

    def activation_bytes(self, survey: Survey, tokens: int) -> int:
        """About the most that a prefill holds at once."""
        head = self._model.get_output_embeddings()
        inner = max(vars(x).get("out_features", 0) for x in self._modules if x is not head)
        hidden = self.embedding.shape[1]
        widths = 4 * hidden + 2 * survey.heads_width + 3 * max(inner, 4 * hidden)
        if experts := next(filter(is_experts, self._modules), None):
            # Each of a token's slots has its activations, and its result.
            top_k = getattr(experts.config, "num_experts_per_tok", _USUAL_TOP_K)
            widths += top_k * sum(stack_in(experts, "down_proj").shape[1:])
        return tokens * widths * self.dtype.itemsize

    @functools.cached_property
    def _twin(self) -> Any:
        twin = twin_of(self._model, NAME, _forward_for)
        for place, module in enumerate(filter(is_rotary, twin.modules())):
            vars(module)["_warpsmith_place"] = place
        return twin

    def logits(self, step: Step, tokens: Tensor, kept: Tensor | None = None) -> Tensor:
        with taking(step):
            return logits_of(self._twin, tokens, step.positions, PagedCache(), kept)

"""A Llama-like model as our ops: the prefill of packed prompts, and one decoding step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _backend
from ..._native import loader
from ...ops import decoding
from ...ops.norm import rms_norm
from ...ops.paged_attention import append_kv, paged_attention
from ...ops.rope import rope
from .._parts import activation_of, is_hopper, project
from .._patching import has_global_hooks, has_hooks, means_its_class, own_tensors, type_name
from .._quantized_linear import QuantizedLinear
from ..families._transformers import has_original_helpers
from ..families.llama import RULES, feed_forward, types_of
from ._own_loop import has_another_generate
from ._unsupported import Unsupported

_LORA = "peft.tuners.lora.layer.Linear"
_MERGE = "Merge the adapter first, with merge_and_unload()."
_RULES = {name: rule for rule in RULES for name in rule.types}
_KNOWN_TYPES = {*_RULES, *types_of("Model"), *types_of("RotaryEmbedding"), _LORA}
_KNOWN_CLASSES = (
    *(nn.Linear, QuantizedLinear, nn.Embedding, nn.Dropout, nn.Identity),
    *(nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)
_LAYER_PARTS = {
    "input_layernorm": "RMSNorm",
    "self_attn": "Attention",
    "post_attention_layernorm": "RMSNorm",
    "mlp": "MLP",
}
# A block of the fused kernel takes eight. Codes are few enough to be read twice.
_MOST_FUSED_ROWS = 8
_MOST_FUSED_QUANTISED_ROWS = 16


def language_model_of(model: Any) -> Any:
    """Inside the wrappers of `torch.compile` and PEFT."""
    model = getattr(model, "_orig_mod", model)
    if type(model).__module__.startswith("peft."):
        config = getattr(model, "active_peft_config", None)
        if config is None or config.peft_type != "LORA" or model._forward_hooks:
            raise Unsupported("the adapter is not LoRA", _MERGE)
        wrapper, model = model, model.get_base_model()
        if "generation_config" in wrapper.__dict__:  # as PEFT's own `generate` does
            model.generation_config = wrapper.generation_config
    if type_name(model) not in types_of("ForCausalLM"):
        raise Unsupported(f"{type(model).__name__} is not Llama, Mistral, Qwen2 or Qwen3")
    if has_another_generate(model):
        raise Unsupported("the model has a `generate` of its own")
    return model


def _describe(name: str, module: Any) -> Hashable:
    """All about a module that a captured graph depends on, but its tensors' values."""
    kind = type_name(module)
    where = f"`{name}`" if name else "the model"
    if has_hooks(module):
        raise Unsupported(f"{where} has a hook, which a graph would not run", "Remove it first.")
    is_activation = kind.startswith(("transformers.activations.", "torch.nn.modules.activation."))
    if not (kind in _KNOWN_TYPES or type(module) in _KNOWN_CLASSES or is_activation):
        raise Unsupported(f"{where} is a {type(module).__name__}")
    if not means_its_class(module):
        remedy = "Undo that patch, or save the model and load it anew."
        raise Unsupported(f"something has replaced the `forward` of {where}", remedy)
    dropout = module.p if type(module) is nn.Dropout else module.__dict__.get("attention_dropout")
    if dropout and module.training:
        raise Unsupported(f"{where} is in training mode, with dropout", "Call model.eval() first.")
    options: Hashable = tuple(map(module.__dict__.get, ("variance_epsilon", "bits", "group_size")))
    if kind == _LORA:
        if module.lora_variant or (module.merged and module.disable_adapters):
            raise Unsupported(
                f"{where} has a variant of LoRA, or is both merged and disabled", _MERGE
            )
        active = tuple(module.active_adapters)
        options = active, module.merged, module.disable_adapters, tuple(module.scaling.items())
    tensors = tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in own_tensors(module))
    return name, kind, options, tensors


def _check_type(module: nn.Module, part: str) -> None:
    """The loop computes these parts itself, and never calls them."""
    name, kind = type_name(module), type(module).__name__
    if name not in _RULES or not kind.endswith(part):
        raise Unsupported(f"a {kind} stands in place of a {part}")
    if reason := _RULES[name].reason_of_release(module):
        raise Unsupported(f"{kind}: {reason}")


def _weights_of(*modules: Any) -> decoding.Weights | None:
    """If one kernel can take them all."""
    first, biases = modules[0], [module._parameters.get("bias") for module in modules]
    given = [bias for bias in biases if bias is not None]
    if any(type(module) is not type(first) for module in modules) or 0 < len(given) < len(biases):
        return None
    if type(first) is nn.Linear:
        return decoding.Weights([module.weight for module in modules], (), given)
    if type(first) is not QuantizedLinear or len({(m.bits, m.group_size) for m in modules}) > 1:
        return None
    size = first.group_size
    if size < first.in_features and (size < 32 or size.bit_count() > 1):
        return None
    codes, groups = [module.codes for module in modules], [module.groups for module in modules]
    return decoding.Weights(codes, groups, given, first.bits, size)


def _norm_of(norm: Any) -> decoding.Norm:
    return decoding.Norm(norm.weight, norm.variance_epsilon)


def _normalised(x: Tensor, norm: Any) -> Tensor:
    return rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


@dataclass
class Places:
    """Of some tokens: their angles, and where their keys and values go."""

    angles: Tensor  # [tokens, D]: the cosines, then the sines
    slots: Tensor
    caches: Tensor  # [layers, 2, pages, page size, H, D]

    @cached_property
    def tables(self) -> list[Tensor]:
        """As `rope` takes them."""
        return [half.repeat(1, 2) for half in self.angles.chunk(2, 1)]


# From a layer's number, and the queries, keys and values that its projections gave.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Network:
    """Made anew for each call, so that it holds no model and misses no change."""

    def __init__(self, model: Any) -> None:
        if has_global_hooks():
            raise Unsupported("there is a global hook, which a graph would not run", "Remove it.")
        self.model, body, config = model, model.model, model.config
        self.embedding = body.embed_tokens.weight
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.is_reference = _backend.current() == "reference"
        self._check_device()
        described = tuple(_describe(*named) for named in model.named_modules())
        self.layers = list(body.layers)[: config.num_hidden_layers]
        self._check_parts()
        attention = self.layers[0].self_attn
        self.head_size, self.key_heads = attention.head_dim, config.num_key_value_heads
        self.vocabulary = model.lm_head.out_features
        window = config.sliding_window if config.model_type == "mistral" else None
        self.windows = [getattr(x.self_attn, "sliding_window", window) for x in self.layers]
        self.scales = [float(layer.self_attn.scaling) for layer in self.layers]
        precision = torch.backends.cuda.matmul.fp32_precision
        self.fingerprint = described, *self.windows, *self.scales, precision, _backend.current()
        # Elsewhere `auto` leaves products with whole weights to cuBLAS.
        self._fuses_whole_weights = self.is_reference or (
            _backend.current() == "native" or is_hopper(self.device.index)
        )
        self._fuses = self.is_reference or (
            self.dtype.itemsize == 2 and torch.cuda.get_device_capability(self.device) >= (8, 0)
        )

    def _check_device(self) -> None:
        if self.device.type != "cuda" and not (self.is_reference and self.device.type == "cpu"):
            raise Unsupported(f"the model is on {self.device}, not a CUDA GPU")
        if self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise Unsupported(f"the model is {self.dtype}")
        kind = self.device.type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != self.dtype:
            raise Unsupported("autocast is on, with another dtype than the model's", "Turn it off.")
        if not self.is_reference:
            binding = loader.load()
            if (
                error := loader.error
                if binding is None
                else binding.device_error(self.device.index)
            ):
                raise Unsupported(str(error))

    def _check_parts(self) -> None:
        body = self.model.model
        for name, tensor in self.model.named_parameters():
            if tensor.device != self.device or type(tensor) is not nn.Parameter:
                raise Unsupported(f"`{name}` is sharded, or on another device", "Use one GPU.")
            if tensor.dtype != self.dtype and ".lora_" not in name:
                remedy = "Give all weights one dtype, with model.to(dtype)."
                raise Unsupported(f"`{name}` has another dtype than the embedding", remedy)
        _check_type(body.norm, "RMSNorm")
        for layer in self.layers:
            _check_type(layer, "DecoderLayer")
            for name, kind in _LAYER_PARTS.items():
                _check_type(getattr(layer, name), kind)
            for name in layer.self_attn._modules.keys() & {"q_norm", "k_norm"}:
                _check_type(getattr(layer.self_attn, name), "RMSNorm")
        if (
            not self.layers
            or type(body.embed_tokens) is not nn.Embedding
            or body.embed_tokens.max_norm
        ):
            raise Unsupported("the model has no layers, or no plain embedding")
        if not has_original_helpers(type(self.layers[0].self_attn).forward.__module__):
            raise Unsupported("something has patched the rotation or the attention", "Undo that.")
        if body.rotary_emb.rope_type not in ("default", "linear", "llama3", "yarn"):
            raise Unsupported(f"the angles of {body.rotary_emb.rope_type!r} change with the length")
        if not getattr(self.model.config, "is_causal", True):
            raise Unsupported("the model's attention is not causal")

    def activation_bytes(self, tokens: int) -> int:
        """About the most that a prefill holds at once."""
        config = self.model.config
        heads = (config.num_attention_heads + 2 * self.key_heads) * self.head_size
        widths = 4 * config.hidden_size + 2 * heads + 3 * config.intermediate_size
        return tokens * widths * self.dtype.itemsize

    def angles(self, positions: int) -> Tensor:
        """In float32, from the model's own rule."""
        places = torch.arange(positions, device=self.device)[None]
        cos, sin = self.model.model.rotary_emb(places.float(), places)
        return torch.cat([table[0, :, : self.head_size // 2] for table in (cos, sin)], 1)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding)

    def _fused(self, x: Tensor, *modules: nn.Module) -> decoding.Weights | None:
        weights = _weights_of(*modules) if self._fuses else None
        if weights is None or not (weights.groups or self._fuses_whole_weights):
            return None
        most = _MOST_FUSED_QUANTISED_ROWS if weights.groups else _MOST_FUSED_ROWS
        return weights if len(x) <= most and x.shape[1] % 8 == 0 else None

    def _add_product(self, module: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
        if weights := self._fused(x, module):
            return decoding.project(x, weights, residual=residual)
        return project(module, x, residual)

    def _feed_forward(self, layer: Any, x: Tensor) -> Tensor:
        mlp, norm = layer.mlp, layer.post_attention_layernorm
        weights = self._fused(x, mlp.gate_proj, mlp.up_proj)
        if weights is None or activation_of(mlp.act_fn) != "silu":
            return feed_forward(mlp, _normalised(x, norm), x)
        hidden = decoding.project(x, weights, _norm_of(norm), gated=True)
        return self._add_product(mlp.down_proj, hidden, x)

    def _heads(self, layer: Any, x: Tensor) -> list[Tensor]:
        attention, norm = layer.self_attn, layer.input_layernorm
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        if weights := self._fused(x, *parts):
            widths = [len(values) for values in weights.values]
            products = list(decoding.project(x, weights, _norm_of(norm)).split(widths, 1))
        else:
            normed = _normalised(x, norm)
            products = [project(part, normed) for part in parts]
        return [product.unflatten(1, (-1, self.head_size)) for product in products]

    def _head_norms(self, number: int) -> list[Any]:
        attention = self.layers[number].self_attn
        return [attention.q_norm, attention.k_norm] if "q_norm" in attention._modules else []

    def store(self, number: int, q: Tensor, k: Tensor, v: Tensor, places: Places) -> list[Tensor]:
        """Puts the keys and values in the cache, and returns the queries and keys, rotated."""
        if norms := self._head_norms(number):
            q, k = _normalised(q, norms[0]), _normalised(k, norms[1])
        rotated = rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], *places.tables)
        q, k = (heads[0].transpose(0, 1) for heads in rotated)
        append_kv(k, v, places.caches[number, 0], places.caches[number, 1], places.slots)
        return [q, k]

    def attend_to_cache(
        self, number: int, q: Tensor, k: Tensor, v: Tensor, places: Places, paged: decoding.Paged
    ) -> Tensor:
        """For one new token of each sequence."""
        norms, scale, window = self._head_norms(number), self.scales[number], self.windows[number]
        epsilons = {norm.variance_epsilon for norm in norms}
        if self._fuses and decoding.kernel_attends(q, k) and len(epsilons) <= 1 and scale > 0:
            weights = decoding.HeadNorms([norm.weight for norm in norms], *epsilons)
            return decoding.attend((q, k, v), weights, places.angles, paged, scale, window)
        q, _ = self.store(number, q, k, v, places)
        return paged_attention(q, *paged[:4], scale=scale, window=window)

    def hidden(self, x: Tensor, attend: Attend) -> Tensor:
        """`[tokens, hidden size]` through every layer."""
        for number, layer in enumerate(self.layers):
            attended = attend(number, *self._heads(layer, x)).flatten(1)
            x = self._feed_forward(layer, self._add_product(layer.self_attn.o_proj, attended, x))
        return x

    def logits(self, x: Tensor) -> Tensor:
        head, norm = self.model.lm_head, self.model.model.norm
        if weights := self._fused(x, head):
            return decoding.project(x, weights, _norm_of(norm))
        return project(head, _normalised(x, norm))

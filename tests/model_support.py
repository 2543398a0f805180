"""Small models of each family, with weights large enough that every part shows in the result."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn

import warpsmith as ws

VOCABULARY = 203
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_MIXTURE = _DECODER | {"num_experts_per_tok": 2, "intermediate_size": 40}
_IN_GROUPS = _MIXTURE | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_IN_GROUPS |= {"moe_intermediate_size": 40, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "v_head_dim": 16}
MIXTURES = {
    "mixtral": _MIXTURE | {"num_local_experts": 4},
    "qwen2_moe": _MIXTURE
    | {"num_experts": 4, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 48},
    "qwen3_moe": _MIXTURE | {"num_experts": 4, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "olmoe": _MIXTURE | {"num_experts": 4},
    "granitemoe": _MIXTURE | {"num_local_experts": 4},
    "glm4_moe": _IN_GROUPS,
    "gpt_oss": _MIXTURE | {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4},
    "deepseek_v3": _IN_GROUPS | _LATENT | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
}
_HYBRID = _DECODER | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
_HYBRID |= {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_SHARING = {"num_experts": 4, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 48}
HYBRIDS = {
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARING | {"num_experts_per_tok": 2},
    "qwen3_next": _HYBRID | _SHARING | {"num_experts_per_tok": 2},
}
_OPTIONS = {
    **MIXTURES,
    **HYBRIDS,
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mistral": _DECODER | {"sliding_window": 6},
    "qwen2": _DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _DECODER | {"head_dim": 32},
    "phi3": _DECODER,
    "starcoder2": _DECODER,
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "pad_token_id": 0}
    | {"bos_token_id": 1, "eos_token_id": 1, **_NO_DROPOUT},
}
LLAMA_LIKE = ["llama", "mistral", "qwen2", "qwen3"]
CAUSAL = [*LLAMA_LIKE, "gpt2"]
each_family = pytest.mark.parametrize("family", [*CAUSAL, "bert", "vit", "convnext", "plain"])


def _untrained(family, options):
    if family in _OPTIONS:
        config = transformers.AutoConfig.for_model(family, **_OPTIONS[family] | options)
        return transformers.AutoModelForCausalLM.from_config(config)
    if family == "bert":
        sizes = {name: _DECODER[name] for name in list(_DECODER)[:5]}
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes | no_dropout | options))
    if family == "vit":
        sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
        return timm.models.VisionTransformer(num_classes=10, **sizes | options)
    if family == "convnext":
        return timm.models.ConvNeXt(num_classes=10, depths=(1, 1, 1, 1), dims=(16,) * 4, **options)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Flatten()),
        *(nn.Linear(1024, 48), nn.GELU("tanh"), nn.LayerNorm(48), nn.Linear(48, 32), nn.ReLU(True)),
        *(nn.RMSNorm(32), nn.SiLU(), nn.Softmax(-1), nn.Linear(32, 10), nn.LogSoftmax(1)),
    )


def build(family, device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = _untrained(family, options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                is_stack = parameter.dim() == 3 and family in MIXTURES | HYBRIDS
                parameter.normal_(
                    std=(parameter[0, 0] if is_stack else parameter[0]).numel() ** -0.5
                )
            elif name.endswith("A_log"):  # as made, these layers forget at once
                parameter.normal_(-3)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model.to(device, dtype)


def pair(*arguments, **options):
    """A plain model, and an optimised copy."""
    plain = build(*arguments, **options)
    return plain, ws.optimize(copy.deepcopy(plain))


def tokens(rows=3, length=11, device="cpu"):
    generator = torch.Generator().manual_seed(rows + length)
    return torch.randint(2, VOCABULARY, (rows, length), generator=generator).to(device)


def padded_left(ids, *paddings):
    mask = torch.arange(ids.shape[1]) >= torch.tensor(paddings)[:, None]
    mask = mask.long().to(ids.device)
    return {"input_ids": ids * mask, "attention_mask": mask}


def run(model):
    """Its logits and its loss, on a fixed batch."""
    first = next(x for x in model.parameters() if x.is_floating_point())
    if hasattr(model, "config"):
        ids = tokens(device=first.device)
        output = model(input_ids=ids, labels=ids)
        return output.logits, output.loss
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(first)
    logits = model(images.contiguous(memory_format=torch.channels_last))
    return logits, logits[:, 3].sum()


def gradients_of(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def results(model):
    """The logits, the loss, and each parameter's gradient."""
    model.zero_grad()
    logits, loss = run(model)
    loss.backward()
    return {"logits": logits.detach(), "loss": loss.detach(), **gradients_of(model)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=5e-5)


def distance(found, expected):
    return ((found.double() - expected).norm() / expected.double().norm()).item()


def with_lora(model, *targets, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)

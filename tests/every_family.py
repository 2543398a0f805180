"""A tiny model of each causal type that transformers lists, and what `optimize` makes of it.

Run as a program, it prints benchmarks/results/families.json, from which the docs get their table.
"""

import copy
import json
import warnings

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import warpsmith as ws

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
_MOST_PARAMETERS = 15_000_000
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim"
    " projection_size attention_hidden_size lru_width max_position_embeddings n_positions",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff n_inner hidden_dim"
    " ffn_hidden_size intermediate_size_mlp shared_intermediate_size",
    16: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size kv_lora_rank"
    " q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size chunk_size"
    " mamba_chunk_size",
    5: "sliding_window",
    4: "num_attention_heads num_heads n_head n_heads decoder_attention_heads num_key_value_heads"
    " encoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth"
    " num_decoder_layers num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers decoder_start_token_id",
}
_NEEDED = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "head_dim")
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}


class UnbuildableError(Exception):
    """The plain model does not work at these sizes, so there is nothing to compare."""


def shrunk(settings):
    tiny = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            tiny[name] = shrunk(value)
        elif name in ("per_layer_config", "out_features", "out_indices"):
            continue
        elif name in _TINY and (type(value) is int or (value is None and name in _NEEDED)):
            tiny[name] = _TINY[name]
        elif name.endswith("layer_types") and isinstance(value, list):
            tiny[name] = (list(dict.fromkeys(value)) * 2)[:2]
        elif "drop" in name and isinstance(value, float):
            tiny[name] = 0.0
        elif isinstance(value, list) and len(value) == settings.get("num_hidden_layers"):
            tiny[name] = value[:2]
        else:
            tiny[name] = value
    if "kv_lora_rank" in tiny and "head_dim" in tiny:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    if tiny.get("num_key_value_heads") == 4 and "kv_lora_rank" not in tiny:
        tiny["num_key_value_heads"] = 2
    return tiny


def tiny(model_type, auto=transformers.AutoModelForCausalLM, **changes):
    """Norms and biases are drawn away from their defaults, so that each shows in the result."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()) | changes)
    with torch.device("meta"):
        size = sum(x.numel() for x in auto.from_config(copy.deepcopy(config)).parameters())
    if size > _MOST_PARAMETERS:
        raise UnbuildableError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


_GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


def _batch(model):
    device = next(model.parameters()).device
    ids = torch.randint(2, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    return ids.to(device), mask.to(device)


def outcomes(model):
    """The logits, the loss and the gradients of a padded batch, and greedy tokens."""
    ids, mask = _batch(model)
    torch.manual_seed(0)
    output = model.train()(input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100))
    output.loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    found |= {"loss": output.loss.detach(), "logits": output.logits.detach()[mask > 0]}
    found["tokens"] = model.eval().generate(input_ids=ids, attention_mask=mask, **_GREEDY)
    return found


def own_loops_reason(model, expected):
    """None if our loop serves the model. Either way, its tokens must be the expected ones."""
    ids, mask = _batch(model)
    with ws.backend("auto" if ids.is_cuda else "reference"), ws.record() as calls:
        assert torch.equal(ws.generate(model, ids, attention_mask=mask, **_GREEDY), expected)
    return next(call.reason for call in calls if call.op == "generate")


def assert_near(found, expected, model_type):
    assert list(found) == list(expected), model_type
    for name, value in expected.items():
        tolerance = 2e-4 * float(value.nan_to_num().abs().max()) + 1e-6
        pair = ({f"{model_type}: {name}": x} for x in (found[name], value))
        torch.testing.assert_close(*pair, rtol=0, atol=tolerance, equal_nan=True)


def every_pair(work, prepare=lambda model: model):
    """For each type whose plain model can do the work: an optimised copy, and the plain result."""
    for model_type in CAUSAL_TYPES:
        try:
            plain = prepare(tiny(model_type))
            ours, expected = copy.deepcopy(plain), work(plain)
        except Exception:
            continue
        yield model_type, ws.optimize(ours), expected


def compared(model_type, device="cpu"):
    """Checks that an optimised copy gives what the plain model does. Returns the ops that ran, and
    why `generate` runs the model's own loop, if it does.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plain = tiny(model_type).to(device)
            ours = copy.deepcopy(plain)
            # For a padded query whose mask is all `finfo.min`, PyTorch's kernels disagree with
            # each other. Ours follow its plain formula.
            with sdpa_kernel(SDPBackend.MATH):
                expected = outcomes(plain)
        except Exception as error:
            raise UnbuildableError(f"{type(error).__name__}: {error}"[:80]) from None
        with ws.record() as calls, sdpa_kernel(SDPBackend.MATH):
            found = outcomes(ws.optimize(ours, generate=False))
        reason = own_loops_reason(ours, expected["tokens"])
    assert_near(found, expected, model_type)
    return sorted({call.op for call in calls if not call.op.startswith("_")}), reason


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    ran, reasons = {}, {}
    for name in CAUSAL_TYPES:
        try:
            ran[name], reasons[name] = compared(name)
        except UnbuildableError:
            ran[name] = None
    about = {"transformers": transformers.__version__, "ops": ran, "own_loop": reasons}
    print(json.dumps(about, indent=1))

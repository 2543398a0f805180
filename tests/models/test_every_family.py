"""optimize, on families that warpsmith has no code for."""

import copy
import json
import pickle
import time

import pytest
import torch
import transformers
from transformers.loss.loss_utils import ForCausalLMLoss

import warpsmith as ws
from every_family import (
    CAUSAL_TYPES,
    VOCABULARY,
    UnbuildableError,
    compared,
    outcomes,
    own_loops_reason,
    shrunk,
    tiny,
)
from model_support import assert_same, distance
from support import ROOT

RECORDED = json.loads((ROOT / "benchmarks/results/families.json").read_text())
# By our loop, on every release of transformers that is tested.
_SERVED = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text gemma3 phi3 olmo2 olmo3 granite
cohere glm4 smollm3 starcoder2 gpt_neox gpt2 mixtral qwen3_moe gpt_oss"""
SERVED = _SERVED.split()
IDS = torch.arange(2, 20).view(2, 9)


def ops_in(work):
    with ws.record() as calls:
        work()
    return {call.op for call in calls}


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_it_gives_the_same_results_and_runs_what_the_docs_say(model_type, any_device):
    is_recorded = RECORDED["transformers"] == transformers.__version__ and any_device == "cpu"
    try:
        ran, reason = compared(model_type, any_device)
    except UnbuildableError as error:
        assert not (is_recorded and RECORDED["ops"][model_type])
        pytest.skip(f"the plain model does not run at a tiny size: {error}")
    assert ran == RECORDED["ops"][model_type] if is_recorded else ran
    assert not is_recorded or (reason is None) == (RECORDED["own_loop"][model_type] is None)
    assert reason is None or model_type not in SERVED


def test_our_loop_serves_at_least_forty_types():
    """The test above holds this record to what runs."""
    assert sum(reason is None for reason in RECORDED["own_loop"].values()) >= 40


@pytest.mark.parametrize(
    "model_type", ["gemma2", "gemma3_text", "phi3", "granite", "cohere", "olmo"]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_it_is_as_accurate_as_the_plain_model(model_type, autocast, any_device):
    exact = outcomes(tiny(model_type).to(any_device))
    errors = []
    for prepare in (lambda model: model, ws.optimize):
        model = prepare(tiny(model_type).to(any_device, None if autocast else torch.bfloat16))
        with torch.autocast(any_device, torch.bfloat16, enabled=autocast):
            found = outcomes(model)
        names = exact.keys() - {"tokens", "loss"}
        errors.append((sum(distance(found[x], exact[x]) for x in names), found["logits"].dtype))
    assert errors[1][0] < 1.5 * errors[0][0] and errors[1][1] == errors[0][1]


ENCODERS = "roberta xlm-roberta distilbert mpnet modernbert t5 bart clip_text_model"


@pytest.mark.parametrize("model_type", ENCODERS.split())
def test_encoders(model_type, any_device):
    plain = tiny(model_type, transformers.AutoModel).to(any_device).eval()
    ours, ids = ws.optimize(copy.deepcopy(plain)), IDS.to(any_device)
    inputs = {"input_ids": ids, "attention_mask": (ids % 9 != 1).long()}
    inputs |= {"decoder_input_ids": ids} if plain.config.is_encoder_decoder else {}
    ran = ops_in(lambda: assert_same(ours(**inputs)[0], plain(**inputs)[0]))
    assert any(op.endswith("_norm") for op in ran)


@pytest.mark.parametrize("model_type", ["clip", "siglip", "vit", "dinov2"])
def test_vision_models(model_type, any_device):
    plain = tiny(model_type, transformers.AutoModel).to(any_device).eval()
    ours = ws.optimize(copy.deepcopy(plain))
    inputs = {"pixel_values": torch.randn(2, 3, 224, 224, device=any_device)}
    inputs |= {"input_ids": IDS.to(any_device)} if "lip" in model_type else {}
    ran = ops_in(lambda: assert_same(ours(**inputs)[0], plain(**inputs)[0]))
    assert ran >= {"add_layer_norm", "linear"}
    # On a GPU, float32 attention of this size goes straight to PyTorch.
    assert any_device == "cuda" or "scaled_dot_product_attention" in ran


def tiny_qwen_vl():
    default = transformers.AutoConfig.for_model("qwen2_5_vl")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    settings = shrunk(default.to_dict())
    text = settings["text_config"] | {"rope_parameters": rope}
    vision = settings["vision_config"] | {"out_hidden_size": 64}
    marks = {"image_token_id": 127, "video_token_id": 126, "vision_start_token_id": 125}
    auto = transformers.AutoModelForImageTextToText
    return tiny("qwen2_5_vl", auto, text_config=text, vision_config=vision, **marks)


def test_the_text_half_of_qwen_vl(any_device):
    plain = tiny_qwen_vl().to(any_device)
    ours, expected = ws.optimize(copy.deepcopy(plain), generate=False), outcomes(plain)
    ran = ops_in(lambda: assert_same(outcomes(ours), expected))
    assert ran >= {"add_rms_norm", "gated_linear", "scaled_dot_product_attention"}
    assert "linear_cross_entropy" in ran and own_loops_reason(ours, expected["tokens"]) is None


def test_qwen_vl_still_sees_a_picture(any_device):
    plain = tiny_qwen_vl().to(any_device).eval()
    ids = torch.tensor([[3, 125, *[127] * 4, 9, 4]], device=any_device)
    pixels, grid = torch.randn(16, 1176, device=any_device), ids.new_tensor([[1, 4, 4]])
    inputs = {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": grid}
    inputs["mm_token_type_ids"] = (ids == 127).int()
    found = [
        (model(**inputs).logits, model.generate(**inputs, max_new_tokens=4, do_sample=False))
        for model in (ws.optimize(copy.deepcopy(plain)), plain)
    ]
    assert_same(*found)


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_and_a_decoder_train_as_before(model_type, any_device):
    found, ids = [], IDS.to(any_device)
    for prepare in (lambda model: model, ws.optimize):
        model = tiny(model_type, transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
        model = prepare(model.to(any_device).train())
        loss = model(ids, labels=ids).loss
        loss.backward()
        found.append((loss, [x.grad for x in model.parameters()]))
    assert_same(*found)


def test_copies_stay_optimised_and_the_config_stays_as_it_was(tmp_path):
    plain = tiny("gemma3_text")
    ours = ws.optimize(copy.deepcopy(plain))
    for name, model in (("plain", plain), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    assert len({file.read_text() for file in tmp_path.glob("*/config.json")}) == 1
    assert ours.config._attn_implementation == "sdpa"
    wanted = {"rms_norm", "gated_linear", "scaled_dot_product_attention", "linear_cross_entropy"}
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert ops_in(lambda model=model: model.eval().train()(IDS, labels=IDS)) > wanted
        for each in (model, plain):
            each.set_attn_implementation("eager")
        assert_same(*(each(IDS, output_attentions=True).attentions for each in (model, plain)))
    assert ops_in(lambda: ws.restore(ours)(IDS, labels=IDS)) == set()
    assert ours.model.layers[0].self_attn.config is ours.config


def test_it_compiles_to_one_graph():
    plain = tiny("granite")
    ours = torch.compile(ws.optimize(copy.deepcopy(plain)), backend="eager", fullgraph=True)
    assert_same(*(model(IDS, labels=IDS, use_cache=False).loss for model in (ours, plain)))


def test_the_logits_of_a_fused_loss_are_plain_and_have_gradients():
    found = []
    for model in (
        tiny("granite", logits_scaling=3.0),
        ws.optimize(tiny("granite", logits_scaling=3.0)),
    ):
        output = model(IDS, labels=IDS, use_cache=False)
        assert type(output.logits) is torch.Tensor
        (output.loss + output.logits.square().mean()).backward()
        found.append((output.loss, output.logits, model.lm_head.weight.grad))
        assert_same(pickle.loads(pickle.dumps(output)).logits, output.logits)
    assert_same(*found)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


def edited_after_scaling(x):
    scaled = x * 2
    x.detach()[..., 3] = 9
    return scaled


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda x: x * 0.3 / 2, True),
        (lambda x: x.float().view(2, -1).view_as(x), True),
        (lambda x: (x / 3).tanh() * 2, True),
        (lambda x: x.tanh() * -2, False),
        (lambda x: x.tanh().tanh(), False),
        (lambda x: x.flip(0), False),
        (lambda x: x.mul_(2), False),
        (lambda x: (x[0].zero_(), x)[1], False),
        (lambda x: x.detach(), False),
        (Reversal.apply, False),
        (edited_after_scaling, False),
    ],
)
def test_what_a_loss_does_to_the_logits_is_obeyed(change, is_fused):
    found = []
    for model in (tiny("olmo"), ws.optimize(tiny("olmo"))):
        model.loss_function = lambda logits, labels, **_: ForCausalLMLoss(
            change(logits), labels, VOCABULARY
        )
        with ws.record() as calls:
            loss = model(IDS, labels=IDS).loss
        if loss.requires_grad:
            loss.backward()
        found.append((loss.detach(), model.lm_head.weight.grad))
    assert_same(*found)
    assert ("linear_cross_entropy" in {call.op for call in calls}) == is_fused


def test_optimising_32_layers_takes_under_a_second():
    ws.optimize(tiny("phi3"))
    model = tiny("granite", num_hidden_layers=32)
    start = time.process_time()
    ws.optimize(model)
    assert time.process_time() - start < 1

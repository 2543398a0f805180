"""quantize_model, and its file."""

import copy
import pickle
from pathlib import Path

import peft
import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from torch import nn

import warpsmith as ws
from model_support import assert_same, build, distance, each_family, results, run, tokens, with_lora
from warpsmith.models import QuantizedLinear

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def quantised_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]


def zeroed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    return model


@each_family
@pytest.mark.parametrize("optimised", [False, True])
def test_8_bits_change_little(family, optimised, device):
    model = build(family, device).eval()
    expected = run(model)[0]
    assert ws.quantize_model(ws.optimize(model) if optimised else model, bits=8) is model
    assert 0 < distance(run(model)[0], expected) < 0.03


def test_skipping_ties_hooks_and_dtypes():
    model, calls = build("llama"), []
    embedding = model.model.embed_tokens.weight.clone()
    handle = model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    ws.quantize_model(
        model, skip=["layers.0", "self_attn", "model.layers.1.mlp.up_proj"], include="lm_head"
    )
    mlp = "model.layers.1.mlp"
    assert quantised_names(model) == [f"{mlp}.gate_proj", f"{mlp}.down_proj", "lm_head"]
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    expected = run(model)[0]
    handle.remove()
    assert distance(run(copy.deepcopy(model).bfloat16())[0], expected) < 0.05 and calls == [1]
    assert model.half().lm_head.weight.dtype == torch.float16


def test_a_refusal_changes_nothing():
    model = build("llama")
    with pytest.raises(ValueError, match="`skip` has 'head'"):
        ws.quantize_model(model, skip=["head"])
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight` holds NaN"):
        ws.quantize_model(model)
    assert quantised_names(model) == []


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("llama", ["lm_head"]),
        ("gpt2", ["lm_head"]),
        ("bert", ["cls.predictions.transform.dense", "cls.predictions.decoder"]),
        ("vit", ["head"]),
        ("convnext", ["head.fc"]),
    ],
)
def test_heads_stay_unless_they_are_included(family, heads):
    model = ws.quantize_model(build(family))
    assert [name for name, x in model.named_modules() if type(x) is nn.Linear] == heads
    assert f"{heads[0]}.weight" in ws.explain(model).unquantized or family in ("llama", "gpt2")
    assert set(heads) < set(quantised_names(ws.quantize_model(model, include=heads)))


def test_weights_that_stay_are_warned_of_and_listed():
    model = torch.nn.Sequential(
        torch.nn.Linear(32, 32), *(torch.nn.Bilinear(32, 32, 16) for _ in range(2))
    )
    with pytest.warns(UserWarning, match=r"9\d% of the model's bytes stay.*`1\.weight`"):
        ws.quantize_model(model)
    report = ws.explain(model)
    assert report.unquantized["2.weight"] == 16 * 32 * 32 * 4
    assert "2 (1.weight, …): 131,072 bytes" in str(report)


def with_unpacked_weights(model, family):
    plain = build(family, next(model.parameters()).device)
    for name in quantised_names(model):
        weight = model.get_submodule(name).quantized.dequantize()
        plain.get_submodule(name).weight.data = weight.T if family == "gpt2" else weight
    return plain


def test_adapters_train_on_it(device):
    model = ws.optimize(ws.quantize_model(build("qwen2", device)))
    plain = with_unpacked_weights(model, "qwen2")
    model, plain = (with_lora(each, "v_proj", "gate_proj") for each in (model, plain))
    assert_same(results(model), results(plain))
    assert len(quantised_names(model.unload())) == 14


@pytest.mark.parametrize(("family", "target"), [("qwen2", "v_proj"), ("gpt2", "c_proj")])
@pytest.mark.parametrize("safely", [False, True])
def test_adapters_merge_with_nothing_lost(family, target, safely, any_device, tmp_path):
    model = with_lora(ws.quantize_model(build(family, any_device).eval()), target)
    expected = run(model)[0]
    with pytest.warns(UserWarning, match="now holds a plain weight"):
        merged = model.merge_and_unload(safe_merge=safely)
    assert_same(run(merged)[0], expected)
    merged.save_pretrained(tmp_path)
    assert_same(run(type(merged).from_pretrained(tmp_path).to(any_device))[0], expected)
    ws.save_quantized(merged, tmp_path)
    assert_same(run(ws.load_quantized(build(family, any_device), tmp_path))[0], expected)
    assert distance(run(ws.quantize_model(merged, bits=8))[0], expected) < 0.03


@pytest.mark.parametrize("saved", ["score", "mlp"])
def test_modules_to_save_train(saved):
    config = build("llama").config
    base = ws.quantize_model(transformers.LlamaForSequenceClassification(config), include="score")
    adapter = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["q_proj"], modules_to_save=[saved]
    )
    model = peft.get_peft_model(base, adapter)
    model(tokens(), labels=torch.tensor([0, 1, 1])).loss.backward()
    copies = [x for name, x in model.named_parameters() if f"{saved}.modules_to_save" in name]
    assert len(copies) == (6 if saved == "mlp" else 1) and all(x.grad.any() for x in copies)


EDITS = {
    "view": lambda layer: layer.weight.data[:2].zero_(),
    "transposed": lambda layer: layer.weight.detach().T[3].add_(1e-3),
    "chunk": lambda layer: layer.weight.data.view(-1).chunk(2)[1].neg_(),
    "item": lambda layer: layer.weight.data.__setitem__((1, 2), 7.0),
    "out": lambda layer: torch.mul(torch.ones(3, 40), 2, out=layer.weight.data),
    "list": lambda layer: torch._foreach_mul_([layer.weight.data], 2),
    "init": lambda layer: nn.init.constant_(layer.weight, 0.5),
    "data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 3),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(3, 40))),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_of_a_weight_takes_effect(edit, mode):
    layer, plain, x = ws.quantize_model(small())[0], nn.Linear(40, 3), torch.randn(5, 40)
    plain.weight.data, plain.bias.data = layer.quantized.dequantize(), layer.bias.data
    with mode(), pytest.warns(UserWarning, match="now holds a plain weight"):
        edit(layer), edit(plain)
    with torch.no_grad():
        assert_same(layer(x), plain(x))


def test_what_cannot_take_effect_raises():
    layer = ws.quantize_model(small())[0]
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[1].numpy()[0] = 1
    for train in (layer.requires_grad_, layer.weight.requires_grad_):
        with pytest.raises(RuntimeError, match="cannot be trained"):
            train(True)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        layer.weight.requires_grad = True
    assert layer.weight.tolist() == layer.quantized.dequantize().tolist()
    assert layer.unpack().requires_grad_().weight.requires_grad


def test_t5_unpacks_no_weight_to_read_its_dtype():
    config = transformers.T5Config(vocab_size=203, d_model=32, d_ff=64, num_layers=1, num_heads=2)
    model = ws.quantize_model(transformers.T5ForConditionalGeneration(config))
    with ws.record() as calls:
        model(tokens(), decoder_input_ids=tokens())
    assert {call.op for call in calls} == {"quantized_linear"}


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "convnext"])
def test_saving_and_loading(family, any_device, tmp_path):
    model = ws.quantize_model(build(family, any_device).eval(), group_size=32, skip=["1"])
    ws.quantize_model(model, bits=8)
    ws.save_quantized(model, tmp_path)
    loaded = ws.load_quantized(zeroed(build(family, any_device).eval()), tmp_path)
    assert torch.equal(run(loaded)[0], run(model)[0])
    ws.save_quantized(ws.load_quantized(loaded, tmp_path), tmp_path)
    on_cpu = ws.load_quantized(build(family).eval(), tmp_path / "quantized.safetensors")
    assert_same(run(on_cpu)[0], run(model)[0].cpu())
    assert [path.name for path in tmp_path.iterdir()] == ["quantized.safetensors"]


def test_tied_weights_are_stored_once(tmp_path):
    path = tmp_path / "new folder" / "modèle"
    ws.save_quantized(ws.quantize_model(build("llama"), skip="lm_head"), path)
    assert "lm_head.weight" not in safetensors.torch.load_file(path)
    loaded = ws.load_quantized(zeroed(build("llama")), path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.lm_head.weight.any()
    untied = build("llama", tie_word_embeddings=False)
    ws.save_quantized(ws.quantize_model(untied, skip="lm_head"), path)
    assert_refused(path, "`lm_head.weight` is tied to .* only here", loaded)


def small():
    return nn.Sequential(nn.Linear(40, 3), nn.LayerNorm(3), nn.Linear(3, 2, bias=False))


def test_a_file_of_version_1_opens():
    model = ws.load_quantized(small(), VERSION_1)
    assert [(layer.bits, layer.group_size) for layer in model[::2]] == [(4, 32), (8, 128)]
    assert model(torch.linspace(-1, 1, 40)).tolist() == pytest.approx(
        [-0.2470901, -0.094617], rel=1e-5
    )


def test_a_state_dict_and_pickles_of_version_1_open():
    model, stored = ws.load_quantized(small(), VERSION_1), safetensors.torch.load_file(VERSION_1)
    layer, weight, expected = model[0], model[0].quantized, model[0].codes.clone()
    layer.codes.zero_()
    model.load_state_dict(stored)
    assert torch.equal(layer.codes, expected)
    layer.codes = vars(weight)["codes"] = stored["0.codes"]
    for old in (layer, weight):
        torch.testing.assert_close(pickle.loads(pickle.dumps(old)).codes, expected)


def assert_refused(path, message, model=None):
    model = model or small()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"load_quantized: .*{message}"):
        ws.load_quantized(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_any_damage_is_refused_or_harmless(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged"
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(path, "is damaged")
    intact, harmless = ws.load_quantized(small(), VERSION_1).state_dict(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            found = ws.load_quantized(small(), path).state_dict()
        except ValueError as error:
            assert "load_quantized" in str(error)  # noqa: PT017
            continue
        torch.testing.assert_close(found, intact, rtol=0, atol=0)
        harmless += 1
    assert harmless <= len("formatpt")


def test_other_files_and_other_models_are_refused(tmp_path):
    path, tensors = tmp_path / "other", safetensors.torch.load_file(VERSION_1)
    safetensors.torch.save_file(tensors, path, {"warpsmith_format_version": "3"})
    assert_refused(path, "has format version 3, and this release reads up to 2; upgrade")
    safetensors.torch.save_file(tensors, path)
    assert_refused(path, "was not written by save_quantized")
    assert_refused(VERSION_1, "`2.codes` is .* in it, and absent here", small()[:2])
    assert_refused(VERSION_1, "a linear layer of 40 inputs at `0`", nn.Sequential(nn.Linear(41, 3)))
    with pytest.raises(FileNotFoundError, match="there is no file"):
        ws.load_quantized(small(), tmp_path / "missing")
    with pytest.raises(ValueError, match="has no quantised layer"):
        ws.save_quantized(small(), path)

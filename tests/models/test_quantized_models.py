"""quantize_model, and its file."""

import copy
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import warpsmith as ws
from model_support import assert_same, build, distance, each_family, results, run, with_lora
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
    ws.quantize_model(model, skip=["layers.0", "self_attn", "model.layers.1.mlp.up_proj"])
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


def test_adapters_train_on_it_but_cannot_be_merged(device):
    model = ws.optimize(ws.quantize_model(build("qwen2", device)))
    plain = build("qwen2", device)
    for name in quantised_names(model):
        plain.get_submodule(name).weight.data = model.get_submodule(name).quantized.dequantize()
    model, plain = (with_lora(each, "v_proj", "gate_proj") for each in (model, plain))
    assert_same(results(model), results(plain))
    for safely in (False, True):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            model.merge_adapter(safe_merge=safely)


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
    safetensors.torch.save_file(tensors, path, {"warpsmith_format_version": "2"})
    assert_refused(path, "has format version 2, and this release reads up to 1; upgrade")
    safetensors.torch.save_file(tensors, path)
    assert_refused(path, "was not written by save_quantized")
    assert_refused(VERSION_1, "`2.codes` is .* in it, and absent here", small()[:2])
    assert_refused(VERSION_1, "a linear layer of 40 inputs at `0`", nn.Sequential(nn.Linear(41, 3)))
    with pytest.raises(FileNotFoundError, match="there is no file"):
        ws.load_quantized(small(), tmp_path / "missing")
    with pytest.raises(ValueError, match="has no quantised layer"):
        ws.save_quantized(small(), path)

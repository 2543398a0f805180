"""The checkpoints are as other tools wrote them, through scripts/write_checkpoints.py."""

import copy
import hashlib
import json
import os
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import warpsmith as ws
from model_support import build, distance, tokens, with_lora
from support import ROOT, run_python
from warpsmith.models import QuantizedLinear

CHECKPOINTS = ROOT / "tests/models/checkpoints"
each_checkpoint = pytest.mark.parametrize("name", sorted(os.listdir(CHECKPOINTS)))
IDS = torch.arange(3, 27).view(2, 12)
LAYER = "model.layers.0.mlp.down_proj"


def weights_of(model, dtype=torch.float32):
    layers = ((name, x) for name, x in model.named_modules() if isinstance(x, QuantizedLinear))
    return {name: layer.quantized.dequantize(dtype).cpu() for name, layer in layers}


def edited(name, tmp_path, tensors=lambda _: None, **described):
    shutil.copytree(CHECKPOINTS / name, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= described
    (tmp_path / "config.json").write_text(json.dumps(config))
    state = load_file(CHECKPOINTS / name / "model.safetensors")
    tensors(state)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


@each_checkpoint
def test_the_weights_are_the_tools_own(name, device):
    expected = json.loads((CHECKPOINTS / name / "expected.json").read_text())
    model = ws.load_model(CHECKPOINTS / name, device=device)
    found = {
        layer: hashlib.sha256((weight.float() + 0).numpy().tobytes()).hexdigest()
        for layer, weight in weights_of(model, getattr(torch, expected["dtype"])).items()
    }
    assert found == expected["sha256"]
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {device}


@each_checkpoint
@torch.no_grad()
def test_it_runs_as_its_unpacked_twin(name, any_device):
    ours = ws.load_model(CHECKPOINTS / name, device=any_device, dtype=torch.half)
    twin = ws.load_model(CHECKPOINTS / name, device=any_device, dtype=torch.float32)
    for layer in twin.modules():
        if isinstance(layer, QuantizedLinear):
            layer.unpack()
    ids = IDS.to(any_device)
    ws.optimize(ours)
    if "fp8" in name and any_device == "cuda":
        # More than 8 rows are rounded to fp8 too, which costs each product about 2.5%.
        assert distance(ours(ids).logits, twin(ids).logits) < 0.12
        ids = ids[:, :4]
    assert distance(ours(ids).logits, twin(ids).logits) < 5e-3
    with ws.backend("native" if any_device == "cuda" else "reference"):
        made = ws.generate(ours, ids, max_new_tokens=6, min_new_tokens=6)
    logits = twin(made).logits[:, -7:-1].index_fill(-1, ids.new_tensor(2), -torch.inf)
    assert (logits.amax(-1) - logits.gather(-1, made[:, -6:, None])[..., 0]).max() < 0.03


@pytest.mark.parametrize("name", ["gptq_act_order", "awq", "fp8_block"])
def test_it_is_an_ordinary_quantised_model(name, tmp_path):
    model = ws.load_model(CHECKPOINTS / name, device="cpu")
    expected = weights_of(model)
    torch.testing.assert_close(
        weights_of(copy.deepcopy(model).bfloat16()), expected, rtol=0, atol=0
    )
    model.double().float().save_pretrained(tmp_path)
    ws.save_quantized(model, tmp_path)
    plain = transformers.AutoModelForCausalLM.from_config(model.config)
    for other in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        ws.load_model(tmp_path, device="cpu"),
        ws.load_quantized(plain, tmp_path),
    ):
        torch.testing.assert_close(weights_of(other), expected, rtol=0, atol=0)
        torch.testing.assert_close(other(IDS).logits, model(IDS).logits)
    adapted = with_lora(model, "q_proj")
    adapted(IDS, labels=IDS).loss.backward()
    assert all(x.grad.any() for x in adapted.parameters() if x.requires_grad)


def test_no_other_library_is_imported():
    printed = run_python(
        f"""
        import sys, warpsmith as ws
        ws.load_model({str(CHECKPOINTS / "w4a16")!r}, device="cpu")
        print({{"compressed_tensors", "gptqmodel", "awq", "optimum"}} & set(sys.modules))
    """
    ).stdout
    assert printed.strip() == "set()"


def test_a_plain_model_loads(tmp_path, any_device):
    (model := build("llama").eval()).save_pretrained(tmp_path)
    loaded = ws.load_model(str(tmp_path), device=any_device)
    torch.testing.assert_close(
        loaded(tokens(device=any_device)).logits.cpu(), model(tokens()).logits, rtol=1e-4, atol=1e-4
    )
    assert ws.load_model(tmp_path, dtype=torch.half).dtype == torch.half


def test_shards_and_the_zero_biases_of_autogptq(tmp_path):
    state = load_file(edited("gptq", tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    state[f"{LAYER}.bias"] = torch.zeros(64).half()
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(state)}
    for file in set(files.values()):
        save_file({x: state[x] for x in state if files[x] == file}, tmp_path / file)
    index = {"metadata": {}, "weight_map": files}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found, expected = (weights_of(ws.load_model(x)) for x in (tmp_path, CHECKPOINTS / "gptq"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_layers_follow_the_renamings_of_transformers(tmp_path):
    """LLaVA's checkpoints have their language model under another name than its class has."""
    text = transformers.AutoConfig.from_pretrained(CHECKPOINTS / "awq")
    described = vars(text).pop("quantization_config")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(**sizes, num_attention_heads=1)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    rest = load_file(tmp_path / "model.safetensors")
    state = {key: x.clone() for key, x in rest.items() if "language_model" not in key}
    ours = load_file(CHECKPOINTS / "awq/model.safetensors")
    state |= {f"language_model.{key}": x for key, x in ours.items()}
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    config.quantization_config = described
    config.save_pretrained(tmp_path)
    found, expected = (weights_of(ws.load_model(x)) for x in (tmp_path, CHECKPOINTS / "awq"))
    assert torch.equal(found["model.language_model.layers.0.mlp.down_proj"], expected[LAYER])


def scheme(weights, activations=None):
    group = {"weights": weights | {"strategy": "channel"}, "input_activations": activations}
    return {"config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("name", "described", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("gptq", {"quant_method": "mxfp4"}, "'mxfp4'"),
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("awq", {"version": "GEMV"}, "'gemv'"),
        ("w8a16", scheme({"num_bits": 8}, {"num_bits": 8}), "'W8A8'"),
        ("w4a16", scheme({"num_bits": 4, "type": "float"}), "'WF4A16'"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("finegrained_fp8", {"fmt": "e5m2"}, "'e5m2'"),
    ],
)
def test_other_schemes_are_refused_by_name(name, described, named, tmp_path):
    with pytest.raises(ValueError, match=f"load_model cannot load .*{named}"):
        ws.load_model(edited(name, tmp_path, **described))


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq", f"{LAYER}.scales", None, "down_proj`, it has no `scales`"),
        ("gptq", f"{LAYER}.qweight", None, "has no `.*down_proj.weight`, which would be random"),
        ("gptq", f"{LAYER}.qweight", lambda x: x[:, :8].clone(), "the shape of its codes"),
        ("gptq", f"{LAYER}.g_idx", lambda x: x * 0, "do not each have 32 columns"),
        ("gptq", f"{LAYER}.scales", lambda x: x.float() * 1.0001, "float16 or bfloat16"),
        ("gptq", f"{LAYER}.bias", lambda _: torch.ones(64), "it has a bias"),
        ("awq", "model.layers.0.mlp.act.scales", lambda _: torch.ones(3), "has no place"),
        ("awq", "model.experts.0.qweight", lambda _: torch.ones(3), "not a linear layer"),
        ("fp8_channel", f"{LAYER}.weight_scale", lambda x: x / 0, "NaN or infinity"),
        ("fp8_channel", f"{LAYER}.weight_scale", None, "fp8 with no scale"),
    ],
)
def test_what_does_not_fit_is_refused(name, key, change, message, tmp_path):
    def edit(state):
        old = state.pop(key, None)
        state |= {} if change is None else {key: change(old)}

    with pytest.raises(ValueError, match=message):
        ws.load_model(edited(name, tmp_path, edit))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_takes_about_the_quantised_size(tmp_path):
    state = load_file(edited("w4a16", tmp_path) / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 24}))
    large = {
        key.replace(".0.", f".{i}."): x.new_ones(
            [n if n == 32 and x.shape[1:] == (64,) else 16 * n for n in x.shape]
        )
        for key, x in state.items()
        for i in range(24)
    }
    save_file(large, tmp_path / "model.safetensors", {"format": "pt"})
    printed = run_python(
        f"""
        import warpsmith as ws
        from support import peak_bytes

        ws.load_model({str(CHECKPOINTS / "w4a16")!r}, device="cpu")
        print(peak_bytes(lambda: ws.load_model({str(tmp_path)!r}, device="cpu")))
    """,
        PYTHONPATH=os.pathsep.join(sys.path),
    ).stdout
    assert int(printed) < 1.6 * (tmp_path / "model.safetensors").stat().st_size

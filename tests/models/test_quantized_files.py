"""A quantised model through save_pretrained, from wrappers, and into a model with no weights."""

import copy
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import warpsmith as ws
from model_support import build, run, tokens
from support import run_python
from warpsmith.models import QuantizedLinear

PRETRAINED_1 = Path(__file__).with_name("pretrained_1")


def quantised(family="llama", **options):
    return ws.quantize_model(build(family).eval(), group_size=32, **options)


def assert_equal(model, other):
    assert torch.equal(run(model.eval())[0], run(other.eval())[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("with_head", [False, True])
def test_it_comes_back_from_save_pretrained(family, bits, with_head, tmp_path, capfd):
    head = {"bert": "decoder"}.get(family, "lm_head")
    if with_head and family == "bert":
        head = "transform"
    model = quantised(family, bits=bits, include=[head] * with_head)
    config = model.config.to_dict()
    build(family).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / "model.safetensors").unlink()  # which transformers leaves beside shards
    loaded = type(model).from_pretrained(tmp_path)
    assert_equal(loaded, model)
    assert "quantization_config" not in model.config.to_dict()
    assert config["tie_word_embeddings"] == model.config.tie_word_embeddings
    copy.deepcopy(ws.optimize(loaded).double().float()).save_pretrained(tmp_path / "again")
    again = type(model).from_pretrained(tmp_path / "again")
    assert_equal(again, model)
    assert loaded.half().dtype == torch.half
    assert "UNEXPECTED" not in capfd.readouterr().err


def test_it_loads_under_another_head_in_another_dtype(tmp_path, any_device):
    quantised().save_pretrained(tmp_path)
    body = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.half, device_map=any_device)
    assert isinstance(body.layers[0].mlp.up_proj, QuantizedLinear)
    found = body(tokens(device=any_device))[0].cpu()
    torch.testing.assert_close(found, quantised().model(tokens())[0].half(), rtol=0.05, atol=0.05)


def test_a_folder_of_version_1_opens():
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED_1)
    found = model(torch.tensor([[1, 2, 3]])).logits[0, -1, :2].tolist()
    assert found == pytest.approx([3.35369, -1.37461], rel=1e-4)


def test_it_loads_only_where_warpsmith_is_imported(tmp_path):
    quantised(bits=8).save_pretrained(tmp_path)
    load = f"print(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}))"
    assert "mismatch" in run_python(f"import transformers; {load}", code=1).stderr.lower()
    assert "bits=8" in run_python(f"import warpsmith, transformers; {load}").stdout
    late = f"import transformers; transformers.LlamaModel; import warpsmith; {load}"
    assert "bits=8" in run_python(late).stdout


def test_a_plain_model_never_takes_its_state_in_silence(tmp_path):
    with pytest.raises(RuntimeError, match="size mismatch"):
        build("llama").load_state_dict(quantised().state_dict(), strict=False)
    other = quantised()
    other.load_state_dict({name: x for name, x in other.state_dict().items() if x.numel() > 1})


def test_fp8_codes_never_pass_for_int8():
    ints = ws.quantize_model(build("llama"), bits=8)
    with pytest.raises(RuntimeError, match="fp8 in only one"):
        ints.load_state_dict(ws.quantize_model(build("llama"), scheme="fp8_block").state_dict())


@pytest.mark.parametrize("damage", ["codes", "bits", "version"])
def test_a_folder_that_does_not_fit_its_config_is_refused(damage, tmp_path):
    quantised().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    described, layer = config["quantization_config"], "model.layers.1.mlp.up_proj"
    if damage == "codes":
        tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
        del tensors[f"{layer}.codes"]
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    described["layers"][layer]["bits"] = 8 if damage == "bits" else 4
    described["format_version"] += damage == "version"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises((ValueError, RuntimeError), match=r"warpsmith cannot load|mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def wrapped(model, way):
    if way == "whole":
        return torch.compile(model)
    for number, layer in enumerate(model.model.layers):
        layer.mlp.up_proj = checkpoint_wrapper(layer.mlp.up_proj)
        model.model.layers[number] = (checkpoint_wrapper if way == "checkpoint" else torch.compile)(
            layer
        )
    return model


@pytest.mark.parametrize("way", ["whole", "layers", "checkpoint"])
def test_wrappers_leave_no_trace_in_a_file(way, tmp_path):
    model = wrapped(quantised(), way)
    ws.save_quantized(model, tmp_path)
    model.save_pretrained(tmp_path)
    assert_equal(ws.load_quantized(build("llama"), tmp_path), quantised())
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), quantised())
    with torch.compiler.set_stance("force_eager"):
        assert_equal(ws.load_quantized(wrapped(build("llama"), way), tmp_path), quantised())


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    ws.save_quantized(quantised(), f"{tmp_path}/out/")
    assert os.listdir(tmp_path / "out") == ["quantized.safetensors"]


def test_the_next_save_sweeps_up_a_killed_one(tmp_path):
    ws.save_quantized(quantised(), tmp_path)
    killed = f"""
        import os, torch, warpsmith as ws
        os.fsync = lambda _: os.kill(os.getpid(), {signal.SIGKILL})
        model = ws.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)))
        ws.save_quantized(model, {str(tmp_path)!r})
    """
    run_python(killed, code=-signal.SIGKILL)
    assert len(os.listdir(tmp_path)) == 2
    ws.save_quantized(ws.load_quantized(build("llama"), tmp_path), tmp_path)
    assert os.listdir(tmp_path) == ["quantized.safetensors"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "vit"])
def test_it_loads_into_a_model_on_the_meta_device(family, any_device, tmp_path):
    model = quantised(family)
    ws.save_quantized(model, tmp_path)
    with torch.device("meta"):
        empty = build(family, "meta")
    ws.load_quantized(empty, tmp_path, device=any_device)
    assert_equal(empty, model.to(any_device))
    assert len(list(empty.parameters())) == len(list(model.parameters()))


def test_a_buffer_that_nothing_can_remake_is_named(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.Identity())
        model[1].register_buffer("table", torch.ones(3), persistent=False)
        return model

    ws.save_quantized(ws.quantize_model(make()), tmp_path)
    with pytest.raises(ValueError, match=r"does not hold the buffer `1\.table`"):
        ws.load_quantized(make().to("meta"), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("way", ["load_quantized", "from_pretrained"])
def test_loading_takes_about_the_quantised_size(way, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(**sizes, vocab_size=100, num_attention_heads=8)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model = ws.quantize_model(model.to_empty(device="cpu").apply(zeroed_weights), bits=8)
    model.save_pretrained(tmp_path)
    ws.save_quantized(model, tmp_path)
    printed = run_python(
        f"""
        import torch, warpsmith as ws
        from transformers import LlamaConfig, LlamaForCausalLM
        from support import peak_bytes

        folder = {str(tmp_path)!r}
        with torch.device("meta"):
            empty = LlamaForCausalLM(LlamaConfig.from_pretrained(folder))
        ways = {{
            "load_quantized": lambda: ws.load_quantized(empty, folder),
            "from_pretrained": lambda: LlamaForCausalLM.from_pretrained(folder),
        }}
        print(peak_bytes(lambda: sum(x.max() for x in ways[{way!r}]().buffers() if x.numel())))
    """,
        PYTHONPATH=os.pathsep.join(sys.path),
    ).stdout
    assert int(printed) < 1.4 * (tmp_path / "quantized.safetensors").stat().st_size


def zeroed_weights(module):
    for parameter in module.parameters(recurse=False):
        parameter.data.zero_()


@pytest.mark.parametrize("built_under", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("loaded_under", [torch.enable_grad, torch.inference_mode])
def test_inference_mode_does_no_harm(built_under, loaded_under, tmp_path):
    ws.save_quantized(quantised(), tmp_path)
    with built_under():
        model = build("llama").apply(zeroed_weights)
    with loaded_under():
        ws.load_quantized(model, tmp_path)
    assert_equal(model, quantised())
    model(tokens(), labels=tokens()).loss.backward()


def test_a_load_that_fails_half_way_changes_nothing(tmp_path):
    ws.save_quantized(quantised(), tmp_path)
    model = build("llama").apply(zeroed_weights)
    before = model.state_dict(keep_vars=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_load_state_dict_post_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        ws.load_quantized(model, tmp_path)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is x and not x.any() for name, x in before.items())
    assert ws.load_quantized(model, tmp_path).model.norm.weight is before["model.norm.weight"]

"""Models with mixtures of experts: optimised, generating and quantised."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import warpsmith as ws
from model_support import MIXTURES, assert_same, build, pair, results, tokens

each_mixture = pytest.mark.parametrize("family", MIXTURES)
each_kind = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
# DeepSeek's and GLM's routers stay as their own code has them.
WITH_SOFTMAX = [family for family in MIXTURES if family not in ("glm4_moe", "deepseek_v3")]


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def ops_of(work):
    with ws.record() as calls:
        work()
    return [call.op for call in calls]


@each_mixture
def test_the_same_results_and_gradients(family, any_device):
    plain, model = pair(family, any_device)
    with ws.record() as calls:
        assert_same(results(model), results(plain))
    ours = [call.op for call in calls if call.variant or any_device == "cpu"]
    assert ours.count("moe") == len(experts_of(model)) > 0
    assert ("route" in ours) == (family in WITH_SOFTMAX)
    assert "moe" in {x.reason for x in ws.explain(model).replaced.values()}
    assert "moe" not in ops_of(lambda: results(plain))
    assert "moe" not in ops_of(lambda: results(ws.restore(model)))


@pytest.mark.gpu
@each_mixture
def test_in_bfloat16_it_is_as_near_as_the_models_own_code(family):
    """Every token takes every expert, so that no rounding changes a choice."""
    options = {"num_experts_per_tok": 4} | ({} if family in WITH_SOFTMAX else {"topk_group": 2})
    exact = results(build(family, "cuda", **options))
    plain, model = pair(family, "cuda", torch.bfloat16, **options)
    for name, *found in zip(exact, results(model).values(), results(plain).values(), strict=True):
        ours, own = ((x.float() - exact[name]).norm() for x in found)
        assert ours <= 2 * own + 0.02 * exact[name].norm(), name


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_the_routers_logits_and_their_loss(family, any_device):
    found = []
    for model in pair(family, any_device, router_aux_loss_coef=0.5):
        ids = tokens(device=any_device)
        model(ids)
        output = model.train()(ids, labels=ids, output_router_logits=True)
        output.loss.backward()
        found.append(
            [output.aux_loss, *output.router_logits, *(x.grad for x in model.parameters())]
        )
    assert_same(found[1], found[0])


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, any_device):
    plain, model = pair(family, any_device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(model.train()), results(plain.train()))


def test_an_expert_with_no_token_gets_zeros(any_device):
    model = ws.optimize(build("qwen3_moe", any_device, num_experts=40))
    model(tokens(1, 2, any_device)).logits.sum().backward()
    for module in experts_of(model):
        for stack in (module.gate_up_proj, module.down_proj):
            assert 2 <= stack.grad.flatten(1).any(1).sum() <= 4
            assert stack.grad.isfinite().all()


def with_lora(model):
    torch.manual_seed(1)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


@each_kind
@pytest.mark.parametrize("is_first", [False, True])
def test_lora_on_the_experts(family, is_first, any_device):
    plain = with_lora(build(family, any_device))
    model = build(family, any_device)
    model = with_lora(ws.optimize(model)) if is_first else ws.optimize(with_lora(model))
    assert_same(results(model), results(plain))
    assert ops_of(lambda: results(model)).count("moe") == 2
    options = {"input_ids": tokens(2, 5, any_device), "max_new_tokens": 4}
    with ws.backend("reference" if any_device == "cpu" else "auto"):
        assert torch.equal(ws.generate(model.eval(), **options), plain.eval().generate(**options))


def doubled(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.act_fn(gate) * up * 2


def clamped(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.act_fn(gate.clamp(max=0.25)) * up.clamp(-0.25, 0.25)


def clamped_on_one_side(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.act_fn(gate.clamp(max=0.25)) * up


def swapped(self, sums):
    up, gate = sums.chunk(2, -1)
    return self.act_fn(gate) * up


@pytest.mark.parametrize("gate", [doubled, clamped, clamped_on_one_side, swapped])
def test_a_patched_gate_is_obeyed(gate, monkeypatch):
    plain, model = pair("qwen3_moe")
    before = results(model)["logits"]
    monkeypatch.setattr(type(experts_of(model)[0]), "_apply_gate", gate)
    assert_same(results(model), results(plain))
    assert not torch.allclose(results(model)["logits"], before, atol=1e-3)
    assert ("moe" in ops_of(lambda: results(model))) == (gate is clamped)


def test_changed_options_and_hooks_are_noticed():
    plain, model = pair("gpt_oss")
    results(model)
    for module in (*experts_of(plain), *experts_of(model)):
        module.limit = 0.3
    assert_same(results(model), results(plain))
    plain, model = pair("olmoe")
    results(model)
    for module in (*experts_of(plain), *experts_of(model)):
        module.act_fn.register_forward_hook(lambda _, inputs, output: output + 1)
    assert_same(results(model), results(plain))


@each_kind
def test_compiled_pickled_and_under_autocast(family, any_device):
    plain, model = pair(family, any_device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (compiled, pickle.loads(pickle.dumps(model))):
        assert_same(list(results(other).values()), list(results(plain).values()))
    with torch.autocast(any_device, torch.bfloat16):
        found, expected = results(model), results(plain)
    assert [x.dtype for x in found.values()] == [x.dtype for x in expected.values()]
    assert abs(found["loss"] - expected["loss"]) < 0.1


@pytest.mark.parametrize("family", [x for x in MIXTURES if x != "deepseek_v3"])
@pytest.mark.parametrize("rows", [1, 7])
def test_generate(family, rows, any_device):
    model, ids = build(family, any_device).eval(), tokens(rows, 6, any_device)
    with ws.backend("reference" if any_device == "cpu" else "auto"), ws.record() as calls:
        found = ws.generate(model, ids, max_new_tokens=6)
    assert torch.equal(found, model.generate(ids, max_new_tokens=6))
    assert {"moe", "_sample"} <= {call.op for call in calls}


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_layer_of_a_step_is_five_ops(family, any_device):
    model, ids = build(family, any_device, torch.bfloat16), tokens(1, 6, any_device)
    with ws.backend("reference" if any_device == "cpu" else "auto"):
        ops = ops_of(lambda: ws.generate(model, ids, max_new_tokens=2))
    layer = ["_project", "_attend", "_project", "_project", "_routed_moe"]
    assert ops[ops.index("_advance") + 1 :] == [*layer, *layer, "_project", "_sample", "_advance"]


def dequantized(model, plain):
    """The plain model with the values of the quantised one."""
    plain = copy.deepcopy(plain)
    with torch.no_grad():
        for name, module in model.named_modules():
            if (weight := getattr(module, "quantized", None)) is None:
                continue
            values = weight.dequantize()
            if values.dim() == 2:
                plain.get_submodule(name).weight.copy_(values)
            else:
                is_transposed = plain.get_submodule(name.rpartition(".")[0]).is_transposed
                plain.get_parameter(name).copy_(values.mT if is_transposed else values)
    return plain


@each_mixture
def test_quantised_experts(family, any_device):
    plain = build(family, any_device).eval()
    scheme = {"mixtral": {"bits": 8}, "olmoe": {"scheme": "fp8"}}.get(family, {"group_size": 32})
    model = ws.quantize_model(copy.deepcopy(plain), **scheme)
    assert not [name for name, x in model.named_parameters() if x.dim() == 3]
    plain, found = dequantized(model, plain), results(model)
    expected = results(plain)
    assert_same(found, {name: expected[name] for name in found})
    assert_same(results(ws.restore(ws.optimize(model)))["logits"], expected["logits"])
    ids = tokens(2, 5, any_device)
    with ws.backend("reference" if any_device == "cpu" else "auto"):
        new = ws.generate(model, ids, max_new_tokens=4)
    assert torch.equal(new, plain.generate(ids, max_new_tokens=4))


@each_kind
def test_quantised_experts_are_saved_and_loaded(family, tmp_path):
    model = ws.quantize_model(build(family), group_size=32, skip="self_attn")
    expected = results(model)["logits"]
    ws.save_quantized(model, tmp_path / "one.safetensors")
    model.save_pretrained(tmp_path / "folder")
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    loaded = [
        ws.load_quantized(build(family), tmp_path / "one.safetensors"),
        ws.load_quantized(empty, tmp_path / "one.safetensors"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder"),
    ]
    for other in loaded:
        assert torch.equal(results(other)["logits"], expected)
    # Without warpsmith, a loader must not leave the experts random.
    with pytest.raises(RuntimeError, match=r"size mismatch for \S+gate_up_proj"):
        build(family).load_state_dict(
            load_file(tmp_path / "folder" / "model.safetensors"), strict=False
        )


def test_calibration_rounds_the_experts():
    calibrated = ws.quantize_model(build("qwen3_moe"), group_size=32, calibration=[tokens(8, 32)])
    rounded = ws.quantize_model(build("qwen3_moe"), group_size=32)
    for name, is_same in (("mlp.experts.down_proj", True), ("self_attn.o_proj", False)):
        codes = [x.model.layers[1].get_submodule(name).codes for x in (calibrated, rounded)]
        assert torch.equal(*codes) == is_same

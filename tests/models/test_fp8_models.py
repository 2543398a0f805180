"""`optimize(fp8=True)`"""

import copy
import pickle

import pytest
import torch

import warpsmith as ws
from model_support import build, distance, results, tokens, with_lora
from support import gpu_facts
from warpsmith.models import _fp8

WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 2, "head_dim": 64}


@pytest.fixture
def with_products(device, monkeypatch):
    """On a CPU the ops' references stand in for the kernels."""
    if device == "cpu":
        monkeypatch.setattr(_fp8, "can_multiply", lambda *_: True)
    elif not gpu_facts()["has_fp8_mma"]:
        pytest.skip("needs fp8 products")


def wide(family, device, dtype=torch.bfloat16):
    return build(family, device, dtype, num_attention_heads=4, **WIDE).train()


def counts(work):
    with ws.record() as calls:
        work()
    return [[call.op for call in calls].count(op) for op in ("_fp8_linear", "_to_fp8")]


@pytest.mark.usefixtures("with_products")
class TestTraining:
    @pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "starcoder2"])
    def test_gradients_are_near_those_of_16_bits(self, device, family):
        plain = wide(family, device)
        ours = ws.optimize(copy.deepcopy(plain), fp8=True)
        found, expected = results(ours), results(plain.double())
        assert 0.02 < distance(found["logits"], expected["logits"]) < 0.2
        assert distance(found["loss"], expected["loss"]) < 0.01
        for name, parameter in ours.named_parameters():
            assert parameter.grad.dtype == torch.bfloat16
            if not name.endswith("k_proj.bias"):  # nearly zero, since softmax ignores a shift
                assert distance(found[name], expected[name]) < 0.35, name

    def test_all_three_products_of_each_layer_are_in_fp8_and_the_head_is_not(self, device):
        model = ws.optimize(wide("llama", device), fp8=True)
        # Four inputs and seven weights, and then seven gradients and the weights again.
        layers = model.config.num_hidden_layers
        assert counts(lambda: results(model)) == [3 * 7 * layers, (4 + 3 * 7) * layers]

    def test_it_is_off_in_evaluation_and_after_restore(self, device):
        model = ws.optimize(wide("llama", device), fp8=True)
        assert counts(lambda: results(pickle.loads(pickle.dumps(model))))[0] > 0
        assert counts(lambda: results(model.eval())) == [0, 0]
        assert counts(lambda: results(model.train()))[0] > 0
        assert counts(lambda: results(ws.optimize(model))) == [0, 0]
        assert counts(lambda: results(ws.restore(ws.optimize(model, fp8=True)))) == [0, 0]

    def test_a_hooked_layer_and_one_under_an_adapter(self, device):
        model = with_lora(ws.optimize(wide("llama", device), fp8=True), "q_proj")
        seen = []
        model.get_base_model().model.layers[1].mlp.up_proj.register_forward_hook(
            lambda *call: seen.append(call[2].shape[-1])
        )
        with torch.no_grad():
            assert counts(lambda: model(tokens(device=device)))[0] == 7 * 2
        assert seen == [384]

    def test_autocast_keeps_float32_weights_and_gradients(self, device):
        plain = wide("llama", device, torch.float32)
        ours = ws.optimize(copy.deepcopy(plain), fp8=True)
        with torch.autocast(device, torch.bfloat16):
            loss = ours(ids := tokens(device=device), labels=ids).loss
        assert counts(loss.backward)[0] > 0
        name = "model.layers.0.mlp.down_proj.weight"
        found = ours.get_parameter(name).grad
        assert found.dtype == torch.float32 and distance(found, results(plain)[name]) < 0.3

    def test_the_loss_falls_as_with_16_bits(self, device):
        ids, last = tokens(4, 32, device), []
        for fp8 in (False, True):
            model = ws.optimize(wide("llama", device, torch.float32), fp8=fp8)
            optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4), []
            for _ in range(10):
                with torch.autocast(device, torch.bfloat16):
                    losses.append(model(ids, labels=ids).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            last.append((losses[0] - losses[-1]).item())
        assert last[0] > 1 and last[1] == pytest.approx(last[0], rel=0.05)


def test_without_fp8_products_it_trains_as_before(device):
    model = ws.optimize(wide("llama", device, torch.float32), fp8=True)
    if device == "cpu":
        assert counts(lambda: results(model)) == [0, 0]
        return
    with pytest.warns(ws.FallbackWarning, match="trains without fp8"):
        assert counts(lambda: results(model)) == [0, 0]


def test_a_model_too_small_for_fp8_is_told():
    with pytest.warns(UserWarning, match="large enough for fp8"):
        ws.optimize(build("llama"), fp8=True)

"""optimize(model, cuda_graphs=True)"""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import warpsmith as ws
from model_support import assert_same, build, padded_left, results, tokens, with_lora
from warpsmith._native import loader
from warpsmith.models import _slower
from warpsmith.models._fingerprint import Watch


def graphed(family, device="cuda"):
    plain = build(family, device).eval()
    return plain, ws.optimize(copy.deepcopy(plain), cuda_graphs=True)


def is_replayed(model, *args, **kwargs):
    with ws.record() as calls, torch.no_grad():
        model(*args, **kwargs)
    return calls == []


@pytest.mark.parametrize("family", ["bert", "llama", "vit"])
def test_training_and_copies_are_as_before(family, any_device):
    plain, ours = graphed(family, any_device)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(results(model.train()), results(plain.train()))
    assert set(vars(ws.restore(ours))) == set(vars(plain))


CHANGES = [
    lambda m, _: setattr(m.model.norm, "weight", nn.Parameter(-m.model.norm.weight)),
    lambda m, _: setattr(m.model.norm.weight, "data", -m.model.norm.weight.data),
    lambda m, _: setattr(m.lm_head.weight, "data", m.lm_head.weight.data.T.contiguous().T * 2),
    lambda m, _: setattr(m.model.norm, "variance_epsilon", 9.0),
    lambda m, _: setattr(m.config, "num_hidden_layers", 1),
    lambda m, _: m.model.set_submodule("layers.1.mlp", nn.Identity()),
    lambda m, _: m.model.norm.register_forward_hook(lambda _, __, output: -output),
    lambda m, _: with_lora(m, "q_proj"),
    lambda m, patch: patch.setattr(type(m.model.norm), "forward", lambda _, x: x),
    lambda _, patch: patch.setattr(
        "transformers.models.qwen2.modeling_qwen2.rotate_half", lambda x: x
    ),
]


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_is_noticed(change, any_device, monkeypatch):
    (plain, ours), ids = graphed("qwen2", any_device), tokens(device=any_device)
    before = [ours(ids, use_cache=False).logits for _ in range(3)][-1]
    watches = [Watch(ours)]
    with monkeypatch.context() as without_binding:
        without_binding.setattr(loader, "module", None)
        watches.append(Watch(ours))
    assert all(watch.is_same(ours) for watch in watches)
    for model in (plain, ours):
        change(model, monkeypatch)
    assert not any(watch.is_same(ours) for watch in watches)
    for _ in range(3):
        assert_same(ours(ids, use_cache=False).logits, plain(ids, use_cache=False).logits)
    assert not torch.allclose(before, plain(ids, use_cache=False).logits)


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.mark.parametrize("family", ["bert", "llama", "gpt2"])
    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_results_are_right_and_the_callers_own(self, family, mode):
        plain, ours = graphed(family)
        batches = [padded_left((tokens(device="cuda") + n) % 200, 0, n, 1) for n in range(5)]
        with mode():
            found = [ours(**batch) for batch in batches]
            for output, batch in zip(found, batches, strict=True):
                shown = batch["attention_mask"].bool()
                assert_same(output.logits[shown], plain(**batch).logits[shown])
            with ws.record() as calls:
                ours(**batches[0])
        assert calls == []

    @torch.no_grad()
    def test_a_shape_is_captured_at_its_second_call_and_sees_new_weights(self):
        (plain, ours), ids = graphed("bert"), tokens(device="cuda")
        assert [is_replayed(ours, ids) for _ in range(3)] == [False, False, True]
        assert not is_replayed(ours, ids[:2]) and is_replayed(ours, ids)
        for model in (plain, ours):
            model.bert.encoder.layer[0].output.dense.weight.neg_()
        assert is_replayed(ours, ids)
        assert_same(ours(ids).logits, plain(ids).logits)

    def test_the_models_own_loop_continues_from_a_replayed_cache(self):
        (plain, ours), ids = graphed("llama"), tokens(device="cuda")
        options = {"max_new_tokens": 4, "num_beams": 2}
        for _ in range(3):
            assert torch.equal(ours.generate(ids, **options), plain.generate(ids, **options))

    @torch.no_grad()
    def test_memory_is_bounded_and_freed(self):
        _, ours = graphed("bert")
        held = []
        for _ in range(2):
            for length in [n for n in range(20, 60) for _ in range(2)]:
                ours(tokens(3, length, "cuda"))
            held.append(torch.cuda.memory_allocated())
        assert held[1] <= held[0] + 2**20
        weight = weakref.ref(next(ours.parameters()))
        del ours
        gc.collect()
        assert weight() is None

    def test_threads_and_streams(self):
        plain, ours = graphed("bert")
        batches = [(tokens(device="cuda") + n) % 200 for n in range(24)]

        @torch.no_grad()
        def run(ids):
            with torch.cuda.stream(torch.cuda.Stream()):
                return ours(ids).logits.cpu()

        torch.cuda.synchronize()
        with ThreadPoolExecutor(3) as pool:
            assert_same(list(pool.map(run, batches)), [plain(x).logits.cpu() for x in batches])

    @torch.no_grad()
    def test_a_model_that_reads_its_values_runs_as_it_is(self, monkeypatch):
        class Branching(nn.Module):
            def forward(self, x):
                return x + 1 if x.sum() > 0 else x - 1

        monkeypatch.setattr(_slower, "_told", set())
        model, x = ws.optimize(Branching().eval(), cuda_graphs=True), torch.ones(3, device="cuda")
        with pytest.warns(ws.FallbackWarning, match="without CUDA graphs.*involves the host"):
            assert [model(sign * x)[0].item() for sign in (1, 1, -1, 1)] == [2, 2, -2, 2]
        assert torch.rand(3, device="cuda").isfinite().all()

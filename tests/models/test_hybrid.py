"""Models with linear attention: optimize, packing, generate, the engine and quantisation."""

import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
import transformers

import warpsmith as ws
from every_family import shrunk, tiny
from model_support import (
    HYBRIDS,
    VOCABULARY,
    assert_same,
    build,
    distance,
    padded_left,
    pair,
    results,
    tokens,
    with_lora,
)
from warpsmith.engine import _worker
from warpsmith.models import _slower
from warpsmith.ops import decoding

DENSE = "qwen3_5_text"
OPS = {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"}
STEP_OPS = {"_mix", "causal_conv1d_step", "gated_delta_step", "gated_rms_norm"}
GREEDY = {"do_sample": False, "eos_token_id": None}
each_hybrid = pytest.mark.parametrize("family", HYBRIDS)


def ops_in(work):
    with ws.record() as calls:
        result = work()
    return result, {call.op for call in calls}


def assert_near(found, expected):
    """The gradients of the decays are sums that cancel."""
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 2e-4 * value.norm(), name


def prompts_of(*lengths, shared=0):
    ids = tokens(len(lengths) + 1, max(*lengths, shared)).tolist()
    return [ids[-1][:shared] + row[:n] for row, n in zip(ids, lengths, strict=False)]


def alone(model, prompt, count):
    with ws.backend("auto"):
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(input_ids=ids, max_new_tokens=count, **GREEDY)
    return output[0, len(prompt) :].tolist()


@each_hybrid
@pytest.mark.parametrize("caches", [False, True])
def test_training_gives_the_plain_models_results(family, caches, any_device):
    plain, ours = pair(family, any_device, use_cache=caches)
    found, ops = ops_in(lambda: results(ours))
    assert_near(found, results(plain))
    assert ops > OPS
    assert (
        ops_in(lambda: results(plain))[1] == ops_in(lambda: results(ws.restore(ours)))[1] == set()
    )


@each_hybrid
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_it_is_as_accurate_as_the_plain_model(family, autocast, any_device):
    def outcome(model):
        ids = tokens(2, 150, any_device)
        output = model(ids, labels=ids)
        output.loss.backward()
        return [output.logits, *(x.grad for x in model.parameters() if x.dim() > 1)]

    # With a choice of experts, the few that rounding changes would be most of the error.
    every = {"num_experts": 2, "num_experts_per_tok": 2} if family != DENSE else {}
    exact, errors = outcome(build(family, any_device, **every)), []
    for model in pair(family, any_device, torch.float32 if autocast else torch.bfloat16, **every):
        with torch.autocast(any_device, torch.bfloat16, enabled=autocast):
            found, ops = ops_in(functools.partial(outcome, model))
        errors.append(sum(map(distance, found, exact)))
    assert errors[1] < 1.5 * errors[0] and ops > OPS


@pytest.mark.parametrize("family", [x for x in HYBRIDS if x != DENSE])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_a_mixture_chooses_the_right_experts(family, autocast, any_device):
    """The median leaves out the few tokens whose choice rounding changes."""
    ids = tokens(4, 150, any_device)
    exact, errors = build(family, any_device)(ids).logits, []
    for model in pair(family, any_device, torch.float32 if autocast else torch.bfloat16):
        with torch.autocast(any_device, torch.bfloat16, enabled=autocast):
            found, ops = ops_in(functools.partial(model, ids))
        errors.append((found.logits - exact).norm(dim=-1).median())
    assert errors[1] < 1.5 * errors[0] and ops > {"route", "moe"}


def test_no_head_is_repeated_and_no_output_is_copied():
    ours = ws.optimize(build(DENSE))
    ours(tokens())
    with torch.profiler.profile() as profile:
        ours.model.layers[0](torch.randn(2, 9, 64), None)
    names = {event.name for event in profile.events()}
    assert not names & {"aten::repeat_interleave", "aten::tensor_split"}


@pytest.mark.parametrize("way", ["hook", "checkpoints", "lora", "pickle"])
def test_the_kernels_stay_in(way, any_device):
    found = []
    for model in pair(DENSE, any_device):
        if way == "hook":
            model.model.layers[0].linear_attn.register_forward_hook(lambda _, __, x: 2 * x)
        if way == "checkpoints":
            model.gradient_checkpointing_enable()
        if way == "lora":
            model = with_lora(model, "in_proj_qkv", "in_proj_z", "out_proj")
        if way == "pickle":
            model = pickle.loads(pickle.dumps(model))
        found.append(ops_in(lambda model=model: results(model.train())))
    assert_near(found[1][0], found[0][0])
    assert found[1][1] > OPS


@pytest.mark.parametrize("name", ["apply_mask_to_padding_states", "torch_chunk_gated_delta_rule"])
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_later_patch_of_a_helper_is_obeyed(name, is_recorded, monkeypatch):
    plain, ours = pair(DENSE)
    if not is_recorded:
        monkeypatch.setattr("warpsmith.models._programs.Programs._record", lambda *_: None)
        monkeypatch.setattr("warpsmith.models._programs.EAGER._known", {})
    before, ops = ops_in(lambda: ours(tokens()).logits)
    assert "gated_delta_rule" in ops
    module = sys.modules[type(plain).__module__]
    own = getattr(module, name)
    monkeypatch.setattr(module, name, lambda x, *rest, **others: own(-x, *rest, **others))
    assert_same(after := ours(tokens()).logits, plain(tokens()).logits)
    assert distance(after, before) > 0.1


@pytest.mark.parametrize("is_packed", [False, True])
def test_it_compiles_to_one_graph_with_our_ops(is_packed):
    graphs, ours = [], ws.optimize(build(DENSE, use_cache=False))
    given = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6]])} if is_packed else {}
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    assert_same(compiled(tokens(), **given).logits, ours(tokens(), **given).logits)
    assert "warpsmith.gated_delta_rule" in graphs[0].code


@each_hybrid
@pytest.mark.parametrize("by", ["positions", "bounds", "samples"])
def test_packed_samples_do_not_see_each_other(family, by, any_device):
    lengths = [[5, 1, 70, 2], [78]] if by == "positions" else [[5, 1, 70, 2]]
    plain, ours = pair(family, any_device, use_cache=False)
    ids = tokens(len(lengths), 78, any_device)
    positions = [[i for length in row for i in range(length)] for row in lengths]
    given = {"position_ids": torch.tensor(positions, device=any_device)}
    if by == "bounds":
        given["cu_seq_lens_q"] = torch.tensor([0, 5, 6, 76, 78], device=any_device).int()
    if by == "samples":  # with no positions, only linear attention can tell
        given = {"seq_idx": (given["position_ids"] == 0).cumsum(1)}
        for model in (plain, ours):
            for layer in model.model.layers[1::2]:
                layer.self_attn.v_proj.weight.data.zero_()
                layer.self_attn.o_proj.weight.data.zero_()
    samples = [x for row, own in zip(ids, lengths, strict=True) for x in row.split(own)]
    expected = torch.cat([plain(x[None]).logits[0] for x in samples])
    found = ours(ids, **given).logits.flatten(0, 1)
    outcomes = []
    for model, logits in ((ours, found), (plain, expected)):
        logits.square().mean().backward()
        outcomes.append({"logits": logits, **{k: x.grad for k, x in model.named_parameters()}})
    assert_near(*outcomes)


@each_hybrid
def test_padded_prompts_give_what_each_gives_alone(family, any_device):
    plain, ours = (x.eval() for x in pair(family, any_device))
    batch = padded_left(tokens(3, 21, any_device), 0, 19, 6)
    prompts = [ids[mask > 0].tolist() for ids, mask in zip(*batch.values(), strict=True)]
    expected = [alone(plain, x, 9) for x in prompts]
    own_loop = functools.partial(type(ours).generate, ours)
    for generate, wanted in ((own_loop, OPS), (ours.generate, STEP_OPS)):
        with ws.backend("auto" if any_device == "cuda" else "reference"):
            found, ops = ops_in(functools.partial(generate, **batch, max_new_tokens=9, **GREEDY))
        assert found[:, 21:].tolist() == expected
        assert ops > wanted


@each_hybrid
def test_attention_and_its_gate_are_one_op_of_a_step(family, any_device, monkeypatch):
    model, gates, attend = build(family, any_device, torch.bfloat16).eval(), [], decoding.attend

    def spy(*arguments):
        output = attend(*arguments)
        gates.append(arguments[5] is not None and output is not None)
        return output

    monkeypatch.setattr(decoding, "attend", spy)
    ws.Engine(model).generate([[3, 4]], max_new_tokens=2, **GREEDY)
    assert gates and all(gates)


def test_a_cache_is_continued_by_several_tokens(any_device):
    plain, ours = (x.eval() for x in pair(DENSE, any_device))
    ids, cache = tokens(2, 30, any_device), transformers.DynamicCache(config=ours.config)
    name = "cache" if "cache" in inspect.signature(plain.forward).parameters else "past_key_values"
    with torch.no_grad():
        pieces = [ours(x, **{name: cache}).logits for x in ids.split([2, 20, 1, 7], 1)]
        assert_same(torch.cat(pieces, 1), plain(ids).logits)


@each_hybrid
def test_uneven_requests_give_what_each_gives_alone(family, any_device):
    """With three slots, each is used again."""
    model, prompts = build(family, any_device).eval(), prompts_of(1, 70, 16, 2, 33, 9)
    counts = [20, 1, 17, 5, 12, 2]
    options = [{"max_new_tokens": x} for x in counts]
    found = ws.Engine(model, max_batch=3).generate(prompts, options, **GREEDY)
    assert [x.tokens for x in found] == [*map(functools.partial(alone, model), prompts, counts)]


@pytest.mark.parametrize("most_in_graph", [0, 1024])
def test_chunks_set_backs_and_a_shared_prefix_change_no_token(
    most_in_graph, any_device, monkeypatch
):
    monkeypatch.setattr(_worker, "MOST_TOKENS_IN_GRAPH", most_in_graph)
    model, prompts = build(DENSE, any_device).eval(), prompts_of(2, 30, 14, 1, 25, shared=35)
    roomy = ws.Engine(model)
    memory = roomy._server.loop.memory
    budget = 3 * memory.states.slot_bytes + 13 * sum(memory.page_bytes)
    tight = ws.Engine(model, max_memory=budget)
    tight._server.loop.limits.tokens = 24
    found = tight.generate(prompts, max_new_tokens=60, **GREEDY)
    assert [x.tokens for x in found] == [alone(model, x, 60) for x in prompts]
    memory, stats = tight._server.loop.memory, tight.stats()
    assert stats.set_backs > 0 and stats.prefix_hits == stats.pages_in_use == 0
    assert memory.states.slots > 1 and memory.bytes_of(memory.pages, memory.states.slots) <= budget


def test_states_grow_while_a_sequence_runs(any_device):
    model, prompts = build(DENSE, any_device).eval(), prompts_of(5, 9, 3, 12, 7)
    engine = ws.Engine(model)
    first = engine.submit(prompts[0], max_new_tokens=150, **GREEDY)
    next(iter(first))
    assert engine._server.loop.memory.states.slots == 1
    others = engine.generate(prompts[1:], max_new_tokens=6, **GREEDY)
    assert first.result().tokens == alone(model, prompts[0], 150)
    assert [x.tokens for x in others] == [alone(model, x, 6) for x in prompts[1:]]
    engine.release()
    assert engine._server.loop.memory.states.slots == 0


def test_a_long_request_takes_back_the_memory_of_idle_states(any_device):
    model, prompts = build(DENSE, any_device).eval(), prompts_of(3, 3, 3, 3, 260)
    engine = ws.Engine(
        model, max_memory=8 * ws.Engine(model)._server.loop.memory.states.slot_bytes + 65000
    )
    engine.generate(prompts[:4], max_new_tokens=2, **GREEDY)
    assert engine._server.loop.memory.states.slots == 4
    (found,) = engine.generate(prompts[4:], max_new_tokens=30, **GREEDY)
    assert found.tokens == alone(model, prompts[4], 30)
    assert engine._server.loop.memory.states.slots == 1


@pytest.mark.parametrize("hybrid", ["model", "draft"])
def test_drafts_are_off_and_it_says_why(hybrid, any_device, monkeypatch):
    monkeypatch.setattr(_slower, "_told", set())
    model, other = (build(x, any_device).eval() for x in (DENSE, "llama"))
    target, draft = (model, "ngram") if hybrid == "model" else (other, model)
    with pytest.warns(ws.FallbackWarning, match="nothing is drafted.*cannot be taken back"):
        engine = ws.Engine(target, draft=draft)
    (found,) = engine.generate([prompt := [3, 4, 5] * 6], max_new_tokens=12, **GREEDY)
    assert found.tokens == alone(target, prompt, 12) and engine.stats().drafts == 0
    report = ws.explain(ws.optimize(model))
    assert any("prefix cache and speculative decoding are off" in x for x in report.costs)
    assert "gated_delta_rule" in report.replaced["model.layers.0.linear_attn"].reason


@pytest.mark.gpu
@each_hybrid
def test_16_bit_decoding_is_as_accurate_as_the_plain_loop(family):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "hidden_size": 256}
    exact, model = (build(family, "cuda", x, **sizes).eval() for x in (None, torch.bfloat16))
    prompts = prompts_of(130, 3, 64)
    found = ws.Engine(model).generate(prompts, max_new_tokens=40, log_probs=True, **GREEDY)
    errors = torch.zeros(2)
    for prompt, result in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt + result.tokens], device="cuda")
        wanted, plain = (
            x(ids)
            .logits[0, -41:-1]
            .float()
            .log_softmax(1)
            .gather(1, ids[0, -40:, None])[:, 0]
            .cpu()
            for x in (exact, model)
        )
        errors += torch.stack([torch.tensor(result.log_probs), plain]).sub(wanted).abs().sum(1)
    assert errors[0] < 1.5 * errors[1]


@each_hybrid
def test_a_quantised_model_is_served_and_saved(family, any_device, tmp_path):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64, "linear_value_head_dim": 16}
    plain = build(family, any_device, shared_expert_intermediate_size=64, **sizes).eval()
    model = ws.quantize_model(copy.deepcopy(plain), bits=8, group_size=32)
    assert not any("proj" in name for name in ws.explain(model).unquantized)
    ids = tokens(device=any_device)
    assert 0 < distance(ws.optimize(model, generate=False)(ids).logits, plain(ids).logits) < 0.3
    (prompt,) = prompts_of(19)
    model.save_pretrained(tmp_path)
    loaded = ws.load_model(tmp_path, device=any_device)
    (found,) = ws.Engine(loaded).generate([prompt], max_new_tokens=8, **GREEDY)
    assert found.tokens == alone(model, prompt, 8)


def test_the_text_of_a_checkpoint_with_a_vision_tower(any_device):
    """That is how Qwen3.5 is published."""
    settings = shrunk(transformers.AutoConfig.for_model("qwen3_5").to_dict())
    vision = settings["vision_config"] | {"out_hidden_size": 64}
    text = settings["text_config"] | {"vocab_size": VOCABULARY}
    auto = transformers.AutoModelForImageTextToText
    model = tiny("qwen3_5", auto, vision_config=vision, text_config=text).to(any_device).eval()
    prompts = prompts_of(20, 3)
    found = ws.Engine(model).generate(prompts, max_new_tokens=8, **GREEDY)
    assert [x.tokens for x in found] == [alone(model, x, 8) for x in prompts]
    ours, ids = ws.optimize(copy.deepcopy(model)), tokens(1, 9, any_device)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=any_device)
    packed = ours(ids, position_ids=positions, use_cache=False).logits
    assert_same(packed, torch.cat([model(x).logits for x in ids.split([4, 5], 1)], 1))

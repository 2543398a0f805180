"""generate: on the reference ops without a GPU, and on the kernels with one."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import warpsmith as ws
from model_support import LLAMA_LIKE, build, distance, padded_left, tokens, with_lora
from warpsmith.engine import _loop, _memory, _session, _sessions, _worker
from warpsmith.engine._own_loop import within_own_loop
from warpsmith.engine._worker import Worker
from warpsmith.models import _slower
from warpsmith.ops import sampling


@pytest.fixture
def loop(any_device):
    """Our own loop, or an error."""
    with ws.backend("native" if any_device == "cuda" else "reference"):
        yield any_device


def ours(model, *arguments, **options):
    with ws.record() as calls:
        result = ws.generate(model, *arguments, **options)
    assert [call.reason for call in calls if call.op == "generate"] == [None]
    return result


def assert_as_its_own(model, **options):
    options = {"input_ids": tokens(device=model.device), "max_new_tokens": 7, **options}
    found = ours(model, **options)
    with ws.backend("auto"), within_own_loop():
        assert torch.equal(found, model.generate(**options))
    return found


class Streamer:
    def __init__(self):
        self.parts = []

    def put(self, value):
        self.parts.append(value.tolist())

    def end(self):
        self.parts.append("end")


@pytest.mark.parametrize("family", LLAMA_LIKE)
@pytest.mark.parametrize("rows", [1, 3, 17])
def test_greedy_tokens_are_the_models_own(loop, family, rows):
    batch = padded_left(tokens(rows, 21, loop), *(row * 7 % 21 for row in range(rows)))
    assert_as_its_own(build(family, loop).eval(), **batch, max_new_tokens=20)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": 2},
        {"max_new_tokens": None, "max_length": 15},
        {"repetition_penalty": 1.8},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"generation_config": transformers.GenerationConfig(repetition_penalty=3.0)},
    ],
)
def test_options(loop, options):
    assert_as_its_own(build("qwen2", loop), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 5.0},
        {"tokenizer": object(), "logits_processor": [], "synced_gpus": False},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 8},
    ],
)
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_options_on_a_padded_batch(loop, family, options):
    model, batch = build(family, loop).eval(), padded_left(tokens(3, 21, loop), 1, 17, 9)
    model.lm_head.weight.data[0] *= 9  # so that it matters whether the padding is penalised
    found = ours(model, **batch, **options, max_new_tokens=20)
    own = {"repetition_penalty": options.get("repetition_penalty", 1.0), "max_new_tokens": 20}
    with ws.backend("auto"):
        assert torch.equal(found, model.generate(**batch, **own))


def test_a_prefill_in_chunks_runs_no_more_tokens_at_once(loop, monkeypatch):
    plans, launch = [], Worker.launch
    monkeypatch.setattr(Worker, "launch", lambda *x, **y: plans.append(x[2]) or launch(*x, **y))
    ours(build("llama", loop), tokens(2, 21, loop), max_new_tokens=1, prefill_chunk_size=8)
    assert [sum(row.length for row in plan.rows) for plan in plans] == [16, 16, 10]


def test_a_generation_config_may_come_by_position(loop):
    model, ids = build("llama", loop), tokens(device=loop)
    config = transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=2.0)
    assert torch.equal(ours(model, ids, config), model.generate(ids, config))


@pytest.mark.parametrize("way", ["partial", "function", "adapter"])
def test_it_may_stand_in_for_the_models_generate(any_device, way):
    model, ids = build("llama", any_device).eval(), tokens(device=any_device)
    model = with_lora(model, "q_proj").eval() if way == "adapter" else model
    expected = [model.generate(input_ids=ids, max_new_tokens=3, num_beams=n) for n in (1, 2)]
    model.generate = functools.partial(ws.generate, model)
    if way == "function":
        model.generate = lambda *args, **options: ws.generate(model, *args, **options) + 1
    with ws.backend("auto" if any_device == "cuda" else "reference"), ws.record() as calls:
        found = [model.generate(ids, max_new_tokens=3, num_beams=n) for n in (1, 2)]
    assert [(x - int(way == "function")).tolist() for x in found] == [x.tolist() for x in expected]
    assert next(call.reason for call in calls if call.op == "generate") is None


def test_seeded_threads_leave_each_other_alone_in_the_models_own_loop(any_device):
    model, ids = build("gpt2", any_device).eval(), tokens(device=any_device)
    options = {"max_new_tokens": 30, "do_sample": True, "no_repeat_ngram_size": 9}

    def drawn(seed):
        return ws.generate(model, ids, **options, seed=seed).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(drawn, range(8))) == list(map(drawn, range(8)))


@pytest.mark.gpu
def test_a_new_thread_may_take_over_before_a_capture():
    model, ids = build("llama", "cuda", hidden_size=1024), tokens(4, 60, "cuda")
    for _ in range(2):
        expected = ws.generate(model, ids, max_new_tokens=2)
        with ThreadPoolExecutor(1) as pool:
            calls = [pool.submit(ws.generate, model, ids, max_new_tokens=2) for _ in range(3)]
        assert all(torch.equal(call.result(), expected) for call in calls)


@pytest.mark.gpu
def test_leaving_the_loop_is_said_once_with_the_remedy(monkeypatch):
    monkeypatch.setattr(_slower, "_told", set())
    model, ids = build("llama", "cuda", attention_dropout=0.1), tokens(device="cuda")
    with pytest.warns(ws.FallbackWarning, match=r"with dropout\. Call model\.eval") as caught:
        ws.generate(model, ids, max_new_tokens=2), ws.generate(model, ids, max_new_tokens=2)
    assert sum(warning.category is ws.FallbackWarning for warning in caught) == 1
    assert "with dropout" in ws.explain(model).costs[-1]


def test_the_models_defaults_and_scaled_angles(loop):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
    model = build("qwen2", loop, rope_parameters=rope)
    model.generation_config.update(max_new_tokens=5, repetition_penalty=2.0)
    ids = tokens(device=loop)
    assert torch.equal(ours(model, ids), model.generate(ids))


def test_end_tokens_and_streaming(loop):
    model = build("mistral", loop)
    free = assert_as_its_own(model, max_new_tokens=20)[:, 11:]
    options = {"max_new_tokens": 20, "eos_token_id": free[[0, 1, 2], [1, 5, 3]].tolist()}
    ended = assert_as_its_own(model, **options, pad_token_id=1)
    assert ended.shape[1] <= 17 and ended[0, -1] == 1
    assert assert_as_its_own(model, **options, min_new_tokens=9).shape[1] >= 20
    streamers = Streamer(), Streamer()
    ours(model, tokens(device=loop), **options, streamer=streamers[0])
    model.generate(tokens(device=loop), **options, streamer=streamers[1])
    assert streamers[0].parts == streamers[1].parts


def test_sampling_is_seeded(loop):
    model, ids = build("llama", loop), tokens(device=loop)

    def drawn(**options):
        return ours(model, ids, do_sample=True, top_p=0.9, max_new_tokens=9, **options).tolist()

    torch.manual_seed(3)
    first, second = drawn(), drawn()
    torch.manual_seed(3)
    assert drawn() == first != second
    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)


@pytest.mark.parametrize("family", LLAMA_LIKE)
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_steps_logits_against_float32(loop, family, bits, dtype):
    if loop == "cpu" and dtype == torch.float16:
        pytest.skip("the fallback treats both dtypes alike")
    model = build(family, loop).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if bits:
        ws.quantize_model(model, bits=bits, group_size=32, include="lm_head")
    prompts, steps = padded_left(tokens(2, 9, loop), 0, 4), 300 if loop == "cuda" else 12
    for ours_errors, own_errors in errors_of_steps(model, prompts, steps):
        assert max(ours_errors) < 2 * max(own_errors)


@torch.no_grad()
def errors_of_steps(model, prompts, steps, kv_dtype=None, **options):
    """For the first and the last sequence: from float32's logits to ours, and to the model's."""
    (ids, mask), sample = prompts.values(), sampling.SAMPLE.call
    sizes = len(ids) + 1, ids.shape[1] + steps, model.config.vocab_size
    found, errors = torch.zeros(sizes, device=ids.device), []

    def keeping_the_logits(logits, draws, *rest):
        """A graph can hold this. Padding has slot -1."""
        found[draws[:, sampling.SLOT], draws[:, sampling.POSITION]] = logits.float()
        return sample(logits, draws, *rest)

    _sessions.forget_session(model)
    with mock.patch.object(sampling.SAMPLE, "call", keeping_the_logits):
        options |= {"max_new_tokens": steps, "eos_token_id": None, "kv_dtype": kv_dtype}
        whole = ours(model, **prompts, **options)
    _sessions.forget_session(model)
    for row in (0, len(ids) - 1):
        text = whole[row, -int(mask[row].sum()) - steps : -1]
        with ws.backend("reference"):
            rounded = model(text[None]).logits[0, -steps:]
            exact = copy.deepcopy(model).float()(text[None]).logits[0, -steps:]
        own = found[row, len(text) + 1 - steps : len(text) + 1]
        errors.append([list(map(distance, logits, exact)) for logits in (own, rounded)])
    return errors


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
@pytest.mark.parametrize("scheme", ["int", "fp8", "fp8_block"])
def test_a_large_batch_on_quantised_weights(loop, family, scheme):
    model = build(family, loop, torch.float16, hidden_size=256, intermediate_size=384).eval()
    ws.quantize_model(model, scheme=scheme)
    prompts = padded_left(tokens(20, 9, loop), *[0] * 19, 4)
    for ours_errors, own_errors in errors_of_steps(model, prompts, 5):
        # In fp8, a GPU may round the inputs of the products too.
        assert max(ours_errors) < (3 * max(own_errors) if scheme == "int" else 0.2)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("chunk", [None, 4])
def test_an_fp8_cache_holds_values_past_448_too(loop, family, chunk):
    model = build(family, loop).eval()
    with torch.no_grad():
        for layer in model.model.layers:
            for parameter in layer.self_attn.v_proj.parameters():
                parameter *= 2**12
            layer.self_attn.o_proj.weight /= 2**12
    prompts = padded_left(tokens(2, 9, loop), 0, 4)
    options = {"kv_dtype": torch.float8_e4m3fn, "prefill_chunk_size": chunk}
    for errors, _ in errors_of_steps(model.bfloat16(), prompts, 12, **options):
        assert max(errors) < 0.15
    ids = prompts["input_ids"][:1]
    plain = ours(model, ids, max_new_tokens=5)
    assert ours(model, ids, max_new_tokens=5, **options).shape == plain.shape
    assert _sessions.session_of(model, _session.Session)._loop.memory.caches[0].keys.itemsize == 1
    assert torch.equal(ours(model, ids, max_new_tokens=5), plain)
    with pytest.raises(ValueError, match=r"`kv_dtype` is torch\.int8"):
        ws.generate(model, ids, kv_dtype=torch.int8)


@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_a_layer_of_a_step_is_five_ops(loop, family):
    model, ids = build(family, loop, torch.bfloat16), tokens(device=loop)
    with ws.record() as calls:
        ws.generate(model, ids, max_new_tokens=2)
    ops = [call.op for call in calls]
    layer = ["_project", "_attend", "_project", "_project", "_project"]
    assert ops[ops.index("_advance") + 1 :] == [*layer, *layer, "_project", "_sample", "_advance"]


@pytest.mark.parametrize("options", [{"head_dim": 24}, {"num_attention_heads": 64, "head_dim": 16}])
@pytest.mark.gpu
def test_heads_that_the_steps_kernel_does_not_take(options):
    model, ids = build("qwen3", "cuda", torch.float16, **options), tokens(device="cuda")
    with ws.record() as calls:
        found = ws.generate(model, ids, max_new_tokens=6)
    assert "paged_attention" in {call.op for call in calls}
    logits = model.float()(found[:, :-1]).logits[:, -6:]
    assert (logits.amax(2) - logits.gather(2, found[:, -6:, None])[..., 0]).max() < 0.05


def test_one_prefills_graph_serves_other_prompts_and_long_ones_need_none(loop):
    model = build("qwen3", loop).eval()
    for length, paddings in [
        (16, (0, 0)),
        (15, (3, 0)),
        (9, (0, 1)),
        (4, (0, 3)),
        (280, (9, 0)),
    ] * 2:
        assert_as_its_own(model, **padded_left(tokens(2, length, loop), *paddings))


def test_changes_to_the_model_are_noticed(loop):
    model = ws.optimize(build("qwen2", loop))
    results = [assert_as_its_own(model)]
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.neg_()
    results.append(assert_as_its_own(model))
    model.lm_head.weight.data = torch.randn_like(model.lm_head.weight)
    results.append(assert_as_its_own(model))
    adapted = with_lora(model, "q_proj", "down_proj", "lm_head").eval()
    results.append(assert_as_its_own(adapted))
    with adapted.disable_adapter():
        assert torch.equal(assert_as_its_own(adapted), results[2])
    model.lm_head.set_scale("default", 30)
    results.append(assert_as_its_own(adapted))
    adapted.merge_adapter()
    assert torch.equal(assert_as_its_own(adapted), results[4])
    assert len({str(result) for result in results}) == 5


def test_batches_are_kept_until_restore_and_hold_no_model(loop, monkeypatch):
    made = []
    monkeypatch.setattr(_loop, "Worker", lambda *a: noted(made, _worker.Worker(*a)))
    model = build("llama", loop)
    with torch.inference_mode():
        assert_as_its_own(model, input_ids=tokens(3, 14, loop))
    assert_as_its_own(model)
    assert len(made) == 1 and made[0]() is not None
    ws.restore(model)
    assert made[0]() is None
    assert_as_its_own(model)
    del model
    gc.collect()
    assert made[1]() is None


def noted(made, batch):
    made.append(weakref.ref(batch))
    return batch


def test_concurrent_calls_take_turns(loop):
    models = [build(family, loop) for family in ("llama", "qwen3")]
    calls = [(models[n % 2], tokens(1 + n % 3, 4 + n, loop)) for n in range(8)]

    def generate(call):
        with ws.backend("native" if loop == "cuda" else "reference"):
            return ws.generate(*call, max_new_tokens=9).tolist()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(generate, calls))
    assert found == [model.generate(ids, max_new_tokens=9).tolist() for model, ids in calls]


def test_a_failing_streamer_leaves_the_model_usable(loop):
    model, streamer = build("llama", loop), Streamer()
    streamer.put = lambda value: 1 / (value.dim() - 1)
    with pytest.raises(ZeroDivisionError):
        ws.generate(model, tokens(device=loop), max_new_tokens=30, streamer=streamer)
    assert_as_its_own(model)


def test_bad_requests_are_refused_before_they_start(loop, monkeypatch):
    if loop == "cpu":
        monkeypatch.setattr(_memory, "free_bytes", lambda _: 2**30)
    model, ids, streamer = build("llama", loop), tokens(device=loop), Streamer()
    with pytest.raises(torch.OutOfMemoryError, match=r"11 \+ 10+ tokens need"):
        ws.generate(model, ids, max_new_tokens=10**10, streamer=streamer)
    with pytest.raises(IndexError, match="`input_ids` has tokens outside 0 to 202"):
        ws.generate(model, ids + 100, max_new_tokens=3, streamer=streamer)
    with pytest.raises(TypeError, match=r"`input_ids` has dtype torch\.float32"):
        ws.generate(model, ids.float())
    with pytest.raises(ValueError, match="temperature"):
        ws.generate(model, ids, max_new_tokens=3, do_sample=True, temperature=-1.0)
    assert streamer.parts == []
    assert_as_its_own(model)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen2", {"patch": True}, "something has replaced the `forward` of `model.norm`"),
        ("llama", {"num_beams": 2}, "beam_search"),
        ("llama", {"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        ("llama", {"max_time": 1e6}, "MaxTimeCriteria"),
        ("llama", {"logits_processor": [lambda _, scores: -scores]}, "`logits_processor` is given"),
        ("llama", {"attention_mask": (tokens() > 50).long()}, "not padded on the left"),
        ("llama", {"hook": True}, "`lm_head` has a hook"),
    ],
)
def test_the_rest_goes_through_the_models_own(any_device, family, options, reason):
    model, ids = build(family, any_device).eval(), tokens(device=any_device)
    options = {k: x.to(any_device) if torch.is_tensor(x) else x for k, x in options.items()}
    if options.pop("hook", False):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    if options.pop("patch", False):
        model.model.norm.forward = torch.tanh
    with ws.backend("auto" if any_device == "cuda" else "reference"), ws.record() as calls:
        found = ws.generate(model, ids, max_new_tokens=4, **options)
    assert reason in calls[0].reason
    assert torch.equal(found, model.generate(ids, max_new_tokens=4, **options))


@pytest.mark.parametrize(
    "part", ["layers.0.mlp", "layers.1.mlp", "layers.1.self_attn.k_norm", "norm"]
)
def test_a_model_with_a_part_cut_out(loop, part):
    model = build("qwen3", loop)
    model.model.set_submodule(part, torch.nn.Identity())
    assert_as_its_own(model)


def test_optimize_gives_the_models_generate_our_loop(loop):
    plain, ids = build("gpt2", loop).eval(), tokens(device=loop)
    for asked in (True, False):
        model = ws.optimize(copy.deepcopy(plain), generate=asked)
        for options in ({}, {"num_beams": 2}):
            with ws.backend("auto" if loop == "cuda" else "reference"), ws.record() as calls:
                found = model.generate(ids, max_new_tokens=5, **options)
            assert torch.equal(found, plain.generate(ids, max_new_tokens=5, **options))
            assert ("_advance" in {call.op for call in calls}) == (asked and not options)


@pytest.mark.parametrize("rule", ["dynamic", "longrope"])
def test_angles_that_change_with_the_length(any_device, rule):
    rope = {"rope_type": rule, "rope_theta": 100.0, "factor": 4.0}
    if rule == "longrope":
        factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        rope |= {"original_max_position_embeddings": 20, **factors}
    model = build("llama", any_device, rope_parameters=rope, max_position_embeddings=20).eval()
    ids = tokens(device=any_device)
    for count, is_ours in ((9, True), (15, False), (9, True)):
        with ws.backend("auto" if any_device == "cuda" else "reference"), ws.record() as calls:
            found = ws.generate(model, ids, max_new_tokens=count)
        assert (calls[0].reason is None) == is_ours
        assert torch.equal(found, model.generate(ids, max_new_tokens=count))


def test_without_a_gpu_it_is_the_models_own():
    model, ids = build("llama"), tokens()
    state = torch.get_rng_state()
    found = ws.generate(model, ids, max_new_tokens=4, do_sample=True, seed=5)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torch.equal(found, model.generate(ids, max_new_tokens=4, do_sample=True))
    with ws.backend("native"), pytest.raises(ws.UnsupportedError, match="on cpu, not a CUDA GPU"):
        ws.generate(model, ids)

"""Engine: on the fallbacks without a GPU, and on the kernels with one."""

import asyncio
import copy
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers

import warpsmith as ws
from model_support import LLAMA_LIKE, VOCABULARY, build, tokens
from warpsmith.engine import _attention, _bundles, _drafts, _engine, _packet, _worker
from warpsmith.engine._runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding)")

ENDLESS = {"eos_token_id": None}
SAMPLED = {"do_sample": True, "temperature": 0.9, "top_k": 30, **ENDLESS}
# Of the keys and values of one page, in all the layers of `build("llama")`.
PAGE_BYTES = 2 * 2 * 16 * 2 * 16 * 4


def prompts_of(*lengths, shared=0):
    generator = torch.Generator().manual_seed(5)
    stem, *rest = (
        torch.randint(3, VOCABULARY, (n,), generator=generator) for n in (shared, *lengths)
    )
    return [[*stem.tolist(), *x.tolist()] for x in rest]


def alone(model, prompt, count, **options):
    with ws.backend("auto"):
        ids = torch.tensor([prompt], device=model.device)
        return model.generate(input_ids=ids, max_new_tokens=count, **ENDLESS, **options)[
            0, len(prompt) :
        ].tolist()


def tokens_of(results):
    return [x.tokens for x in results]


@pytest.fixture
def tokenizer():
    """Of single bytes, so that many characters take several tokens."""
    table = {f"<0x{i:02X}>": i for i in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(table, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    template = "{% for x in messages %}{{ x.role }}:{{ x.content }};{% endfor %}"
    template += "{{ '>' if add_generation_prompt }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, no step is launched."""
    event, launch = threading.Event(), _worker.Worker.launch
    monkeypatch.setattr(
        _worker.Worker, "launch", lambda *x, **y: event.wait(60) and launch(*x, **y)
    )
    yield event
    event.set()


@pytest.mark.parametrize("family", LLAMA_LIKE)
def test_uneven_requests_give_what_each_gives_alone(device, family):
    model, prompts = build(family, device).eval(), prompts_of(1, 40, 16, 17, 3, 33, 9)
    counts = [30, 1, 17, 5, 22, 2, 16]
    with ws.Engine(model, max_batch=3) as engine:
        found = engine.generate(prompts, [{"max_new_tokens": n} for n in counts], **ENDLESS)
        assert engine.stats().tokens == sum(counts) and engine.stats().pages_in_use == 0
    assert tokens_of(found) == [alone(model, *pair) for pair in zip(prompts, counts, strict=True)]
    assert {(x.finish_reason, x.text, x.log_probs) for x in found} == {("length", None, None)}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize("most_in_graph", [8, 1024])
def test_chunks_set_backs_and_shared_pages_change_no_token(
    device, family, most_in_graph, monkeypatch
):
    monkeypatch.setattr(_worker, "MOST_TOKENS_IN_GRAPH", most_in_graph)
    model, prompts = build(family, device).eval(), prompts_of(2, 30, 14, 1, 25, 7, shared=35)
    options = {
        "max_new_tokens": 40,
        "seed": 3,
        "log_probs": True,
        "repetition_penalty": 1.3,
        **SAMPLED,
    }
    roomy = ws.Engine(model, prefix_cache=False)
    expected = [roomy.generate([x], **options)[0] for x in prompts]
    memory = roomy._server.loop.memory
    tight = ws.Engine(model, max_memory=9 * sum(memory.page_bytes))
    tight._server.loop.limits.tokens = 24
    found = tight.generate(prompts, **options)
    assert tokens_of(found) == tokens_of(expected)
    torch.testing.assert_close(
        *([x.log_probs for x in y] for y in (found, expected)), rtol=0, atol=2e-3
    )
    stats = tight.stats()
    assert stats.prefix_hits and not stats.pages_in_use and not roomy.stats().prefix_hits
    assert stats.set_backs or family != "llama"
    assert tight._server.loop.memory.bytes_of(tight._server.loop.memory.pages, 0) <= 9 * sum(
        memory.page_bytes
    )


@torch.no_grad()
def worst_error(exact, prompts, results):
    """Of the log-probabilities, and of taking the chosen tokens for the likeliest."""
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result.tokens], device=exact.device)
        with ws.backend("auto"):
            every = exact(ids[:, :-1]).logits[0, len(prompt) - 1 :].log_softmax(1)
        chosen = every.gather(1, ids[0, len(prompt) :, None])[:, 0]
        errors += [chosen - chosen.new_tensor(result.log_probs), every.amax(1) - chosen]
    return torch.cat(errors).abs().max()


@pytest.mark.parametrize("family", LLAMA_LIKE)
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
def test_every_kind_of_step_in_16_bits(device, family, kv_dtype, monkeypatch):
    model = build(
        family, device, torch.float16, num_attention_heads=4, num_key_value_heads=2, hidden_size=256
    )
    model = model.eval()
    count = 45 if device == "cuda" else 6
    prompts = prompts_of(*(1 + 13 * i % 70 for i in range(count)), shared=20)
    options = [{"max_new_tokens": 3 + 7 * i % 30} for i in range(count)]
    exact = copy.deepcopy(model).float()
    # Bundles serve the steps of many sequences, and not those of the last few.
    monkeypatch.setattr(_bundles, "_FEWEST_SAVED_KEYS", 7 * count)
    for draft in (None, "ngram"):
        engine = ws.Engine(model, max_batch=count - 4, kv_dtype=kv_dtype, draft=draft)
        for _ in range(3 if device == "cuda" else 1):  # the second captures graphs
            results = engine.generate(prompts, options, log_probs=True, **ENDLESS)
        assert worst_error(exact, prompts, results) < (0.05 if kv_dtype is None else 1.5)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("lengths", [[9], [530], [30, 5, 17]], ids=str)
@pytest.mark.parametrize("drafts", [2, 4, 7, 12])
def test_drafts_in_16_bits(device, family, lengths, drafts, monkeypatch):
    """Few of them attend as sequences of their own, and more as a sequence's queries."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 256}
    model = build(family, device, torch.float16, max_position_embeddings=640, **heads).eval()
    monkeypatch.setattr(_drafts, "continuation", lambda tokens, count: [tokens[-1]] * count)
    monkeypatch.setattr(
        _drafts.Drafter, "length_for", lambda _, x: drafts * bool(x.scheduler.running)
    )
    monkeypatch.setattr(_drafts.NgramDrafter, "_chance", lambda *_: 1)
    engine, prompts = ws.Engine(model, draft="ngram"), prompts_of(*lengths)
    count = 70 if device == "cuda" else 14
    results = engine.generate(prompts, max_new_tokens=count, log_probs=True, **ENDLESS)
    assert worst_error(copy.deepcopy(model).float(), prompts, results) < 0.05
    assert engine.stats().drafts > count / 2


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_oss"])
def test_shared_pages_are_read_in_bundles(device, family, monkeypatch):
    monkeypatch.setattr(_bundles, "_FEWEST_SAVED_KEYS", 1)
    model, first = build(family, device).eval(), prompts_of(*range(1, 12), shared=50)
    # Two kinds that share one page, and then more among themselves; and one that shares none.
    prompts = [*first, first[0][::-1], *(x[:20] + x[:19:-1][len(x) - 50 :] + x[49:] for x in first)]
    counts = [3 + 5 * i % 19 for i in range(len(prompts))]
    with ws.Engine(model) as engine, monkeypatch.context() as patch:
        calls, attend = [], _attention.attend_in_bundles
        patch.setattr(
            _attention, "attend_in_bundles", lambda *x: calls.append(attend(*x)) or calls[-1]
        )
        found = engine.generate(prompts, [{"max_new_tokens": n} for n in counts], **ENDLESS)
    assert bool(calls) == (family != "gpt_oss")  # whose layers have sinks
    assert all(x is not None for x in calls)
    assert tokens_of(found) == [alone(model, *pair) for pair in zip(prompts, counts, strict=True)]


def test_bundles_follow_the_longest_prefixes(monkeypatch):
    pages = np.array([[1, 2, 3, 4]] * 5 + [[1, 5, 6, 7]] * 2 + [[8, 9, 6, 7], [8, 9, 6, 7]])
    positions = np.array([64] * 8 + [40])
    assert _bundles.bundles_of(pages, positions, 4) is None
    monkeypatch.setattr(_bundles, "_FEWEST_SAVED_KEYS", 1)
    assert _bundles.bundles_of(pages, positions, 4).T.tolist() == [
        [64, 64, 64, 64, 0, 64, 64, 32, 32],
        [0, 0, 0, 0, 4, 5, 5, 7, 7],
        [4, 0, 0, 0, 0, 2, 0, 2, 0],
    ]


def test_a_window_frees_the_pages_behind_it(device):
    model = build("mistral", device).eval()
    engine, (prompt,) = ws.Engine(model, prefix_cache=False), prompts_of(5)
    request, held = engine.submit(prompt, max_new_tokens=150, **ENDLESS), []
    for _ in request:
        held.append(engine.stats().pages_in_use)
    assert max(held) <= 3 and request.result().tokens == alone(model, prompt, 150)


def test_sequences_that_outgrow_the_tables_and_the_cache(device, monkeypatch):
    monkeypatch.setattr(_worker, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr("warpsmith.engine._memory._BYTES_AT_ONCE", 1)
    monkeypatch.setattr("warpsmith.engine._memory._SHARE_AT_ONCE", 0)
    model, prompts = build("qwen3", device).eval(), prompts_of(3, 9)
    found = ws.Engine(model).generate(prompts, max_new_tokens=80, **ENDLESS)
    assert tokens_of(found) == [alone(model, x, 80) for x in prompts]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.weight.data.mul_(-1),
        lambda x: x.weight.data[3, 5:6].add_(30),
        lambda x: setattr(x, "weight", torch.nn.Parameter(x.weight.flip(0))),
    ],
)
def test_the_prefix_cache_lasts_until_a_weight_changes(device, change):
    model, prompts = build("llama", device).eval(), prompts_of(3, 5, 4, shared=50)
    engine, hits = ws.Engine(model), []
    for i, prompt in enumerate(prompts):
        if i == 2:
            change(model.model.layers[0].self_attn.v_proj)
        assert engine.generate([prompt], max_new_tokens=9, **ENDLESS)[0].tokens == alone(
            model, prompt, 9
        )
        hits.append(engine.stats().prefix_hits)
    assert hits == [0, 48, 48]


def test_an_answers_pages_serve_the_next_turn(device):
    engine, (prompt,) = ws.Engine(build("llama", device)), prompts_of(10)
    (first,) = engine.generate([prompt], max_new_tokens=30, **ENDLESS)
    engine.generate([[*prompt, *first.tokens, 7]], max_new_tokens=1)
    assert engine.stats().prefix_hits == 32


def test_options_are_each_requests_own(device):
    model, prompts = build("qwen2", device).eval(), prompts_of(*[12] * 6)
    model.generation_config.update(max_new_tokens=11, repetition_penalty=1.5, eos_token_id=None)
    free = alone(model, prompts[2], 11)
    options = [
        None,
        {"repetition_penalty": None, "max_new_tokens": 4},
        {"eos_token_id": [free[3], 10**12]},
        {"n": 3, "seed": 1, **SAMPLED},
        {"do_sample": True, "temperature": 0},
        {"seed": 2, "top_p": 0.8, "min_p": 0.01, "log_probs": True, **SAMPLED},
    ]
    engine = ws.Engine(model)
    found = engine.generate(prompts, options)
    singly = [engine.generate([x], [own])[0] for x, own in zip(prompts, options, strict=True)]
    assert [tokens_of(x.completions) for x in found] == [tokens_of(x.completions) for x in singly]
    assert [found[i].tokens for i in (0, 4)] == [alone(model, prompts[i], 11) for i in (0, 4)]
    assert found[1].tokens == alone(model, prompts[1], 4, repetition_penalty=1.0)
    assert (found[2].tokens, found[2].finish_reason) == (free[: free.index(free[3]) + 1], "stop")
    assert len({tuple(x.tokens) for x in found[3].completions}) == 3
    assert found[3].tokens == found[3].completions[0].tokens
    (late,) = engine.generate(prompts[2:3], eos_token_id=free[3], min_new_tokens=6)
    assert len(late.tokens) > 6 and free[3] not in late.tokens[:6]


def test_without_a_seed_it_follows_manual_seed(device):
    engine, found = ws.Engine(build("llama", device)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(tokens_of(engine.generate(prompts_of(4) * 2, **SAMPLED)))
    assert found[0] == found[1] != found[2] and found[0][0] != found[0][1]


def test_text_chats_and_stop_strings(device, tokenizer):
    model = build("llama", device).eval()
    model.lm_head.weight.data[128:] = 0  # so that it writes whole characters
    engine, chat = ws.Engine(model, tokenizer), [{"role": "user", "content": "hi"}]
    results = engine.generate([chat, "user:hi;>", list(b"user:hi;>")], max_new_tokens=25, **ENDLESS)
    assert results[0] == results[1] == results[2]
    text = results[0].text
    assert text == bytes(results[0].tokens).decode()
    (stopped,) = engine.generate(
        [chat], max_new_tokens=25, stop_strings=["never", text[8:11]], **ENDLESS
    )
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[8:11]) + 3], "stop")


def test_pieces_are_whole_characters(tokenizer, monkeypatch):
    script, collect = iter("aé\xa0b©".encode()), _worker.Worker.collect
    monkeypatch.setattr(_worker.Worker, "collect", lambda *x: ([next(script)], *collect(*x)[1:]))
    request = ws.Engine(build("llama"), tokenizer).submit("x", max_new_tokens=8)

    async def gathered():
        return [piece async for piece in request]

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(list, request)
        both = asyncio.run(gathered()), other.result()
    for pieces in (*both, list(request)):
        assert "".join(x.text for x in pieces) == request.result().text == "aé\xa0b©"
        assert [token for x in pieces for token in x.tokens] == request.result().tokens


def test_cancelling_and_timeouts(device, gate):
    model, prompts = build("llama", device).eval(), prompts_of(20, 5, 9)
    engine = ws.Engine(model, max_batch=2)
    running, kept, waiting = (
        engine.submit(x, max_new_tokens=n, **ENDLESS)
        for x, n in zip(prompts, (2000, 9, 2000), strict=True)
    )
    with pytest.raises(TimeoutError):
        kept.result(timeout=0.01)
    waiting.cancel()
    gate.set()
    first = next(iter(running))
    running.cancel()
    assert kept.result().tokens == alone(model, prompts[1], 9)
    kept.cancel()
    reasons = [x.result().finish_reason for x in (running, kept, waiting)]
    assert reasons == ["cancelled", "length", "cancelled"] and waiting.result().tokens == []
    assert running.result().tokens[: len(first.tokens)] == first.tokens
    assert engine.stats().pages_in_use == 0


def test_threads_may_submit_at_once(device):
    model, prompts = build("qwen3", device).eval(), prompts_of(*range(1, 17), shared=16)
    engine = ws.Engine(model, max_batch=5)
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda x: engine.submit(x, max_new_tokens=8, **ENDLESS).result(), prompts)
        assert tokens_of(found) == [alone(model, x, 8) for x in prompts]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([], {}, ValueError, "is empty"),
        ([1, VOCABULARY], {}, IndexError, f"has token {VOCABULARY}"),
        ([-1], {}, IndexError, "has token -1"),
        ([2**70], {}, IndexError, "has token 1180"),
        ([1.5], {}, TypeError, "one list of token ids"),
        ([[1, 2]], {}, TypeError, "one list of token ids"),
        (7, {}, TypeError, "one list of token ids"),
        ("text", {}, ValueError, "or a tokenizer"),
        (b"12", {}, TypeError, "is bytes"),
        ([1] * 5000, {}, ValueError, r"5000 \+ 20 tokens; wanted at most the model's"),
        ([1], {"max_new_tokens": 500}, ValueError, "a larger `max_memory`"),
        ([1], {"max_new_tokens": 0}, ValueError, "`max_new_tokens` is 0"),
        ([1], {"max_tokens": 5}, TypeError, "`max_tokens` is given"),
        ([1], {"temperature": float("nan")}, ValueError, "`temperature` is nan"),
        ([1], {"top_p": 2}, ValueError, "`top_p` is 2"),
        ([1], {"seed": "a"}, ValueError, "`seed` is 'a'"),
        ([1], {"n": 2}, ValueError, "do_sample=True"),
        ([1], {"stop_strings": "a"}, ValueError, "a tokenizer"),
        ([1], {"adapter": "none such"}, ValueError, "`adapter` is 'none such'"),
    ],
)
def test_a_bad_request_is_refused_alone_and_at_once(prompt, options, error, words):
    engine = ws.Engine(build("llama"), max_memory=9 * PAGE_BYTES)
    with pytest.raises(error, match=f"in prompt 1, .*{words}"):
        engine.generate([[1], prompt], [None, options])
    assert engine.stats().tokens == 0
    good = engine.submit(tokens()[0], max_new_tokens=3, **ENDLESS)
    with pytest.raises(error, match=words):
        engine.submit(prompt, **options)
    assert len(good.result().tokens) == 3


def test_a_forgotten_do_sample_is_pointed_out(recwarn):
    engine, brief = ws.Engine(build("llama")), {"max_new_tokens": 1}
    meant = [{"temperature": 0}, {"top_p": None}, {"do_sample": True}, {"do_sample": False}]
    engine.generate([[1]] * 4, meant, top_p=0.9, **brief)
    assert not [x for x in recwarn if "greedily" in str(x.message)]
    with pytest.warns(UserWarning, match="ignores `temperature`, `top_p`") as caught:
        engine.generate([[1]], temperature=0.7, top_p=0.9, **brief)
    assert caught[0].filename == __file__


def test_bad_engines_and_calls():
    model = build("llama")
    for options in ({"max_memory": 0}, {"max_batch": 0}, {"draft": "eagle"}, {"tokenizer": "name"}):
        with pytest.raises(ValueError, match=f"`{next(iter(options))}` is"):
            ws.Engine(model, **options)
    with pytest.raises(ws.UnsupportedError, match="the same vocabulary"):
        ws.Engine(model, draft=build("llama", vocab_size=50))
    with pytest.raises(TypeError, match="wanted a list"):
        ws.Engine(model).generate("one prompt")
    with pytest.raises(TypeError, match="`options` is one dictionary"):
        ws.Engine(model).generate([[1]], {"seed": 0})
    assert ws.Engine(model).generate([]) == []
    model.generation_config.no_repeat_ngram_size = 2
    with pytest.warns(ws.FallbackWarning, match="no_repeat_ngram_size"):
        engine = ws.Engine(model)
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ws.UnsupportedError, match="`lm_head` has a hook"):
        engine.generate([[1]])
    hook.remove()
    assert len(engine.generate([[1]], **ENDLESS)[0].tokens) == 20


@pytest.mark.parametrize("failures", [[1], [4, 9], range(3, 999)])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_it_outlives_an_error_in_a_step(device, failures, error, monkeypatch):
    model, prompts = build("llama", device).eval(), prompts_of(20, 3, 31, shared=17)
    engine, calls, launch = ws.Engine(model), itertools.count(1), _worker.Worker.launch

    def failing(*arguments, **options):
        ticket = launch(*arguments, **options)
        if next(calls) in failures:
            raise error
        return ticket

    expected, options = [alone(model, x, 15) for x in prompts], {"max_new_tokens": 15, **ENDLESS}
    with monkeypatch.context() as patch:
        patch.setattr(_worker.Worker, "launch", failing)
        if error is torch.OutOfMemoryError and len(failures) < 9:
            assert tokens_of(engine.generate(prompts, **options)) == expected
        else:
            with pytest.raises(error):
                engine.generate(prompts, **options)
    assert engine.stats().pages_in_use == 0
    assert tokens_of(engine.generate(prompts, **options)) == expected


def test_ctrl_c_in_the_caller_cancels_only_its_requests(device, monkeypatch):
    def interrupted(ends):
        other.result()
        raise KeyboardInterrupt

    model, prompts = build("llama", device).eval(), prompts_of(20, 3)
    engine = ws.Engine(model)
    other = engine.submit(prompts[0], max_new_tokens=20, **ENDLESS)
    monkeypatch.setattr(_engine, "as_completed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompts, max_new_tokens=2000, **ENDLESS)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.pages_in_use) == (0, 0, 0) and stats.tokens < 2000
    assert other.result().tokens == alone(model, prompts[0], 20)


def test_long_jobs_show_progress(capsys, monkeypatch):
    engine = ws.Engine(build("llama"))
    engine.generate(prompts_of(2, 3), max_new_tokens=2)
    assert not capsys.readouterr().err
    monkeypatch.setattr(_engine, "_SECONDS_BEFORE_PROGRESS", 0)
    engine.generate(prompts_of(2, 3), max_new_tokens=2)
    assert "0/2" in capsys.readouterr().err


def test_release_gives_the_memory_back_and_an_engine_ends_with_its_user(device):
    model, prompts = build("llama", device).train(), prompts_of(40, 9)
    engine = ws.Engine(model)
    before = engine.generate(prompts)
    cache = weakref.ref(engine._server.loop.memory.caches[0].keys)
    engine.release()
    assert cache() is None and engine.stats().pages == 0 and model.training
    assert engine.generate(prompts) == before
    alive = weakref.ref(model)
    engine.release()
    del engine, model
    gc.collect()
    assert alive() is None


ADAPTERS = {
    "layers": {
        "plain": {},
        "dora": {"use_dora": True},
        "saved": {"modules_to_save": ["lm_head", "norm"]},
    },
    # In an older PEFT, all of a model's adapters need such tokens if one has them.
    "tokens": {
        "plain": {"trainable_token_indices": list(range(3, 150))},
        "other": {"trainable_token_indices": list(range(100, 190))},
    },
}


def with_adapters(device, kind="layers"):
    model, kinds = build("qwen3", device, tie_word_embeddings=kind == "tokens"), ADAPTERS[kind]
    for name, options in kinds.items():
        config = peft.LoraConfig(
            r=4, target_modules=["v_proj", "up_proj"], lora_dropout=0.3, **options
        )
        if name == "plain":
            model = peft.get_peft_model(model, config, name)
        else:
            model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if any(f".{kind}" in name for kind in kinds):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval(), list(kinds)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_each_request_has_its_own_adapter(any_device, kind):
    (model, names), (prompt,) = with_adapters(any_device, kind), prompts_of(37)
    engine = ws.Engine(model.train())
    options = [{"adapter": name} for name in (*names, "__base__", None)]
    found = tokens_of(
        engine.generate([prompt] * len(options), options, max_new_tokens=12, **ENDLESS)
    )
    assert engine.stats().prefix_hits == 0 and model.active_adapter == "plain"
    expected = []
    for name in names:
        model.eval().set_adapter(name)
        expected.append(alone(model, prompt, 12))
        assert engine.generate([prompt], max_new_tokens=12, **ENDLESS)[0].tokens == expected[-1]
        with ws.backend("auto" if any_device == "cuda" else "reference"), ws.record() as calls:
            ids = torch.tensor([prompt], device=any_device)
            assert (
                ws.generate(model, ids, max_new_tokens=12, **ENDLESS)[0, 37:].tolist()
                == expected[-1]
            )
        assert [call.reason for call in calls if call.op == "generate"] == [None]
    with model.disable_adapter():
        expected.append(alone(model, prompt, 12))
    assert found == [*expected, expected[0]] and len(set(map(tuple, expected))) == len(expected)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """As beside a large model, where a step costs the same with a few more tokens."""
    monkeypatch.setattr(_drafts, "_microseconds", lambda survey, _: survey.weight_bytes**2)


def like_but_smaller(model):
    draft = copy.deepcopy(model)
    del draft.model.layers[1:]
    draft.config.num_hidden_layers = 1
    return draft


def agreeable(family, device):
    """Its last layer changes little, and it tends to repeat itself."""
    model = build(family, device, intermediate_size=1024).eval()
    for layer in model.model.layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight.data *= 0.02
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("kind", ["ngram", "model"])
@pytest.mark.parametrize(
    "options", [{}, {**SAMPLED, "top_k": 2, "seed": 4}], ids=["greedy", "sampled"]
)
def test_drafts_change_no_token(device, family, kind, options, cheap_drafts):
    model, prompts = agreeable(family, device), prompts_of(5, 40, 17, 2)
    each = [{"max_new_tokens": n} for n in (90, 3, 60, 70)]
    each[3]["repetition_penalty"] = 1.2
    options = {**options, **ENDLESS, "log_probs": True}
    expected = ws.Engine(model).generate(prompts, each, **options)
    each[0]["eos_token_id"] = end = expected[0].tokens[-4]
    engine = ws.Engine(
        model, max_batch=3, draft=like_but_smaller(model) if kind == "model" else kind
    )
    found = engine.generate(prompts[:1] + prompts, [each[2], *each], **options)[1:]
    assert found[0].tokens == expected[0].tokens[: expected[0].tokens.index(end) + 1]
    assert tokens_of(found[1:]) == tokens_of(expected[1:])
    torch.testing.assert_close(found[2].log_probs, expected[2].log_probs, rtol=0, atol=2e-3)
    stats = engine.stats()
    assert 0 < stats.drafts_accepted <= stats.drafts and stats.pages_in_use == 0


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_burst_of_steps_finds_its_own_drafts(device, family, cheap_drafts, monkeypatch):
    model, prompts = agreeable(family, device), prompts_of(21, 6, 30)
    each = [{"seed": 1}, {"seed": 2}, {"seed": 3, "repetition_penalty": 1.1}]
    options = {**SAMPLED, "top_k": 2, "temperature": 0.05, "max_new_tokens": 150}
    expected = tokens_of(ws.Engine(model).generate(prompts, each, **options))
    plans, launch = [], _worker.Worker.launch
    monkeypatch.setattr(
        _worker.Worker, "launch", lambda *x, **y: plans.append(x[2]) or launch(*x, **y)
    )
    engine = ws.Engine(model, draft="ngram")
    assert tokens_of(engine.generate(prompts, each, **options)) == expected
    assert max(plan.steps for plan in plans) > 2
    from_the_host = sum(len(row.drafts or ()) for plan in plans for row in plan.rows)
    assert engine.stats().drafts > from_the_host and engine.stats().drafts_accepted > 20
    # The pages that rejected drafts wrote to are found again only as far as they are right.
    longer = [[*x, *y[:140]] for x, y in zip(prompts[:2], expected, strict=False)]
    greedy = {"max_new_tokens": 9, **ENDLESS}
    assert tokens_of(engine.generate(longer, **greedy)) == [alone(model, x, 9) for x in longer]
    assert engine.stats().prefix_hits >= 288


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_sampling_with_drafts_has_the_models_distribution(device, kind, cheap_drafts):
    """The second and third tokens are those that drafts decide."""
    model, count = build("llama", device, vocab_size=4, intermediate_size=1024).eval(), 1500
    prompt = [x for pair in itertools.product(range(4), repeat=2) for x in pair]
    texts = torch.tensor(
        [[*prompt, *x] for x in itertools.product(range(4), repeat=3)], device=device
    )
    with ws.backend("auto"), torch.no_grad():
        every = (model(texts[:, :-1]).logits[:, -3:] / 3).log_softmax(2)
    expected = count * every.gather(2, texts[:, -3:, None]).sum((1, 2)).exp().cpu()
    engine = ws.Engine(
        model, max_batch=128, draft=like_but_smaller(model) if kind == "model" else kind
    )
    options = {**SAMPLED, "temperature": 3.0, "max_new_tokens": 4, "n": count, "seed": 0}
    drawn = torch.tensor(tokens_of(engine.generate([prompt], **options)[0].completions))
    counts = (drawn[:, :3] @ torch.tensor([16, 4, 1])).bincount(minlength=64)
    stats = engine.stats()
    assert count / 10 < stats.drafts_accepted < stats.drafts
    # Chi-squared with 63 degrees of freedom passes 110 once in 4,000 times.
    assert ((counts - expected).square() / expected).sum() < 110


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_drafts_stop_when_they_fail(device, kind, monkeypatch):
    monkeypatch.setattr(_drafts, "_microseconds", lambda survey, _: 1000 * len(survey.layers) ** 3)
    model = build("llama", device, vocab_size=12).eval()
    draft = like_but_smaller(build("qwen2", device, vocab_size=12)) if kind == "model" else kind
    monkeypatch.setattr(
        _drafts, "_ROUND_TRIP", 2500 * (_worker.LONGEST_BURST if kind == "ngram" else 1)
    )
    engine = ws.Engine(model, draft=draft)
    engine.generate(
        [[1, 2]],
        max_new_tokens=300,
        seed=0,
        **SAMPLED | {"temperature": 1.0 if kind == "model" else 50.0},
    )
    assert engine.stats().drafts < 100  # of 2,000 if it never stopped


@pytest.mark.parametrize("option", ["prompt_lookup_num_tokens", "assistant_model"])
def test_generate_takes_transformers_options_for_drafts(
    any_device, option, cheap_drafts, monkeypatch
):
    model, steps, launch = agreeable("llama", any_device), [], _worker.Worker.launch
    monkeypatch.setattr(
        _worker.Worker, "launch", lambda *x, **y: steps.append(x[2]) or launch(*x, **y)
    )
    options = {option: 4 if option.startswith("prompt") else like_but_smaller(model)}
    ids = tokens(2, 9, any_device)
    with ws.backend("native" if any_device == "cuda" else "reference"):
        found = ws.generate(model, ids, max_new_tokens=80, **options, **ENDLESS)
    assert torch.equal(found, model.generate(ids, max_new_tokens=80, **ENDLESS))
    most = max(len(row.drafts or ()) for plan in steps for row in plan.rows)
    assert most == (4 if option.startswith("prompt") else _drafts.USUAL_DRAFTS)


def test_a_few_shapes_serve_all_steps():
    def rows(*lengths):
        return [_packet.Row(None, 0, n, 1) for n in lengths]

    decoding = {_packet.Shape.of(rows(*[1] * n), is_padded=True).rows for n in range(1, 257)}
    assert sorted(decoding) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 257, 32)]
    mixed = {_packet.Shape.of(rows(*[1] * 200, n), is_padded=True) for n in range(17, 800)}
    assert len(mixed) == 7


def test_a_warm_call_neither_walks_the_model_nor_asks_transformers(monkeypatch):
    model = build("llama").eval()
    with ws.backend("reference"):
        ws.generate(
            model, tokens(2, 5), max_new_tokens=3, num_return_sequences=2, do_sample=True, top_k=1
        )
        expected = model.generate(tokens(2, 9), max_new_tokens=3).repeat_interleave(2, 0)
        monkeypatch.setattr(Runner, "modules", None)
        monkeypatch.setattr("warpsmith.engine._call._ask_transformers", None)
        found = ws.generate(
            model, tokens(2, 9), max_new_tokens=3, num_return_sequences=2, do_sample=True, top_k=1
        )
    assert torch.equal(found, expected)

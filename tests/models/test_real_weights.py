"""Trained checkpoints, whose outliers random weights lack. They come from Hugging Face, or from
folders of their names in WARPSMITH_TEST_MODELS.
"""

import copy
import json
import os
import pydoc_data.topics
import re
import runpy
import sys
import textwrap
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_image

import warpsmith as ws
from model_support import distance
from support import ROOT, examples_in, run, run_python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return"]
pytestmark = pytest.mark.xdist_group("real weights")


def load(name, kind=transformers.AutoModelForCausalLM):
    folder = os.environ.get("WARPSMITH_TEST_MODELS")
    source = Path(folder, name.partition("/")[2]) if folder else name
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
        model = kind.from_pretrained(source, dtype=torch.float32)
    except OSError as failure:
        pytest.skip(f"needs the model's weights: {failure}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, model


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
@torch.no_grad()
def test_logits_and_greedy_text_stay(name, any_device):
    tokenizer, model = load(name)
    model.to(any_device)
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(any_device)
    options = {**batch, "max_new_tokens": 12, "pad_token_id": tokenizer.pad_token_id}
    shown = batch["attention_mask"].bool()
    logits, text = model(**batch).logits[shown], model.generate(**options)
    ws.optimize(model)
    torch.testing.assert_close(model(**batch).logits[shown], logits, rtol=1e-4, atol=1e-3)
    assert torch.equal(type(model).generate(model, **options), text)
    with ws.backend("auto" if any_device == "cuda" else "reference"), ws.record() as calls:
        assert torch.equal(model.generate(**options), text)
    assert "_advance" in {call.op for call in calls}
    assert name != SMOL or "Paris" in tokenizer.decode(text[0])


def before_and_after(model, job):
    """The job's two results, and the ops of ours that ran in the second."""
    with torch.no_grad():
        before = job()
        ws.optimize(model)
        with ws.record() as calls:
            return before, job(), {call.op for call in calls}


def test_roberta_fills_a_gap(any_device):
    tokenizer, model = load("FacebookAI/roberta-base", transformers.AutoModelForMaskedLM)
    texts = ["The capital of France is <mask>.", "Roses are <mask>."]
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right").to(any_device)
    is_gap, model = batch["input_ids"] == tokenizer.mask_token_id, model.to(any_device)
    before, after, ran = before_and_after(model, lambda: model(**batch).logits[is_gap])
    torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-3)
    assert tokenizer.decode(after[0].argmax()) == " Paris" and "layer_norm" in ran


def test_flan_t5_answers(any_device):
    tokenizer, model = load("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM)
    batch = tokenizer(["What color is grass?"], return_tensors="pt").to(any_device)
    model.to(any_device)
    before, after, ran = before_and_after(model, lambda: model.generate(**batch, max_new_tokens=9))
    assert torch.equal(after, before) and "rms_norm" in ran
    assert "green" in tokenizer.decode(after[0])


def test_whisper_transcribes(any_device):
    """The sound is a sweep, so the transcript means nothing. Its scores must still agree."""
    _, model = load("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq)
    sound = (torch.arange(32000) ** 2 / 2e5).sin().numpy()
    extractor = transformers.WhisperFeatureExtractor()
    features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
    model, features = model.to(any_device), features.to(any_device)

    def transcribe():
        tokens = model.generate(features, language="en", max_new_tokens=6)
        return tokens, model(features, decoder_input_ids=tokens).logits

    before, after, ran = before_and_after(model, transcribe)
    torch.testing.assert_close(after, before, rtol=1e-3, atol=1e-2)
    assert "layer_norm" in ran


def test_dinov2_embeds_a_photograph(any_device):
    try:
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").to(any_device)
    except OSError as failure:
        pytest.skip(f"needs the model's weights: {failure}")
    pixels = ws.image.preprocess(load_sample_image("flower.jpg").copy(), 224, crop=224)
    before, after, ran = before_and_after(model, lambda: model(pixels.to(any_device)).pooler_output)
    assert distance(after, before) < 1e-4 and "layer_norm" in ran


def test_the_embedding_example():
    load("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
    printed = run(sys.executable, ROOT / "examples/embed_sentences.py").stdout
    assert "dough" in printed.splitlines()[0]


@torch.no_grad()
def test_sentence_embeddings_in_float16(device):
    tokenizer, model = load("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="right").to(device)

    def embedded():
        return model(**batch).last_hidden_state[batch["attention_mask"].bool()]

    model.to(device)
    exact = embedded()
    model.half()
    plain = embedded()
    ws.optimize(model)
    assert distance(embedded(), exact) < 1.5 * distance(plain, exact) < 0.01


@torch.no_grad()
def test_gpt2_survives_the_default_quantisation(any_device):
    tokenizer, model = load("openai-community/gpt2")
    ids = tokenizer(textwrap.fill(pydoc_data.topics.topics["class"])[:1500], return_tensors="pt")
    ids = ids.input_ids.to(any_device)
    before = model.to(any_device)(ids, labels=ids).loss
    assert ws.quantize_model(model)(ids, labels=ids).loss < before + 0.3


@torch.no_grad()
def test_calibration_halves_what_4_bits_cost_gpt2(any_device):
    tokenizer, model = load("openai-community/gpt2")
    texts = (
        " ".join(pydoc_data.topics.topics[x].split()) for x in ("specialnames", "string-methods")
    )
    seen, unseen = (tokenizer(x, return_tensors="pt").input_ids.to(any_device) for x in texts)
    ids = unseen[:, :1024]
    # The first blocks alone, for the time that it takes.
    options = {"skip": [f"h.{i}" for i in range(3, 12)]}
    exact = model.to(any_device)(ids).logits.log_softmax(-1)

    def divergence(**more):
        found = ws.quantize_model(copy.deepcopy(model), **options, **more)(ids).logits
        return (exact.exp() * (exact - found.log_softmax(-1))).sum()

    assert divergence(calibration=seen[:, :4096].view(8, 512)) < 0.5 * divergence()


def test_the_readmes_example():
    load(SMOL)
    printed = run_python(examples_in("README.md")[0]).stdout
    assert "LlamaAttention" in printed and "Paris" in printed


@pytest.mark.parametrize("page", ["models", "generation", "engine", "quantization"])
def test_the_example_that_opens_a_page(page, tmp_path, monkeypatch):
    load(SMOL)
    monkeypatch.chdir(tmp_path)
    exec(examples_in(f"docs/{page}.md")[0], names := {})
    if page == "models":
        assert ws.explain(names["model"]).replaced
    elif page == "engine":
        assert "Paris" in names["results"][0].text and names["results"][0].finish_reason == "stop"
    elif page == "quantization":
        assert names["model"].model.layers[0].mlp.up_proj.quantized.bits == 4
    else:
        assert names["tokens"].shape[1] > names["prompt"]["input_ids"].shape[1]


def test_the_guides_script_goes_from_a_chat_file_to_a_whole_model(tmp_path):
    pytest.importorskip("trl")
    load(SMOL)
    turns = [{"role": "user", "content": "A warp?"}, {"role": "assistant", "content": "32 lanes."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}), "utf-8-sig")
    run_python(examples_in("docs/fine_tuning.md")[0], cwd=tmp_path)
    assert peft.PeftConfig.from_pretrained(str(tmp_path / "tuned/adapter")).r == 16
    without_warpsmith = """
        import transformers
        answer = transformers.pipeline("text-generation", "tuned/merged")
        print(answer("The capital of France is", max_new_tokens=4, do_sample=False))
    """
    assert "Paris" in run_python(without_warpsmith, cwd=tmp_path).stdout


def test_the_chat_example():
    load(SMOL)
    question = "--say=What is the capital of France?"
    example = ROOT / "examples" / "chat.py"
    assert (
        "Paris" in run(sys.executable, example, question, "--temperature=0", "--tokens=12").stdout
    )


@torch.no_grad()
def test_uneven_prompts_in_a_small_cache_give_the_text_that_each_gives_alone(any_device):
    tokenizer, model = load(SMOL)
    words = pydoc_data.topics.topics["objects"].split()
    prompts = [" ".join(words[11 * i : 11 * i + 1 + 7 * i % 23]) for i in range(32)]
    each = [{"max_new_tokens": 3 + 5 * i % 7 + 36 * (i % 8 < 3 and i < 16)} for i in range(32)]
    config = model.to(any_device).config
    page = 16 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    with ws.backend("auto" if any_device == "cuda" else "reference"):
        engine = ws.Engine(model, tokenizer, max_memory=10 * page)
    results = engine.generate(prompts, each)
    assert engine.stats().set_backs > 0 and engine.stats().pages_in_use == 0
    for prompt, options, result in zip(prompts, each, results, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(any_device)
        alone = model.generate(ids, **options)[0, ids.shape[1] :]
        assert result.text == tokenizer.decode(alone, skip_special_tokens=True)


@pytest.mark.parametrize("prompt", ["half a pair: \ud83d", [{"role": "user", "text": "Hello"}]])
def test_a_prompt_that_the_tokenizer_refuses_is_named(prompt):
    tokenizer, model = load(SMOL)
    with pytest.raises(ValueError, match="in prompt 1, the tokenizer refuses"):
        ws.Engine(model, tokenizer).generate(["Hello", prompt])


def test_the_example_with_an_engine_in_each_process(tmp_path):
    load(SMOL)
    questions = [f"What is the capital of {x}?" for x in ("France", "Japan", "Italy")]
    (tmp_path / "prompts.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(questions)).encode())
    processes = str(min(torch.cuda.device_count() or 2, 2))
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"
    options = tmp_path / "prompts.txt", "--tokens=9", f"--output={tmp_path}"
    run(*torchrun, processes, ROOT / "examples/generate_many.py", *options)
    lines = [x for path in tmp_path.glob("*.jsonl") for x in path.read_text().splitlines()]
    rows = sorted(map(json.loads, lines), key=lambda row: row["line"])
    assert [(x["line"], x["prompt"]) for x in rows] == list(zip((1, 3, 5), questions, strict=True))
    assert all(y in x["answer"] for x, y in zip(rows, ("Paris", "Tokyo", "Rome"), strict=True))


def test_the_example_of_grpo_on_the_engines_rollouts():
    load(SMOL)
    options = "--steps=2", "--batch=4", "--tokens=3"
    printed = run(sys.executable, ROOT / "examples/grpo_rollouts.py", *options).stdout
    assert printed.count("'reward'") == 2 and re.search(r"Stats\(tokens=2[0-4], ", printed)


CHAT = [
    {"role": "user", "content": "What is a warp?"},
    {"role": "assistant", "content": "Thirty-two lanes\u2028that move as one."},
]


def test_the_chat_example_saves_a_merged_model(tmp_path):
    tokenizer, _ = load(SMOL)
    line = json.dumps({"messages": CHAT}, ensure_ascii=False)
    (tmp_path / "chats.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    options = ["--method=qlora", "--steps=3", "--batch=1", f"--output={tmp_path / 'tuned'}"]
    run(sys.executable, ROOT / "examples/fine_tune_chat.py", tmp_path / "chats.jsonl", *options)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned/merged").float()
    base = ws.quantize_model(load(SMOL)[1].to(merged.config.dtype)).float()
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt").input_ids
    with torch.no_grad():
        before = base(ids, labels=ids).loss
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "tuned/adapter")
        assert merged(ids, labels=ids).loss < before
        assert distance(merged(ids).logits, adapted(ids).logits) < 0.05
    with ws.backend("reference"), ws.record() as calls:
        ws.generate(merged, ids, max_new_tokens=2)
    assert ("generate", "reference", None) in calls


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "no conversation"),
        (b'\n{"messages": [}', "line 2, is not JSON"),
        (b'{"messages": [{"role": "user"}]}', 'line 1: wanted "messages"'),
        ("{}".encode("utf-16"), "as UTF-8"),
    ],
)
def test_the_chat_example_names_what_is_wrong_with_a_file(content, cause, tmp_path):
    (path := tmp_path / "chats.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        runpy.run_path(str(ROOT / "examples/fine_tune_chat.py"))["read_chats"](path)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])  # which has no pad token
def test_the_fine_tuning_example(name, tmp_path):
    load(name)
    text = tmp_path / "notes.txt"
    text.write_text("A warp is thirty-two lanes that move as one. " * 20)
    example = ROOT / "examples" / "fine_tune.py"
    options = ["--lora", "--steps=3", "--length=16", "--batch=2", f"--output={tmp_path / 'tuned'}"]
    options.append(f"--model={name}")
    before, after = re.findall(r"loss (\S+)", run(sys.executable, example, text, *options).stdout)[
        -2:
    ]
    assert float(after) < float(before) and (tmp_path / "tuned" / "adapter_config.json").exists()

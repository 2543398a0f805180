"""Trainer and TRL's trainers follow the plain model's losses on an optimised one."""

import functools
import warnings

import peft
import pytest
import tokenizers
import torch
import transformers

import warpsmith as ws
from model_support import VOCABULARY, build, tokens
from warpsmith.models import _slower

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w2"
    )


def texts(length):
    rows = tokens(8, length).clamp(min=4).tolist()
    return [" ".join(f"w{i}" for i in row[: length - n % 3]) + " " for n, row in enumerate(rows)]


def settings(folder, device):
    steps = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return {"output_dir": folder, "use_cpu": device == "cpu", "bf16": False, **steps, **quiet}


def sft(model, common, **options):
    data = datasets.Dataset.from_dict({"text": texts(12)})
    return trl.SFTTrainer(model, trl.SFTConfig(**common), train_dataset=data, **options)


def dpo(model, common, **options):
    data = datasets.Dataset.from_dict(
        {"prompt": texts(5), "chosen": texts(6), "rejected": texts(7)}
    )
    return trl.DPOTrainer(model, None, trl.DPOConfig(**common), train_dataset=data, **options)


def grpo(model, common, beta=0.0, **options):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    config = trl.GRPOConfig(
        **common, beta=beta, temperature=0.8, num_generations=2, max_completion_length=5
    )
    data = datasets.Dataset.from_dict({"prompt": texts(5)})
    return trl.GRPOTrainer(model, reward, config, train_dataset=data, **options)


def history(trainer):
    trainer.train()
    steps = [x for x in trainer.state.log_history if "loss" in x]
    metrics = "entropy", "mean_token_accuracy", "logits/chosen"
    return [[x["loss"], x["grad_norm"], *(x[n] for n in metrics if n in x)] for x in steps]


def loaded(folder):
    """From files, as TRL loads its reference model from them too."""
    build("llama").save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


grpo_with_reference = functools.partial(grpo, beta=0.1)


@pytest.mark.parametrize("make", [sft, dpo, grpo_with_reference])
@pytest.mark.parametrize("has_lora", [False, True])
def test_trls_trainers(make, has_lora, any_device, tmp_path):
    found = []
    for prepare in (lambda x: x, functools.partial(ws.optimize, generate=False)):
        model = prepare(loaded(tmp_path))
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules="all-linear") if has_lora else None
        common = settings(tmp_path, any_device) | {"learning_rate": 1e-3}
        trainer = make(model, common, processing_class=tokenizer(), peft_config=lora)
        # TRL's own head is left on a CPU and in float32, unless the reference is asked for.
        with ws.backend("reference" if any_device == "cpu" else "auto"), ws.record() as calls:
            found.append(history(trainer))
    ops = {call.op for call in calls}
    assert {"add_rms_norm", "rope"} <= ops
    # On a GPU, float32 attention is left to PyTorch too.
    assert any_device == "cuda" or "scaled_dot_product_attention" in ops
    assert ("linear_log_probs" in ops) == (any_device == "cpu")
    assert len(found[0]) == 3 and all(norm > 0 for _, norm, *_ in found[0])
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-4)
    if make is not sft and not has_lora:
        assert "model.layers.0" in ws.explain(trainer.ref_model).replaced


@pytest.mark.gpu
@pytest.mark.parametrize("has_lora", [False, True])
def test_grpo_runs_on_our_head_in_16_bits(has_lora, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules="all-linear") if has_lora else None
    common = settings(tmp_path, "cuda") | {"bf16": True}
    model = ws.optimize(loaded(tmp_path))
    trainer = grpo_with_reference(model, common, processing_class=tokenizer(), peft_config=lora)
    with ws.record() as calls:
        assert all(norm > 0 for _, norm, *_ in history(trainer))
    assert {call.reason for call in calls if call.op == "linear_log_probs"} == {None}


def test_trls_head_comes_back_with_restore(tmp_path):
    model, ids = ws.optimize(loaded(tmp_path)), tokens()
    grpo(model, settings(tmp_path, "cpu"), processing_class=tokenizer())
    outputs = []
    for is_ours in (True, False):
        with ws.backend("reference"), ws.record() as calls:
            output = model(input_ids=ids, labels=ids.where(ids % 3 > 0, -100), fused_lm_head=True)
        assert ("linear_log_probs" in {call.op for call in calls}) == is_ours
        outputs.append(dict(output))
        ws.restore(model)
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)
    assert "grpo" in model.model_tags


def test_a_trainer_that_reads_the_logits_is_warned_of(monkeypatch):
    monkeypatch.setattr(_slower, "_told", set())
    model, ids = ws.optimize(build("llama")), tokens()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ws.FallbackWarning)
        assert model(ids, labels=ids).logits.shape == (*ids.shape, VOCABULARY)
    older_trl = {"__name__": "trl.trainer.sft_trainer", "output": model(ids, labels=ids)}
    with pytest.warns(ws.FallbackWarning, match="whole logits, because TRL"):
        eval("output.logits", older_trl)


def test_a_plain_model_leaves_its_reference_plain(tmp_path):
    model = ws.restore(ws.optimize(loaded(tmp_path)))
    trainer = dpo(model, settings(tmp_path, "cpu"), processing_class=tokenizer())
    assert not ws.explain(trainer.ref_model).replaced


def test_packing_in_sft_builds_no_mask(tmp_path):
    found = []
    for prepare in (lambda x: x, ws.optimize):
        common = settings(tmp_path, "cpu") | {"packing": True, "max_length": 30}
        with ws.record() as calls:
            found.append(
                history(sft(prepare(build("llama")), common, processing_class=tokenizer()))
            )
    assert {x.op for x in calls if x.op.endswith("attention")} == {"varlen_attention"}
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("bits", [None, 8])
def test_trainer_with_our_optimizer(bits, tmp_path):
    def trainer(kind, clips, **own):
        options = settings(tmp_path, "cpu") | {"save_strategy": "steps", "save_steps": 2}
        return transformers.Trainer(
            build("llama"),
            transformers.TrainingArguments(**options, max_grad_norm=clips),
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens(12)],
            optimizer_cls_and_kwargs=(kind, {"lr": 1e-3, "eps": 1e-5, **own}),
        )

    plain = trainer(torch.optim.AdamW, 1)
    whole, resumed = (
        trainer(ws.optim.AdamW, 0, max_grad_norm=1, state_bits=bits) for _ in range(2)
    )
    plain.train()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    weights = [list(x.model.parameters()) for x in (plain, whole, resumed)]
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=1e-3 if bits else 1e-6)
    assert all(map(torch.equal, weights[1], weights[2]))

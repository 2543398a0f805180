"""What training asks of an optimised language model."""

import copy

import pytest
import torch
import transformers
from accelerate.utils import convert_to_fp32

import warpsmith as ws
from model_support import (
    CAUSAL,
    assert_same,
    build,
    padded_left,
    pair,
    results,
    run,
    tokens,
    with_lora,
)

each_loss = pytest.mark.parametrize("family", ["llama", "gpt2"])


def products_in(work):
    with ws.record() as calls:
        work()
    return [call.op for call in calls].count("linear")


@each_loss
def test_logits_are_computed_once_and_only_if_read(family, device):
    plain, ours = pair(family, device)
    ids = tokens(device=device)
    expected, output = plain(ids, labels=ids), ours(ids, labels=ids)
    assert isinstance(output, type(expected)) and list(output) == list(expected)
    assert (
        products_in(lambda: (output.loss, output[0], output["loss"], convert_to_fp32(output))) == 0
    )
    assert products_in(lambda: (output.logits, output["logits"], output[1])) == 1
    for logits in (output[:2][1], dict(output)["logits"], convert_to_fp32(output).logits):
        assert_same(logits, expected.logits)
    for model, found in ((plain, expected), (ours, output)):
        (found.loss + found.logits.square().mean()).backward()
        found.gradient = model.lm_head.weight.grad
    assert_same(output.gradient, expected.gradient)


def test_logits_read_after_the_step_are_those_from_before_it():
    (plain, ours), ids = pair("llama"), tokens()
    output = ours(ids, labels=ids)
    output.loss.backward()
    torch.optim.AdamW(ours.parameters(), lr=0.1, fused=True).step()
    assert_same(output.logits, plain(ids).logits)


@pytest.mark.parametrize("why", ["unasked", "eval", "tuple", "own loss"])
def test_the_loss_is_fused_only_where_it_means_the_same(why):
    models, ids = pair("llama"), tokens()
    ws.optimize(models[1], fused_loss=why != "unasked")
    for model in models:
        model.train(why != "eval")
        if why == "own loss":
            model.loss_function = lambda logits, **_: logits.sum()
    with ws.record() as calls:
        outputs = [model(ids, labels=ids, return_dict=why != "tuple")[:2] for model in models]
    assert_same(*outputs)
    assert "linear_cross_entropy" not in {call.op for call in calls}


@each_loss
def test_the_losses_keywords(family, device):
    plain, ours = pair(family, device)
    ids = tokens(device=device)
    labels = ids.where(ids % 3 > 0, -100)
    for keywords in (
        {"labels": labels, "num_items_in_batch": 70},
        {"labels": labels, "num_items_in_batch": torch.tensor(70)},
        {"labels": ids, "shift_labels": labels},
        {"labels": labels.clamp(min=0), "ignore_index": 0},
    ):
        assert_same(ours(ids, **keywords).loss, plain(ids, **keywords).loss)


@pytest.mark.parametrize("family", CAUSAL)
def test_padded_and_packed_samples_are_as_if_alone(family, device):
    model, ids = ws.optimize(build(family, device)), tokens(2, 12, device)
    alone = model(ids[1:, 5:]).logits[0]
    batch = padded_left(ids, 0, 5)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same(model(**batch, position_ids=positions).logits[1, 5:], alone)
    restarting = torch.tensor([[*range(5), *range(7)]], device=device)
    assert_same(model(ids[1:], position_ids=restarting, use_cache=False).logits[0, 5:], alone)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, device):
    plain, ours = pair(family, device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(results(ours), results(plain))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("qwen2", ["q_proj", "up_proj", "down_proj", "lm_head"]), ("gpt2", ["c_fc", "c_proj"])],
)
def test_adapters_run_and_get_gradients(family, targets, order, device):
    plain, ours = build(family, device), build(family, device)
    ours = (
        with_lora(ws.optimize(ours), *targets)
        if order == "after"
        else ws.optimize(with_lora(ours, *targets))
    )
    plain = with_lora(plain, *targets)
    found = results(ours)
    assert_same(found, results(plain))
    assert all(any(f"{target}.lora_A" in name for name in found) for target in targets)
    assert_same(run(ours.merge_and_unload())[0], found["logits"])


@pytest.mark.parametrize("mixed", [False, True])
def test_the_trainer(any_device, mixed, tmp_path):
    plain, ours = pair("llama", any_device)
    rows = [{"input_ids": row, "labels": row.where(row % 4 > 0, -100)} for row in tokens(8)]
    options = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        learning_rate=1e-2,
        use_cpu=any_device == "cpu",
        bf16=mixed,
        save_strategy="no",
        disable_tqdm=True,
    )
    losses = []
    for model in (plain, ours):
        trainer = transformers.Trainer(model, copy.copy(options), None, rows, rows)
        with ws.record() as calls:
            losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert "linear_cross_entropy" in {call.op for call in calls}
    assert losses[1] == pytest.approx(losses[0], rel=1e-2 if mixed else 1e-4)
    with ws.record() as calls:
        results(ws.restore(ours))
    assert calls == []

"""What training asks of an optimised language model."""

import copy
import pickle

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch.utils._pytree import tree_leaves

import warpsmith as ws
from model_support import (
    CAUSAL,
    assert_same,
    build,
    distance,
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


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x,
        lambda x: 1 - x[:, 2:].float().softmax(-1),
        lambda x: torch.cat([x.view(-1), x.mT.flatten()]),
        lambda x: x.clone().mul_(3),
        lambda x: ws.log_softmax(x),
        Doubling.apply,
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: pickle.loads(pickle.dumps(x)).detach(),
        lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
    ],
)
@pytest.mark.parametrize("walk", ["items", "values", "pytree"])
def test_whatever_is_done_with_walked_logits_gives_their_value(use, walk, any_device):
    found = []
    for model in pair("llama", any_device):
        output = model(tokens(device=any_device), labels=tokens(device=any_device), use_cache=False)
        walks = {"items": lambda x: dict(x.items()).values(), "values": type(output).values}
        _, logits = walks.get(walk, tree_leaves)(output)
        assert isinstance(logits, torch.Tensor)
        if (result := use(logits)).requires_grad:
            result.square().mean().backward()
        found.append((result.detach() + 0, model.model.norm.weight.grad, model.lm_head.weight.grad))
    assert_same(*found)


@pytest.mark.parametrize("compiled", [False, True])
def test_mixed_precision_widens_logits_without_making_them(compiled):
    (plain, ours), ids = pair("llama", dtype=torch.bfloat16), tokens()

    def step():
        return convert_to_fp32(ours(ids, labels=ids, use_cache=False))

    torch.compiler.reset()
    step = torch.compile(step, backend="eager") if compiled else step
    outputs = [step()]
    # A layer has seven products, of which two are one gate unless a compiler fuses that.
    assert products_in(lambda: outputs.append(step())) == 2 * (7 if compiled else 5)
    assert type(outputs[0].logits) is torch.Tensor and outputs[0].logits.dtype == torch.float32
    assert distance(outputs[0].logits, plain(ids).logits) < 0.03


def test_a_label_out_of_range_stops_the_trainer_before_its_step(any_device, tmp_path):
    model = ws.optimize(build("llama", any_device))
    rows = [{"input_ids": row, "labels": row + 100} for row in tokens(8)]
    options = transformers.TrainingArguments(
        tmp_path, max_steps=3, use_cpu=any_device == "cpu", save_strategy="no", disable_tqdm=True
    )
    with pytest.raises(IndexError, match="`target`"):
        transformers.Trainer(model, options, None, rows).train()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_speed_stays_on_after_training(kind, adapted, any_device, tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = ws.optimize(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    model = with_lora(model, "q_proj") if adapted else model
    rows = [{"input_ids": row.tolist(), "labels": row.tolist()} for row in tokens(8)]
    options = {"max_steps": 1, "bf16": True, "gradient_checkpointing": True}
    options |= {"use_cpu": any_device == "cpu", "save_strategy": "no", "report_to": "none"}
    if kind == "Trainer":
        settings = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(model, settings, None, rows)
    else:
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        words = tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="<pad>", eos_token="<end>"
        )
        settings, data = trl.SFTConfig(tmp_path, **options), datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    with ws.record() as calls:
        trainer.train()
    assert {"rms_norm", "gated_linear", "rope"} <= {call.op for call in calls}
    for merges in (False, True)[: 1 + adapted]:
        model = model.merge_and_unload() if merges else model
        with ws.backend("native" if any_device == "cuda" else "reference"), ws.record() as calls:
            ws.generate(model, tokens(device=any_device), max_new_tokens=3)
        assert "_advance" in {call.op for call in calls}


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
    # What the layers keep for the backward pass.
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        with ws.record() as calls:
            run(ours)
        few = len(kept)
        ours.gradient_checkpointing_disable()
        run(ours)
    assert 2 * few < len(kept) - few
    assert {"add_rms_norm", "add_layer_norm"} & {call.op for call in calls}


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

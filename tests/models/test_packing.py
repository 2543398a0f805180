"""Packed batches attend within each sample, and no mask is built for them."""

import functools
import pickle

import pytest
import torch
import transformers
from transformers import masking_utils

import warpsmith as ws
from every_family import assert_near, every_pair
from model_support import assert_same, build, distance, pair, tokens
from warpsmith.models import _packed_mask
from warpsmith.models._linear_attention import is_linear_attention

LENGTHS = [[5, 1, 9], [15], [2, 13]]


def packed(model, lengths=LENGTHS, caches=False, **options):
    """The logits and the gradients."""
    rows = [[i for length in row for i in range(length)] for row in lengths]
    ids = tokens(3, 15, model.device) % model.get_input_embeddings().num_embeddings
    model.zero_grad()
    torch.manual_seed(0)
    positions = torch.tensor(rows, device=model.device)
    output = model(input_ids=ids, position_ids=positions, labels=ids, use_cache=caches, **options)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach(), **gradients}


@pytest.fixture
def masks(monkeypatch):
    """Grows whenever a packed batch's mask is built after all."""
    built, read = [], _packed_mask.Packing.read
    monkeypatch.setattr(_packed_mask.Packing, "read", lambda x: built.append(x) or read(x))
    return built


def attention_in(work):
    with ws.record() as calls:
        result = work()
    return result, {x.op for x in calls if x.op.endswith("attention")}


@pytest.mark.parametrize("lengths", [LENGTHS, [[7, 8]]], ids=["rows", "one row for all"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen3", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})],
)
def test_no_mask_is_built(family, options, lengths, device, masks):
    plain, ours = pair(family, device, **options)
    found, ops = attention_in(lambda: packed(ours, lengths))
    assert_same(found, packed(plain, lengths))
    assert ops == {"varlen_attention"} and not masks


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_under_checkpointing(is_reentrant, device, masks):
    plain, ours = pair("gpt2", device)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    found, ops = attention_in(lambda: packed(ours, caches=None))  # which turns the cache off
    assert_same(found, packed(plain))
    assert ops == {"varlen_attention"} and not masks


def test_with_a_cache_a_row_is_one_sample_as_in_transformers(device):
    plain, ours = pair("llama", device)
    assert_same(packed(ours, caches=True), packed(plain, caches=True))


def test_under_autocast(any_device, masks):
    plain, ours = pair("qwen3", any_device)
    with torch.autocast(any_device, torch.bfloat16):
        found = packed(ours)
    assert max(distance(found[name], x) for name, x in packed(plain).items()) < 0.1
    assert not masks


def test_dropout_gets_the_mask(masks):
    plain, ours = pair("llama", attention_dropout=0.2)
    assert_same(packed(ours), packed(plain))
    assert masks


def _hide_first_key(_, args, kwargs):
    kwargs["attention_mask"][:, :, 1:, 0] = False


def _mirror(_, args, kwargs):
    return args, {**kwargs, "attention_mask": kwargs["attention_mask"].mT}


@pytest.mark.parametrize("hook", [_hide_first_key, _mirror])
def test_what_a_hook_does_to_the_mask_is_obeyed(hook, device):
    plain, ours = pair("llama", device)
    before = packed(ours)
    for model in (plain, ours):
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    found = packed(ours)
    assert_same(found, packed(plain))
    assert distance(found["logits"], before["logits"]) > 0.01


def test_another_mask_is_left_to_transformers(monkeypatch):
    plain, ours = pair("llama")
    assert_same(*(packed(x, is_causal=False) for x in (ours, plain)))
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda b, h, q, k: k <= q + 1)
    found, ops = attention_in(lambda: packed(ours))
    assert_same(found, packed(plain))
    assert ops == {"scaled_dot_product_attention"}


def test_the_config_stays_the_models_own():
    model = pickle.loads(pickle.dumps(ws.optimize(build("llama"))))
    assert attention_in(lambda: packed(model))[1] == {"varlen_attention"}
    assert model.model.config is model.config
    assert isinstance(model.config, transformers.LlamaConfig)


def logits_of_each_alone(model):
    ids = tokens(3, 15) % model.get_input_embeddings().num_embeddings
    samples = (x for row, own in zip(ids, LENGTHS, strict=True) for x in row.split(own))
    logits = [model(input_ids=x[None], use_cache=False).logits[0].detach() for x in samples]
    return torch.cat(logits).unflatten(0, ids.shape)


@pytest.mark.filterwarnings("ignore")
def test_every_family():
    served = 0
    for model_type, ours, expected in every_pair(packed):
        found, ops = attention_in(functools.partial(packed, ours))
        # The plain model's states leak from a sample to the next.
        if "varlen_attention" in ops and any(map(is_linear_attention, ours.modules())):
            found = {"logits": packed(ours.eval())["logits"]}
            expected = {"logits": logits_of_each_alone(ws.restore(ours))}
        assert_near(found, expected, model_type)
        served += "varlen_attention" in ops
    assert served >= 80

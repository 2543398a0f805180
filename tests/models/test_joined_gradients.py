"""Gradients that an optimised model adds up itself: a tied table's, and a shared input's."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import warpsmith as ws
from model_support import (
    VOCABULARY,
    assert_same,
    build,
    distance,
    gradients_of,
    pair,
    results,
    tokens,
)
from warpsmith.ops import _shared_input


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func.overloadpacket.__name__, getattr(result, "shape", None)))
        return result


def calls_of_backward(loss):
    with Watching() as watching:
        loss.backward()
    return watching.calls


def tied_pair(family, device):
    if family != "gemma":  # whose embedding is a subclass that scales the rows
        return pair(family, device)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 1}
    config = transformers.Gemma3TextConfig(vocab_size=VOCABULARY, **sizes)
    plain = transformers.Gemma3ForCausalLM(config).to(device)
    return plain, ws.optimize(copy.deepcopy(plain))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_tied_table_gets_only_the_rows_that_were_looked_up(family, dtype, any_device):
    plain, ours = tied_pair(family, any_device)
    ours = pickle.loads(pickle.dumps(ours))
    labels = tokens(device=any_device) % 7  # with repeats, and with the padding token
    whole = ("embedding_dense_backward", plain.get_input_embeddings().weight.shape)
    for model in (plain, ours) * 2:  # the second pass adds to the first's
        calls = calls_of_backward(model(labels.to(dtype), labels=labels).loss)
        assert (whole in calls) == (model is plain)
    assert_same(gradients_of(ours), gradients_of(plain))


def backward_twice(model, ids):
    loss = model(ids, labels=ids).loss
    loss.backward(retain_graph=True)
    return loss


def second_derivative(model, ids):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        loss = model(ids, labels=ids).loss
    found = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return sum(x.square().sum() for x in found)


def hidden_states_alone(model, ids):
    return model(ids, labels=ids, output_hidden_states=True).hidden_states[1].square().mean()


def given_embeddings(model, ids):
    return model(inputs_embeds=model.get_input_embeddings()(ids), labels=ids).loss


def detached_embeddings(model, ids):
    model.get_input_embeddings().register_forward_hook(lambda *call: call[2].detach())
    return model(ids, labels=ids).loss


def by_frequency(model, ids):
    model.get_input_embeddings().scale_grad_by_freq = True
    return model(ids % 5, labels=ids).loss


def untied_later(model, ids):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() * 2)
    return model(ids, labels=ids).loss


def more_tokens_than_rows(model, ids):
    return model(ids.repeat(7, 1), labels=ids.repeat(7, 1)).loss


@pytest.mark.parametrize(
    "loss_of",
    [
        backward_twice,
        second_derivative,
        hidden_states_alone,
        given_embeddings,
        detached_embeddings,
        by_frequency,
        untied_later,
        more_tokens_than_rows,
    ],
)
@pytest.mark.usefixtures("always_sharing")
def test_however_a_tied_model_is_trained(loss_of, any_device):
    plain, ours = pair("llama", any_device)
    for model in (plain, ours):
        loss_of(model, tokens(device=any_device)).backward()
    torch.testing.assert_close(gradients_of(ours), gradients_of(plain), rtol=1e-3, atol=1e-3)


def test_only_a_tied_embedding_is_replaced():
    for is_tied in (False, True):
        model = ws.optimize(build("llama", tie_word_embeddings=is_tied))
        assert ("model.embed_tokens" in ws.explain(model).replaced) == is_tied
        restored, plain = (x.model.embed_tokens for x in (ws.restore(model), build("llama")))
        assert vars(restored).keys() == vars(plain).keys()


@pytest.fixture
def always_sharing(monkeypatch):
    monkeypatch.setattr(_shared_input, "_FEWEST_ELEMENTS", 0)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(64, 64), nn.GELU())
        self.layers = nn.ModuleList(nn.Linear(64, width) for width in (8, 96, 5, 19))
        self.layers[2].requires_grad_(False)

    def forward(self, input):
        hidden = self.first(input)
        return [layer(hidden) for layer in self.layers]


@pytest.mark.parametrize("used", [(0, 1, 2, 3), (0, 2), (3,)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.usefixtures("always_sharing")
def test_layers_of_one_input_give_it_one_gradient(used, precision, any_device):
    torch.manual_seed(0)
    plain, found = Projections().to(any_device), []
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    ours = ws.optimize(copy.deepcopy(plain).to(dtype))
    given = torch.randn(3, 40, 64, device=any_device)
    for model in (plain, ours):
        input = given.to(model.layers[0].weight.dtype, copy=True).requires_grad_()
        with torch.autocast(any_device, torch.bfloat16, model is ours and precision == "autocast"):
            outputs = model(input)
        assert (len({x.grad_fn for x in outputs}) == 1) == (model is ours)
        sum(outputs[i].mul_(2).float().square().sum() for i in used).backward()
        found.append({"input": input.grad, **gradients_of(model)})
    assert found[0].keys() == found[1].keys()
    for name, expected in found[0].items():
        assert distance(found[1][name], expected) < (1e-5 if precision == "float32" else 0.02)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "bert"])
def test_models_share_their_inputs(family, any_device, monkeypatch):
    plain, ours = pair(family, any_device)
    monkeypatch.setattr(_shared_input, "is_worth_sharing", lambda *_: True)
    assert_same(results(ours), results(plain))


@pytest.mark.parametrize(
    ("rows", "widths", "is_shared"),
    [(8192, (4096, 1024, 1024), True), (2048, (4096,) * 3, False), (64, (4096, 8), False)],
)
def test_an_input_is_shared_where_that_saves_time(rows, widths, is_shared):
    input = torch.empty(rows, 4096, device="meta", requires_grad=True)
    weights = [torch.empty(width, 4096, device="meta") for width in widths]
    assert _shared_input.is_worth_sharing(input, weights) == is_shared
    assert not _shared_input.is_worth_sharing(input.detach(), weights)

"""What the spec of `linear_log_probs` does not cover."""

import math

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from support import assert_close, gradients
from warpsmith.ops import linear_cross_entropy
from warpsmith.ops.linear_log_probs import SUMMARISED_LOG_PROBS, RowSummary
from warpsmith.specs import SPECS
from warpsmith.specs.cross_entropy import Projected
from warpsmith.testing import check_sample


def head(device, rows=(3, 5), hidden=16, classes=37):
    input = torch.randn(*rows, hidden, device=device, requires_grad=True)
    weight = (torch.randn(classes, hidden, device=device) / 4).requires_grad_()
    target = torch.randint(classes, rows, device=device)
    target[..., 1] = -100
    return input, weight, target


def test_it_is_the_distribution_of_the_capped_logits_at_a_temperature(device):
    input, weight, target = head(device)
    options = {"temperature": 0.6, "logit_scale": 2.0, "softcap": 3.0}
    found = ws.linear_log_probs(input, weight, target, **options, return_entropy=True)
    logits = (2 * F.linear(input, weight) / 3).tanh() * 3 / 0.6
    each = torch.distributions.Categorical(logits=logits)
    expected = [x * (target >= 0) for x in (each.log_prob(target.clamp(min=0)), each.entropy())]
    assert_close(list(found), expected)
    assert torch.equal(ws.linear_log_probs(input, weight, target, **options), found[0])
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(*(gradients(x, (input, weight), retain_graph=True) for x in (ours, theirs)))


def test_classes_that_a_bias_forbids(device):
    input, weight, target = head(device, classes=20)
    bias = torch.zeros(40, device=device).index_fill(
        0, torch.arange(20, 40, device=device), -math.inf
    )
    found = [
        ws.linear_log_probs(input, x, target, linear_bias=b, return_entropy=True)
        for x, b in ((weight.repeat(2, 1), bias), (weight, None))
    ]
    assert_close(*found)
    assert_close(*(gradients(torch.stack(x), (input, weight)) for x in found))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("uses_entropy", [False, True])
def test_a_frozen_head(uses_entropy, dtype, device):
    input, weight, target = head(device, classes=64)
    input, weight, found = input.to(dtype), weight.to(dtype), []
    for own in (weight.detach(), weight):
        both = ws.linear_log_probs(input, own, target, temperature=0.8, return_entropy=True)
        with ws.record() as calls:
            found.append(gradients(torch.stack(both[: 1 + uses_entropy]), input)[0].float())
        assert bool(calls) == (device == "cuda" and (uses_entropy or own is weight))
    assert (found[0] - found[1]).norm() <= 4 * torch.finfo(dtype).eps * found[1].norm()


@pytest.mark.parametrize("classes", [5, 37, 4099])
def test_the_metrics_that_trainers_ask_for(classes, device):
    """The logits are small whole numbers, so many are equal, and only the first is likeliest."""
    logits = torch.randint(-2, 3, (64, classes), device=device).float()
    target = torch.randint(classes, (64,), device=device)
    target[::2], target[1] = logits.argmax(1)[::2], classes - 1
    input = torch.eye(64, device=device, requires_grad=True)
    log_probs, _, summaries = SUMMARISED_LOG_PROBS.call(
        input, logits.T.contiguous(), target, None, 0.5, 1.0, None, -100, None
    )
    rows = RowSummary(*summaries.unbind(-1))
    assert not summaries.requires_grad and log_probs.requires_grad
    assert torch.equal(rows.is_likeliest > 0, logits.argmax(1) == target)
    assert_close(rows.mean, 2 * logits.mean(1))
    assert_close(rows.chosen - rows.max - rows.sum.log(), log_probs)


def test_the_fallback_in_chunks(monkeypatch):
    input, weight, target = head("cpu")
    found = []
    for logits in (1 << 26, 150):
        monkeypatch.setattr(linear_cross_entropy, "_LOGITS_IN_CHUNK", logits)
        both = torch.stack(ws.linear_log_probs(input, weight, target, return_entropy=True))
        found.append([both, *gradients(both, (input, weight))])
    assert_close(*found)


def test_the_internal_ops_references():
    input, weight, target = head("cpu")
    bias, ops = torch.randn(37, requires_grad=True), torch.ops.warpsmith
    arguments, options = (input, weight, target, bias), {"temperature": 0.5, "softcap": 2.0}
    *both, summaries, formed = ops._linear_log_probs_keeping(*arguments, **options)
    assert_close(formed, torch.autograd.grad(both[0].sum(), input, retain_graph=True)[0])
    grads = list(torch.randn(2, 3, 5))
    held = ops._linear_log_probs_holding(*arguments, **options)[3]
    assert_close(held, F.linear(input, weight, bias).flatten(0, 1))
    kept = summaries, held.detach()
    found = ops._linear_log_probs_backward(*grads, *kept, [True] * 3, *arguments, **options)
    assert_close(found, torch.autograd.grad(both, (input, weight, bias), grads))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"temperature": 0}, ValueError, "`temperature` is 0"),
        ({"softcap": -1.0, "temperature": 2}, ValueError, "`softcap` is -1.0"),
        ({"target": torch.full((3, 5), 37)}, IndexError, "`target` holds 37"),
        ({"target": torch.zeros(3, 5, 37)}, RuntimeError, "`target` has dtype"),
        ({"target": torch.zeros(15).long()}, RuntimeError, "`target` has shape"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = dict(zip(("input", "linear_weight", "target"), head("cpu"), strict=True))
    with pytest.raises(error, match=f"warpsmith.linear_log_probs: {words}"):
        ws.linear_log_probs(**arguments | change)


@pytest.mark.gpu
def test_a_bad_target_spoils_its_row_and_is_reported(native):
    input, weight, target = head("cuda", (6,))
    target[2] = 37
    assert ws.linear_log_probs(input, weight, target).isnan().nonzero().tolist() == [[2]]
    with pytest.raises(IndexError, match="held 37"):
        ws.linear_log_probs(input, weight, target)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "hidden"), [(9, 24), (24, 24), (25, 24), (70, 21)])
def test_a_head_that_trains_holds_at_most_its_own_size_in_logits(rows, hidden, native):
    check_sample(SPECS["linear_log_probs"], Projected((rows,), hidden, 1003, 1), torch.half, "cuda")
    input, weight, target = head("cuda", (rows,), hidden, 1003)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        log_probs = ws.linear_log_probs(input, weight, target)
    assert [len(x) for x in saved if x.shape[1:] == (1003,)] == [min(rows, hidden)]
    first, second = (gradients(log_probs, (input, weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1500, 3000])
def test_several_chunks(rows, native):
    check_sample(
        SPECS["linear_log_probs"], Projected((rows,), 16, 50257, 1), torch.bfloat16, "cuda"
    )

"""Soft caps, sinks and learned masks, against the formula in float64."""

import math

import pytest
import torch

import warpsmith as ws
from attention_support import assert_as_formula, heads, skip_unless_it_fits
from support import each_float

attend = ws.scaled_dot_product_attention


def formula(q, k, v, bias=None, *, ahead=None, softcap=None, sinks=None):
    """With `ahead` it is causal, and the first query stands beside that key."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = (scores if bias is None else scores + bias).exp()
    weights = weights if ahead is None else weights.tril(ahead)
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / total @ v


@each_float
@pytest.mark.parametrize("variant", ["naive", "tiled", "mma", "wgmma"])
@pytest.mark.parametrize("softcap", [None, 2.5])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "causal"),
    [(150, 150, 64, True), (70, 300, 128, False), (130, 130, 256, True), (20, 1700, 72, False)],
)
def test_sinks_and_soft_caps(device, dtype, variant, softcap, queries, keys, width, causal):
    skip_unless_it_fits(variant, device, dtype)
    sinks = math.log(keys) + 2 * torch.randn(4, device=device)
    options = {"is_causal": causal, "enable_gqa": True, "softcap": softcap, "variant": variant}
    assert_as_formula(
        lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, **options),
        lambda *x: formula(*x[:3], ahead=0 if causal else None, softcap=softcap, sinks=x[3]),
        [*heads(device, dtype, queries, keys, width), sinks],
    )


@each_float
@pytest.mark.parametrize("variant", ["tiled", "mma", "wgmma"])
@pytest.mark.parametrize("shape", [(1, 4, 150, 136), (2, 1, 150, 136), (2, 4, 1, 136), (150, 136)])
@pytest.mark.parametrize(("width", "causal"), [(64, False), (128, True), (256, False)])
def test_a_learned_mask_has_its_gradient(device, dtype, variant, shape, width, causal):
    skip_unless_it_fits(variant, device, dtype)
    bias = torch.randn(shape[::-1], device=device).to(dtype).permute(*range(len(shape))[::-1])
    assert_as_formula(
        lambda *x: attend(*x, is_causal=causal, enable_gqa=True, variant=variant),
        lambda *x: formula(*x, ahead=0 if causal else None),
        [*heads(device, dtype, 150, 136, width), bias],
    )


def test_a_soft_cap_comes_before_the_mask(any_device):
    bias = 3 * torch.randn(40, 50, device=any_device).half()
    assert_as_formula(
        lambda *x: attend(*x, enable_gqa=True, softcap=1.5),
        lambda *x: formula(*x, softcap=1.5),
        [*heads(any_device, torch.float16, 40, 50, 64), bias],
    )


@each_float
def test_packed_sequences(device, dtype):
    starts = torch.tensor([0, 70, 140], dtype=torch.int32, device=device)

    def packed(q, k, v, sinks):
        tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        options = {"is_causal": True, "softcap": 2.0, "sinks": sinks}
        output = ws.varlen_attention(*tokens, starts, starts, 70, 70, **options)
        return output.unflatten(0, (2, 70)).transpose(1, 2)

    assert_as_formula(
        packed,
        lambda *x: formula(*x[:3], ahead=0, softcap=2.0, sinks=x[3]),
        [*heads(device, dtype, 70, 70, 64), 3 + torch.randn(4, device=device).to(dtype)],
    )


@each_float
@pytest.mark.parametrize("variant", [None, "decoding", "block_decoding"])
@pytest.mark.parametrize(("keys", "width"), [(16, 64), (2400, 256)])
def test_pages(device, dtype, variant, keys, width):
    skip_unless_it_fits(variant, device, dtype)
    table = torch.arange(keys // 8, dtype=torch.int32, device=device).view(2, -1)
    lengths = torch.full((2,), keys, dtype=torch.int32, device=device)

    def paged(q, k, v, sinks):
        caches = (x.transpose(1, 2).reshape(-1, 16, 2, width) for x in (k, v))
        options = {"softcap": 2.0, "sinks": sinks, "variant": variant}
        return ws.paged_attention(q[:, :, 0], *caches, table, lengths, **options)[:, :, None]

    assert_as_formula(
        paged,
        lambda *x: formula(*x[:3], softcap=2.0, sinks=x[3]),
        [*heads(device, dtype, 1, keys, width), math.log(keys) + torch.randn(4, device=device)],
        backward=False,
    )


def test_a_query_that_sees_only_its_sink_gives_zeros(device):
    q, k, v = heads(device, torch.bfloat16, 40, 40, 64)
    sinks, mask = torch.zeros(4, device=device, requires_grad=True), q.new_zeros(40, 40).bool()
    output = attend(q, k, v, mask, enable_gqa=True, sinks=sinks)
    assert not output.any() and not torch.autograd.grad(output.sum(), sinks)[0].any()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"softcap": 0}, ValueError, "`softcap` is 0"),
        ({"softcap": math.inf}, ValueError, "`softcap` is inf"),
        ({"sinks": torch.zeros(2)}, RuntimeError, "one for each of the 4 heads"),
    ],
)
def test_bad_options(any_device, options, error, words):
    options = {k: x.to(any_device) if torch.is_tensor(x) else x for k, x in options.items()}
    with pytest.raises(error, match=words):
        attend(*heads(any_device, torch.float32, 3, 3, 8), enable_gqa=True, **options)

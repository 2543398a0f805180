"""A paged KV cache in fp8."""

import math

import pytest
import torch

import warpsmith as ws
from support import each_float
from warpsmith.testing.harness import poisoned_allocations

FP8 = torch.float8_e4m3fn
PAGE = 16


def stale(pages, heads, size, device):
    """Every code is NaN."""
    return torch.full((pages, PAGE, heads, size), 127, dtype=torch.uint8, device=device).view(FP8)


@each_float
@pytest.mark.parametrize("size", [64, 7])
def test_appending_rounds_to_nearest_and_saturates(device, dtype, size):
    every_half = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    k = every_half[: 2**16 // (2 * size) * 2 * size].view(-1, 2, size).to(dtype)
    v, scale = k.flip(0), torch.tensor([0.5, 3.0], device=device)
    pages = len(k) // PAGE + 2
    caches = [stale(pages, 2, size, device) for _ in "kv"]
    slots = torch.randperm(pages * PAGE, device=device)
    ws.append_kv(k, v, *caches, slots[: len(k)], v_scale=scale)
    for cache, levels in zip(caches, (k.float(), v.float() / scale[:, None]), strict=True):
        found = cache.float().flatten(0, 1)[slots]
        expected = levels.clamp(-448, 448).to(FP8).float()
        torch.testing.assert_close(found[: len(k)], expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found[: len(k)].isnan(), levels.isnan())
        assert found[len(k) :].isnan().all()


@each_float
@pytest.mark.parametrize(("size", "group"), [(64, 1), (80, 4), (128, 20), (256, 2), (24, 3)])
@pytest.mark.parametrize("options", [{}, {"window": 50, "softcap": 3.0, "sinks": True}], ids=len)
def test_attention_is_that_of_the_widened_cache(device, dtype, size, group, options):
    lengths = torch.tensor([0, 1, 37, 3000 if device == "cuda" else 100], device=device)
    width = int(lengths.max()) // PAGE + 1
    table = torch.randperm(4 * width, device=device).view(4, width)
    is_live = torch.arange(width * PAGE, device=device) < lengths[:, None]
    slots = (table[..., None] * PAGE + torch.arange(PAGE, device=device)).flatten(1)[is_live]
    caches = [stale(4 * width, 2, size, device) for _ in "kv"]
    scales = {"k_scale": [0.01, 0.3], "v_scale": [0.02, 5.0]}
    scales = {name: torch.tensor(x, device=device) for name, x in scales.items()}
    tokens = torch.randn(2, len(slots), 2, size, device=device).to(dtype)
    ws.append_kv(*tokens, *caches, slots, **scales)
    q = torch.randn(4, 2 * group, size, device=device).to(dtype)
    options = options | ({"sinks": q[0, :, 0].float()} if options else {})
    with poisoned_allocations():
        found = ws.paged_attention(q, *caches, table, lengths, **scales, **options)
    wide = [x.double() * scale[:, None] for x, scale in zip(caches, scales.values(), strict=True)]
    with ws.backend("reference"):
        expected = ws.paged_attention(q.double(), *wide, table, lengths, **options)
    bound = max(4 * torch.finfo(dtype).eps, 1e-5) * expected.abs().amax(-1, keepdim=True)
    assert found.dtype == dtype and ((found - expected).abs() <= bound).all()


@pytest.mark.parametrize("which", [0, 1])
def test_nan_in_the_cache_shows(device, which):
    tokens = torch.randn(2, 2 * PAGE, 1, 64, device=device, dtype=torch.float16)
    tokens[which, 3, 0, 5] = math.nan
    caches = [stale(2, 1, 64, device) for _ in "kv"]
    ws.append_kv(*tokens, *caches, torch.arange(2 * PAGE, device=device))
    table = torch.arange(2, device=device)[:, None]
    found = ws.paged_attention(tokens[0, :2], *caches, table, table.new_full((2,), PAGE))
    assert found[0, 0, 5].isnan() and found[1].isfinite().all()


def test_bad_caches_and_scales(device):
    k, slots = torch.ones(1, 2, 16, device=device), torch.zeros(1, device=device).long()
    narrow, plain = stale(1, 2, 16, device), torch.ones(1, PAGE, 2, 16, device=device)
    scale = torch.ones(2, device=device)
    for caches, scales, error, message in [
        ((plain, plain), {"k_scale": scale}, ValueError, "`k_scale` is given; wanted None"),
        ((narrow, plain), {}, RuntimeError, "`v_cache` has dtype torch.float32"),
        ((plain, narrow), {}, RuntimeError, "`v_cache` has dtype torch.float8_e4m3fn"),
        ((narrow, narrow), {"v_scale": scale[:1]}, RuntimeError, "each of the 2 heads"),
        ((narrow, narrow), {"k_scale": scale.half()}, RuntimeError, "wanted torch.float32"),
    ]:
        with pytest.raises(error, match=message):
            ws.append_kv(k, k, *caches, slots, **scales)
        with pytest.raises(error, match=message):
            ws.paged_attention(k, *caches, slots[None], slots, **scales)

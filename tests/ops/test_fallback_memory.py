"""On the CPU, memory grows no faster than the job, and the ways that save it give the same."""

import sys

import pytest
import torch

import warpsmith as ws
from support import assert_close, gradients, peak_bytes
from warpsmith._native import cpu
from warpsmith.ops import _attention_call, paged_attention
from warpsmith.ops.image import _taps, resizing

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MB = 2**20


def padded_attention(length, batch=4, requires_grad=False):
    q, k, v = (torch.randn(batch, 1, length, 16, requires_grad=requires_grad) for _ in range(3))
    mask = (torch.arange(length) >= 7 * torch.arange(batch)[:, None])[:, None, None]
    return (q, k, v), lambda: ws.scaled_dot_product_attention(q, k, v, mask, is_causal=True)


@on_linux
@pytest.mark.parametrize("trains", [False, True])
def test_causal_attention_with_padding(trains):
    padded_attention(2000, requires_grad=trains)[1]()
    inputs, attend = padded_attention(16_000, requires_grad=trains)
    work = (lambda: gradients(attend(), inputs)) if trains else attend
    assert peak_bytes(work) < 300 * MB  # a whole mask would take 5 GB


def test_attention_in_blocks_is_the_reference(monkeypatch):
    monkeypatch.setattr(_attention_call, "_MOST_MASKED", 1)
    inputs, attend = padded_attention(150, requires_grad=True)
    found = attend()
    with ws.backend("reference"):
        expected = attend()
    assert_close((found, gradients(found, inputs)), (expected, gradients(expected, inputs)))


def paged(lengths, entries, heads=8):
    caches = torch.randn(2, 64, 16, heads, 64)
    table = torch.randint(64, (len(lengths), entries))
    return torch.randn(len(lengths), 2 * heads, 64), *caches, table, torch.tensor(lengths)


@on_linux
@pytest.mark.parametrize("lengths", [[4000] * 64, [200_000, 5, 5, 5], [20] * 64])
def test_paged_attention(lengths):
    tensors = paged(lengths, 12_500)
    assert peak_bytes(lambda: ws.paged_attention(*tensors)) < 300 * MB  # not gigabytes


@pytest.mark.parametrize("window", [None, 21])
def test_paged_attention_in_pieces_is_the_reference(window, monkeypatch):
    monkeypatch.setattr(paged_attention, "_MOST_GATHERED", 3 * 16 * 2 * 64)
    tensors = paged([100, 0, 17, 160], 12, heads=2)
    found = ws.paged_attention(*tensors, window=window)
    with ws.backend("reference"):
        assert_close(found, ws.paged_attention(*tensors, window=window))


@on_linux
@pytest.mark.parametrize("shape", [(4, 2000, 3), (2000, 4, 3)])
def test_resizing_a_strip(shape):
    strip = torch.randint(256, shape, dtype=torch.uint8)
    assert peak_bytes(lambda: ws.image.resize(strip, 224)) < 224 * 112_000 * 3 + 100 * MB
    longer = strip.repeat(*(10 if side == 2000 else 1 for side in shape))
    assert peak_bytes(lambda: ws.image.preprocess(longer, 256, crop=224)) < 100 * MB


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_resizing_in_tiles_is_the_reference(mode, antialias, dtype, monkeypatch):
    monkeypatch.setattr(resizing, "needs_tiles", lambda *_: True)
    monkeypatch.setattr(_taps, "_MOST_GATHERED", 20_000)
    images, how = (
        (255 * torch.rand(2, 23, 150, 3)).to(dtype),
        {"mode": mode, "antialias": antialias},
    )
    for call, level in [
        (lambda: ws.image.resize(images, (300, 41), **how), 1),
        (lambda: ws.image.preprocess(images, 30, crop=(40, 20), **how), 1 / 255),
        (lambda: ws.image.preprocess(images[0], 64, letterbox=9, **how), 1 / 255),
    ]:
        found = call().float()
        with ws.backend("reference"):
            expected = call().float()
        allowed = 2.01 * level if dtype == torch.uint8 else 0.02
        torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_layer_keeps_only_its_codes_for_the_backward_pass(bits):
    weight, x = ws.quantize(torch.randn(3000, 520), bits), torch.randn(70, 520, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.nbytes) or t, lambda t: t
    ):
        found = ws.quantized_linear(x, weight)
    assert sum(kept) <= weight.nbytes
    expected = x @ weight.dequantize().T
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(gradients(found, x), gradients(expected, x), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 8), (4, 128), (8, 48), (8, 2**40)])
@pytest.mark.parametrize("rows", [0, 1, 5, 40])
def test_a_quantised_product_on_the_cpu(compiled, bits, group_size, rows, monkeypatch):
    if not compiled:
        monkeypatch.setattr(cpu, "library", lambda _: None)
    elif cpu.library(torch.backends.cpu.get_cpu_capability()) is None:
        pytest.skip("needs Linux and a C++ compiler")
    weight, bias = ws.quantize(torch.randn(2051, 552), bits, group_size), torch.randn(2051)
    x = torch.randn(rows, 2 * 552)[:, ::2]
    expected = x.double() @ weight.dequantize(torch.float64).T + bias
    for dtype, error in ((torch.float64, 1e-12), (torch.float32, 1e-4), (torch.bfloat16, 1)):
        found = ws.quantized_linear(x.to(dtype), weight, bias.to(dtype))
        torch.testing.assert_close(found, expected.to(dtype), rtol=error / 100, atol=error)

"""Dropout in attention: what it draws, and that every kernel and both passes draw the same."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from attention_support import assert_as_formula, heads, skip_unless_it_fits
from support import assert_close, each_float, gradients
from warpsmith.ops._attention_call import Attention
from warpsmith.ops._attention_dropout import dropout_factors, philox

attend = ws.scaled_dot_product_attention


def next_seed(device):
    with torch.random.fork_rng([0] if device == "cuda" else []):
        return torch.randint(2**63 - 1, (), device=device)


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (7, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (10, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ],
)
def test_philox_gives_random123s_known_answers(rounds, expected):
    assert [int(x) for x in philox(torch.zeros(4, dtype=torch.int64).unbind(), rounds)] == expected


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.9])
def test_draws_have_the_rate_and_are_independent(dropout):
    seed, shape = next_seed("cpu"), (2, 3, 400, 400)
    factors = dropout_factors(seed, dropout, shape, 0)
    spread = 5 * factors.numel() ** -0.5
    scores = (factors - 1) / (dropout / (1 - dropout)) ** 0.5
    assert scores.mean().abs() < spread
    neighbours = [scores.roll(n, dim) for dim in range(4) for n in (1, 8, 16) if n < shape[dim]]
    neighbours += [scores.mT, dropout_factors(next_seed("cpu") + 2**32, dropout, shape, 0) - 1]
    for other in neighbours:
        both = torch.stack([x.triu(1).flatten() for x in (scores, other)])
        assert both.corrcoef()[0, 1].abs() < 2 * spread
    assert torch.equal(dropout_factors(seed, dropout, (2, 3, 50, 77), 21), factors[..., 21:71, :77])


def test_the_gradient_ops_reference():
    tensors = [x.double().requires_grad_() for x in heads("cpu", torch.float32, 20, 35, 8)]
    call = Attention(*tensors, causal=True, softcap=2.0, dropout=0.3, seed=next_seed("cpu"))
    output, statistics = torch.ops.warpsmith._attention_keeping(*call)
    grad = torch.randn_like(output)
    found = torch.ops.warpsmith._attention_backward(grad, output, statistics, False, *call)
    assert_close(found[:3], torch.autograd.grad(output, tensors, grad))


@pytest.mark.gpu
@each_float
@pytest.mark.parametrize("variant", ["tiled", "mma", "wgmma"])
@pytest.mark.parametrize("extras", ["none", "cap and sinks", "learned mask", "boolean mask"])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "causal"),
    [(300, 300, 64, True), (5, 900, 32, False), (150, 333, 128, False), (270, 200, 256, True)],
)
def test_the_kernels(native, dtype, variant, extras, queries, keys, width, causal):
    skip_unless_it_fits(variant, "cuda", dtype)
    tensors, fixed, learned = heads("cuda", dtype, queries, keys, width), {}, None
    if extras == "cap and sinks":
        fixed, learned = {"softcap": 2.5}, "sinks"
        tensors.append(4 + torch.randn(4, device="cuda"))
    elif extras == "learned mask":
        learned = "mask"
        tensors.append(torch.randn(4, queries, keys, device="cuda", dtype=dtype))
    elif extras == "boolean mask":
        fixed = {"mask": torch.rand(queries, keys, device="cuda") > 0.3}
    seed = next_seed("cuda")

    def call_of(q, k, v, *more):
        options = fixed | ({learned: more[0]} if more else {})
        return Attention(q, k, v, causal=causal, dropout=0.2, seed=seed, **options)

    def ours(*x):
        call = call_of(*x)
        options = {"softcap": call.softcap, "sinks": call.sinks, "variant": variant}
        return attend(*call[:4], 0.2, causal, enable_gqa=True, **options)

    assert_as_formula(ours, lambda *x: call_of(*x).by_formula(), tensors)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "width"), [(4, 64), (200, 64), (200, 256)])
def test_it_follows_the_seed_and_checkpoints(any_device, is_reentrant, dtype, queries, width):
    tensors = [x.requires_grad_() for x in heads(any_device, dtype, queries, 200, width)]

    def layer(*x):
        return attend(*x, dropout_p=0.5, enable_gqa=True)

    found = []
    for run in (layer, lambda *x: checkpoint(layer, *x, use_reentrant=is_reentrant)):
        torch.manual_seed(1)
        (output := run(*tensors)).float().square().sum().backward()
        found.append([output, tensors[2].grad])
        tensors[2].grad = None
    assert_close(*found)
    assert (layer(*tensors) - output).norm() > 0.5 * output.norm()


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew(native):
    tensors, graph = heads("cuda", torch.float16, 64, 64, 64), torch.cuda.CUDAGraph()
    attend(*tensors, dropout_p=0.5, enable_gqa=True)
    with torch.cuda.graph(graph):
        output = attend(*tensors, dropout_p=0.5, enable_gqa=True)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert (first - output).norm() > 0.5 * output.norm()


@pytest.mark.gpu
def test_a_second_derivative_sees_the_same_draws(native):
    tensors = [x.requires_grad_() for x in heads("cuda", torch.float32, 30, 40, 16)]
    exact = Attention(*tensors, dropout=0.3, seed=next_seed("cuda")).by_formula()
    found = []
    for output in (attend(*tensors, dropout_p=0.3, enable_gqa=True), exact):
        first = gradients(output, tensors, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), tensors))
    assert all((x - y).norm() < 1e-4 * y.norm() for x, y in zip(*found, strict=True))

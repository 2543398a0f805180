"""Decoding over a paged cache."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, each_float, strided
from warpsmith.specs import SPECS
from warpsmith.specs.attention_samples import Paged
from warpsmith.testing import check_sample
from warpsmith.testing.harness import check_tensors

SPEC = SPECS["paged_attention"]


def tensors_of(sample, device, dtype=torch.bfloat16):
    return sample.suited([torch.randn(s, device=device).to(dtype) for s in sample.shapes])


class Decoder:
    """Two sequences in pages of 4, which start out as NaN."""

    def __init__(self, device):
        self.caches = torch.full((2, 20, 4, 2, 16), math.nan, device=device).unbind()
        self.table = torch.randperm(20, device=device).view(2, 10).int()
        self.lengths = torch.zeros(2, dtype=torch.int32, device=device)

    def step(self, q, k, v):
        pages = self.table.gather(1, self.lengths[:, None].long() // 4)[:, 0]
        ws.append_kv(k, v, *self.caches, pages * 4 + self.lengths % 4)
        self.lengths += 1
        return ws.paged_attention(q, *self.caches, self.table, self.lengths)


def captured(step, inputs):
    graph, held = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
    with torch.cuda.graph(graph):
        output = step(*held)

    def replay(*given):
        torch._foreach_copy_(held, given)
        graph.replay()
        return output.clone()

    return replay


@pytest.mark.parametrize("way", ["eager", "aot_eager", "inductor", "graph"])
def test_decoding_token_by_token_is_causal_attention(device, way):
    if (way, device) == ("graph", "cpu"):
        pytest.skip("needs a GPU")
    tokens = [torch.randn(40, 2, heads, 16, device=device) for heads in (6, 2, 2)]
    decoder = Decoder(device)
    step = decoder.step
    if way == "graph":
        Decoder(device).step(*(x[0] for x in tokens))
        step = captured(step, [x[0] for x in tokens])
    elif way != "eager":
        torch.compiler.reset()
        step = torch.compile(step, backend=way, fullgraph=True)
    found = torch.stack([step(*token) for token in zip(*tokens, strict=True)], 2)
    whole = (x.permute(1, 2, 0, 3).double() for x in tokens)
    assert_close(
        found, F.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True).float()
    )


@each_float
@pytest.mark.parametrize(
    ("tensor", "bad"), [(3, -1), (3, 2**31 - 1), (4, -1), (4, 2**31 - 1), (4, 1009)]
)
@pytest.mark.parametrize("variant", [None, "decoding"])
def test_a_bad_page_or_length_raises_or_spoils_its_own_sample(device, dtype, tensor, bad, variant):
    tensors = tensors_of(Paged([40, 1000, 5], (4, 2), 64, 16), device, dtype)
    expected = ws.paged_attention(*tensors)
    tensors[tensor][(1, 30) if tensor == 3 else 1] = bad
    if device == "cpu":
        with pytest.raises(IndexError, match=f"`(block_table|seq_lens)` holds {bad}"):
            ws.paged_attention(*tensors, variant=variant)
        return
    found = ws.paged_attention(*tensors, variant=variant)
    assert found[1].isnan().all()
    torch.testing.assert_close(found[::2], expected[::2], rtol=0.02, atol=0.005)


def test_pages_behind_the_window_may_be_gone(device):
    tensors = tensors_of(Paged([100], (4, 2), 64, 16), device)
    expected = ws.paged_attention(*tensors, window=20)
    tensors[3][0, :5] = -1
    assert torch.equal(ws.paged_attention(*tensors, window=20), expected)


def test_indices_may_be_int64(device):
    *floats, table, lengths = tensors_of(Paged([40, 70], (4, 2), 64, 16), device)
    expected = ws.paged_attention(*floats, table, lengths)
    table = table.long()
    assert torch.equal(ws.paged_attention(*floats, table, lengths.long()), expected)
    table[1, 0] += 2**32
    if device == "cpu":
        with pytest.raises(IndexError, match="`block_table` holds 4294967"):
            ws.paged_attention(*floats, table, lengths.long())
        return
    found = ws.paged_attention(*floats, table, lengths.long())
    assert torch.equal(found[0], expected[0]) and found[1].isnan().all()


def test_gradients_come_from_pytorch(any_device):
    q, *rest = tensors_of(Paged([9], (2, 2), 8, 4), any_device, torch.float32)
    assert torch.autograd.grad(ws.paged_attention(q.requires_grad_(), *rest).sum(), q)[0].any()


@pytest.mark.parametrize("slots", [[5, -1, 0, 6], [-1, -7, 6, 2**31 - 1]])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_append_writes_its_slots_and_nothing_else(device, slots, dtype):
    tokens, caches = (
        torch.randn(2, 4, 2, 8, device=device),
        torch.randn(2, 2, 3, 2, 8, device=device),
    )
    expected = caches.clone()
    for token, slot in enumerate(slots):
        if 0 <= slot < 6:
            expected[:, slot // 3, slot % 3] = tokens[:, token]
    assert ws.append_kv(*tokens, *caches, torch.tensor(slots, dtype=dtype, device=device)) is None
    assert torch.equal(caches, expected)


def test_appending_to_a_saved_cache_is_caught(device):
    k, cache = torch.ones(1, 2, 8, device=device), torch.ones(2, 3, 2, 8, device=device)
    product = (torch.ones_like(cache, requires_grad=True) * cache).sum()
    ws.append_kv(k, k, cache, cache.clone(), torch.tensor([1], device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        draw = data.draw
        lengths = draw(st.lists(st.one_of(st.integers(0, 40), st.integers(0, 1500)), max_size=5))
        key_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 7, 16, 17, 40]))
        sample = Paged(
            lengths,
            (key_heads * group, key_heads),
            draw(st.sampled_from([5, 32, 64, 72, 128, 256])),
            draw(st.one_of(st.integers(1, 256), st.just(16))),
            draw(st.sampled_from([None, 3])),
            window=draw(st.one_of(st.none(), st.integers(1, 300))),
        )
        dtype = draw(st.sampled_from(SPEC.dtypes))
        tensors = sample.suited([draw(strided(s, dtype, device, 1.5)) for s in sample.shapes])
        check_tensors(SPEC, sample, tensors, variant=draw(st.sampled_from([None, "decoding"])))

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    @pytest.mark.parametrize(
        "lengths", [[20_000, *[3] * 40], [n % 5 for n in range(70_000)]], ids=["uneven", "many"]
    )
    def test_sizes(self, lengths):
        check_sample(SPEC, Paged(lengths, (4, 2), 32, 4), torch.bfloat16, "cuda")

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_a_page_past_2_to_31_elements(self):
        cache = torch.zeros(131_074, 16, 8, 128, device="cuda", dtype=torch.bfloat16)
        v = torch.randn(1, 8, 128, device="cuda", dtype=torch.bfloat16)
        ws.append_kv(v, v, cache, cache, torch.tensor([131_073 * 16], device="cuda"))
        table, lengths = (torch.tensor(x, device="cuda") for x in ([[131_073]], [1]))
        assert torch.equal(cache[-1, :1], v)
        assert torch.equal(ws.paged_attention(v, cache, cache, table, lengths), v)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda q: q[None], r"paged_attention: `q` has shape \(1, 2, 4, 8\)"),
        (0, lambda q: q[:, :3], "a number of heads that divides the queries' 3"),
        (1, lambda cache: cache.half(), "`k_cache` has dtype torch.float16"),
        (2, lambda cache: cache[:, :2], "`v_cache` has shape"),
        (3, lambda table: table.float(), "`block_table` has dtype torch.float32; wanted int32"),
        (4, lambda lengths: lengths[:1], r"`seq_lens` has shape \(1,\); wanted \[2\]"),
    ],
)
def test_bad_calls(device, place, change, message):
    tensors = tensors_of(Paged([5, 9], (4, 2), 8, 4), device, torch.float32)
    tensors[place] = change(tensors[place])
    with pytest.raises(RuntimeError, match=message):
        ws.paged_attention(*tensors)


def test_bad_appends(device):
    k, cache = torch.ones(3, 2, 8, device=device), torch.ones(4, 4, 2, 8, device=device)
    slots = torch.arange(3, device=device)
    with pytest.raises(
        RuntimeError, match=r"append_kv: `v` has shape \(3, 1, 8\); wanted \(3, 2, 8\)"
    ):
        ws.append_kv(k, k[:, :1], cache, cache.clone(), slots)
    with pytest.raises(
        RuntimeError, match=r"`slots` has shape \(2,\); wanted one for each of the 3"
    ):
        ws.append_kv(k, k, cache, cache.clone(), slots[:2])


class Extended:
    """Sequences' last queries, with spare tokens at both ends. All that is unused is NaN."""

    def __init__(self, device, dtype, counts, lengths, heads=(8, 2), width=64, size=16):
        self.counts, self.lengths = counts, lengths
        entries = max(lengths) // size + 1
        self.table = torch.randperm(len(counts) * entries, device=device).view(-1, entries).int()
        self.q = torch.randn(sum(counts) + 5, heads[0], width, device=device).to(dtype)
        self.starts = 2 + torch.tensor([0, *counts], device=device).cumsum(0)
        self.caches = self.q.new_full((2, self.table.numel(), size, heads[1], width), math.nan)
        self.tokens = [torch.randn(2, n, heads[1], width, device=device).to(dtype) for n in lengths]
        for pages, own in zip(self.table, self.tokens, strict=True):
            slots = (size * pages[:, None] + torch.arange(size, device=device)).flatten()
            self.caches.flatten(1, 2)[:, slots[: own.shape[1]]] = own

    def ours(self, caches=None, **options):
        options = {"cu_seqlens_q": self.starts, "max_seqlen_q": max(self.counts), **options}
        lengths = self.table.new_tensor(self.lengths)
        return ws.paged_attention(self.q, *(caches or self.caches), self.table, lengths, **options)

    def expected(self, **options):
        k, v = torch.cat(self.tokens, 1).double()
        of_keys = torch.tensor([0, *self.lengths], device=k.device).cumsum(0)
        with ws.backend("reference"):
            sizes = self.starts, of_keys, 0, 0
            return ws.varlen_attention(self.q.double(), k, v, *sizes, is_causal=True, **options)


def assert_within_rounding(found, expected):
    tolerance = 4 * torch.finfo(found.dtype).eps + 1e-5
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scoring", ["plain", "window", "cap and sinks"])
@pytest.mark.parametrize(
    ("counts", "lengths", "shape"),
    [
        ([5], [2100], {"heads": (32, 8), "width": 128}),
        ([1, 8, 0, 3, 16], [40, 8, 7, 300, 17], {}),
        ([2, 3], [30, 3], {"size": 5, "width": 40}),
        ([1] * 40 + [4, 5], [*range(1, 400, 10), 100, 5], {"heads": (3, 3)}),
        ([1, 1, 200, 4, 5, 0, 17], [900, 1, 200, 60, 700, 0, 333], {"heads": (8, 2), "width": 128}),
        ([130, 2], [410, 77], {"heads": (20, 1), "width": 256, "size": 7}),
    ],
)
def test_several_queries_of_each_sequence(device, dtype, scoring, counts, lengths, shape):
    call = Extended(device, dtype, counts, lengths, **shape)
    sinks = 3 + torch.randn(call.q.shape[1], device=device)
    options = {"plain": {}, "window": {"window": 21}}.get(scoring, {"softcap": 2.0, "sinks": sinks})
    if scoring == "window":
        for pages, count, length in zip(call.table, counts, lengths, strict=True):
            pages[: max(length - count - 20, 0) // call.caches.shape[2]] = -1
    expected = call.expected(**options)
    assert_within_rounding(call.ours(**options), expected)
    assert_within_rounding(call.ours(**options, max_seqlen_q=None), expected)
    with ws.backend("reference"):
        assert_within_rounding(call.ours(**options), expected)


@pytest.mark.parametrize("counts", [[1, 7, 3], [1, 70, 3]])
def test_several_queries_on_an_fp8_cache(device, counts):
    call = Extended(device, torch.bfloat16, counts, [500, 90, 3])
    scales = torch.tensor([0.5, 2.0], device=device)
    codes = (call.caches / scales[:, None]).to(torch.float8_e4m3fn)
    call.tokens = [
        (x / scales[:, None]).to(codes.dtype).float() * scales[:, None] for x in call.tokens
    ]
    assert_within_rounding(call.ours([*codes], k_scale=scales, v_scale=scales), call.expected())


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("fault", ["falling", "outside", "page", "length", "most"])
def test_several_queries_with_bad_indices_raise_or_give_nan(device, count, fault):
    call, options = Extended(device, torch.bfloat16, [2, count, 1], [50] * 3), {}
    if fault in ("falling", "outside"):
        call.starts[2] = 0 if fault == "falling" else 10**6
    elif fault == "page":
        call.table[1, 0] = -1
    elif fault == "length":
        call.lengths = [50, 10**6, 50]
    else:
        options = {"max_seqlen_q": 2}
    if device == "cpu":
        with pytest.raises((IndexError, ValueError), match="paged_attention"):
            call.ours(**options)
    else:
        assert call.ours(**options)[4 : 4 + count].isnan().all()

"""Dense and packed attention, beyond what every op is held to."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpsmith as ws
from support import assert_close, drawing, each_float, gradients, on_hopper, strided
from warpsmith.specs import SPECS
from warpsmith.specs.attention_samples import Attended, Packed
from warpsmith.specs.spec import Sample
from warpsmith.testing import LAYOUTS, check_sample
from warpsmith.testing.harness import check_tensors

DENSE, PACKED = SPECS["scaled_dot_product_attention"], SPECS["varlen_attention"]
attend = ws.scaled_dot_product_attention
LENGTHS = st.one_of(st.integers(0, 18), st.sampled_from([63, 64, 65, 127, 129, 197, 256, 300, 450]))
WIDTHS = st.sampled_from([3, 8, 32, 56, 64, 64, 72, 96, 128, 128, 160, 192, 256])


def leaves(device, dtype, *shapes):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def starts(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def seen_keys(function, queries, keys, device, dtype=torch.bfloat16):
    """With equal scores and one-hot values, each output shows the keys that its query saw."""
    q, k = (torch.zeros(n, 8, device=device, dtype=dtype) for n in (queries, keys))
    output = function(q, k, torch.eye(keys, 8, device=device, dtype=dtype))
    return [row.nonzero().flatten().tolist() for row in output.reshape(queries, 8)]


def test_causal_queries_begin_beside_the_first_key(device):
    assert seen_keys(lambda *x: attend(*x, is_causal=True), 2, 5, device) == [[0], [0, 1]]
    found = seen_keys(lambda *x: attend(*x, is_causal=True, window=2), 5, 3, device)
    assert found == [[0], [0, 1], [1, 2], [2], []]


def test_packed_causal_queries_end_beside_the_last_key(device):
    def packed(q, k, v):
        lengths = starts(device, 0, len(q)), starts(device, 0, len(k)), len(q), len(k)
        return ws.varlen_attention(q[:, None], k[:, None], v[:, None], *lengths, is_causal=True)

    assert seen_keys(packed, 2, 5, device) == [[0, 1, 2, 3], [0, 1, 2, 3, 4]]
    assert seen_keys(packed, 3, 1, device) == [[], [], [0]]


@each_float
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("queries", [4, 300])
def test_a_query_that_sees_nothing_gives_zeros(device, dtype, additive, queries):
    q, k, v = tensors = leaves(device, dtype, (1, 2, queries, 64), *[(1, 2, 200, 64)] * 2)
    mask = torch.ones(queries, 200, dtype=torch.bool, device=device)
    mask[2:260] = False
    output = attend(
        q, k, v, q.new_zeros(mask.shape).masked_fill(~mask, -math.inf) if additive else mask
    )
    grads = gradients(output, tensors)
    assert not output[:, :, 2:260].any() and not grads[0][:, :, 2:260].any()
    assert output[:, :, :2].any() and all(grad.isfinite().all() for grad in grads)


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [3, 130])
def test_a_row_of_the_lowest_float_is_an_average(dtype, queries):
    """transformers masks with it, and a padded query's whole row may have it."""
    tensors = leaves("cuda", dtype, (1, 2, queries, 64), *[(1, 2, 200, 64)] * 2)
    mask = tensors[0].new_zeros(queries, 200)
    mask[1], mask[:, 150:] = torch.finfo(dtype).min, torch.finfo(dtype).min
    check_tensors(DENSE, Sample(*(x.shape for x in (*tensors, mask))), [*tensors, mask])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("slope", [-0.25, 0.02, 0.25])
def test_scores_that_keep_rising_or_falling(device, dtype, slope):
    q, k, v = (torch.randn(1, 2, 600, 64, device=device) for _ in range(3))
    q[..., 0], k[..., 0] = 8, slope * torch.arange(600, device=device) - 200
    check_tensors(DENSE, Attended(q.shape), [x.to(dtype) for x in (q, k, v)])


@pytest.mark.parametrize("queries", [5, 200])
def test_a_nan_spoils_its_own_query_alone(device, queries):
    q, k, v = (torch.randn(2, 2, n, 64, device=device).half() for n in (queries, 300, 300))
    q[1, 0, 3, 5] = math.nan
    expected = torch.zeros(2, 2, queries, dtype=torch.bool, device=device)
    expected[1, 0, 3] = True
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(attend(q, k, v).isnan().any(-1), expected)


@each_float
@pytest.mark.parametrize(
    "shapes",
    [
        [(20, 8), (9, 8), (9, 8), (9,)],
        [(3, 20, 8), (3, 9, 8), (3, 9, 16), (20, 1)],
        [(2, 3, 20, 8), (1, 1, 9, 8), (1, 1, 9, 8), ()],
        [(2, 3, 2, 20, 8), (2, 1, 2, 9, 8), (2, 1, 2, 9, 8), (3, 1, 20, 9)],
    ],
)
def test_other_ranks_and_broadcasts(device, dtype, shapes):
    check_sample(DENSE, Sample(*shapes), dtype, device)


def test_a_float32_mask_beside_16_bits(device):
    sample = Attended((1, 2, 150, 64), mask=(150, 150))
    *tensors, mask = (torch.randn(shape, device=device) for shape in sample.shapes)
    check_tensors(DENSE, sample, [*(x.bfloat16() for x in tensors), mask])


def test_views_come_back_in_their_own_order(device):
    fused = torch.randn(2, 40, 3, 4, 64, device=device).bfloat16().requires_grad_()
    assert attend(*fused.permute(2, 0, 3, 1, 4)).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("mask", [None, (1, 2500)])
def test_a_long_window_falls_back_in_blocks(mask):
    sample = Attended((1, 2, 2500, 8), 1, mask=mask, kind="random", is_causal=True, window=1100)
    check_sample(DENSE, sample, torch.float32, "cpu")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dropout_p": 1.0}, "keeps nothing"),
        ({"scale": -1.0}, "scale is not positive"),
    ],
)
def test_what_goes_to_pytorch_says_so(any_device, options, reason):
    q, k, v = leaves(any_device, torch.float32, *[(1, 2, 16, 16)] * 3)
    torch.manual_seed(1)
    found = attend(q, k, v, **options)
    torch.manual_seed(1)
    assert_close(found, F.scaled_dot_product_attention(q, k, v, **options))
    if any_device == "cuda":
        assert reason in ws.explain(attend, q, k, v, **options).reason


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_graph_serves_every_length(device, compiler):
    def model(x, cu_seqlens):
        q, k, v = x.unbind(1)
        packed = ws.varlen_attention(
            q, k, v, cu_seqlens, cu_seqlens, len(x), len(x), is_causal=True
        )
        return attend(*(t.transpose(0, 1)[None] for t in (packed, k, v)), is_causal=True, window=9)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in ((21, "default"), (150, "fail_on_recompile")):
        (x,) = leaves(device, torch.float32, (tokens, 3, 2, 16))
        with torch.compiler.set_stance(stance):
            found, expected = (f(x, starts(device, 0, 5, 12, tokens)) for f in (compiled, model))
        assert_close((found, gradients(found, x)), (expected, gradients(expected, x)))


def test_compiled_dropout_draws_anew_for_each_call(any_device):
    def twice(x):
        return attend(x, x, x, dropout_p=0.5) - attend(x, x, x, dropout_p=0.5)

    x = torch.randn(1, 2, 32, 16, device=any_device)
    with torch.no_grad():
        assert torch.compile(twice, backend="aot_eager", fullgraph=True)(x).any()


@each_float
def test_what_lies_outside_a_packed_sequence_cannot_reach_it(device, dtype):
    q, k, v = tensors = leaves(device, dtype, *[(300, 2, 64)] * 3)
    with torch.no_grad():
        for x in tensors:
            x[:10], x[150:] = math.nan, math.nan
    cu_seqlens = starts(device, 10, 150, 200)
    output = ws.varlen_attention(q, k, v, cu_seqlens, cu_seqlens, 140, 140)
    for x in (output, *gradients(output, tensors)):
        assert x[10:150].isfinite().all() and not x[:10].any() and not x[200:].any()


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("bad", [(0, 30, 20), (0, 20, 41), (-1, 20, 40), (0, 2**31 - 1, 40)])
def test_starts_that_make_no_sense_raise_or_give_nan(device, backend, bad):
    q, k, v = tensors = leaves(device, torch.bfloat16, *[(40, 2, 64)] * 3)
    if device == "cpu":
        with pytest.raises(IndexError, match="`cu_seqlens_k` holds"):
            ws.varlen_attention(q, k, v, starts(device, 0, 20, 40), starts(device, *bad), 20, 20)
        return
    with ws.backend(backend) if backend else contextlib.nullcontext():
        output = ws.varlen_attention(
            q, k, v, starts(device, 0, 20, 40), starts(device, *bad), 20, 20
        )
    assert output.isnan().all()
    assert [grad.shape for grad in gradients(output, tensors)] == [q.shape] * 3


def test_the_longest_lengths_are_only_hints(device):
    q, k, v = (torch.randn(300, 2, 64, device=device).half() for _ in range(3))
    cu_seqlens = starts(device, 0, 290, 300)
    found, expected = (
        ws.varlen_attention(q, k, v, *[cu_seqlens.long()] * 2, n, n) for n in (1, 290)
    )
    assert torch.equal(found, expected)


def draw_options(draw):
    options = {"is_causal": True} if draw(st.booleans()) else {}
    return options | ({"window": draw(LENGTHS) + 1} if options and draw(st.booleans()) else {})


def draw_dense(draw):
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    query, keys = (batch, key_heads * group, draw(LENGTHS), draw(WIDTHS)), draw(LENGTHS)
    options = draw_options(draw)
    if kind := draw(st.sampled_from([None, None, "bias", "random", "padding", "holes"])):
        mask = tuple(draw(st.sampled_from([size, size, 1])) for size in (*query[:3], keys))
        options |= {"mask": mask, "kind": kind}
    return Attended(
        query, key_heads, keys, value_width=draw(st.one_of(st.none(), WIDTHS)), **options
    )


def draw_packed(draw):
    queries = draw(st.lists(LENGTHS, min_size=1, max_size=4))
    keys = [draw(st.one_of(st.just(length), LENGTHS)) for length in queries]
    heads = draw(st.sampled_from([(1, 1), (2, 2), (4, 2)]))
    return Packed(
        queries, heads, draw(WIDTHS), keys, draw(st.sampled_from([0, 5])), **draw_options(draw)
    )


@pytest.mark.parametrize(
    ("spec", "draw_sample"), [(DENSE, draw_dense), (PACKED, draw_packed)], ids=["dense", "packed"]
)
def test_drawn_shapes_and_strides(device, spec, draw_sample):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        sample = draw_sample(data.draw)
        dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
        tensors = sample.suited([data.draw(strided(s, dtype, device, 1.5)) for s in sample.shapes])
        check_tensors(spec, sample, tensors, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    @pytest.mark.parametrize("width", range(32, 257, 8))
    def test_every_head_size(self, width):
        check_sample(DENSE, Attended((1, 2, 150, width), 1, 210), torch.float16, "cuda")

    @pytest.mark.parametrize("shape", [(70_000, 1, 17, 8), (1, 70_000, 17, 8), (70_000, 1, 2, 8)])
    def test_many_samples_or_heads(self, shape):
        tensors = leaves("cuda", torch.bfloat16, *[shape] * 3)
        wide = [x.double() for x in tensors]
        found, expected = attend(*tensors), F.scaled_dot_product_attention(*wide)
        for ours, oracle in zip(
            (found, *gradients(found, tensors)), (expected, *gradients(expected, wide)), strict=True
        ):
            assert (ours - oracle).abs().max() < 0.03 * oracle.abs().max()

    @pytest.mark.parametrize("width", [64, 128, 192, 256])
    @pytest.mark.parametrize("tokens", [60, 300])
    @pytest.mark.parametrize("mask", [None, "holes", "random"])
    def test_a_block_takes_many_short_jobs(self, width, tokens, mask):
        options = {"mask": (1, 1, tokens, tokens + 4), "kind": mask} if mask else {}
        sample = Attended((20, 32, tokens, width), 8, tokens + 4, is_causal=True, **options)
        check_sample(DENSE, sample, torch.bfloat16, "cuda")

    def test_many_packed_sequences(self):
        sample = Packed([n % 7 for n in range(1500)], (2, 1), 128, is_causal=True)
        check_sample(PACKED, sample, torch.bfloat16, "cuda")

    def test_masked_tiles_are_not_read(self):
        q, k, v = tensors = leaves("cuda", torch.bfloat16, *[(1, 2, 1024, 128)] * 3)
        with torch.no_grad():
            v[:, :, 256:768] = math.nan
        output = attend(q, k, v, (torch.arange(1024, device="cuda") - 511.5).abs() > 256)
        assert all(x.isfinite().all() for x in (output, *gradients(output, tensors)))

    def test_a_replayed_graph_sees_new_lengths(self):
        q, k, v = (torch.randn(900, 40, 64, device="cuda").half() for _ in range(3))
        cu_seqlens = starts("cuda", 0, 100, 900)

        def step():
            return ws.varlen_attention(q, k, v, cu_seqlens, cu_seqlens, 800, 800, is_causal=True)

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step()
        for middle in (700, 0):
            cu_seqlens[1] = middle
            graph.replay()
            assert torch.equal(captured, step())

    def test_131072_tokens_take_linear_memory(self):
        q, k, v = tensors = leaves("cuda", torch.bfloat16, *[(1, 2, 131_072, 128)] * 3)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        output = attend(q, k, v, is_causal=True)
        grads = torch.autograd.grad(output, tensors, q.detach())
        assert torch.cuda.max_memory_allocated() - before < 6.2 * q.nbytes
        last = q[:, :, -1:].double()
        expected = F.scaled_dot_product_attention(last, k.double(), v.double())
        (of_last,) = torch.autograd.grad(expected, last, last.detach())
        torch.testing.assert_close(output[:, :, -1:].double(), expected, rtol=0.02, atol=2e-4)
        torch.testing.assert_close(grads[0][:, :, -1:].double(), of_last, rtol=0.02, atol=3e-4)

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    @pytest.mark.parametrize("variant", ["mma", "wgmma"])
    def test_the_last_sample_past_2_to_31_elements(self, variant):
        if variant == "wgmma" and not on_hopper():
            pytest.skip("needs Hopper")
        x = torch.randn(16_385, 8, 128, 128, device="cuda", dtype=torch.float16)
        expected = attend(*[x[-1:].clone()] * 3, variant=variant)
        assert torch.equal(attend(x, x, x, variant=variant)[-1:], expected)

    @pytest.mark.parametrize("layout", ["offset", "sliced"])
    def test_the_fallback_takes_views_that_cudnn_does_not(self, layout):
        kernels = [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
        with ws.backend("reference"), sdpa_kernel(kernels, set_priority=True):
            check_sample(DENSE, Attended((1, 2, 40, 64)), torch.bfloat16, "cuda", layout=layout)

    def test_packed_tensors_at_the_start_of_their_memory(self):
        torch.cuda.empty_cache()
        x = torch.ones(70_000, 8, 64, device="cuda", dtype=torch.bfloat16)
        cu_seqlens = starts("cuda", 0, 3, 70)
        assert (ws.varlen_attention(x, x, x, cu_seqlens, cu_seqlens, 67, 67)[:70] == 1).all()

    def test_auto_leaves_slower_calls_to_pytorch(self):
        def variant(dtype, width, trains):
            q = torch.randn(1, 2, 512, width, device="cuda", dtype=dtype, requires_grad=trains)
            with ws.backend("auto"), ws.record() as calls:
                attend(q, q, q)
            return calls[0].variant

        ours = "wgmma" if on_hopper() else None
        assert [variant(torch.bfloat16, 256, trains) for trains in (False, True)] == [ours, ours]
        assert [variant(torch.float32, 64, False), variant(torch.float16, 64, True)] == [None, ours]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": (8,)}, RuntimeError, r"attention: `query` has shape \(8,\); wanted \[\.\.\."),
        ({"key": (2, 4, 6, 4)}, RuntimeError, "`key` has shape .* the head size of `query`, 8"),
        ({"value": (2, 4, 5, 8)}, RuntimeError, "`value` has shape .* as many tokens as `key`, 6"),
        (
            {"key": (2, 2, 6, 8), "value": (2, 2, 6, 8)},
            RuntimeError,
            "fewer heads need `enable_gqa`",
        ),
        (
            {"key": (2, 3, 6, 8), "value": (2, 3, 6, 8), "enable_gqa": True},
            RuntimeError,
            "divides the queries' 4",
        ),
        ({"attn_mask": (5, 5)}, RuntimeError, r"`attn_mask` .* broadcasts to \(2, 4, 5, 6\)"),
        ({"window": 3}, ValueError, "`window` is given without `is_causal`"),
        ({"window": 0, "is_causal": True}, ValueError, "`window` is 0; wanted at least 1"),
        ({"dropout_p": 1.5}, RuntimeError, "`dropout_p` is 1.5"),
        ({"value": None}, TypeError, "`value` is of type NoneType"),
    ],
)
def test_bad_calls(device, change, error, message):
    given = {"query": (2, 4, 5, 8), "key": (2, 4, 6, 8), "value": (2, 4, 6, 8)} | change
    with pytest.raises(error, match=message):
        attend(
            **{
                k: torch.ones(v, device=device) if isinstance(v, tuple) else v
                for k, v in given.items()
            }
        )


def test_bad_packed_calls(device):
    x, good = torch.ones(6, 2, 8, device=device), starts(device, 0, 6)
    with pytest.raises(RuntimeError, match=r"`cu_seqlens_k` has dtype torch\.float32"):
        ws.varlen_attention(x, x, x, good, good.float(), 6, 6)
    with pytest.raises(RuntimeError, match=r"`cu_seqlens_k` has shape \(3,\)"):
        ws.varlen_attention(x, x, x, good, starts(device, 0, 3, 6), 6, 6)
    with pytest.raises(RuntimeError, match=r"varlen_attention: `q` has shape \(1, 6, 2, 8\)"):
        ws.varlen_attention(x[None], x, x, good, good, 6, 6)

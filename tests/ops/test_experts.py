"""What the specs of `grouped_linear`, `route` and `moe` do not cover."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, has_mma, on_hopper, strided
from warpsmith.ops import _grouped
from warpsmith.ops.moe import ROUTED_MOE
from warpsmith.specs import SPECS
from warpsmith.specs.experts_samples import GPT_OSS, GROUPED_SAMPLES, LAYER_SAMPLES, Grouped, Layer
from warpsmith.testing import check_sample, random_tensor
from warpsmith.testing.harness import check_tensors


def layer(device, dtype=torch.float32, tokens=6, experts=4, top_k=2, hidden=16, inner=8):
    def random(*shape):
        return (torch.randn(shape) / 3).to(device, dtype)

    chosen = torch.rand(tokens, experts).topk(top_k).indices.to(device)
    stacks = random(experts, 2 * inner, hidden), random(experts, hidden, inner)
    return [random(tokens, hidden), *stacks, chosen, random(tokens, top_k)]


def kernels_for(dtype):
    return ["tiled", *["mma"] * has_mma(dtype), *["wgmma"] * on_hopper()]


def test_grouped_linear_is_linear_for_each_group(device):
    input, weight, bias = (torch.randn(x, device=device) for x in ((9, 5), (3, 4, 5), (3, 4)))
    parts = [F.linear(input[:2], weight[0], bias[0]), F.linear(input[2:7], weight[2], bias[2])]
    found = ws.grouped_linear(input, weight, torch.tensor([2, 0, 5], device=device), bias)
    assert_close(found, torch.cat([*parts, input.new_zeros(2, 4)]))


def test_moe_is_the_sum_that_it_says(device):
    x, gate_up, down, experts, weights = layer(device)
    experts[1, 0] = 4
    expected = torch.zeros_like(x)
    for token, slot in (experts < 4).nonzero().tolist():
        gate, up = (gate_up[experts[token, slot]] @ x[token]).view(-1, 2).T
        gate, up = gate.clamp(max=0.2), up.clamp(-0.2, 0.2)
        hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        expected[token] += weights[token, slot] * (down[experts[token, slot]] @ hidden)
    weights[1, 0] = math.nan
    assert_close(ws.moe(x, gate_up, down, experts, weights, **GPT_OSS | {"limit": 0.2}), expected)


def test_of_equal_scores_the_lower_index_wins(device):
    logits = torch.zeros(3, 70, device=device)
    logits[1, [69, 33, 40, 5]], logits[2] = 1, -math.inf
    logits[2, 68] = -0.0
    experts, weights = ws.route(logits, 3)
    assert experts.tolist() == [[0, 1, 2], [5, 33, 40], [68, 0, 1]]
    assert_close(weights.cpu(), torch.tensor([[1 / 3] * 3, [1 / 3] * 3, [1, 0, 0]]))
    # Their sigmoids are equal in float32.
    saturated = torch.tensor([[30.0, 40.0]], device=device)
    assert ws.route(saturated, 1, score="sigmoid")[0].item() == 1


def test_a_bias_and_groups_change_the_choice_and_not_the_weights(device):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]], device=device)
    options = {"score": "sigmoid", "normalize": False, "groups": 3, "top_groups": 1, "scale": 2.0}
    for bias, wanted in ((None, [0, 1]), ([0.0] * 6, [2, 3]), ([0, 0, 0, 0, 0.7, 0], [4, 5])):
        bias = bias and torch.tensor(bias, device=device)
        experts, weights = ws.route(scores.logit(), 2, bias=bias, **options)
        assert experts.tolist() == [wanted]
        assert_close(weights, 2 * scores[:, wanted])


def test_a_nan_logit_spoils_only_its_token(device):
    logits = torch.randn(3, 40, device=device)
    logits[1, 7] = math.nan
    experts, weights = ws.route(logits, 4)
    assert weights.isnan().any(1).tolist() == [False, True, False]
    assert experts[1, 0] == 7 and len(experts[1].unique()) == 4


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({3: torch.full((6, 2), 5)}, IndexError, "`experts` holds 5; wanted 0 to 3, or 4"),
        ({3: torch.full((6, 2), -1)}, IndexError, "`experts` holds -1"),
        ({3: torch.zeros(6, 2)}, RuntimeError, "`experts` has dtype torch.float32"),
        ({4: torch.zeros(6, 3)}, RuntimeError, "`weights` has shape"),
        ({1: torch.zeros(4, 15, 16)}, RuntimeError, "an even number of rows"),
        ({2: torch.zeros(4, 8, 16)}, RuntimeError, "`down_weight` has shape"),
        ({2: ws.quantize(torch.zeros(4, 16, 9))}, RuntimeError, "`down_weight` has shape"),
        ({0: torch.zeros(2, 3, 16)}, RuntimeError, "`input` has shape"),
    ],
)
def test_bad_arguments_of_moe(change, error, words):
    arguments = [change.get(i, x) for i, x in enumerate(layer("cpu"))]
    with pytest.raises(error, match=f"warpsmith.moe: .*{words}"):
        ws.moe(*arguments)


def test_bad_sizes_and_counts():
    input, weight = torch.zeros(5, 8), torch.zeros(2, 8, 8)
    for sizes, words in (([3, 3], "add up to 6; wanted at most 5"), ([-1, 2], "holds -1")):
        with pytest.raises(IndexError, match=f"`group_sizes` {words}"):
            ws.grouped_linear(input, weight, torch.tensor(sizes))
    for options, words in (
        ({"top_k": 9}, "`top_k` is 9; wanted 1 to 8"),
        ({"top_k": 3, "groups": 4, "top_groups": 1}, "`top_k` is 3; wanted 1 to 2"),
        ({"top_k": 1, "groups": 3, "top_groups": 1}, "wanted a divisor of 8"),
        ({"top_k": 1, "score": "tanh"}, "`score` is 'tanh'"),
    ):
        with pytest.raises(ValueError, match=words):
            ws.route(input, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("index", [-1, 5, 2**40, -(2**63)])
def test_an_expert_out_of_range_spoils_only_its_token(index, native):
    for tokens, variant in [
        (1, "streaming"),
        (6, "streaming"),
        *((6, x) for x in kernels_for(torch.half)),
    ]:
        *rest, experts, weights = layer("cuda", torch.half, tokens)
        expected = ws.moe(*rest, experts, weights, variant=variant)
        experts[0, 1] = index
        found = ws.moe(*rest, experts, weights, variant=variant)
        assert found[0].isnan().all() and torch.equal(found[1:], expected[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[3, -1, 2], [200, 101, 0], [2**31 - 1] * 3, [2**32, 0, 0]])
def test_impossible_sizes_give_nan(sizes, native):
    input, weight = (torch.randn(x, device="cuda").half() for x in ((300, 16), (3, 24, 16)))
    for variant in kernels_for(torch.half):
        sized = torch.tensor(sizes, device="cuda")
        output = ws.grouped_linear(input, weight.requires_grad_(), sized, variant=variant)
        assert output.isnan().all()
        output.sum().backward()


@pytest.mark.gpu
def test_a_nan_stays_within_its_group(native):
    for variant in kernels_for(torch.half):
        input, weight = (torch.randn(x, device="cuda").half() for x in ((200, 16), (3, 24, 16)))
        input[70:75], input[190:] = math.nan, math.nan
        sizes = torch.tensor([70, 5, 115], device="cuda")
        output = ws.grouped_linear(input, weight.requires_grad_(), sizes, variant=variant)
        output.backward(output.detach().where(output != 0, math.nan))
        assert output.isnan().any(1).nonzero().flatten().tolist() == list(range(70, 75))
        assert weight.grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_a_graph_follows_new_logits(tokens, native):
    x, gate_up, down, _, _ = layer("cuda", torch.half, tokens, experts=9)
    logits = torch.randn(tokens, 9, device="cuda")
    leaves = [tensor.requires_grad_(tokens > 3) for tensor in (x, gate_up, down, logits)]

    def work():
        output = ws.moe(x, gate_up, down, *ws.route(logits, 2))
        return [output.detach(), *(torch.autograd.grad(output.sum(), leaves) if tokens > 3 else ())]

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = work()
    logits.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, work()))


@pytest.mark.gpu
def test_the_backward_pass_keeps_only_the_first_product(native):
    arguments = [x.requires_grad_(x.is_floating_point()) for x in layer("cuda", torch.half, 512)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ws.moe(*arguments)
    given = {x.data_ptr() for x in arguments}
    assert [x.shape for x in kept if x.data_ptr() not in given] == [(1024, 16)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sample", [Layer(9000, 70, 4, 64, 32, elsewhere=True), Layer(5000, 2, 1, 520, 264)], ids=repr
)
def test_many_jobs_and_many_blocks_of_the_sort(sample, native):
    for variant in kernels_for(torch.half):
        check_sample(SPECS["moe"], sample, torch.half, "cuda", variant=variant)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_past_two_to_the_31_elements(native):
    x, gate_up, down, experts, weights = layer("cuda", torch.half, 8, 3, 2, 4096, 8)
    copies = 2**15 + 1
    many = [tensor.repeat(copies, 1) for tensor in (x, experts, weights)]
    for variant in kernels_for(torch.half):
        few = ws.moe(x, gate_up, down, experts, weights, variant=variant)
        assert torch.equal(ws.moe(many[0], gate_up, down, *many[1:], variant=variant)[-8:], few)


@pytest.mark.parametrize("name", ["grouped_linear", "moe"])
def test_the_reference_with_fixed_shapes_is_the_loop(name, monkeypatch):
    """It serves tracing and graph capture."""
    spec = SPECS[name]
    for sample in GROUPED_SAMPLES if name == "grouped_linear" else LAYER_SAMPLES:
        tensors = sample.suited([random_tensor(x, torch.float64, "cpu") for x in sample.shapes])
        results = []
        for may_wait in (True, False):
            monkeypatch.setattr(_grouped, "_may_wait_for", lambda _, answer=may_wait: answer)
            output = spec.reference(sample)(*(leaves := spec.tracked(tensors)))
            results.append([output, *torch.autograd.grad(output.sum(), spec.variables(leaves))])
        assert_close(*results)


def test_the_internal_ops_references():
    ops, arguments = torch.ops.warpsmith, layer("cpu")
    x, gate_up, down, experts, weights = [
        x.requires_grad_(x.is_floating_point()) for x in arguments
    ]
    output, kept = ops._moe_forward(*arguments)
    first = (experts == 0).any(1)
    assert_close(kept[: first.sum()], F.linear(x[first], gate_up[0]))
    found = ops._moe_backward(grad := torch.randn_like(output), kept, 0b10111, *arguments)
    expected = torch.autograd.grad(output, (x, gate_up, down, weights), grad)
    assert_close([found[i] for i in (0, 1, 2, 4)], list(expected))

    bias, sizes = torch.randn(4, 16, requires_grad=True), torch.tensor([1, 0, 3, 1])
    output = ws.grouped_linear(x, gate_up, sizes, bias)
    found = ops._grouped_linear_backward(grad, x, gate_up, sizes, None, 0, 0b1011)
    assert_close(found, torch.autograd.grad(output, (x, gate_up, bias), grad))

    experts, weights = ws.route(x, 3, score="sigmoid")
    found = ops._route_backward(grad[:, :3], x, experts, "sigmoid", True, 1.0)
    assert_close(found, torch.autograd.grad(weights, x, grad[:, :3])[0])


SIDES = st.sampled_from([1, 7, 8, 24, 64, 72, 136, 264])


@pytest.mark.parametrize("name", ["grouped_linear", "moe"])
def test_drawn_shapes_and_strides(name, device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        spec, draw = SPECS[name], data.draw
        if name == "moe":
            top_k, gate = (
                draw(st.integers(1, 3)),
                draw(st.sampled_from([{}, {"interleaved": True}])),
            )
            counts = draw(st.sampled_from([1, 2, 5, 70])), top_k + draw(st.integers(0, 6)), top_k
            sample = Layer(*counts, draw(SIDES), draw(SIDES), added=draw(st.booleans()), **gate)
        else:
            sizes = draw(
                st.lists(st.sampled_from([0, 1, 63, 64, 129, 300]), min_size=1, max_size=4)
            )
            sample = Grouped(sizes, draw(SIDES), draw(SIDES), draw(st.integers(0, 2)), bias=True)
        dtype = draw(st.sampled_from(spec.dtypes))
        tensors = [draw(strided(shape, dtype, device, scale=0.3)) for shape in sample.shapes]
        check_tensors(spec, sample, sample.suited(tensors))

    check()


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "sample",
    [
        Layer(1, 128, 8, 264, 136, added=True),
        Layer(2, 250, 6, 72, 40, added=True, **GPT_OSS),
        Layer(5, 3, 1, 1032, 24),
        Layer(1, 9, 2, 256, 128, format="int4"),
    ],
    ids=repr,
)
def test_a_step_routes_its_tokens_as_route_does(sample, normalize, native):
    spec = SPECS["moe"]
    tensors = sample.suited(
        [random_tensor(x, torch.half, "cuda", scale=0.3) for x in sample.shapes]
    )
    logits = torch.randn(len(tensors[0]), len(tensors[1]), device="cuda").round(decimals=1).half()
    unread = spec.arguments(**spec.keywords(sample, tensors))[:-1]
    found = ROUTED_MOE.call(logits, normalize, *unread, "streaming")
    tensors[3:5] = ws.route(logits, tensors[3].shape[1], normalize=normalize)
    for expected in (spec.ours(sample)(*tensors), ROUTED_MOE.reference(logits, normalize, *unread)):
        assert (found - expected).abs().max() <= 4e-3 * expected.abs().max()


@pytest.mark.parametrize(("tokens", "chosen"), [(0, 0), (1, 2), (2, 3), (500, 4)])
def test_explain_counts_the_bytes_of_the_experts_that_are_chosen(tokens, chosen):
    x, gate_up, down, experts, weights = tensors = layer("cpu", tokens=tokens)
    of_tokens = 2 * x.nbytes + experts.nbytes + weights.nbytes
    of_expert = gate_up[0].nbytes + down[0].nbytes
    assert ws.explain(ws.moe, *tensors).bytes == of_tokens + chosen * of_expert


def test_explain_counts_the_bytes_of_one_group_for_one_row():
    x, weight, sizes = torch.ones(1, 16), torch.ones(4, 16, 16), torch.tensor([0, 1, 0, 0])
    expected = 2 * x.nbytes + weight[0].nbytes + sizes.nbytes
    assert ws.explain(ws.grouped_linear, x, weight, sizes).bytes == expected

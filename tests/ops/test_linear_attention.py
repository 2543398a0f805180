"""The delta rule, its convolution and its norm, beyond what their specs check."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, each_float, gradients, strided
from warpsmith.ops import mixing
from warpsmith.ops.gated_delta import activated
from warpsmith.specs import SPECS
from warpsmith.specs._delta_tolerances import recurrence
from warpsmith.specs.linear_attention import convolution, delta
from warpsmith.testing.harness import check_tensors

rule = partial(ws.gated_delta_rule, use_qk_l2norm=True)


def tokens_for(device, *leading, dtype=torch.bfloat16, heads=(1, 2), sizes=(32, 40), decay=0.1):
    q, k = torch.randn(2, *leading, heads[0], sizes[0], device=device).to(dtype)
    v = torch.randn(*leading, heads[1], sizes[1], device=device).to(dtype)
    g, beta = torch.rand(2, *leading, heads[1], device=device)
    return [q, k, v, -decay * g, beta]


def exact(*tokens, initial=None, bounds=None):
    return recurrence(*tokens, None, initial, True, bounds)


def assert_near(found, expected, dtype, roundings=1):
    """Over a whole tensor, the chunks' roundings come to about half an epsilon."""
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        share = roundings * max(torch.finfo(dtype).eps, 4e-6)
        assert (ours.double().cpu() - theirs.cpu()).norm() <= share * theirs.norm().cpu(), i


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    output, state = function(*leaves)
    weights = (
        torch.arange(x.numel(), device=x.device).view(x.shape) % 7 - 3 for x in (output, state)
    )
    grads = [w.to(x.dtype) for w, x in zip(weights, (output, state), strict=True)]
    return [output.detach(), state.detach(), *torch.autograd.grad((output, state), leaves, grads)]


def test_two_tokens_by_hand(device):
    """S = [[1], [0]], and then 0.5 S + [[1], [1]] (4 - 0.5) / 4."""
    k = torch.tensor([[1.0, 0], [1, 1]], device=device).view(1, 2, 1, 2)
    v, g, beta = torch.tensor([[2, 4], [0, -math.log(2)], [0.5, 0.25]], device=device).view(
        3, 1, 2, 1
    )
    output, state = ws.gated_delta_rule(k.flip(1), k, v[..., None], g, beta, scale=2.0)
    assert_close(output.flatten().tolist(), [2.0, 2.75])
    assert_close(state.flatten().tolist(), [1.375, 0.875])


@each_float
def test_32768_tokens_stay_as_exact_as_the_first(device, dtype):
    """One head forgets nothing."""
    sizes = (128, 128) if device == "cuda" else (16, 16)
    tokens = tokens_for(device, 1, 32768, dtype=dtype, sizes=sizes)
    tokens[3][..., 0] = 0
    output, state = rule(*tokens)
    expected, last = exact(*(x.cpu() for x in tokens))
    assert_near([output, output[:, -64:], state], [expected, expected[:, -64:], last], dtype)


@each_float
@pytest.mark.parametrize("decay", [0, 0.1, 20, 1e4, 1e38])
def test_no_decay_overflows(device, dtype, decay):
    tokens = tokens_for(device, 2, 150, dtype=dtype, decay=decay)
    tokens[3][:, 70] = -math.inf
    tokens[3][:, 71:80] = -0.1
    found = with_gradients(rule, tokens)
    assert_near(found, with_gradients(exact, [x.double() for x in tokens]), dtype, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [0, 1e-3, 3000])
def test_the_norm_takes_vectors_of_any_length(device, dtype, length):
    q, k, v, g, beta = tokens_for(device, 1, 70, dtype=dtype)
    k[:, ::2] *= length
    q[:, ::3] *= length
    tokens = [q, k, 200 * v, g, beta]
    assert_near(rule(*tokens), exact(*tokens), dtype)


@each_float
def test_a_repeated_token_with_beta_near_one(device, dtype):
    """The triangular system is then at its worst."""
    tokens = tokens_for(device, 1, 200, dtype=dtype, decay=0)
    tokens[1] = (tokens[1][:, :1] + tokens[1] / 20).to(dtype)
    tokens[4] = 1 - tokens[4] / 50
    found = with_gradients(rule, tokens)
    expected = with_gradients(exact, [x.double() for x in tokens])
    # The results, and the gradients of v and beta.
    assert_near(found[:2] + found[4::2], expected[:2] + expected[4::2], dtype, 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_beta_of_zero_or_nearly_so_under_large_values(device, dtype):
    """Zero still has a gradient, and float16 could not hold beta times a score."""
    tokens = tokens_for(device, 1, 200, dtype=dtype)
    tokens[2] *= 1000
    tokens[4] *= 1e-4
    tokens[4][:, ::3] = 0
    found = with_gradients(rule, tokens)
    assert_near(found, with_gradients(exact, [x.double() for x in tokens]), dtype, 3)


@each_float
def test_packed_sequences_with_no_initial_states(device, dtype):
    tokens = tokens_for(device, 1, 210, dtype=dtype)
    bounds = torch.tensor([3, 67, 67, 68, 200], device=device)
    found = with_gradients(partial(rule, cu_seqlens=bounds), tokens)
    expected = with_gradients(partial(exact, bounds=bounds), [x.double() for x in tokens])
    assert_near(found, expected, dtype, 2)
    assert not any(x[:, :3].any() or x[:, 200:].any() for x in (found[0], *found[2:]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_stays_in_its_sequence(device, dtype):
    tokens, weight = tokens_for(device, 1, 90, dtype=dtype), torch.randn(40, 4, device=device)
    bounds = torch.tensor([0, 30, 33, 90], device=device)
    for x in tokens:
        x[:, 30:33] = math.nan
    calls = (
        rule(*tokens, cu_seqlens=bounds),
        ws.causal_conv1d(tokens[2][:, :, 0], weight, cu_seqlens=bounds),
    )
    for output, states in calls:
        assert output.isnan().flatten(2).any(2)[0].nonzero().flatten().tolist() == [30, 31, 32]
        assert states.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_alone_has_gradients(device, used):
    tokens = [x.requires_grad_() for x in tokens_for(device, 2, 20, dtype=torch.float32)]
    filter = [tokens[2][:, :, 0], torch.randn(40, 3, device=device, requires_grad=True)]
    for op, inputs in ((rule, tokens), (ws.causal_conv1d, filter)):
        options = {"allow_unused": True, "materialize_grads": True}
        found = gradients(op(*inputs)[used], inputs, **options)
        with ws.backend("reference"):
            expected = gradients(op(*inputs)[used], inputs, **options)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@each_float
def test_steps_go_on_from_a_prefill(device, dtype):
    q, k, v, a, b = tokens_for(device, 3, 24, dtype=dtype, decay=-3)
    parameters = {
        "a_log": torch.randn(2, device=device),
        "dt_bias": torch.randn(2, device=device).to(dtype),
    }
    tokens = [q, k, v, *activated(a, b, *parameters.values())]
    states, slots = torch.ones(5, 2, 32, 40, device=device), torch.tensor([4, 0, 2], device=device)
    first, states[slots] = rule(*(x[:, :20] for x in tokens))
    step = partial(ws.gated_delta_step, use_qk_l2norm=True, **parameters)
    rest = [step(*(x[:, i] for x in (q, k, v, a, b)), states, slots) for i in range(20, 24)]
    assert_near([torch.cat([first, torch.stack(rest, 1)], 1), states[slots]], exact(*tokens), dtype)
    assert (states[1::2] == 1).all()


@pytest.mark.parametrize("width", [1, 2, 4])
def test_the_convolution_is_pytorchs_whole_or_by_steps(device, width):
    x, weight, bias = (torch.randn(s, device=device) for s in [(2, 12, 40), (12, width), (12,)])
    expected = F.silu(F.conv1d(x, weight[:, None], bias, padding=width - 1, groups=12)[..., :40]).mT
    assert_close(ws.causal_conv1d(x.mT, weight, bias, activation="silu")[0], expected)
    _, states = ws.causal_conv1d(x.mT[:, :2], weight, bias)
    slots = torch.arange(2, device=device)
    for i in range(2, 8):
        found = ws.causal_conv1d_step(x[..., i], weight, bias, states, slots, activation="silu")
        assert_close(found, expected[:, i])


def test_float32_parameters_beside_16_bit_tokens(device):
    x = torch.randn(2, 70, 64, device=device).bfloat16()
    filter, weight = (torch.randn(s, device=device, requires_grad=True) for s in [(64, 4), (64,)])
    work = lambda: ws.gated_rms_norm(ws.causal_conv1d(x, filter)[0], x, weight, 1e-6)  # noqa: E731
    output = work()
    found = gradients(output, (filter, weight))
    assert (output.dtype, *(x.dtype for x in found)) == (torch.bfloat16, *[torch.float32] * 2)
    with ws.backend("reference"):
        assert_near(found, gradients(work(), (filter, weight)), torch.bfloat16)
    normed = F.rms_norm(x.float(), [64], weight, 1e-6) * F.silu(x.float())
    assert_near([ws.gated_rms_norm(x, x, weight, 1e-6)], [normed], torch.bfloat16)


def test_what_the_kernels_do_not_take_goes_to_pytorch(any_device):
    x, tokens = (
        torch.randn(1, 9, 9000, device=any_device),
        tokens_for(any_device, 1, 9, sizes=(300, 8)),
    )
    with ws.record() as calls:
        assert_near(rule(*tokens), exact(*tokens), torch.bfloat16)
        assert_close(ws.causal_conv1d(x, x.new_ones(9000, 9))[0], x.cumsum(1))
        assert_close(ws.gated_rms_norm(x, x, x[0, 0]), F.rms_norm(x, [9000], x[0, 0]) * F.silu(x))
    assert [call.variant for call in calls] == [None] * 3


@each_float
@pytest.mark.parametrize(
    ("heads", "sizes", "width"),
    [((2, 2), (128, 128), 4), ((2, 6), (20, 36), 3), ((1, 1), (8, 4), 1)],
)
def test_the_fused_step_is_its_three_ops(device, dtype, heads, sizes, width):
    channels = 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    draw = lambda *shape: torch.randn(shape, device=device).to(dtype)  # noqa: E731
    widths = [channels, heads[1] * sizes[1], heads[1], heads[1]]
    input, gate, g, beta = draw(4, sum(widths)).split(widths, 1)
    parameters = draw(channels, width), draw(heads[1]).float(), draw(heads[1]), draw(sizes[1]), 1e-6
    given = input, gate.unflatten(1, (heads[1], -1)), g, beta, *parameters
    before = draw(5, width - 1, channels), draw(5, heads[1], *sizes).float()
    slots, outcomes = torch.tensor([3, -1, 0, 4], device=device), []
    for function in (lambda *x: mixing.MIX.call(*x, None), mixing.in_three_calls):
        states = [x.clone() for x in before]
        outcomes.append([function(*given, *states, slots), *states])
    assert_near(outcomes[0], [x.double() for x in outcomes[1]], dtype)
    assert not outcomes[0][0][1].any() and torch.equal(outcomes[0][2][1:3], before[1][1:3])
    assert not torch.equal(outcomes[0][2][0], before[1][0])


def test_drawn_shapes_and_strides(device):
    lengths = st.sampled_from([0, 1, 2, 15, 17, 63, 64, 65, 129])
    sizes = st.sampled_from([1, 8, 24, 33, 64, 128, 136])

    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        draw, dtype = data.draw, data.draw(st.sampled_from(SPECS["gated_delta_rule"].dtypes))
        tokens = draw(st.tuples(st.integers(1, 2), lengths) | st.lists(lengths, max_size=3))
        if draw(st.booleans()):
            spec, heads = SPECS["gated_delta_rule"], draw(st.sampled_from([(1, 1), (1, 2), (2, 2)]))
            sample = delta(tokens, heads, (max(draw(sizes), 8), draw(sizes)), has_state=True)
        else:
            spec = SPECS["causal_conv1d"]
            sample = convolution(tokens, draw(sizes), draw(st.integers(1, 4)), activation="silu")
        inputs = [draw(strided(shape, dtype, device, scale=1)) for shape in sample.shapes]
        check_tensors(spec, sample, sample.suited(spec.suited(inputs)))

    check()


def call_with(changes, device="cpu"):
    q, k, v, g, beta = tokens_for(device, 1, 6)
    return ws.gated_delta_rule(**{"q": q, "k": k, "v": v, "g": g, "beta": beta} | changes)


def step_with(slots, device="cpu", **changes):
    states = changes.pop("states", torch.zeros(4, 2, 32, 40, device=device))
    slots = torch.tensor(slots, device=device)
    return ws.gated_delta_step(*tokens_for(device, 3), states, slots, **changes), states


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: call_with({"k": torch.ones(1, 6, 1, 32)}), RuntimeError, "`k` has dtype"),
        (lambda: call_with({"g": torch.ones(1, 6, 1)}), RuntimeError, "`g` .* each value head"),
        (lambda: call_with({"beta": 0.5}), TypeError, "`beta` is of type float"),
        (lambda: call_with({"initial_state": torch.ones(1, 2, 40, 32)}), RuntimeError, "32, 40"),
        (lambda: call_with({"cu_seqlens": torch.tensor([0, 7])}), IndexError, "holds 7"),
        (lambda: call_with({"cu_seqlens": torch.tensor([0, 4, 2])}), IndexError, "holds 2"),
        (lambda: rule(*tokens_for("cpu", 1, 6, heads=(2, 3))), RuntimeError, "multiple of 2 heads"),
        (
            lambda: rule(*tokens_for("cpu", 2, 6), cu_seqlens=torch.tensor([0, 6])),
            RuntimeError,
            "batch of 1",
        ),
        (lambda: step_with([0, 4, 1]), IndexError, "`slots` holds 4"),
        (lambda: step_with([1, 0, 1]), IndexError, "holds 1 twice"),
        (lambda: step_with([1, 0]), RuntimeError, "each of the 3 sequences"),
        (lambda: step_with([0, 1, 2], a_log=torch.ones(2)), TypeError, "`dt_bias` is of type None"),
        (
            lambda: step_with([0, 1, 2], states=torch.ones(4, 2, 32, 40).half()),
            RuntimeError,
            "float32",
        ),
        (
            lambda: ws.causal_conv1d(torch.ones(1, 4, 9), torch.ones(4, 4)),
            RuntimeError,
            r"\(9, width",
        ),
        (
            lambda: ws.causal_conv1d(torch.ones(1, 4, 9), torch.ones(9, 4), activation="relu"),
            ValueError,
            "'silu'",
        ),
        (
            lambda: ws.gated_rms_norm(torch.ones(2, 4), torch.ones(4), torch.ones(4)),
            RuntimeError,
            "`gate`",
        ),
    ],
)
def test_a_bad_argument_is_named(call, kind, message):
    with pytest.raises(kind, match=f"warpsmith.*{message}"):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_bad_indices_on_the_gpu_give_nan(backend):
    with ws.backend(backend):
        for bounds in ([0, 40, 20, 70], [-5, 70], [0, 2**31 + 9]):
            tokens, bounds = tokens_for("cuda", 1, 70), torch.tensor(bounds, device="cuda")
            assert all(
                x.isnan().all()
                for x in with_gradients(partial(rule, cu_seqlens=bounds), tokens)[:1]
            )
            filter = torch.ones(40, 4, device="cuda")
            assert ws.causal_conv1d(tokens[2][:, :, 0], filter, cu_seqlens=bounds)[0].isnan().all()
        output, states = step_with([4, 1, -2], "cuda")
    assert output.isnan().flatten(1).all(1).tolist() == [True, False, True]
    assert states.flatten(1).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("bounds", [None, [0, 70, 70, 200]])
def test_the_forward_passes_records_change_no_gradient(device, bounds):
    bounds = bounds and torch.tensor(bounds, device=device)
    arguments = *tokens_for(device, 1, 200), None, None, True, bounds
    output, _, records = torch.ops.warpsmith._gated_delta_rule_keeping(*arguments)
    chunked = (
        device == "cuda" and ws.explain(ws.gated_delta_rule, *arguments[:5]).variant != "recurrent"
    )
    assert (records.numel() > 0) == chunked
    backward = partial(torch.ops.warpsmith._gated_delta_rule_backward, output, None)
    expected = backward(None, *arguments)
    for kept in (records, records.cpu(), records[16:]):
        assert all(map(torch.equal, backward(kept, *arguments), expected))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("native")
def test_past_2_to_the_31_elements():
    """Of the states, and then of the tokens."""
    tokens = tokens_for("cuda", 2, heads=(16, 16), sizes=(128, 128))
    states = torch.empty(8200, 16, 128, 128, device="cuda")
    states[-2:] = 0
    output = ws.gated_delta_step(
        *tokens, states, torch.tensor([8198, 8199], device="cuda"), use_qk_l2norm=True
    )
    assert_near(
        [output[:, None], states[-2:]], exact(*(x[:, None] for x in tokens)), torch.bfloat16
    )
    del states
    x = torch.empty(1, 2**20 + 100, 16, 128, dtype=torch.bfloat16, device="cuda").normal_()
    g = torch.full(x.shape[:3], -1.0, device="cuda")
    filter = torch.randn(2048, 4, device="cuda")
    for op in (
        lambda x, g: rule(x, x, x, g, g.exp())[0],
        lambda x, g: ws.causal_conv1d(x.flatten(2), filter)[0],
        lambda x, g: ws.gated_rms_norm(x, x, filter[:128, 0]),
    ):
        expected = op(x[:, -150:], g[:, -150:])[:, -50:].double()
        assert_near([op(x, g)[:, -50:]], [expected], torch.bfloat16)

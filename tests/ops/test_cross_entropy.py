"""The two losses, beyond what every op is held to."""

import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, gradients, has_mma, strided
from warpsmith.specs import SPECS
from warpsmith.specs.cross_entropy import Labelled, Projected
from warpsmith.testing import LAYOUTS, assert_right, check_sample
from warpsmith.testing.harness import check_tensors

LOSS, HEAD = SPECS["cross_entropy"], SPECS["linear_cross_entropy"]
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def through_a_head(logits, target, weight=None, **options):
    identity = torch.eye(logits.shape[1], device=logits.device)
    return ws.linear_cross_entropy(logits, identity, target, weight=weight, **options)


each_loss = pytest.mark.parametrize("loss", [ws.cross_entropy, through_a_head])


def head_tensors(rows, hidden, classes, device, dtype=torch.float32):
    input = torch.randn(rows, hidden, device=device, dtype=dtype, requires_grad=True)
    weight = (
        torch.randn(classes, hidden, device=device, dtype=dtype) / hidden**0.5
    ).requires_grad_()
    return input, weight, torch.randint(classes, (rows,), device=device)


def test_the_last_class_after_masked_ones_costs_nothing(device):
    logits = torch.full((1, 5001), -torch.inf, device=device)
    logits[0, -1] = 0
    assert ws.cross_entropy(logits, torch.tensor([5000], device=device)).item() == 0


@each_loss
def test_every_label_ignored(device, loss):
    logits = torch.randn(4, 9, device=device, requires_grad=True)
    target = torch.full((4,), -100, device=device)
    mean = loss(logits, target)
    assert mean.isnan()
    assert loss(logits, target, reduction="sum").item() == 0
    assert not gradients(mean, logits)[0].any()


@pytest.mark.parametrize("classes", [4, 256, 50257])
@pytest.mark.parametrize("level", [1e4, torch.finfo(torch.float32).min])
def test_a_large_common_level_changes_nothing(device, classes, level):
    logits = torch.full((2, classes), level, device=device, requires_grad=True)
    target = torch.tensor([0, 3], device=device)
    loss = ws.cross_entropy(logits, target, reduction="sum", label_smoothing=0.5)
    assert loss.item() == pytest.approx(2 * math.log(classes), rel=1e-5)
    expected = (1 / classes - F.one_hot(target, classes)) / 2
    rtol = 1e-4 if device == "cuda" else 1e-3  # PyTorch's own sum drifts on some CPUs
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], expected, rtol=rtol, atol=0)


@each_loss
@each_reduction
@pytest.mark.parametrize("classes", [5, 64, 4200])
@pytest.mark.parametrize("label", [-1, "classes", 2**32 + 1])
def test_a_bad_label_raises(device, loss, reduction, classes, label):
    logits = torch.randn(3, classes, device=device, requires_grad=True)
    label = classes if label == "classes" else label
    target, weights = torch.tensor([1, label, -100], device=device), logits.new_ones(classes)
    if device == "cuda":  # it cannot wait for the GPU, so the next call raises
        found = loss(logits, target, weights, reduction=reduction)
        assert gradients(found, logits)[0][1].isnan().all()
        assert found.isnan().tolist() == ([False, True, False] if reduction == "none" else True)
    with pytest.raises(IndexError, match=f"`target`.* (holds|held) {label};"):
        loss(logits, target, weights, reduction=reduction)
    assert loss(logits, target.clamp(0, 1), weights, reduction=reduction).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [300, 5000])
def test_float16_accumulation_in_cublas_leaves_the_gradient_right(rows, monkeypatch):
    x, weight = torch.randn(rows, 128).half().cuda(), (torch.randn(32000, 128) / 9).half().cuda()
    target, found = torch.randint(32000, (rows,), device="cuda"), []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", allowed)
        loss = ws.linear_cross_entropy(x, weight.requires_grad_(), target, dtype=torch.float32)
        found.append(torch.autograd.grad(loss * 1024, weight)[0].float())
    assert (found[1] - found[0]).norm() < 3e-3 * found[0].norm()


@each_loss
@each_reduction
def test_the_options_mean_what_pytorchs_do(device, loss, reduction):
    logits = torch.randn(30, 12, device=device, requires_grad=True)
    target = (torch.arange(30, device=device) % 12).to(torch.uint8)
    weight = torch.rand(12, device=device)
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": 0.3}
    found = loss(logits, target, weight, **options)
    expected = F.cross_entropy(logits, target.long(), weight, **options)
    assert_close((found, gradients(found, logits)), (expected, gradients(expected, logits)))


@each_loss
def test_probabilities_go_to_pytorch(any_device, loss):
    logits, target = torch.randn(2, 6, 5, device=any_device).softmax(-1)
    with ws.record() as calls:
        assert_close(loss(logits, target), F.cross_entropy(logits, target))
    assert [call.variant for call in calls] == [None]


def test_float32_class_weights_beside_16_bits(device):
    sample = Labelled((9, 64), weighted=True, label_smoothing=0.2)
    tensors = LOSS.suited([torch.randn(shape, device=device) for shape in sample.shapes])
    check_tensors(LOSS, sample, [tensors[0].bfloat16(), *tensors[1:]])


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        rows = data.draw(st.lists(st.sampled_from([1, 2, 5, 40]), max_size=2))
        classes = data.draw(st.sampled_from([1, 2, 7, 8, 24, 33, 64, 200, 1031, 4104]))
        sample = Labelled(
            (*rows[:1], classes, *rows[1:]),
            weighted=data.draw(st.booleans()),
            reduction=data.draw(st.sampled_from(["mean", "sum", "none"])),
            label_smoothing=data.draw(st.sampled_from([0.0, 0.2])),
        )
        dtype = data.draw(st.sampled_from(LOSS.dtypes))
        tensors = LOSS.suited([data.draw(strided(s, dtype, device)) for s in sample.shapes])
        check_tensors(LOSS, sample, tensors, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))

    check()


@pytest.mark.parametrize("trained", [[0], [1], [2], [0, 2]])
@each_reduction
def test_frozen_parts_of_a_head(device, trained, reduction):
    *tensors, target = head_tensors(20, 16, 50, device)
    tensors = [x.detach() for x in (*tensors, torch.randn(50, device=device))]
    leaves = [tensors[i].requires_grad_() for i in trained]
    found = ws.linear_cross_entropy(
        *tensors[:2], target, linear_bias=tensors[2], reduction=reduction
    )
    expected = F.cross_entropy(F.linear(*tensors), target, reduction=reduction)
    assert_close(gradients(found, leaves), gradients(expected, leaves))


def test_a_loss_scale_reaches_float16_gradients_before_they_underflow(device):
    input, weight, target = head_tensors(2048, 16, 1000, device, torch.float16)
    weight = (weight.detach() / 64).requires_grad_()
    loss = ws.linear_cross_entropy(input, weight, target, dtype=torch.float32)
    (found,) = torch.autograd.grad(loss * 2**15, input)
    wide = input.double()
    (oracle,) = torch.autograd.grad(F.cross_entropy(wide @ weight.double().T, target) * 2**15, wide)
    assert (found - oracle).norm() < 1e-3 * oracle.norm()


@each_reduction
def test_the_fallback_works_in_chunks(monkeypatch, reduction):
    module = importlib.import_module("warpsmith.ops.linear_cross_entropy")
    monkeypatch.setattr(module, "_LOGITS_IN_CHUNK", 700)
    sample = Projected((5, 9), 8, 100, 2, reduction=reduction, label_smoothing=0.1)
    for dtype in HEAD.dtypes:
        check_sample(HEAD, sample, dtype, "cpu")
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        ws.linear_cross_entropy(*head_tensors(45, 8, 100, "cpu"), reduction=reduction)
    assert max(sizes) < 45 * 100 / 4


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    @pytest.mark.parametrize(
        "shape", [(70_000, 3), (70_000, 40), (300, 20_001), (3, 262_144), (2,) * 12], ids=str
    )
    @pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed_dims"])
    def test_sizes(self, shape, layout):
        sample = Labelled(shape, weighted=True, dtype=torch.float32)
        check_sample(LOSS, sample, torch.bfloat16, "cuda", layout=layout)

    def test_it_saves_one_word_a_row(self):
        logits = torch.randn(64, 1000, device="cuda", requires_grad=True)
        target = torch.zeros(64, dtype=torch.int64, device="cuda")
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
            ws.cross_entropy(logits, target)
        assert [x.numel() for x in saved if x is not logits and x is not target] == [64, 2]

    @pytest.mark.parametrize(
        ("dtype", "sample"),
        [
            (torch.bfloat16, Projected((1500,), 64, 128_256, dtype=torch.float32)),
            (torch.bfloat16, Projected((2, 1500), 72, 50_257, 2, reduction="none")),
            (torch.float16, Projected((2900,), 64, 50_257, 1, label_smoothing=0.1)),
            (torch.float32, Projected((600,), 32, 262_144, 1, reduction="sum")),
        ],
        ids=str,
    )
    @pytest.mark.parametrize("backend", ["native", "auto"])
    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_a_head_of_several_chunks(self, dtype, sample, backend):
        with ws.backend(backend):
            check_sample(HEAD, sample, dtype, "cuda")
        torch.cuda.empty_cache()

    def test_a_head_holds_no_more_than_it_needs(self):
        dtype = torch.bfloat16 if has_mma(torch.bfloat16) else torch.float16
        input, weight, target = head_tensors(8192, 256, 65536, "cuda", dtype)
        chunk, gradient = 2**27, 4 * weight.numel()

        def peak(work):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            work()
            return torch.cuda.max_memory_allocated() - before

        ws.linear_cross_entropy(input, weight, target)  # cuBLAS takes its workspace
        # In float16 the gradients wait for the backward pass, which brings the loss scale.
        least = chunk + gradient * (dtype == torch.bfloat16)
        assert least < peak(lambda: ws.linear_cross_entropy(input, weight, target)) < 2 * chunk
        assert (
            peak(lambda: ws.linear_cross_entropy(input, weight.detach(), target)) < chunk + gradient
        )
        with torch.no_grad():
            assert (
                peak(lambda: ws.linear_cross_entropy(input, weight, target)) < chunk + input.nbytes
            )

    def test_a_head_is_not_run_again_for_its_gradient(self):
        with ws.record() as calls:
            ws.linear_cross_entropy(*head_tensors(64, 32, 100, "cuda", torch.bfloat16)).backward()
        assert calls == [("linear_cross_entropy", "fused", None)]

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_the_last_row_past_2_to_31_elements(self):
        logits = torch.randn(524_289, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        target = torch.randint(4096, (524_289,), device="cuda")
        losses = ws.cross_entropy(logits, target, reduction="none")
        (gradient,) = torch.autograd.grad(losses.sum(), logits)
        last = logits[-2:].detach().double().requires_grad_()
        oracle = F.cross_entropy(last, target[-2:], reduction="none")
        assert_right(losses[-2:], oracle)
        assert_right(gradient[-2:], torch.autograd.grad(oracle.sum(), last)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: ws.cross_entropy(x, t[:3]), ValueError, r"`target` has shape \(3,\); wanted"),
        (lambda x, t: ws.cross_entropy(x, t.int()), RuntimeError, "`target` has dtype torch.int32"),
        (
            lambda x, t: ws.cross_entropy(x, [0]),
            TypeError,
            "cross_entropy: `target` is of type list",
        ),
        (lambda x, t: ws.cross_entropy(x, t, x[0, :7]), RuntimeError, "one for each of 8 classes"),
        (lambda x, t: ws.cross_entropy(x, t, reduction="avg"), ValueError, "`reduction` is 'avg'"),
        (lambda x, t: ws.cross_entropy(x, t, label_smoothing=1.5), RuntimeError, "wanted 0 to 1"),
        (lambda x, t: ws.cross_entropy(x, t, ignore_index=None), TypeError, "`ignore_index` is of"),
        (lambda x, t: ws.cross_entropy(x[0, 0], t[0]), RuntimeError, r"`input` has shape \(\)"),
        (lambda x, t: ws.linear_cross_entropy(x, x.T, t), RuntimeError, r"wanted \[classes, 8\]"),
        (lambda x, t: ws.linear_cross_entropy(x, x.half(), t), RuntimeError, "the same dtype"),
        (
            lambda x, t: ws.linear_cross_entropy(x, x, t[:3]),
            ValueError,
            "linear_cross_entropy: `target`",
        ),
        (
            lambda x, t: ws.linear_cross_entropy(x, x, t, linear_bias=x[0]),
            RuntimeError,
            "`linear_bias` has shape",
        ),
    ],
)
def test_bad_calls(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 8, device=device), torch.zeros(4, dtype=torch.int64, device=device))


@pytest.mark.parametrize(("scale", "cap"), [(0.25, None), (1.0, 3.0), (-2.0, 5.0)])
def test_scaled_and_capped_logits(scale, cap, device):
    hidden, weight = (torch.randn(n, 24, device=device, requires_grad=True) for n in (50, 301))
    target, logits = torch.randint(301, (50,), device=device), F.linear(hidden, weight)
    mapped = logits * scale if cap is None else cap * torch.tanh(logits * scale / cap)
    losses = [
        F.cross_entropy(mapped, target),
        ws.cross_entropy(logits, target, logit_scale=scale, softcap=cap),
        ws.linear_cross_entropy(hidden, weight, target, logit_scale=scale, softcap=cap),
    ]
    expected, *found = ((x, gradients(x, (hidden, weight), retain_graph=True)) for x in losses)
    assert_close(found, [expected] * 2)


@pytest.mark.parametrize("bad", [{"softcap": 0.0}, {"softcap": -1.0}, {"logit_scale": math.nan}])
def test_a_cap_or_a_scale_that_makes_no_sense(bad, device):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ws.cross_entropy(
            torch.ones(2, 3, device=device), torch.ones(2, device=device).long(), **bad
        )

"""The norms, beyond what every op is held to."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import assert_close, drawing, each_float, gradients, strided
from warpsmith.specs import FAMILIES
from warpsmith.specs.norm import Normed
from warpsmith.testing import LAYOUTS, assert_right, check_sample
from warpsmith.testing.harness import check_tensors

each_norm = pytest.mark.parametrize("spec", FAMILIES["norm"].specs, ids=lambda spec: spec.name)
each_plain_norm = pytest.mark.parametrize("norm", [ws.rms_norm, ws.layer_norm])


def test_float16_squares_do_not_overflow(device):
    x = torch.full((3, 4096), 300.0, dtype=torch.float16, device=device)
    assert ws.rms_norm(x, 4096).unique().tolist() == [1]


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@each_float
@pytest.mark.parametrize("width", [136, 520, 1280])
def test_many_rows_just_wider_than_a_power_of_two(dtype, width):
    for spec in FAMILIES["norm"].specs[:2]:
        check_sample(spec, Normed(spec.name, (40_001, width)), dtype, "cuda")


def test_the_default_epsilon_of_rms_norm_is_float32s(device):
    x = torch.full((2, 8), 2**-12, dtype=torch.bfloat16, device=device)
    assert_right(ws.rms_norm(x, [8]), torch.full_like(x, 3**-0.5, dtype=torch.float64))


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("width", [1, 7, 24, 768, 3001, 50257])
@pytest.mark.parametrize("value", [1e6 + 0.1, -3e38])
def test_equal_elements_give_exactly_the_bias(width, value):
    bias = torch.randn(width, device="cuda")
    found = ws.layer_norm(torch.full((3, width), value, device="cuda"), width, None, bias)
    assert torch.equal(found, bias.expand(3, width))


@pytest.mark.parametrize("width", [40, 4096, 50257])
@pytest.mark.parametrize("trouble", ["offset", "first_is_huge", "tiny", "large"])
def test_statistics_are_stable(device, width, trouble):
    x = torch.randn(4, width, device=device) * {"tiny": 1e-20, "large": 1e15}.get(trouble, 1)
    x += 1e4 if trouble == "offset" else 0
    x[:, 0] += 1e5 if trouble == "first_is_huge" else 0
    check_tensors(FAMILIES["norm"].specs[1], Normed("layer_norm", x.shape, parameters=0), [x])


@each_plain_norm
@pytest.mark.parametrize("width", [8, 100, 9000])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_element_spoils_its_own_row_alone(device, norm, width, bad):
    x = torch.randn(5, width, device=device)
    x[2, 3] = bad
    assert_close(norm(x, width), getattr(F, norm.__name__)(x, [width]))


@each_norm
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 197, 4096])
def test_float32_parameters_beside_16_bits(spec, device, dtype, width):
    sample = Normed(spec.name, (50, width))
    tensors = [
        torch.randn(s, device=device).to(dtype if len(s) > 1 else torch.float32)
        for s in sample.shapes
    ]
    check_tensors(spec, sample, spec.suited(tensors))
    assert spec.op.outputs(spec.arguments(**spec.keywords(sample, tensors)))[0].dtype == dtype


@each_float
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("residual_dtype", [None, torch.float32])
def test_the_fused_form_normalises_the_sum_that_it_returns(device, dtype, name, residual_dtype):
    x = torch.randn(40, 256, device=device, dtype=dtype)
    residual = torch.randn_like(x, dtype=residual_dtype)
    normed, total = getattr(ws, f"add_{name}")(x, residual, 256)
    assert torch.equal(total, x + residual)
    oracle = getattr(F, name)(total.double(), [256], eps=1e-5 if name == "layer_norm" else 2**-23)
    assert_right(normed, oracle, atol=2e-6)


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_the_fused_form_is_unused(device, used):
    leaves = [torch.randn(6, 32, device=device, requires_grad=True) for _ in range(2)]
    total = leaves[0] + leaves[1]
    expected = gradients((F.layer_norm(total, [32]), total)[used], leaves)
    assert_close(gradients(ws.add_layer_norm(*leaves, 32)[used], leaves), expected)


@pytest.mark.parametrize("trained", [[0], [1], [2], [0, 2]])
@pytest.mark.parametrize("has_weight", [False, True])
def test_frozen_and_absent_parameters(device, trained, has_weight):
    tensors = [torch.randn(shape, device=device) for shape in [(9, 40), (40,), (40,)]]
    tensors[1] = tensors[1] if has_weight else None
    leaves = [tensors[i].requires_grad_() for i in trained if tensors[i] is not None]
    leaves = leaves or [tensors[0].requires_grad_()]
    found, expected = (f(tensors[0], [40], *tensors[1:]) for f in (ws.layer_norm, F.layer_norm))
    assert_close(gradients(found, leaves), gradients(expected, leaves))


def test_a_residual_that_broadcasts_goes_to_pytorch(any_device):
    x, residual = torch.randn(4, 8, device=any_device), torch.randn(8, device=any_device)
    assert_close(ws.add_rms_norm(x, residual, 8), (F.rms_norm(x + residual, [8]), x + residual))


@each_norm
def test_autocast_keeps_float32_weights_gradients(spec, device):
    sample = Normed(spec.name, (6, 32))
    tensors = [
        torch.randn(s, device=device)
        .to(torch.bfloat16 if len(s) > 1 else torch.float32)
        .requires_grad_()
        for s in sample.shapes
    ]
    with torch.autocast(device, torch.bfloat16):
        found, expected = (f(*tensors) for f in (spec.ours(sample), spec.reference(sample)))
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    first = found[0] if isinstance(found, tuple) else found
    assert [g.dtype for g in gradients(first, tensors)] == [x.dtype for x in tensors]


@each_norm
def test_drawn_shapes_and_strides(spec, device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        batch = data.draw(st.lists(st.integers(0, 9), max_size=3))
        shape = (*batch, data.draw(st.sampled_from([1, 2, 5, 8, 15, 16, 33, 64, 200, 1031, 4104])))
        dims = data.draw(st.integers(1, min(2, len(shape))))
        sample = Normed(spec.name, shape, dims, data.draw(st.integers(0, 2)))
        dtype = data.draw(st.sampled_from(spec.dtypes))
        tensors = spec.suited([data.draw(strided(s, dtype, device)) for s in sample.shapes])
        check_tensors(spec, sample, tensors, grad_layout=data.draw(st.sampled_from(list(LAYOUTS))))

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    @each_norm
    @pytest.mark.parametrize(
        "shape",
        [
            (70_000, 3, 8),
            (20_011, 96),
            (3001, 1032),
            (1500, 5120),
            (700, 16384),
            (300, 20_001),
            (5, 262_144),
            (2,) * 12,
        ],
        ids=str,
    )
    def test_sizes(self, spec, shape):
        layout = "reversed_dims" if len(shape) > 3 else "contiguous"
        for dtype in (torch.bfloat16, torch.float32):
            check_sample(spec, Normed(spec.name, shape), dtype, "cuda", layout=layout)

    def test_the_gradients_take_one_sweep(self):
        x, weight = (torch.randn(s, device="cuda", requires_grad=True) for s in [(64, 512), (512,)])
        with ws.record() as calls:
            ws.rms_norm(x, 512, weight).backward(x.detach())
        assert [call[:2] for call in calls] == [
            ("rms_norm", "registers"),
            ("_norm_backward", "persistent"),
        ]

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_the_last_row_past_2_to_31_elements(self):
        x = torch.randn(524_289, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        weight = torch.ones(4096, device="cuda", requires_grad=True)
        output = ws.layer_norm(x, 4096, weight)
        grad = torch.zeros_like(x)
        grad[-2:].normal_()
        of_x, of_weight = torch.autograd.grad(output, (x, weight), grad)
        leaves = [tensor.detach().double().requires_grad_() for tensor in (x[-2:], weight)]
        oracle = F.layer_norm(leaves[0], [4096], leaves[1])
        oracles = oracle, *torch.autograd.grad(oracle, leaves, grad[-2:].double())
        for found, expected in zip((output[-2:], of_x[-2:], of_weight), oracles, strict=True):
            assert_right(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ws.rms_norm(x, 7), RuntimeError, r"rms_norm: `normalized_shape` is \(7,\)"),
        (lambda x: ws.rms_norm(x, []), RuntimeError, r"`normalized_shape` is \(\)"),
        (lambda x: ws.rms_norm(x, "8"), TypeError, "`normalized_shape` is of type str"),
        (lambda x: ws.rms_norm(x, 8, x), RuntimeError, r"`weight` has shape \(4, 8\); wanted"),
        (lambda x: ws.layer_norm(x, 8, None, x[0, :7]), RuntimeError, r"`bias` has shape \(7,\)"),
        (lambda x: ws.layer_norm(x, 8, eps=None), TypeError, "layer_norm: `eps` is of type None"),
        (lambda x: ws.layer_norm(x.long(), 8), NotImplementedError, "`input` has dtype torch.int"),
        (lambda x: ws.add_rms_norm(x, None, 8), TypeError, "add_rms_norm: `residual` is of type"),
        (lambda x: ws.add_layer_norm(x, x[:3], 8), RuntimeError, r"`residual` has shape \(3, 8\)"),
    ],
)
def test_bad_calls(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 8, device=device))


def test_the_weights_offset_is_added_in_float32(device):
    x = torch.randn(7, 256, device=device).bfloat16().requires_grad_()
    weight = (torch.randn(256, device=device) / 300).bfloat16().requires_grad_()
    found = ws.rms_norm(x, 256, weight, 1e-6, weight_offset=1.0)
    expected = F.rms_norm(x.float(), (256,), 1 + weight.float(), 1e-6).bfloat16()
    assert (found != expected).float().mean() < 0.01
    torch.testing.assert_close(gradients(found, (x, weight)), gradients(expected, (x, weight)))

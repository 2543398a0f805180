"""quantize and quantized_linear, beyond what their spec checks."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import drawing, each_float, has_mma, on_hopper, strided
from warpsmith.ops._rounding import pack_codes, pack_groups
from warpsmith.specs import SPECS
from warpsmith.specs.quantized import Quantized
from warpsmith.testing import check_sample
from warpsmith.testing.harness import check_tensors

SPEC = SPECS["quantized_linear"]
each_width = pytest.mark.parametrize("bits", [4, 8])


@pytest.mark.parametrize(
    "codes",
    [
        torch.tensor([0x0001_0070, 0x000F_0003, 0x0003_0003, 0x9003_0503]).int(),
        torch.tensor([0x10, 0xF3, 0x33, 0x33, 7, *[0] * 6, 5, 0, 0, 0, 0x90]).byte(),
    ],
    ids=["version 2", "version 1"],
)
def test_the_layout_is_the_documented_one(codes, device):
    """Scale 0.5 and zero 3, then scale 2 and zero 0."""
    groups = torch.tensor([[0x4040_3F00, *[0x0000_4000] * 3]], dtype=torch.int32, device=device)
    weight = ws.QuantizedWeight(codes[None].to(device), groups, 4, 8, 32, torch.float32)
    expected = [-1.5, -1, 0, 6, 0, 0, 0, 0, 14, *[0] * 13, 10, *[0] * 8, 18]
    assert weight.dequantize().tolist() == [expected]


def test_a_groups_top_bit_makes_its_scale_float16(device):
    """Scale 1 + 2**-10 and zero 3, then the negative of float16's least number and zero 0."""
    codes = pack_codes(torch.tensor([[4, *[3] * 7, 7, 0]], dtype=torch.uint8, device=device), 4)
    groups = torch.tensor([[0xC040_3C01, 0x8000_8001]]).to(device, torch.int32)
    weight = ws.QuantizedWeight(codes, groups, 4, 8, 10, torch.float32)
    assert weight.dequantize().tolist() == [[1 + 2**-10, *[0] * 7, -7 * 2**-24, 0]]


def unusual_weight(kind, rows, depth, device):
    """With its exact values, which owe nothing to our own unpacking."""
    group = torch.arange(depth) // 128
    scales = torch.randn(rows, int(group[-1]) + 1) / 64
    scales[0] /= 2**10  # which is subnormal in float16
    if kind == "fp8":
        codes = (torch.arange(rows * depth).view(rows, depth) % 257).clamp(max=255).byte()
        codes = codes.masked_fill(codes & 127 == 127, 1).view(torch.float8_e4m3fn)
        scales /= 16
        bits, groups, exact = 8, scales.view(torch.int32), codes.float() * scales[:, group]
    else:
        bits, zeros = kind, torch.randint(2**kind + 1, scales.shape)
        codes, scales = (
            torch.randint(2**bits, (rows, depth)).byte(),
            (scales / 2 ** (bits - 4)).half(),
        )
        groups, exact = (
            pack_groups(scales, zeros),
            (codes - zeros[:, group]) * scales[:, group].float(),
        )
    weight = ws.QuantizedWeight(pack_codes(codes, bits), groups, bits, 128, depth, torch.float32)
    return weight.to(device), exact.to(device)


@each_float
@pytest.mark.parametrize("kind", [4, 8, "fp8"])
@pytest.mark.parametrize(
    ("rows", "outputs", "depth"), [(1, 300, 1000), (11, 40, 77), (70, 260, 512)]
)
def test_products_with_fp8_and_with_float16_scales(device, dtype, kind, rows, outputs, depth):
    weight, exact = unusual_weight(kind, outputs, depth, device)
    assert torch.equal(weight.dequantize(), exact)
    x = torch.randn(rows, depth, device=device, dtype=dtype, requires_grad=True)
    # Each row has scales of its own, so in fp8 these groups must not be taken for blocks.
    is_tiled = device == "cuda" and rows > 8 and dtype != torch.float32
    variant = ("mma" if has_mma(dtype) else "streaming") if is_tiled and kind == "fp8" else None
    with ws.record() as calls:
        output = ws.quantized_linear(x, weight, variant=variant)
    if device == "cuda" and has_mma(dtype):
        assert calls[0].variant.endswith("mma") == is_tiled
    (grad,) = torch.autograd.grad(output, x, output.detach())
    for found, left, right in ((output, x, exact.T), (grad, output, exact)):
        left, right = left.detach().double(), right.double()
        rounding = torch.finfo(dtype).eps * (left.square() @ right.square()).sqrt()
        assert ((found - left @ right).abs() <= 32 * rounding + 2**-24).all()


def test_an_order_permutes_the_columns(device):
    plain, order = ws.quantize(torch.randn(24, 96, device=device), 4, 32), torch.randperm(96)
    weight = dataclasses.replace(plain, order=order.int()).to(device)
    assert torch.equal(weight.dequantize()[:, order], plain.dequantize())
    x = torch.randn(3, 96, device=device, requires_grad=True)
    found, expected = ws.quantized_linear(x, weight), x @ weight.dequantize().T
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


@each_float
@pytest.mark.parametrize(("scheme", "block"), [("fp8", (1, 300)), ("fp8_block", (128, 128))])
def test_fp8_takes_each_blocks_largest_value_to_448(device, dtype, scheme, block):
    weight = torch.randn(200, 300, device=device).to(dtype)
    weight[128:, :128], weight[3], weight[5, 7] = 0, 0, 65280
    found = ws.quantize(weight, scheme=scheme).dequantize(torch.float32)
    for ours, theirs in zip(found.split(block[0]), weight.float().split(block[0]), strict=True):
        for part, values in zip(ours.split(block[1], 1), theirs.split(block[1], 1), strict=True):
            scale = (values.abs().max() / 448).clamp(min=1e-30)
            assert torch.equal(part, (values / scale).to(torch.float8_e4m3fn).float() * scale)


@each_float
@each_width
@pytest.mark.parametrize("scale", [1e-3, 1, 3e3])
def test_weights_move_by_little(device, dtype, bits, scale):
    weight = (scale * torch.randn(40, 300, device=device)).to(dtype)
    quantized = ws.quantize(weight, bits)
    assert quantized.shape == (40, 300) and quantized.dequantize().dtype == dtype
    assert quantized.nbytes == 40 * (320 * bits // 8 + 3 * 4)
    error = quantized.dequantize(torch.float32) - weight
    assert error.norm() / weight.float().norm() < {4: 0.1, 8: 0.0065}[bits]


@each_width
def test_zeros_stay_and_constants_nearly_do(device, bits):
    weight = torch.randn(4, 64, device=device)
    weight[0], weight[1], weight[2], weight[3, ::3] = 0, 5, -1e-30, 0
    found = ws.quantize(weight, bits, 32).dequantize()
    assert not found[weight == 0].any()
    torch.testing.assert_close(found[1:3], weight[1:3], rtol=0.01, atol=0)


def test_the_largest_float16_stays_finite(device):
    weight = torch.tensor([[65504, -65504, 1, 0]], dtype=torch.float16, device=device)
    for bits in (4, 8):
        assert ws.quantize(weight, bits).dequantize().isfinite().all()


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (torch.ones(2, 8), {"bits": 3}, ValueError, "`bits` is 3; wanted 4 or 8"),
        (torch.ones(2, 8), {"group_size": 12}, ValueError, "`group_size` is 12"),
        (torch.ones(2, 8), {"group_size": None}, TypeError, "`group_size` is of type NoneType"),
        (torch.ones(2, 8), {"scheme": "nf4"}, ValueError, "`scheme` is 'nf4'"),
        (torch.ones(2, 8), {"scheme": "fp8", "group_size": 32}, ValueError, "none with 'fp8'"),
        (torch.ones(8), {}, RuntimeError, r"`weight` has shape \(8,\)"),
        (torch.ones(2, 8).long(), {}, NotImplementedError, "`weight` has dtype torch.int64"),
        (torch.tensor([[1, math.nan]]), {}, ValueError, "holds NaN or infinity"),
        (torch.tensor([[1, -math.inf]]), {}, ValueError, "holds NaN or infinity"),
    ],
)
def test_bad_weights(weight, options, error, message):
    with pytest.raises(error, match=f"warpsmith.quantize: .*{message}"):
        ws.quantize(weight, **options)


def test_bad_products(device):
    x, weight = torch.ones(2, 40, device=device), ws.quantize(torch.ones(3, 40, device=device))
    with pytest.raises(RuntimeError, match=r"`input` has shape \(2, 39\); wanted 40 columns"):
        ws.quantized_linear(x[:, 1:], weight)
    with pytest.raises(RuntimeError, match=r"`bias` has shape \(2,\); wanted \(3,\)"):
        ws.quantized_linear(x, weight, x[:, 0])
    with pytest.raises(TypeError, match="`weight` is of type Tensor"):
        ws.quantized_linear(x, x)
    with pytest.raises(RuntimeError, match=r"`groups` has shape \(2, 1\)"):
        torch.ops.warpsmith.quantized_linear(x, weight.codes, weight.groups[1:], None, 4, 128)


@pytest.mark.parametrize("scheme", ["int", "fp8_block"])
def test_each_expert_of_a_stack_is_rounded_alone(device, scheme):
    experts = (
        torch.randn(3, 130, 200, device=device)
        * torch.tensor([1, 0, 99], device=device)[:, None, None]
    )
    weight = ws.quantize(experts, scheme=scheme)
    assert weight.shape == experts.shape
    alone = torch.stack([ws.quantize(x, scheme=scheme).dequantize() for x in experts])
    assert torch.equal(weight.dequantize(), alone)
    with pytest.raises(RuntimeError, match=r"`weight` is \(3, 130, 200\); wanted one matrix"):
        ws.quantized_linear(experts[0], weight)


def assert_near(found, expected):
    eps = max(torch.finfo(found.dtype).eps, 1e-6)
    assert ((found - expected).abs() <= 4 * eps * expected.abs().amax(-1, keepdim=True)).all()


@each_float
@pytest.mark.parametrize("kinds", [(4, 4), (8, 8), (4, 8), (4, None), (None, 8)], ids=str)
@pytest.mark.parametrize(("rows", "outputs"), [(2, 77), (27, 200), (300, 131)])
def test_gated_linear_takes_either_kind_of_weight(device, dtype, kinds, rows, outputs):
    matrices = torch.randn(2, outputs, 328, device=device).div(16).to(dtype)
    weights = [
        x if bits is None else ws.quantize(x, bits) for x, bits in zip(matrices, kinds, strict=True)
    ]
    gate, up = ((x if torch.is_tensor(x) else x.dequantize()).double() for x in weights)
    x = torch.randn(rows, 328, device=device, dtype=dtype, requires_grad=True)
    expected = F.gelu(x.double() @ gate.T) * (x.double() @ up.T)
    with torch.no_grad(), ws.record() as calls:
        assert_near(ws.gated_linear(x, *weights, activation="gelu"), expected)
    assert [call.op for call in calls] == ["gated_linear"] or kinds[0] != kinds[1]
    found = ws.gated_linear(x, *weights, activation="gelu")
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(y, x, found.detach().to(y))[0] for y in (found, expected)))


def test_bad_gated_products(device):
    x, matrix = torch.ones(2, 40, device=device), torch.ones(3, 40, device=device)
    for up in (ws.quantize(matrix[:1]), ws.quantize(matrix[:1], 8), matrix[:1]):
        with pytest.raises(RuntimeError, match=r"gated_linear: `up_weight`.*`gate_weight`"):
            ws.gated_linear(x, ws.quantize(matrix), up)
    with pytest.raises(ValueError, match="gated_linear: `activation` is 'tanh'"):
        ws.gated_linear(x, *[ws.quantize(matrix)] * 2, activation="tanh")


def tiled_variants(dtype):
    return ["mma"] * has_mma(dtype) + ["wgmma"] * on_hopper()


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        draw = data.draw
        depth = draw(st.one_of(st.integers(1, 600), st.sampled_from([2048, 4099, 14336])))
        sample = Quantized(
            (draw(st.one_of(st.integers(1, 17), st.integers(30, 300))), depth),
            draw(
                st.one_of(
                    st.integers(1, 40), st.sampled_from([2113, 4500 * 2048 // max(depth, 2048)])
                )
            ),
            draw(st.sampled_from([4, 8])),
            draw(st.sampled_from([32, 64, 128, 256, 40, 16384])),
            draw(st.booleans()),
        )
        dtype = draw(st.sampled_from(SPEC.dtypes))
        tensors = [torch.empty(shape, device=device) for shape in sample.shapes]
        for place in (0, 3)[: len(tensors) - 2]:
            tensors[place] = draw(strided(sample.shapes[place], dtype, device, 0.25))
        check_tensors(SPEC, sample, sample.suited(tensors))

    check()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
class TestOnAGpu:
    @pytest.mark.parametrize("rows", [1, 8])
    def test_many_rounds_of_tiles(self, rows):
        check_sample(SPEC, Quantized((rows, 256), 150_001), torch.bfloat16, "cuda")

    @each_width
    @pytest.mark.parametrize("rows", [16, 17, 64, 100, 256, 700])
    @pytest.mark.parametrize(("outputs", "depth"), [(1024, 8192), (17000, 1160), (35001, 264)])
    def test_every_tile_and_schedule(self, bits, rows, outputs, depth):
        sample = Quantized((rows, depth), outputs, bits, activation="silu")
        for variant in tiled_variants(torch.float16):
            check_sample(SPEC, sample, torch.float16, "cuda", variant=variant)

    @each_width
    @pytest.mark.parametrize("rows", [16, 32, 64, 128, 300])
    @pytest.mark.parametrize("group_size", [32, 64, 128, 512, 8192])
    def test_every_group_size_through_several_laps_of_the_ring(self, bits, rows, group_size):
        sample = Quantized((rows, 4744), 20001, bits, group_size)
        check_sample(SPEC, sample, torch.bfloat16, "cuda")

    @pytest.mark.parametrize("scheme", ["int", "fp8_block"])
    def test_neither_pass_writes_an_unpacked_weight(self, scheme):
        weight = ws.quantize(torch.randn(16384, 4096, device="cuda"), scheme=scheme)
        x = torch.randn(256, 4096, device="cuda", dtype=torch.float16, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ws.quantized_linear(x, weight).sum().backward()
        assert torch.cuda.max_memory_allocated() - before < weight.shape.numel()

    def test_training_keeps_the_codes_and_no_unpacked_weight(self):
        weight = ws.quantize(torch.randn(2048, 2048, device="cuda"))
        x = torch.randn(64, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        before = torch.cuda.memory_allocated()
        output = ws.quantized_linear(x, weight)
        assert torch.cuda.memory_allocated() - before == output.nbytes

    @pytest.mark.large
    @pytest.mark.xdist_group("large")
    def test_past_2_to_31_weights(self):
        last = ws.quantize(torch.randn(1, 4096, device="cuda"), 8)
        codes, groups = (x.new_zeros(524_289, x.shape[1]) for x in (last.codes, last.groups))
        codes[-1], groups[-1] = last.codes, last.groups
        weight = ws.QuantizedWeight(codes, groups, 8, 128, 4096, torch.bfloat16)
        x = torch.randn(1, 4096, device="cuda", dtype=torch.bfloat16)
        for variant in ["unpacked", "streaming", *tiled_variants(x.dtype)]:
            found = ws.quantized_linear(x, weight, variant=variant)
            assert not found[0, :-1].any()
            expected = x.float() @ last.dequantize().T
            torch.testing.assert_close(found[:, -1:].float(), expected, rtol=0.01, atol=0.5)

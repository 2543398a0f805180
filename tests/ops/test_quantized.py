"""quantize and quantized_linear, beyond what their spec checks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import warpsmith as ws
from support import drawing, each_float, strided
from warpsmith.specs import SPECS
from warpsmith.specs.quantized import Quantized
from warpsmith.testing import check_sample
from warpsmith.testing.harness import check_tensors

SPEC = SPECS["quantized_linear"]
each_width = pytest.mark.parametrize("bits", [4, 8])


def test_the_layout_is_the_documented_one(device):
    """Scale 0.5 and zero 3, then scale 2 and zero 0."""
    codes = torch.zeros(1, 16, dtype=torch.uint8, device=device)
    codes[0, :5] = torch.tensor([0x10, 0xF3, 0x33, 0x33, 0x07])
    groups = torch.tensor([[0x4040_3F00, 0x0000_4000]], dtype=torch.int32, device=device)
    weight = ws.QuantizedWeight(codes, groups, 4, 8, 10, torch.float32)
    assert weight.dequantize().tolist() == [[-1.5, -1, 0, 6, 0, 0, 0, 0, 14, 0]]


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


def test_drawn_shapes_and_strides(device):
    @drawing(device)
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        draw = data.draw
        depth = draw(st.one_of(st.integers(1, 600), st.sampled_from([2048, 4099, 14336])))
        sample = Quantized(
            (draw(st.one_of(st.integers(1, 17), st.integers(40, 60))), depth),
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
        for variant in ws.variants(ws.quantized_linear):
            found = ws.quantized_linear(x, weight, variant=variant)
            assert not found[0, :-1].any()
            expected = x.float() @ last.dequantize().T
            torch.testing.assert_close(found[:, -1:].float(), expected, rtol=0.01, atol=0.5)

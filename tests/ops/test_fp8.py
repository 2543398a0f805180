"""Rounding to fp8, products in fp8, and the layers that train with them."""

import math

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from support import gpu_facts, on_hopper
from warpsmith.ops import fp8_training
from warpsmith.ops.decoding import Norm
from warpsmith.ops.elementwise import ACTIVATIONS
from warpsmith.ops.fp8 import Fp8, Source, fp8_linear, to_fp8
from warpsmith.testing.harness import poisoned_allocations

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
BLOCKS = {"row": (1, None), "run": (1, 128), "block": (128, 128)}


@pytest.fixture
def device(device):
    if device == "cuda" and not gpu_facts()["has_fp8_mma"]:
        pytest.skip("needs fp8 products")
    with poisoned_allocations():
        yield device


def uneven(rows, columns, device, dtype):
    """Its rows and its columns differ in size, so that a wrong scale shows."""
    sizes = [torch.arange(n, device=device).div(41).sin().mul(2).exp2() for n in (rows, columns)]
    return (torch.randn(rows, columns, device=device) * sizes[0][:, None] * sizes[1] / 4).to(dtype)


def assert_rounds(found, matrix, scaling, slack=1e-6, floor=0.0):
    """Each block's largest value is 448, and each code is the nearest, to within the share `slack`
    and the absolute error `floor`.
    """
    matrix, (rows, depth) = matrix.double(), matrix.shape
    height, width = BLOCKS[scaling][0], BLOCKS[scaling][1] or depth
    largest = F.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / 448).clamp(min=2.0**-126).repeat_interleave(height, 0)[:rows]
    torch.testing.assert_close(found.scales.double(), scales, rtol=slack, atol=floor / 448)
    assert found.codes.shape == (rows, depth + -depth % 32)
    assert not found.codes[:, depth:].float().any()
    scales = found.scales.repeat_interleave(width, 1)[:, :depth]
    levels = matrix / scales
    half_step = (levels.abs().log2().floor().clamp(min=-6) - 4).exp2()
    error = (found.codes[:, :depth].double() - levels).abs()
    assert (error <= half_step + slack * levels.abs() + floor / scales).all()


@each_dtype
@pytest.mark.parametrize("scaling", BLOCKS)
@pytest.mark.parametrize("shape", [(1, 128), (130, 301), (257, 9000)])
def test_rounding(device, dtype, scaling, shape):
    matrix = uneven(*shape, device, dtype)
    matrix[-1], matrix[0, 7] = 0, 60000
    assert_rounds(to_fp8(Source([matrix]), scaling)[0], matrix, scaling)


@each_dtype
@pytest.mark.parametrize("scalings", [("run", "block"), ("block", "run")])
@pytest.mark.parametrize("inputs", [1, 2, 3])
def test_a_gate_and_its_gradient_are_rounded_with_their_transposes(device, dtype, scalings, inputs):
    given = [uneven(300, 528, device, dtype)[:, 264:] for _ in range(inputs)]
    for name, activation in ACTIVATIONS.items():
        first, *factors = (x.double() for x in given)
        matrix = activation(first.requires_grad_()) if factors else first
        if inputs == 3:
            (matrix,) = torch.autograd.grad(matrix.sum(), first)
        matrix = math.prod(factors, start=matrix.detach())
        plain, transposed = to_fp8(Source(given, name), *scalings)
        slack = (1e-6, 0.0) if inputs == 1 else (2**-7, 1e-5)  # a gate is first rounded to 16 bits
        assert_rounds(plain, matrix, scalings[0], *slack)
        assert_rounds(transposed, matrix.T, scalings[1], *slack)


@each_dtype
@pytest.mark.parametrize("scaling", ["row", "run"])
def test_a_norm_is_rounded_by_its_own_kernel(device, dtype, scaling):
    x, weight = uneven(19, 1160, device, dtype), uneven(1, 1160, device, dtype)[0]
    found, _ = to_fp8(Source([x], norm=Norm(weight, 1.0, 1e-2)), scaling)
    assert_rounds(
        found, F.rms_norm(x.double(), (1160,), weight.double() + 1, 1e-2), scaling, 1e-5, 1e-7
    )


def assert_product(found, expected, magnitudes):
    """The tensor cores add up to 256 of K with about 13 bits."""
    bound = torch.finfo(found.dtype).eps * expected.abs() + 2**-10 * magnitudes + 1e-6
    assert ((found - expected).abs() <= bound).all()


@each_dtype
@pytest.mark.parametrize("scheme", ["fp8", "fp8_block"])
@pytest.mark.parametrize(
    "sizes",
    [(9, 40, 77), (16, 1096, 4096), (130, 301, 1001), (300, 264, 8200), (2100, 4360, 520)],
    ids=str,
)
def test_products_from_the_same_codes(device, dtype, scheme, sizes):
    rows, outputs, depth = sizes
    if device == "cpu" and math.prod(sizes) > 1e8:
        pytest.skip("its tiles matter only on a GPU")
    x, residual = uneven(rows, depth, device, dtype), uneven(rows, outputs, device, dtype)
    weights = [ws.quantize(uneven(outputs, depth, device, dtype) / 32, scheme=scheme) for _ in "ab"]
    rounded, _ = to_fp8(Source([x]), "row" if weights[0].groups.shape[1] == 1 else "run")
    left, (gate, up) = rounded.values(torch.float64), map(Fp8.of, weights)
    sums, ups = (left @ w.values(torch.float64).T for w in (gate, up))
    size, up_size = (left.abs() @ w.values(torch.float64).abs().T for w in (gate, up))
    assert_product(plain := fp8_linear(rounded, [gate], dtype), sums, size)
    found = fp8_linear(rounded, [gate], dtype, residual[0], "gelu", residual)
    assert_product(found, F.gelu(sums + residual[0]) + residual, 2 * size + residual.abs())
    if outputs % 8 == 0:
        gated = fp8_linear(rounded, [gate, up], dtype, None, "silu")
        assert_product(gated, F.silu(sums) * ups, 2 * size * ups.abs() + sums.abs() * up_size)
    if device == "cuda":
        with ws.record() as calls:
            assert torch.equal(ws.quantized_linear(x, weights[0]), plain)
        assert calls == [("quantized_linear", "fp8_wgmma" if on_hopper() else "fp8_mma", None)]
        if outputs % 8 == 0:
            assert torch.equal(ws.gated_linear(x, *weights), gated)


@pytest.mark.parametrize("scaling", ["row", "run"])
def test_zeros_outliers_and_nan_stay_in_their_rows(device, scaling):
    x = uneven(12, 256, device, torch.bfloat16)
    x[0], x[1, 5], x[2, 5], x[3, 5] = 0, 1e30, math.nan, math.inf
    weight = to_fp8(
        Source([uneven(24, 256, device, x.dtype)]), "row" if scaling == "row" else "block"
    )
    found = fp8_linear(to_fp8(Source([x]), scaling)[0], weight[:1], x.dtype)
    assert not found[0].any()
    assert found.isfinite().all(1).tolist() == [i not in (2, 3) for i in range(12)]


def distances(run, reference, tensors):
    """Of the results, and of each tensor's gradient."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    results = []
    for function, given in ((run, tensors), (reference, wide)):
        output = torch.cat(function(*given), -1)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        leaves = [x for x in given if x.requires_grad]
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output))])
    return [((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True)]


@pytest.mark.parametrize("frozen", [(), (0,), (1, 3)])
def test_layers_of_one_input_train(device, frozen):
    shapes = [(3, 67, 264), (136, 264), (136,), (256, 264)]
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    for i, tensor in enumerate(tensors):
        tensor.requires_grad_(i not in frozen)
    found = distances(
        lambda x, a, bias, b: fp8_training.linears(x, (a, bias, b, None)),
        lambda x, a, bias, b: [F.linear(x, a, bias), F.linear(x, b)],
        tensors,
    )
    assert found[0] > 0.02 and max(found) < 0.05


@pytest.mark.parametrize("frozen", [(), (0, 4), (1, 2, 3)])
def test_a_gated_mlp_trains(device, frozen):
    shapes = [(2, 100, 136), (392, 136), (392, 136), (136, 392), (2, 100, 136)]
    tensors = [torch.randn(shape, device=device).div(3).bfloat16() for shape in shapes]
    for i, tensor in enumerate(tensors):
        tensor.requires_grad_(i not in frozen)
    found = distances(
        lambda *given: [fp8_training.gated_mlp(*given, "silu")],
        lambda x, gate, up, down, skip: [F.linear(F.silu(x @ gate.T) * (x @ up.T), down) + skip],
        tensors,
    )
    assert found[0] > 0.02 and max(found) < 0.09


def test_a_layer_keeps_its_input_in_fp8_alone(device):
    x, weight = (torch.randn(256, 128, device=device).bfloat16().requires_grad_() for _ in "xw")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        fp8_training.linears(x, (weight, None))
    assert sum(x.nbytes for x in kept if x is not weight) == 256 * 128 + 2 * 128 * 4

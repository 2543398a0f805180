"""Values at the edges, through every variant that takes them."""

import math
from functools import partial

import pytest
import torch

import warpsmith as ws
from support import each_float
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing.harness import check_tensors

INF, NAN = math.inf, math.nan


def results(op, *args, **kwargs):
    """From the op's own choice and, on a GPU, from each variant that fits."""
    variants = [v for v in ws.variants(op) if ws.explain(op, *args, **kwargs, variant=v).native]
    return [op(*args, **kwargs, variant=variant) for variant in (None, *variants)]


def assert_all_equal(found, expected):
    for result in found:
        wanted = torch.as_tensor(expected, device=result.device).to(result.dtype).expand_as(result)
        torch.testing.assert_close(result, wanted, rtol=0, atol=1e-30, equal_nan=True)


@each_float
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_far_out(device, dtype, approximate):
    x = torch.tensor([20, -20, INF], dtype=dtype, device=device)
    count = 3 if device == "cuda" else 2  # PyTorch's own gelu(inf) is NaN on some CPUs
    assert_all_equal(results(ws.gelu, x[:count], approximate), [20, 0, INF][:count])


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"), [("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})]
)
def test_every_finite_16_bit_value(name, options, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(dtype)
    # Rows of one, so that no element borrows tolerance from another.
    x = x[x.isfinite()].view(-1, 1)
    check_tensors(SPECS[name], Sample(tuple(x.shape), **options), [x])


@each_float
@pytest.mark.parametrize("op", [ws.silu, ws.gelu, partial(ws.gelu, approximate="tanh")])
def test_activations_keep_nan(device, dtype, op):
    assert op(torch.full((9,), NAN, dtype=dtype, device=device)).isnan().all()


@each_float
@pytest.mark.parametrize("masked", [2, 127, 5000, 70_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_after_a_masked_stretch(device, dtype, masked, dim):
    x = torch.full((3, masked + 1), -INF, dtype=dtype, device=device)
    x[:, -1] = 0
    x = x.movedim(1, dim).contiguous()
    assert_all_equal(results(ws.softmax, x, dim), x == 0)
    assert_all_equal(results(ws.log_softmax, x, dim), x)


@each_float
@pytest.mark.parametrize("width", [1, 5, 128, 9001])
@pytest.mark.parametrize("op", [ws.softmax, ws.log_softmax])
def test_rows_without_a_softmax_are_nan(device, dtype, width, op):
    x = torch.zeros(4, width, dtype=dtype, device=device)
    x[0], x[1, -1], x[2, 0] = -INF, NAN, INF
    for result in results(op, x):
        assert result[:2].isnan().all()
        assert result[2, 0].isnan()
        assert result[3].isfinite().all()


@each_float
@pytest.mark.parametrize("end", ["min", "max"])
def test_softmax_at_the_ends_of_the_range(device, dtype, end):
    x = torch.full((2, 64), getattr(torch.finfo(dtype), end), dtype=dtype, device=device)
    assert_all_equal(results(ws.softmax, x), 1 / 64)


def test_float16_mean_of_many_ones(device):
    x = torch.ones(100_000, dtype=torch.float16, device=device)
    assert_all_equal(results(ws.mean, x), 1)
    assert_all_equal(results(ws.sum, x), INF)
    assert_all_equal(results(ws.sum, x, dtype=torch.float32), 100_000)


def test_empty_totals(device):
    x = torch.empty(3, 0, device=device)
    assert_all_equal(results(ws.sum, x, 1), 0)
    assert_all_equal(results(ws.mean, x, 1), NAN)


@each_float
@pytest.mark.parametrize("length", [8, 47, 5000, 300_001])
@pytest.mark.parametrize("dim", [0, 1])
def test_maxima_with_ties_nan_and_infinity(device, dtype, length, dim):
    x = torch.zeros(8, length, dtype=dtype, device=device)
    x[1] = -INF
    x[2, [3, length - 1]] = 7
    x[3, 1], x[3, [5, length - 2]] = INF, NAN
    x[4, 0] = -0.0
    x[5, -1] = 1
    x = x.movedim(1, dim).contiguous()
    assert_all_equal(results(ws.amax, x, dim), [0, -INF, 7, NAN, 0, 1, 0, 0])
    assert_all_equal(results(ws.argmax, x, dim), [0, 0, 3, 5, 0, length - 1, 0, 0])


def test_equal_maxima_share_the_gradient(device):
    x = torch.tensor([[1.0, 3, 3, 0], [2, 1, 0, 1]], device=device, requires_grad=True)
    ws.amax(x, 1).sum().backward()
    assert x.grad.tolist() == [[0, 0.5, 0.5, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64, torch.complex64])
def test_transpose_moves_any_bits(device, dtype):
    bits = torch.randint(
        2 if dtype == torch.bool else 256, (48, 32 * dtype.itemsize), device=device
    )
    x = bits.to(torch.uint8).view(dtype)
    for result in results(ws.transpose, x):
        assert torch.equal(result.view(torch.uint8), x.T.contiguous().view(torch.uint8))


def test_transpose_of_lazy_conjugates(device):
    x = torch.randn(5, 7, dtype=torch.complex64, device=device).conj()
    assert torch.equal(ws.transpose(x), x.T)
    assert torch.equal(ws.transpose(x.imag), x.imag.T)


@pytest.mark.parametrize("other", [2, -0.5, torch.tensor(3.0)])
def test_add_takes_numbers(device, other):
    x = torch.randn(5, 7, dtype=torch.float16, device=device)
    torch.testing.assert_close(ws.add(x, other, alpha=2), torch.add(x, other, alpha=2))


@pytest.mark.parametrize("second", [torch.float32, torch.float16])
def test_mixed_dtypes_promote(device, second):
    x = torch.randn(5, 8, dtype=torch.bfloat16, device=device)
    y = torch.randn(8, dtype=second, device=device)
    torch.testing.assert_close(ws.add(x, y), x + y)
    torch.testing.assert_close(
        ws.silu_mul(x, y), torch.nn.functional.silu(x) * y, rtol=1e-2, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool])
def test_other_dtypes_go_to_the_reference(any_device, dtype):
    x = (torch.randn(5, 7, device=any_device) * 9).to(dtype)
    with ws.record() as calls:
        torch.testing.assert_close(ws.sum(x, 1), x.sum(1))
        torch.testing.assert_close(ws.add(x, x), x + x)
    assert [call.variant for call in calls] == [None, None]

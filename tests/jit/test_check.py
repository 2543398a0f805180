"""testing.check, on kernels with planted faults."""

import pytest
import torch

from warpsmith import jit
from warpsmith.testing import CHECKS, CheckError, RefusalWarning, check

SOURCE = """
#include <cuda_fp16.h>
__global__ void twice(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (CONDITION) out[i] = 2 * x[i];
}
template <class Sum>
__global__ void row_sums(const __half* x, __half* out, int width) {
  Sum sum = 0.0F;
  for (int i = 0; i < width; ++i) sum = float(sum) + float(x[blockIdx.x * width + i]);
  out[blockIdx.x] = sum;
}
"""


def doubling(condition="i < n", prepare=lambda x: x.contiguous()):
    kernel = jit.kernel(SOURCE, "twice", constants={"CONDITION": condition})

    def twice(x):
        out = x.new_empty(x.shape)
        kernel(prepare(x), out, x.numel(), grid=-(-x.numel() // 256), block=256)
        return out

    return twice


def twice(x):
    return 2 * x


def failures(function, reference, *inputs, **options):
    with pytest.raises(CheckError) as caught:
        check(function, reference, *inputs, **{"skip": ["compile"], **options})
    failed = caught.value.report.failed
    assert all(problem in str(caught.value) for _, problem in failed.values())
    return {name: f"{case}: {problem}" for name, (case, problem) in failed.items()}


def test_a_right_kernel_passes_and_what_it_refuses_is_listed(kernel_device):
    x = torch.randn(4, 64, device=kernel_device)
    with pytest.warns(RefusalWarning, match="has dtype torch.float16"):
        report = check(doubling(), twice, x, skip=["compile"])
    assert set(report.refused) == {"dtypes", "gradients"}
    assert set(report.passed) | set(report.skipped) == set(CHECKS)
    assert failures(doubling(), twice, x, strict=True) == {}


@pytest.mark.parametrize("as_op", [False, True])
def test_no_bounds_check(as_op, kernel_device):
    function = doubling("true")
    function = jit.op("unbounded", function, reference=twice) if as_op else function
    assert failures(function, twice, torch.randn(1024, device=kernel_device)) == {
        "sizes": "float32[1]: it writes up to 255 elements past the end "
        "of a new tensor of shape (1,)"
    }


def test_an_unwritten_tail(kernel_device):
    found = failures(doubling("i < n / 4 * 4"), twice, torch.ones(64, device=kernel_device))
    assert found["sizes"].startswith(
        "float32[1]: the output is wrong in 1 of 1 elements; at (0,) it is nan"
    )


def test_an_assumed_contiguous_input(kernel_device):
    found = failures(doubling(prepare=jit.strided), twice, torch.zeros(8, 32, device=kernel_device))
    assert list(found) == ["strides"] and found["strides"].startswith("float32[2, 2] stepped: ")


@pytest.mark.parametrize("accumulator", ["float", "__half"])
def test_a_float16_accumulator(accumulator, kernel_device):
    kernel = jit.kernel(SOURCE, f"row_sums<{accumulator}>", constants={"CONDITION": 1})

    def row_sums(x):
        out = x.new_empty(len(x))
        kernel(x, out, x.shape[1], grid=len(x), block=1)
        return out

    op = jit.op("row_sums", row_sums, reference=lambda x: x.sum(1), dtypes=[torch.float16])
    x = torch.randn(4, 16, device=kernel_device).half()
    if accumulator == "float":
        assert check(op, op.reference, x, skip=["compile"], strict=True).passed["sizes"] > 30
    else:
        assert "the output is wrong" in failures(op, op.reference, x)["sizes"]


def test_another_order_of_adding_is_no_fault():
    def in_turn(x):
        return torch.from_numpy(x.detach().numpy().cumsum(-1)[..., -1].copy())

    skip = set(CHECKS) - {"sizes"}
    for x in (torch.randn(3, 1000), torch.rand(3, 1000), torch.randn(1000)):
        assert check(in_turn, lambda x: x.sum(-1), x, skip=skip).passed["sizes"] > 10


def test_values_and_indices_stay_in_the_examples_domain():
    def picked_logs(x, index):
        assert (x > 0).all()
        return x[index].log()

    inputs = torch.rand(50, 6) + 1, torch.tensor([49, 0, 20])
    assert (
        check(picked_logs, lambda x, i: x[i].log(), *inputs, skip=["compile"]).passed["sizes"] > 50
    )


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2.001 * grad


@pytest.mark.parametrize(
    ("name", "faulty", "problem"),
    [
        ("sizes", lambda x: x.mul_(2), "an input was overwritten"),
        ("sizes", lambda x: None, "wanted one or more tensors"),
        ("sizes", lambda x: 1 / 0, "ZeroDivisionError"),
        ("sizes", lambda x: 2 * x.reshape(x.shape[::-1]), "has shape"),
        ("dtypes", lambda x: 2 * x.float(), "is torch.float32 on cpu, not torch.float16"),
        ("alignment", lambda x: 2 * x + (x.data_ptr() % 16 > 0 and x.is_contiguous()), "offset"),
        ("empty", lambda x: 2 * x if x.numel() else x.new_zeros(1), "has shape"),
        ("repeatable", lambda x: 2 * x * (1 + 1e-7 * torch.rand_like(x)), "a second run differs"),
        ("gradients", WrongSlope.apply, "the gradient of input 0 is wrong"),
    ],
)
def test_faults_of_any_function(name, faulty, problem):
    assert problem in failures(faulty, twice, torch.randn(6, 6))[name]


def test_a_result_that_compiling_changes():
    def faulty(x):
        return (3 if torch.compiler.is_compiling() else 2) * x

    skip = set(CHECKS) - {"compile"}
    assert list(failures(faulty, twice, torch.randn(6), skip=skip)) == ["compile"]


@pytest.mark.gpu
def test_the_default_stream():
    right = doubling()

    def on_the_default_stream(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return right(x)

    assert list(failures(on_the_default_stream, twice, torch.randn(999, device="cuda"))) == [
        "streams"
    ]


@pytest.mark.gpu
def test_a_function_that_waits_for_the_gpu_is_not_captured():
    def waits(x):
        return x * x.new_full((), 2).item()

    with pytest.warns(RefusalWarning):
        report = check(waits, twice, torch.randn(9, device="cuda"), skip=["compile"])
    assert list(report.refused) == ["graph"] and torch.rand(1, device="cuda") < 1


@pytest.mark.gpu
@pytest.mark.parametrize("barrier", ["__syncthreads()", ""])
def test_a_missing_barrier(barrier):
    source = """__global__ void flip(const float* x, float* out, int width) {
      __shared__ float held[1024];
      for (int first = 0; first < width; first += 1024) {
        int count = min(1024, width - first), row = blockIdx.x * width;
        if (threadIdx.x < count) held[threadIdx.x] = x[row + first + threadIdx.x];
        BARRIER;
        int target = row + width - first - count + threadIdx.x;
        if (threadIdx.x < count) out[target] = held[count - 1 - threadIdx.x];
        __syncthreads();
      }
    }"""
    kernel = jit.kernel(source, "flip", constants={"BARRIER": barrier})

    def flip(x):
        out = torch.empty_like(x)
        kernel(x, out, x.shape[1], grid=len(x), block=1024)
        return out

    op = jit.op("flip", flip, reference=lambda x: x.flip(1), dtypes=[torch.float32])
    x = torch.randn(4, 16, device="cuda")
    if barrier:
        assert not check(op, op.reference, x, strict=True).skipped
    else:
        assert set(failures(op, op.reference, x)) & {"sizes", "repeatable"}

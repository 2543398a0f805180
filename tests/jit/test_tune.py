"""jit.tune."""

from types import SimpleNamespace

import pytest
import torch

from warpsmith import jit
from warpsmith.jit import _gpu

SOURCE = """
__global__ void square(const float* x, float* out, int n) {
  static_assert(EACH < 8, "too many");
  int first = (blockIdx.x * blockDim.x + threadIdx.x) * EACH;
  for (int i = first; i < first + EACH && i < n; ++i) out[i] = x[i] * x[i];
}
__global__ void append(int* count, float* list) { list[atomicAdd(count, 1)] = 1; }
"""
N = 4096


@pytest.fixture
def square(kernel_device):
    x = torch.randn(N, device=kernel_device)
    return jit.kernel(SOURCE, "square", constants={"EACH": 1}), (x, torch.zeros_like(x), N)


def test_a_sweep_ranks_what_runs_and_says_why_the_rest_does_not(square):
    x, out, _ = square[1]
    tuning = jit.tune(
        *square,
        grid=lambda block, EACH: -(-N // (block * EACH)),  # noqa: N803
        block=[64, 256, 2048],
        constants={"EACH": [1, 4, 8]},
        max_registers=[None, 24],
    )
    times = [trial.microseconds for trial in tuning.trials if not trial.dropped]
    assert len(times) == 8 and times == sorted(times) and tuning.best.microseconds == times[0] > 0
    assert not out.any()
    table = str(tuning)
    assert "too many" in table and "`block` is 2048" in table and "100%  threads" in table
    tuning.best(x, out, N)
    assert torch.equal(out, x * x)


def test_a_configuration_that_writes_too_little_is_dropped_though_the_output_was_right(square):
    x, out, _ = square[1]
    out.copy_(x * x)
    with pytest.warns(RuntimeWarning, match="3 different outputs"):
        tuning = jit.tune(*square, grid=16)
    assert {trial.block for trial in tuning.trials if trial.dropped} == {64, 128}
    assert "its output differs from that of block=256" in str(tuning)
    with pytest.raises(RuntimeError, match="was dropped"):
        tuning.trials[-1](x, out, N)


def test_a_kernel_that_works_in_place_never_sees_its_own_results(kernel_device):
    count = torch.zeros(1, dtype=torch.int32, device=kernel_device)
    memory = torch.zeros(2**20, device=kernel_device)
    append = jit.kernel(SOURCE, "append", constants={"EACH": 1})
    tuning = jit.tune(
        append, (count, memory[:512]), grid=lambda threads: 256 // threads, block=[32, 64]
    )
    assert not any(trial.dropped for trial in tuning.trials)
    assert count.item() == 0 and not memory.any()


def test_when_nothing_runs(square):
    with pytest.raises(ValueError, match=r"no configuration runs[\s\S]*`grid` is -1"):
        jit.tune(*square, grid=-1)
    with pytest.raises(TypeError, match="takes 3 arguments; got 2"):
        jit.tune(square[0], square[1][:2], grid=1)


@pytest.mark.parametrize(
    ("blocks", "threads", "registers", "shared_memory", "limit"),
    [
        (8, 256, 32, 0, "threads"),
        (4, 256, 64, 0, "registers"),
        (2, 256, 32, 100_000, "shared memory"),
        (32, 32, 32, 0, "blocks"),
    ],
)
def test_what_limits_occupancy(blocks, threads, registers, shared_memory, limit):
    hopper = SimpleNamespace(
        major=9, max_threads_per_multi_processor=2048, shared_memory_per_multiprocessor=228 << 10
    )
    assert _gpu.limit_of(blocks, threads, registers, shared_memory, hopper) == limit

"""One kernel in CUDA and in Triton, timed side by side for each size of block.

In CUDA a block is a number of threads, and this kernel gives each one element. In Triton it is a
number of elements, and the compiler decides what each thread takes. `add_fours` does that by hand.
"""

import sys
from functools import partial

import torch
import triton
import triton.language as tl

from warpsmith import bench, jit

SOURCE = r"""
__global__ void add(const float* a, const float* b, float* sum, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) sum[i] = a[i] + b[i];
}

__global__ void add_fours(const float4* a, const float4* b, float4* sum, int fours) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= fours) return;
  const float4 x = a[i], y = b[i];
  sum[i] = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
}
"""
COUNT = 2**26  # far more than the L2 cache holds


@triton.jit  # type: ignore[untyped-decorator]
def add_in_triton(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    i = tl.program_id(0) * block + tl.arange(0, block)
    inside = i < count
    tl.store(total + i, tl.load(a + i, inside) + tl.load(b + i, inside), inside)


add, add_fours = jit.kernel(SOURCE, "add"), jit.kernel(SOURCE, "add_fours")
if not torch.cuda.is_available():
    print(f"Compiled {add} and {add_fours}, but there is no GPU to time them on")
    sys.exit()

a, b = torch.randn(2, COUNT, device="cuda")
total = torch.empty_like(a)
print(f"{'GB/s':<6}{'CUDA':>10}{'float4':>10}{'Triton':>10}{'PyTorch':>10}")
for block in (64, 128, 256, 512, 1024):
    blocks = COUNT // block
    contenders = {
        "CUDA": partial(add, a, b, total, COUNT, grid=blocks, block=block),
        "float4": partial(add_fours, a, b, total, COUNT // 4, grid=blocks // 4, block=block),
        "Triton": partial(add_in_triton[(blocks,)], a, b, total, COUNT, block),
        "PyTorch": partial(torch.add, a, b, out=total),
    }
    for name, contender in contenders.items():
        total.fill_(torch.nan)
        contender()
        assert torch.equal(total, a + b), name
    timings = bench.measure(contenders, bytes=3 * total.nbytes)
    print(f"{block:<6}" + "".join(f"{t.gigabytes_per_second:10.0f}" for t in timings.values()))

"""Launches one kernel for each diagnosis, named after it, and then the ladders."""

import torch

import warpsmith as ws
from warpsmith import jit

SOURCE = """
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
__device__ float churn(float x, int rounds) {
  for (int i = 0; i < rounds; ++i) x = x * x + 0.25F;
  return x;
}
__global__ void memory_bound(const float4* x, float4* y) { y[THREAD] = x[THREAD]; }
__global__ void compute_bound(const float* x, float* y) { y[THREAD] = churn(x[THREAD], 2000); }
__global__ void too_little_parallelism(const float* x, float* y) {
  y[THREAD] = churn(x[THREAD], 20000);
}
__global__ void waiting_on_global_loads(const float* x, float* y) {
  int warp = THREAD / 32;
  for (int i = 0; i < 256; ++i) warp = (warp * 5 + 1 + int(x[warp * 32])) % (1 << 21);
  y[THREAD] = warp;
}
__global__ void uncoalesced_access(const float* x, float* y) {
  y[THREAD % 8192 * 8192 + THREAD / 8192] = x[THREAD];
}
__global__ void warp_divergence(const float* x, float* y) {
  y[THREAD] = churn(x[THREAD], threadIdx.x % 32 == 0 ? 2000 : 0);
}
__global__ void contended_atomics(const float* x, float* y) { atomicAdd(y, x[THREAD]); }
__global__ void register_spills(const float* x, float* y) {
  float bins[256] = {};
  for (int i = 0; i < 16; ++i) bins[int(x[THREAD + i * 256]) & 255] += 1;
  y[THREAD] = bins[int(x[THREAD]) & 255];
}
__global__ void launch_overhead(const float* x, float* y) { y[THREAD] = x[THREAD]; }
"""
BLOCKS = {
    "memory_bound": 2**16,
    "compute_bound": 2**12,
    "too_little_parallelism": 4,
    "waiting_on_global_loads": 2**9,
    "uncoalesced_access": 2**18,
    "warp_divergence": 2**12,
    "contended_atomics": 2**12,
    "register_spills": 2**12,
    "launch_overhead": 1,
}

x, y = torch.zeros(2, 8192, 8192, device="cuda" if torch.cuda.is_available() else "cpu")
for name, blocks in BLOCKS.items():
    kernel = jit.kernel(f"namespace warpsmith {{{SOURCE}}}", f"warpsmith::{name}")
    if x.is_cuda:
        kernel(x, y, grid=blocks, block=256)
    print(name)
if x.is_cuda:
    for variant in ("naive", "shared", "padded"):
        ws.transpose(x, variant=variant)
    for variant in ("atomic", None):
        ws.sum(x[:2048], variant=variant)
    ws.silu(x)
    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    ws.matmul(a[:1024, :1024], b[:1024, :1024], variant="naive")
    ws.matmul(a, b, variant="wgmma")
    torch.cuda.synchronize()

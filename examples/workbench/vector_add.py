"""Vector add by `load_inline`. But for the import, this is a script for PyTorch's own."""

import torch

from warpsmith.jit import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

__global__ void add_kernel(const float* a, const float* b, float* sum, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) sum[i] = a[i] + b[i];  // the last block has threads to spare
}

torch::Tensor vector_add(torch::Tensor a, torch::Tensor b) {
  TORCH_CHECK(a.is_cuda() && a.device() == b.device(), "wanted two tensors on one GPU");
  TORCH_CHECK(a.sizes() == b.sizes(), "wanted two tensors of one shape");
  const c10::cuda::CUDAGuard guard(a.device());
  a = a.contiguous();
  b = b.contiguous();
  torch::Tensor sum = torch::empty_like(a);
  if (sum.numel() == 0) return sum;

  const int threads = 256;
  const int64_t blocks = (sum.numel() + threads - 1) / threads;
  add_kernel<<<blocks, threads, 0, c10::cuda::getCurrentCUDAStream()>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), sum.data_ptr<float>(), sum.numel());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sum;
}
"""

module = load_inline(
    name="vector_add",
    cpp_sources="torch::Tensor vector_add(torch::Tensor a, torch::Tensor b);",
    cuda_sources=CUDA_SOURCE,
    functions=["vector_add"],
    with_cuda=True,
)

if torch.cuda.is_available():
    a, b = torch.randn(2, 10_000, device="cuda")
    assert torch.equal(module.vector_add(a, b), a + b)
    print("10,000 sums, all equal to PyTorch's")
else:
    print(f"Built and loaded {module.vector_add.__name__}, but there is no GPU to run it on")

// Only the headers that it needs: torch/extension.h would take several times as long.
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <climits>

#include "kernel.h"

namespace {

at::Tensor row_norms(const at::Tensor& input) {
  TORCH_CHECK(input.is_cuda() && input.dim() == 2 && input.size(0) <= INT_MAX,
              "wanted a matrix on a GPU, with fewer than 2^31 rows");
  const c10::cuda::CUDAGuard guard(input.device());
  const at::Tensor matrix = input.contiguous();
  at::Tensor norms = at::empty({matrix.size(0)}, matrix.options());
  C10_CUDA_CHECK(launch_row_norms(matrix.data_ptr<float>(), norms.data_ptr<float>(), matrix.size(0),
                                  matrix.size(1), c10::cuda::getCurrentCUDAStream()));
  return norms;
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("row_norms", &row_norms);
}

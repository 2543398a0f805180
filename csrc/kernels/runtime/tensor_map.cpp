#include "kernels/runtime/tensor_map.h"

#include <cuda.h>

#include "kernels/runtime/cuda_status.h"

namespace warpsmith {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
using Encode = decltype(&cuTensorMapEncodeTiled);

// Asked for by name, so that the library needs no driver to load.
Encode find_encoder() {
  void* function = nullptr;
  const Status found =
      check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                  cudaEnableDefault),
                 "finding the encoder");
  return found.ok() ? reinterpret_cast<Encode>(function) : nullptr;
}

}  // namespace

Status encode_tensor_map(const BoxedTensor& tensor, TensorMap& map) {
  static const Encode encode = find_encoder();
  if (encode == nullptr) return Status::failure("the driver has no cuTensorMapEncodeTiled");

  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 4> stride_bytes{};
  for (size_t i = 0; i < tensor.sizes.size(); ++i) sizes[i] = tensor.sizes[i];
  for (size_t i = 0; i < tensor.strides.size(); ++i) stride_bytes[i] = 2 * tensor.strides[i];
  sizes.back() = tensor.outer_size;
  stride_bytes.back() = 2 * tensor.outer_stride;
  const cuuint32_t rank = tensor.outer_size > 0 ? 5 : 4;
  const std::array<cuuint32_t, 5> box{static_cast<cuuint32_t>(tensor.box_width),
                                      static_cast<cuuint32_t>(tensor.box_lines), 1, 1, 1};
  const std::array<cuuint32_t, 5> every_element{1, 1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = tensor.box_width == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : tensor.box_width == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                              : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto attempt = [&] {
    return encode(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
                  const_cast<void*>(tensor.data), sizes.data(), stride_bytes.data(), box.data(),
                  every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                  tensor.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has launched nothing yet, such as autograd's, has no context until this.
    int device = 0;
    WS_RETURN_IF_FAILED(check_cuda(cudaGetDevice(&device), "encoding a tensor map"));
    WS_RETURN_IF_FAILED(check_cuda(cudaSetDevice(device), "encoding a tensor map"));
    result = attempt();
  }
  if (result == CUDA_SUCCESS) return {};
  return Status::failure("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
}

}  // namespace warpsmith

#include "verify/tensor.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <random>

#include "kernels/runtime/cuda_status.h"

namespace warpsmith::verify {
namespace {

// Calls body with a value of the dtype's host type.
template <class Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kBits8) return body(uint8_t{});
  if (dtype == DType::kBits16) return body(uint16_t{});
  if (dtype == DType::kBits32) return body(uint32_t{});
  body(int64_t{});
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  throw_if_failed(check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying"));
}

std::string joined(const Dims& dims, const char* separator) {
  std::string text;
  for (const int64_t dim : dims) text += (text.empty() ? "" : separator) + std::to_string(dim);
  return text;
}

}  // namespace

void throw_if_failed(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

std::shared_ptr<void> allocate_on_device(size_t bytes) {
  void* memory = nullptr;
  throw_if_failed(check_cuda(cudaMalloc(&memory, bytes), "allocating"));
  return {memory, cudaFree};
}

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int64",
                                    "1 byte",  "2 bytes", "4 bytes",  "8 bytes"};
  return kNames[static_cast<int>(dtype)];
}

std::string Layout::describe() const {
  return joined(sizes, "x") + (strides.empty() ? "" : " strides " + joined(strides, ",")) +
         (offset == 0 ? "" : " offset " + std::to_string(offset));
}

Tensor::Tensor(DType dtype, const Layout& layout)
    : view_(TensorView::contiguous(nullptr, dtype, layout.sizes)) {
  if (!layout.strides.empty()) view_.strides = layout.strides;
  memory_ = allocate_on_device((layout.offset + view_.span()) * size_of(dtype));
  view_.data = static_cast<char*>(memory_.get()) + layout.offset * size_of(dtype);
}

void Tensor::fill_from(const void* host) const {
  copy(view_.data, host, view_.span() * size_of(view_.dtype));
}

Tensor Tensor::random(DType dtype, const Layout& layout, double scale) {
  static std::mt19937 generator;  // NOLINT(cert-msc51-cpp): the same data on every run
  std::normal_distribution<float> normal(0, static_cast<float>(scale));
  Tensor tensor(dtype, layout);
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<T> host(tensor.view_.span());
    for (T& element : host) {
      if constexpr (std::is_integral_v<T>) {
        element = static_cast<T>(generator());
      } else {
        element = static_cast<T>(normal(generator));
      }
    }
    tensor.fill_from(host.data());
  });
  return tensor;
}

Tensor Tensor::poisoned(DType dtype, const Dims& sizes) {
  Tensor tensor(dtype, {sizes, {}});
  tensor.poison();
  return tensor;
}

void Tensor::poison() const {
  if (view_.span() == 0) return;
  throw_if_failed(
      check_cuda(cudaMemset(view_.data, 0xff, view_.span() * size_of(view_.dtype)), "poisoning"));
}

std::vector<double> Tensor::values() const {
  std::vector<double> values(view_.count());
  with_type(view_.dtype, [&](auto type) {
    using T = decltype(type);
    std::vector<T> host(view_.span());
    copy(host.data(), view_.data, host.size() * sizeof(T));
    // Plain counting, so that the reference shares no index arithmetic with the kernels.
    std::vector<int64_t> index(view_.rank());
    int64_t offset = 0;
    for (double& value : values) {
      if constexpr (std::is_integral_v<T>) {
        value = static_cast<double>(host[offset]);
      } else {
        value = static_cast<float>(host[offset]);
      }
      for (int dim = view_.rank() - 1; dim >= 0; --dim) {
        offset += view_.strides[dim];
        if (++index[dim] < view_.sizes[dim]) break;
        offset -= view_.sizes[dim] * view_.strides[dim];
        index[dim] = 0;
      }
    }
  });
  return values;
}

}  // namespace warpsmith::verify

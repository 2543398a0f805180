#pragma once

#include "core/portable.h"

namespace warpsmith {

// The kBits types are for kernels that move elements without looking at them.
enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt64,
  kBits8,
  kBits16,
  kBits32,
  kBits64
};

WS_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBits8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kBits16:
      return 2;
    case DType::kFloat32:
    case DType::kBits32:
      return 4;
    default:
      return 8;
  }
}

WS_HOST_DEVICE constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Elements in one 16-byte vector.
WS_HOST_DEVICE constexpr int vector_width(DType dtype) {
  return kVectorBytes / size_of(dtype);
}

}  // namespace warpsmith

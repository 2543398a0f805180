// GPUs to select for, and tensors that are never dereferenced.
#pragma once

#include <gtest/gtest.h>

#include "core/known_gpus.h"
#include "core/tensor_view.h"

namespace warpsmith {

inline constexpr DeviceFacts kTuring = kT4;
inline constexpr DeviceFacts kAmpere = kA100;
inline constexpr DeviceFacts kAda = kRtx4090;
inline constexpr DeviceFacts kHopper{90, 132, 2048, 227 << 10, 228 << 10, 90, true, 16, "h100"};
inline constexpr DeviceFacts kBlackwell = kB200;
inline constexpr DeviceFacts kEveryGpu[] = {kTuring, kAmpere, kAda, kHopper, kBlackwell};

inline constexpr int64_t kSizes[] = {1,
                                     2,
                                     3,
                                     8,
                                     13,
                                     32,
                                     47,
                                     128,
                                     197,
                                     520,
                                     1024,
                                     4099,
                                     8192,
                                     50257,
                                     131072,
                                     (1 << 20) + 1,
                                     int64_t{1} << 32};

inline TensorView tensor(DType dtype, const Dims& sizes, int offset_bytes = 0) {
  alignas(256) static char memory[256];
  return TensorView::contiguous(memory + offset_bytes, dtype, sizes);
}

inline TensorView swapped(TensorView view, int first, int second) {
  std::swap(view.sizes[first], view.sizes[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

// Calls check(gpu, matrix) for every GPU and a spread of sizes, dtypes and alignments.
template <class Check>
void for_every_matrix(Check check) {
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const int64_t rows : kSizes) {
      for (const int64_t columns : kSizes) {
        if (rows > (int64_t{1} << 35) / columns) continue;
        for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
          SCOPED_TRACE(testing::Message()
                       << "sm_" << gpu.compute_capability << ", " << rows << " x " << columns
                       << " of " << size_of(dtype) << " bytes");
          check(gpu, tensor(dtype, {rows, columns}));
          check(gpu, tensor(dtype, {rows, columns}, size_of(dtype)));
          if (testing::Test::HasFailure()) return;
        }
      }
    }
  }
}

}  // namespace warpsmith

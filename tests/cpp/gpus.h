// GPUs to select for, and tensors that are never dereferenced.
#pragma once

#include <gtest/gtest.h>

#include "core/device_facts.h"
#include "core/tensor_view.h"

namespace warpsmith {

inline constexpr DeviceFacts kTuring{75, 40, 1024, 64 << 10, 64 << 10, 75, false};
inline constexpr DeviceFacts kAmpere{80, 108, 2048, 163 << 10, 164 << 10, 80, false};
inline constexpr DeviceFacts kAda{89, 128, 1536, 99 << 10, 100 << 10, 80, false};
inline constexpr DeviceFacts kHopper{90, 132, 2048, 227 << 10, 228 << 10, 90, true, 16};
inline constexpr DeviceFacts kBlackwell{100, 148, 2048, 227 << 10, 228 << 10, 90, false};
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

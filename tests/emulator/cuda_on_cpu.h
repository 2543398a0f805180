// Enough of CUDA to run a kernel's threads one after another on the CPU: no barriers, no shuffles.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#undef __launch_bounds__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __grid_constant__
#define WS_DEVICE inline

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

inline float rsqrtf(float x) {
  return 1 / std::sqrt(x);
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

template <class T>
T from_bytes(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

template <class... Types, size_t... Places>
void run_thread(void (*kernel)(Types...), char** arguments, std::index_sequence<Places...>) {
  kernel(from_bytes<Types>(arguments[Places])...);
}

inline uint3 position_in(dim3 sizes, uint64_t index) {
  return {unsigned(index % sizes.x), unsigned(index / sizes.x % sizes.y),
          unsigned(index / sizes.x / sizes.y)};
}

template <class... Types>
void run_grid(void (*kernel)(Types...), const unsigned* sizes, char** arguments) {
  gridDim = {sizes[0], sizes[1], sizes[2]};
  blockDim = {sizes[3], sizes[4], sizes[5]};
  for (uint64_t block = 0; block < uint64_t{sizes[0]} * sizes[1] * sizes[2]; ++block) {
    blockIdx = position_in(gridDim, block);
    for (unsigned thread = 0; thread < sizes[3] * sizes[4] * sizes[5]; ++thread) {
      threadIdx = position_in(blockDim, thread);
      run_thread(kernel, arguments, std::index_sequence_for<Types...>{});
    }
  }
}

// What a header needs to compile for the host, under nvcc and under NVRTC alike.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstddef>
#include <cstdint>
#endif

#ifdef __CUDACC__
#define WS_HOST_DEVICE __host__ __device__ __forceinline__
#define WS_DEVICE __device__ __forceinline__
#else
#define WS_HOST_DEVICE inline
#endif

// What the shared library exports. Everything else is hidden, on Linux as on Windows.
#if defined(__CUDACC_RTC__) || defined(WS_STATIC)
#define WS_API
#elif !defined(_WIN32)
#define WS_API __attribute__((visibility("default")))
#elif defined(WS_BUILDING_LIBRARY)
#define WS_API __declspec(dllexport)
#else
#define WS_API __declspec(dllimport)
#endif

namespace warpsmith {

#ifdef __CUDACC_RTC__
// NVRTC has no standard library, and PyTorch's packages may bring no CCCL.
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using uintptr_t = unsigned long long;
#endif

// For device code: the architecture that it is being compiled for, as 80 for 8.0.
#ifdef __CUDA_ARCH__
inline constexpr int kCodeCapability = __CUDA_ARCH__ / 10;
#else
inline constexpr int kCodeCapability = 90;
#endif

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxClusterBlocks = 16;
// The widest load or store that one thread can issue.
inline constexpr int kVectorBytes = 16;
// The unit in which the caches and memory move data.
inline constexpr int kSectorBytes = 32;

template <class T>
WS_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
WS_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

WS_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

WS_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t multiple) {
  return ceil_div(a, multiple) * multiple;
}

WS_HOST_DEVICE constexpr int64_t ceil_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

WS_HOST_DEVICE constexpr int log2_of(int64_t power_of_two) {
  int exponent = 0;
  while ((int64_t{1} << exponent) < power_of_two) ++exponent;
  return exponent;
}

WS_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace warpsmith

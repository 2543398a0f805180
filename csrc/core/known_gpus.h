// GPUs that selection is tested for, and that WARPSMITH_IMITATE can make another GPU stand in for.
#pragma once

#include "core/device_facts.h"

namespace warpsmith {

// The limits are from the CUDA Programming Guide's table of compute capabilities. The code is the
// newest that a release has for each and that Hopper can run. Of the two Ada GPUs, one has
// the default build's code, which has no fp8.
inline constexpr DeviceFacts kT4{75, 40, 1024, 64 << 10, 64 << 10, 75, false, 1, "t4"};
inline constexpr DeviceFacts kA100{80, 108, 2048, 163 << 10, 164 << 10, 80, false, 1, "a100"};
inline constexpr DeviceFacts kRtx3060{86, 28, 1536, 99 << 10, 100 << 10, 80, false, 1, "rtx3060"};
inline constexpr DeviceFacts kOrin{87, 16, 1536, 163 << 10, 164 << 10, 80, false, 1, "orin"};
inline constexpr DeviceFacts kL4{89, 58, 1536, 99 << 10, 100 << 10, 89, false, 1, "l4"};
inline constexpr DeviceFacts kRtx4090{89, 128, 1536, 99 << 10, 100 << 10, 80, false, 1, "rtx4090"};
inline constexpr DeviceFacts kB200{100, 148, 2048, 227 << 10, 228 << 10, 90, false, 1, "b200"};
inline constexpr DeviceFacts kRtx5090{120, 170, 1536, 99 << 10, 100 << 10, 90, false, 1, "rtx5090"};
inline constexpr DeviceFacts kImitableGpus[] = {kT4, kA100,    kRtx3060, kOrin,
                                                kL4, kRtx4090, kB200,    kRtx5090};

}  // namespace warpsmith

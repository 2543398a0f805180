#pragma once

#include "kernels/elementwise/elementwise.h"

namespace warpsmith::elementwise {

// An SM starts a block only about every 160 ns: with 128 threads and one vector each, that would
// be the limit (158 us against 127 for silu on 2^27 elements, on an H200).
inline constexpr int kThreads = 256;

Status launch_naive(const Plan& plan, Stream stream);
Status launch_grid_stride(const Plan& plan, Stream stream);
Status launch_vectorized(const Plan& plan, Stream stream);
Status launch_vectorized_fitted(const Plan& plan, Stream stream);
Status launch_vectorized_strided(const Plan& plan, Stream stream);
Status launch_vectorized_huge(const Plan& plan, Stream stream);

}  // namespace warpsmith::elementwise

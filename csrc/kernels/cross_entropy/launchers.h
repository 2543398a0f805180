#pragma once

#include "kernels/cross_entropy/totals.h"

namespace warpsmith::cross_entropy {

inline constexpr int kColumnThreads = 256;
inline constexpr int kClassesInFlight = 8;
inline constexpr int kTotalThreads = 1024;

Status launch_columns(const Plan& plan, Stream stream);
Status launch_loss(const Plan& plan, void* partials, Stream stream);
Status launch_gradient(const Plan& plan, Stream stream);
Status launch_fused(const Plan& plan, void* partials, Stream stream);
Status launch_cluster(const Plan& plan, Stream stream);

}  // namespace warpsmith::cross_entropy

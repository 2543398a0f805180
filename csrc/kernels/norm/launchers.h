#pragma once

#include "kernels/norm/norm.h"

namespace warpsmith::norm {

inline constexpr int kPersistentThreads = 512;
inline constexpr int kPersistentPacks = 4;  // of a thread, at most
inline constexpr int kMostStages = 4;
inline constexpr int kColumnThreads = 256;
inline constexpr int kColumnsPerThread = 4;

Status launch_rms(const Plan& plan, void* partials, Stream stream);
Status launch_layer(const Plan& plan, void* partials, Stream stream);
Status launch_cluster(const Plan& plan, Stream stream);

Status launch_rows(const GradientPlan& plan, void* partials, Stream stream);
Status launch_cluster(const GradientPlan& plan, Stream stream);
Status launch_persistent(const GradientPlan& plan, float* partials, Stream stream);
Status launch_column_sums(const GradientPlan& plan, float* partials, Stream stream);
Status launch_merge_parts(const GradientPlan& plan, const float* partials, Stream stream);

}  // namespace warpsmith::norm

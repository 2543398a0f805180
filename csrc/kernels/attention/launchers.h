// Each takes a plan whose workspace is in place.
#pragma once

#include "core/tensor_map.h"
#include "kernels/attention/planning.h"

namespace warpsmith::attention {

Status launch_naive(const Problem& problem, float* scores, Stream stream);
Status launch_tiled(const Plan& plan, Stream stream);
Status launch_mma(const Plan& plan, Stream stream);
Status launch_decoding(const Plan& plan, Stream stream);
Status launch_block_decoding(const Plan& plan, Stream stream);
Status launch_tiled(const GradientPlan& plan, Stream stream);
Status launch_mma(const GradientPlan& plan, Stream stream);
Status launch_atomic_mma(const GradientPlan& plan, Stream stream);

// Before and after the main kernels.
Status launch_scheduling(const Problem& problem, const Schedule& schedule, const Paging& paging,
                         Stream stream);
Status launch_blanks(const PagedPlan& plan, Stream stream);
Status launch_mask_summary(const Problem& problem, Stream stream);
Status launch_merge(const Plan& plan, Stream stream);
Status launch_terms(const GradientProblem& problem, Stream stream);
Status launch_query_gradients(const GradientProblem& problem, Stream stream);

// Every map is read at this place on its fifth axis, and a packed one has this many rows.
inline constexpr int kWrap = 1 << 30;

struct ForwardMaps {
  TensorMap query, key, value, output, bias;
};
struct BackwardMaps {
  TensorMap query, key, value, of_output, of_key, of_value;
  TensorMap all_queries, all_of_outputs, of_query;  // for wide heads: of a block that owns queries
};

Status launch_wgmma_narrow(const Plan& plan, const ForwardMaps& maps, Stream stream);
Status launch_wgmma_wide(const Plan& plan, const ForwardMaps& maps, Stream stream);
Status launch_wgmma_wide(const GradientPlan& plan, const BackwardMaps& maps, Stream stream);
Status launch_wgmma(const GradientPlan& plan, const BackwardMaps& maps, Stream stream);

}  // namespace warpsmith::attention

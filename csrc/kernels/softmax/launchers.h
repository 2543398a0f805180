#pragma once

#include "kernels/softmax/softmax.h"

namespace warpsmith::softmax {

using rows::kMaxThreads;

inline constexpr int kLadderThreads = 256;
inline constexpr int kColumnThreads = 256;
inline constexpr int kLongestShortColumn = 32;
inline constexpr int kMostShortColumns = 4;  // of one thread
// The size of a row's statistics, at most.
inline constexpr int kStateBytes = 8;

// Elements in a pack: a 16-byte vector on the wider side.
constexpr int pack_width(const Plan& plan) {
  return smaller(vector_width(plan.input_dtype), vector_width(plan.output_dtype));
}

// What column_reduce needs, at the start of the columns kernel's shared memory.
WS_HOST_DEVICE int column_scratch_bytes(const ColumnBlock& block, int pack_width) {
  if (block.down == 1) return 0;
  return static_cast<int>(round_up(int64_t{block.threads()} * pack_width * kStateBytes, 16));
}

// The columns that a warp of StaggeredColumns writes.
WS_HOST_DEVICE constexpr int staggered_columns(int pack_width, int sector) {
  return (kWarpSize - 1) * pack_width - sector;
}

Status launch_three_pass(const Plan& plan, Stream stream);
Status launch_online(const Plan& plan, Stream stream);
Status launch_rows_forward(const Plan& plan, void* partials, Stream stream);
Status launch_rows_backward(const Plan& plan, void* partials, Stream stream);
Status launch_cluster(const Plan& plan, Stream stream);
Status launch_staged(const Plan& plan, Stream stream);
Status launch_short_columns(const Plan& plan, Stream stream);
Status launch_columns_packed(const Plan& plan, void* partials, Stream stream);
Status launch_columns_staggered(const Plan& plan, void* partials, Stream stream);
Status launch_interleaved(const Plan& plan, void* partials, Stream stream);
Status launch_columns_quarters(const Plan& plan, void* partials, Stream stream);

}  // namespace warpsmith::softmax

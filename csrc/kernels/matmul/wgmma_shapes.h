// The tiles that the Hopper kernel is built for.
#pragma once

#include <iterator>

#include "core/swizzle.h"
#include "core/tensor_map.h"
#include "kernels/matmul/launchers.h"

namespace warpsmith::matmul {

inline constexpr int kWgmmaDepth = 64;
inline constexpr int kWgmmaRows = 64;      // of one instruction
inline constexpr int kWarpRows = 16;       // of those, in each warp
inline constexpr int kBarrierBytes = 288;  // of a Pipeline and four Inboxes
inline constexpr int kFlagBytes = 128;     // of a StreamKFixup
inline constexpr int kMostWgmmaStages = 16;

// An extension begins on a step of its own. TMA fills the rest of each last step with zeros.
constexpr int steps_of(const Problem& problem) {
  return static_cast<int>(ceil_div(problem.k, kWgmmaDepth) +
                          ceil_div(problem.extension_k, kWgmmaDepth));
}

// Each consumer warpgroup holds `group_rows` x `columns` sums. They share one tile or, alternating,
// take a tile each, so that one's epilogue runs under the other's products.
struct WgmmaShape {
  int groups;
  int group_rows;
  int columns;
  bool alternating;
  bool is_fp8 = false;

  constexpr int groups_a_tile() const { return alternating ? 1 : groups; }
  constexpr int rows() const { return groups_a_tile() * group_rows; }
  constexpr int consumer_warps() const { return 4 * groups; }
  // With few enough stages, the next kernel's block can then wait beside this one.
  constexpr bool shares_sm() const { return groups == 1 && columns <= 128; }
  // Large tiles need some of the producers' registers.
  constexpr bool moves_registers() const {
    return groups == 2 ? group_rows * columns > 64 * 128 : shares_sm() && columns > 32;
  }
  constexpr int threads() const { return (consumer_warps() + 4) * kWarpSize; }
  constexpr int fixup_bytes() const {
    return 4 * groups_a_tile() * kFlagBytes + 4 * rows() * columns;
  }
  // Each half of the tile is then whole boxes, in any layout.
  constexpr bool can_gate() const { return columns % 128 == 0; }
  // A warp's inbox takes the staging memory of two, which must leave room for enough stages.
  constexpr bool can_pair() const { return !alternating && rows() * columns <= 128 * 192; }
  // For a second epilogue, such as that of swapped operands.
  constexpr bool has_spare_registers() const { return columns < 256; }
  // The scales of fp8 belong to one operand each.
  constexpr bool can_swap() const { return has_spare_registers() && !is_fp8; }
  // Of the box in which a warp stores its results.
  constexpr int store_columns() const { return smaller(columns & -columns, 64); }
  constexpr int store_bytes() const { return kWarpRows * store_columns() * 2; }
  // A ragged row is staged with room to shift it.
  constexpr int ragged_pitch() const { return columns + 8; }
};

// Widths between the powers of two let a product fill its last wave.
inline constexpr WgmmaShape kWgmmaShapes[] = {
    // wgmma_alternating_sm90a.cu
    {2, 128, 160, true},
    {2, 128, 128, true},
    {2, 128, 96, true},
    // wgmma_two_groups_sm90a.cu
    {2, 64, 256, false},
    {2, 64, 208, false},
    {2, 64, 192, false},
    {2, 64, 112, false},
    {2, 64, 80, false},
    {2, 64, 64, false},
    // wgmma_one_group_sm90a.cu
    {1, 64, 192, false},
    {1, 64, 128, false},
    {1, 64, 112, false},
    {1, 64, 96, false},
    {1, 64, 64, false},
    {1, 64, 32, false},
    // wgmma_fp8_sm90a.cu
    {2, 128, 128, false, true},
    {2, 64, 128, false, true},
    {1, 64, 128, false, true}};
inline constexpr int kWgmmaShapeCount = std::size(kWgmmaShapes);

// The tensor cores read a whole tile of a, also from the last stage of one that has fewer rows.
constexpr int shared_bytes_of(const SharedLayout& layout, const WgmmaShape& shape) {
  const int last_stage = (layout.stages - 1) * layout.stage_bytes;
  const int rest =
      layout.stage_bytes + shape.consumer_warps() * layout.staging_bytes + kBarrierBytes;
  return larger(last_stage + larger(rest, shape.rows() * kSwizzledLineBytes), layout.least_bytes);
}

// TMA fills rows outside a tensor with zeros at about half its usual speed. So where K is
// contiguous, the last box of an operand has a map of its own, with only the rows that exist.
struct OperandMaps {
  TensorMap whole;
  TensorMap last;
};

struct TensorMaps {
  OperandMaps a;
  OperandMaps b[2];
  TensorMap output;
  TensorMap kept;
  OperandMaps more[3];  // as in Plan
};

// The kernel's argument. `Operands` is what its main loop and its epilogue need beyond the rest.
template <class Operands>
struct WgmmaParams {
  Problem problem;
  Schedule schedule;
  SharedLayout layout;
  uint64_t token;
  Operands operands;
};

// For a launch's StreamKFixup. It is never 0, and never repeated by this thread.
uint64_t new_token();

// Each wgmma_*_sm90a.cu builds some of the shapes, so that none takes long.
template <int Index>
Status launch_wgmma_shape(const Plan& plan, const WgmmaParams<TensorMaps>& params, Stream stream);

// Sets the plan's shape, layout, tiling and blocks, by an estimate of each choice's time.
WS_API void plan_wgmma(Plan& plan, const DeviceFacts& facts);

}  // namespace warpsmith::matmul

// The tiles that the grouped kernels are built for.
#pragma once

#include "kernels/experts/grouped.h"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::experts {

inline constexpr matmul::TileSize kTiledTile{64, 64, 16};

// Two warpgroups share a tile of 128 x 256. Narrower tiles that they took in turns were no faster.
inline constexpr matmul::WgmmaShape kWgmmaShape{2, 64, 256, false};
inline constexpr int kStageBytes = (kWgmmaShape.rows() + kWgmmaShape.columns) * kSwizzledLineBytes;
inline constexpr int kStages = 4;

// A warpgroup stores its results in boxes of 64 x 64, and has room for two.
inline constexpr int kBoxSide = 64;
inline constexpr int kBoxBytes = kBoxSide * kSwizzledLineBytes;
inline constexpr int kStagingBytes = 2 * kBoxBytes;

// TMA clips a box at the edge of a tensor, but not at that of a group. So a ragged map has two axes
// with the rows' stride, and begins kBoxSide rows early. The first has kBoxSide rows, and a box
// that begins at kBoxSide - count on it keeps `count` of them. The second moves those to any row.
// That is only for stores: a load from such a map faults if there is no memory where it begins.
struct WgmmaParams {
  Problem problem;
  matmul::SharedLayout layout;
  TensorMap a;       // a product's input, unless it is gathered
  TensorMap b;       // a product's weights, or a gradient's sorted rows
  TensorMap output;  // ragged for a product
  TensorMap kept;    // ragged, with the two halves on the last axis if the gate is split
};

Status launch_tiled(const Plan& plan, Stream stream);
Status launch_mma(const Plan& plan, Stream stream);
Status launch_wgmma(const Plan& plan, const WgmmaParams& params, Stream stream);

}  // namespace warpsmith::experts

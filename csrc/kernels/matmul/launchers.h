#pragma once

#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// A block's tile: its rows, its columns in both halves together, and the K of one step.
struct TileSize {
  int rows;
  int columns;
  int depth;
};

inline constexpr int kElementThreads = 256;
inline constexpr TileSize kSharedTile{32, 32, 32};
inline constexpr TileSize kRegisters4x4Tile{64, 64, 32};
inline constexpr TileSize kRegisters8x8Tile{128, 64, 32};
inline constexpr TileSize kPipelinedTile{128, 128, 16};
inline constexpr int kStreamingRows = 16;

// Of kMma.
struct MmaShape {
  int rows;
  int columns;
  int depth_bytes;
  int stages;
  int blocks_an_sm;       // that the registers allow
  int warp_columns = 64;  // of a warp's results, which have 64 rows

  WS_HOST_DEVICE constexpr int threads() const {
    return rows / 64 * columns / warp_columns * kWarpSize;
  }
  constexpr int shared_bytes() const { return stages * (rows + columns) * depth_bytes; }
  constexpr TileSize tile(int element_bytes) const {
    return {rows, columns, depth_bytes / element_bytes};
  }
};

// At 4096³ on an H200, as Ampere's code, three stages of 128 bytes gave 480 TFLOP/s, two gave 455,
// and four of 64 bytes 465. Tiles of 128 x 256 gave at most 470, and were slower with an epilogue.
// Turing has no cp.async, so more stages would gain nothing. Two of its blocks share an SM instead.
WS_HOST_DEVICE constexpr MmaShape mma_shape(int capability) {
  return capability < 80 ? MmaShape{128, 128, 64, 2, 2} : MmaShape{128, 128, 128, 3, 2};
}

// A step of fp8 has sums of its own, which leaves registers for half as many results.
inline constexpr MmaShape kFp8Mma{128, 128, 128, 3, 1, 32};

Status launch_naive(const Plan& plan, Stream stream);
Status launch_coalesced(const Plan& plan, Stream stream);
Status launch_shared(const Plan& plan, Stream stream);
Status launch_registers(const Plan& plan, Stream stream);
Status launch_vectorized(const Plan& plan, Stream stream);
Status launch_pipelined(const Plan& plan, Stream stream);
Status launch_mma(const Plan& plan, Stream stream);
Status launch_fp8_mma(const Plan& plan, Stream stream);
Status launch_wgmma(const Plan& plan, Stream stream);
Status launch_repack(const Repack& repack, DType dtype, void* target, Stream stream);
Status launch_merge_slices(const Plan& plan, Stream stream);

}  // namespace warpsmith::matmul

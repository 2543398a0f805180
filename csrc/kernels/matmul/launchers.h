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
inline constexpr int kStreamingRows = 16;
inline constexpr int kStreamingBytes = 256;  // of each row, in a warp's step
// Half as many without tensor cores, whose sums take more registers.
inline constexpr int kMostStreamingWarps = 16;

// The streaming kernel is built for these numbers of rows.
constexpr int streaming_rows_for(int m) {
  return m <= 4 ? 4 : m <= 8 ? 8 : kStreamingRows;
}

// Both cp.async kernels take 64 bytes of K a step.
constexpr TileSize staged_tile(int element_bytes) {
  return {128, 128, 64 / element_bytes};
}

Status launch_naive(const Plan& plan, Stream stream);
Status launch_coalesced(const Plan& plan, Stream stream);
Status launch_shared(const Plan& plan, Stream stream);
Status launch_registers(const Plan& plan, Stream stream);
Status launch_vectorized(const Plan& plan, Stream stream);
Status launch_pipelined(const Plan& plan, Stream stream);
Status launch_mma(const Plan& plan, Stream stream);
Status launch_wgmma(const Plan& plan, Stream stream);
Status launch_streaming(const Plan& plan, Stream stream);
Status launch_repack(const Repack& repack, DType dtype, void* target, Stream stream);
Status launch_merge_slices(const Plan& plan, Stream stream);

}  // namespace warpsmith::matmul

// One warp's walk over its share of a block's weights, a step at a time.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/ptx/load.cuh"
#include "device/ptx/pinned.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// The warps that share a tile are a team, and the teams take the block's tiles in turn.
struct Share {
  int first_pair;  // of the team's first tile
  int end_pair;
  int pair_stride;
  int first_step;
  int64_t batch_bytes;  // from the first batch's weights
};

template <int Bits, int RunUnits>
class WeightReader {
 public:
  static constexpr int kRuns = step_depth(Bits) / (RunUnits * kUnitDepth);

  WS_DEVICE WeightReader(const Problem& problem, const Share& share)
      : problem_(problem),
        share_(share),
        pair_(share.first_step < problem.steps ? share.first_pair : share.end_pair),
        step_(share.first_step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane() / 8 + 4 * i;
      targets_[i] = ptx::pinned(row * kLineBytes + swizzled(Bits, row, lane() % 8) * kVectorBytes);
    }
    aim();
  }

  // From the first matrix of a stack to a later one, with no need to aim again.
  WS_DEVICE void skip_pairs(int pairs) {
    const Rows& rows = problem_.weights[0];
    pair_ += pairs;
    share_.end_pair += pairs;
    end_of_run_ += pairs;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) lines_[i] += 2 * pairs * rows.pitch;
    own_line_ += 2 * pairs * rows.pitch;
    if constexpr (Bits < 16) groups_ += 2 * pairs * rows.groups_pitch;
  }

  WS_DEVICE void stop() { pair_ = share_.end_pair; }

  // Always makes one group of copies. What does not exist arrives as zeros.
  WS_DEVICE void fetch(char* stage) {
    if (pair_ < share_.end_pair) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        ptx::copy_async_once(stage + targets_[i % 2] + i / 2 * kTilePairs * kLineBytes,
                             lines_[i] + static_cast<uint32_t>(step_) * uint64_t{kLineBytes},
                             step_ < own_steps_[i % 2]);
      }
      if constexpr (Bits < 16) fetch_groups(stage + kTileRows * kLineBytes);
      advance();
    }
    ptx::commit_copies();
  }

  // Asks L2 for the next steps, and uses itself up.
  WS_DEVICE void prefetch(int steps) {
#pragma unroll 1
    for (; steps > 0 && pair_ < share_.end_pair; --steps, advance()) {
      const int byte = step_ * kLineBytes + lane() / kTileRows * (kLineBytes / 2);
      if (has(lane()) && byte < problem_.row_bytes) ptx::prefetch_to_l2(own_line_ + byte);
      if (Bits < 16 && lane() < kTileRows)
        ptx::prefetch_to_l2(groups_ + (step_ * step_depth(Bits) >> problem_.group_shift));
    }
  }

 private:
  static constexpr int kLaneRows = kTileRows * kLineBytes / (kWarpSize * kVectorBytes);

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  WS_DEVICE bool has(int row) const { return pair_ + row % kTilePairs < share_.end_pair; }

  WS_DEVICE void fetch_groups(char* words) const {
#pragma unroll
    for (int first = 0; first < kRuns; first += 2) {
      const int run = first + lane() / kTileRows;
      const int k = step_ * step_depth(Bits) + run * RunUnits * kUnitDepth;
      if (run >= kRuns) continue;
      ptx::copy_async_or_zero(reinterpret_cast<float*>(words) + first * kTileRows + lane(),
                              reinterpret_cast<const float*>(groups_) + (k >> problem_.group_shift),
                              k < problem_.depth);
    }
  }

  WS_DEVICE void advance() {
    step_ += problem_.splits;
    if (step_ < problem_.steps) return;
    step_ = share_.first_step;
    pair_ += share_.pair_stride;
    if (pair_ + kTilePairs <= end_of_run_) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) lines_[i] += problem_.tile_jump;
      own_line_ += problem_.tile_jump;
      if constexpr (Bits < 16) groups_ += problem_.groups_jump;
    } else if (pair_ < share_.end_pair) {
      aim();
    }
  }

  // Each lane finds one row of the tile, and tells those that copy it.
  WS_DEVICE void aim() {
    const Place place = problem_.place(smaller(pair_ + lane() % kTilePairs, share_.end_pair - 1),
                                       lane() / kTilePairs % 2);
    const Rows& rows = problem_.weights[place.weight];
    own_line_ = rows.values + place.row * rows.pitch + share_.batch_bytes;
    if constexpr (Bits < 16) groups_ = rows.groups + place.row * rows.groups_pitch;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      lines_[i] = reinterpret_cast<const char*>(__shfl_sync(
                      0xffffffffU, reinterpret_cast<uint64_t>(own_line_), lane() / 8 + 4 * i)) +
                  lane() % 8 * kVectorBytes;
    }
    end_of_run_ = smaller(problem_.end_of_run(pair_), share_.end_pair);
    const int steps =
        (problem_.row_bytes - lane() % 8 * kVectorBytes + kLineBytes - 1) / kLineBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) own_steps_[i] = ptx::opaque(has(lane() / 8 + 4 * i) ? steps : 0);
  }

  const Problem& problem_;
  Share share_;
  int pair_;
  int step_;
  int end_of_run_;
  // Of this lane's vectors. They are worked out for each tile, since a step has no time to spare.
  int targets_[2];
  int own_steps_[2];
  const char* lines_[kLaneRows];
  const char* own_line_;
  const uint32_t* groups_ = nullptr;
};

}  // namespace warpsmith::projection

// Which keys a block of the step's kernel takes, and how they reach its shared memory.
#pragma once

#include "kernels/attention/engines.cuh"
#include "kernels/attention/step.h"

namespace warpsmith::attention {

// The lengths are on the GPU, so every warp works the pieces out again, with a lane a sequence.
struct Piece {
  int sequence;  // negative if the slot is not needed
  int first_slot;
  int count;  // of the sequence's pieces
  int begin;
  int end;
  int length;  // negative if the one given is not possible

  WS_DEVICE Piece(const StepProblem& problem, int slot, int unit) {
    // Of many sequences, a block looks only at its own, which has one slot.
    const bool is_whole = problem.sequences > kMostStepSequences;
    const int skipped = is_whole ? slot : 0;
    const bool has_sequence = lane() < (is_whole ? 1 : problem.sequences);
    length = has_sequence ? problem.lengths[skipped + lane()] : 0;
    if (length < 0 || length > problem.longest) length = -1;
    const int seen = smaller(larger(length, 0), problem.window);
    const auto own_pieces = [&](int keys) {
      return has_sequence ? larger((seen + keys - 1) / keys, 1) : 0;
    };
    const auto total = [](int own) { return from(kWarpSize - 1, warp_running_total(own)); };
    int keys = piece_keys(total(seen), unit, is_whole ? 1 : problem.slots,
                          [&](int keys) { return total(own_pieces(keys)); });
    // One wave of whole sequences is faster than two of their halves.
    if (problem.has_two_waves && __all_sync(kEveryLane, seen <= 2 * keys)) keys *= 2;
    const int own = own_pieces(keys);
    const int end_slot = skipped + warp_running_total(own);

    const int owner = __ffs(__ballot_sync(kEveryLane, slot < end_slot)) - 1;
    count = from(owner, own);
    first_slot = from(owner, end_slot) - count;
    begin = from(owner, length - seen) + (slot - first_slot) * keys;
    length = from(owner, length);
    end = smaller(begin + keys, length);
    sequence = owner < 0 ? -1 : from(owner, skipped + lane());
  }

 private:
  static WS_DEVICE int from(int lane, int value) { return __shfl_sync(kEveryLane, value, lane); }
};

// A token's row among the caches' pages, or -1.
WS_DEVICE int cached_row(const StepProblem& problem, int sequence, int position) {
  const auto [entry, token] = problem.page_size.divide_as<uint32_t>(position);
  const int page = problem.table[sequence * problem.entries + entry];
  const bool exists = page >= 0 && page < problem.pages;
  return exists ? page * static_cast<int>(problem.page_size.value()) + static_cast<int>(token) : -1;
}

template <class T>
WS_DEVICE T* cached_head(const StepProblem& problem, int cache, int row, int head) {
  return static_cast<T*>(problem.caches[cache]) +
         (int64_t{row} * problem.key_heads + head) * problem.head_size;
}

// Where a warp's keys of one round are.
template <class Engine, int Keys>
class CachedRows {
 public:
  using T = typename Engine::Element;

  WS_DEVICE CachedRows(const StepProblem& problem, const Piece& piece, int first) {
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int key = i * kWarpSize + lane();
      const bool is_needed = key < Keys && first + key < piece.end;
      rows_[i] = is_needed ? cached_row(problem, piece.sequence, first + key) : kUnneeded;
    }
  }

  WS_DEVICE bool lacks_page() const {
    bool lacks = false;
#pragma unroll
    for (const int row : rows_) lacks = lacks || row == -1;
    return __any_sync(kEveryLane, lacks);
  }

  // Makes one group of copies. What does not exist arrives as zeros, and the `spared` lines are
  // left to whoever has their numbers.
  WS_DEVICE void fetch(const StepProblem& problem, int cache, int head, T* tile,
                       Span spared = {}) const {
    constexpr int kLineLanes = Engine::kWidth / 8;
    const int column = lane() % kLineLanes * 8;
    const bool is_padding = column >= problem.head_size;
    const T* const source = cached_head<T>(problem, cache, 0, head) + column;
    const int pitch = problem.key_heads * problem.head_size;
#pragma unroll
    for (int first = 0; first < Keys; first += kWarpSize / kLineLanes) {
      const int line = first + lane() / kLineLanes;
      const int row = __shfl_sync(kEveryLane, rows_[first / kWarpSize], line);
      if (static_cast<unsigned>(line - spared.start) < spared.length && !is_padding) continue;
      ptx::copy_async_zero_filled(tile + Engine::place(line, column), source + int64_t{row} * pitch,
                                  row >= 0 && !is_padding ? kVectorBytes : 0);
    }
    ptx::commit_copies();
  }

 private:
  static constexpr int kLaneKeys = (Keys + kWarpSize - 1) / kWarpSize;
  static constexpr int kUnneeded = -2;
  int rows_[kLaneKeys];
};

}  // namespace warpsmith::attention

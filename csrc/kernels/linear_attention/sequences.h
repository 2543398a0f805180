// The sequences of a call: the rows of a batch, or stretches of one row. Each has a state.
#pragma once

#include "core/portable.h"

namespace warpsmith::linear_attention {

struct Span {
  int sample;
  int first;  // token of that sample
  int length;
};

// The `number`th piece of a sequence. It may begin past the sequence's end.
struct Piece {
  int sequence;
  int number;
};

inline constexpr int64_t kSkipped = -1;
inline constexpr int64_t kBadSlot = -2;

struct Sequences {
  int count = 0;
  int tokens = 0;               // of one sample
  const int* bounds = nullptr;  // count + 1 of them, if the sequences are packed into one sample
  // If given, sequence i has the state slots[i] of `slot_count`, and not the ith.
  const void* slots = nullptr;
  bool has_wide_slots = false;  // int64, and not int32
  int64_t slot_count = 0;

  WS_HOST_DEVICE int samples() const { return bounds != nullptr ? 1 : count; }

  // It lies within the sample, whatever the bounds say.
  WS_HOST_DEVICE Span span(int sequence) const {
    if (bounds == nullptr) return {sequence, 0, tokens};
    const int first = smaller(larger(bounds[sequence], 0), tokens);
    return {0, first, smaller(larger(bounds[sequence + 1], first), tokens) - first};
  }

  WS_HOST_DEVICE int64_t state_of(int sequence) const {
    if (slots == nullptr) return sequence;
    const int64_t slot = has_wide_slots ? static_cast<const int64_t*>(slots)[sequence]
                                        : static_cast<const int*>(slots)[sequence];
    return slot >= kSkipped && slot < slot_count ? slot : kBadSlot;
  }

  // Sequences are cut into pieces of `size` tokens, and each has at least one. The host cannot see
  // the bounds, so the pieces are numbered as if every packed sequence needed one more.
  WS_HOST_DEVICE int64_t pieces(int size) const {
    if (bounds == nullptr) return count * pieces_in_sample(size);
    return count == 0 ? 0 : int64_t{tokens} / size + count;
  }

  WS_HOST_DEVICE int64_t first_piece(int sequence, int size) const {
    if (bounds == nullptr) return sequence * pieces_in_sample(size);
    return int64_t{span(sequence).first} / size + sequence;
  }

  // Its number is negative if it comes before the first sequence.
  WS_HOST_DEVICE Piece piece(int index, int size) const {
    if (bounds == nullptr) {
      const auto each = static_cast<int>(pieces_in_sample(size));
      return {index / each, index % each};
    }
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      if (first_piece(middle, size) <= index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return {low, static_cast<int>(index - first_piece(low, size))};
  }

 private:
  WS_HOST_DEVICE int64_t pieces_in_sample(int size) const {
    return larger<int64_t>(ceil_div(tokens, size), 1);
  }
};

// With this much room, a position plus a piece or two still fits an int.
inline constexpr int64_t kMostTokens = int64_t{1} << 30;

}  // namespace warpsmith::linear_attention

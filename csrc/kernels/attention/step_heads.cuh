// A warp normalises and rotates one head of the newest token.
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/pinned.cuh"
#include "device/reducers.cuh"
#include "kernels/attention/problem.h"
#include "kernels/attention/step.h"

namespace warpsmith::attention {

enum Role : uint8_t { kQuery, kKey, kValue };

// A lane has both elements of each pair that the rotation mixes. Few warps run this, once, so each
// instruction counts in full: the columns are worked out beforehand, and no load needs a branch.
template <class T, int Width>
class HeadRotator {
  static constexpr int kCount = Width / kWarpSize;

 public:
  WS_DEVICE HeadRotator(const StepProblem& problem, int sequence) : problem_(problem) {
    const int64_t row_bytes =
        problem.rotation.width * (problem.rotation.in_float32 ? 4 : sizeof(T));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      tables_[i] = ptx::pinned_global(static_cast<const char*>(problem.rotation.tables[i]) +
                                      sequence * row_bytes);
    }
    const int half = problem.rotation.interleaved ? 0 : problem.rotation.width / 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int pair = has(i) ? i / 2 * kWarpSize + lane() : 0;
      columns_[i] = ptx::pinned(pair < half ? pair + i % 2 * half : 2 * pair + i % 2);
    }
#pragma unroll
    for (const int role : {kQuery, kKey}) {
      if (const auto* gains = static_cast<const T*>(problem.norms.weights[role]))
        gains_[role] = load(gains);
    }
  }

  struct Head {
    T elements[kCount] = {};
  };
  struct Tables {
    float cos[kCount] = {};
    float sin[kCount] = {};
  };

  // Loading is apart from rotating, so that a warp's loads share one trip to L2.
  WS_DEVICE Head load(const T* row) const {
    Head head;
#pragma unroll
    for (int i = 0; i < kCount; ++i) head.elements[i] = row[columns_[i]];
    return head;
  }

  // Of the token that is so many before the newest.
  WS_DEVICE Tables load_tables(int back = 0) const {
    if (problem_.rotation.width == 0) return {};
    return problem_.rotation.in_float32 ? tables_of<float>(back) : tables_of<T>(back);
  }

  WS_DEVICE Head rotated(Role role, const Head& given, const Tables& tables) const {
    if (role == kValue) return given;
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = has(i) ? to_float(given.elements[i]) : 0.0F;
    if (problem_.norms.weights[role] != nullptr) normalise(role, values);
    Head result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float sin = i % 2 == 0 ? -tables.sin[i] : tables.sin[i];
      const float turned = values[i] * tables.cos[i] + values[i ^ 1] * sin;
      result.elements[i] =
          from_float<T>(columns_[i] < problem_.rotation.width ? turned : values[i]);
    }
    return result;
  }

  // Each element goes to row[column ^ swizzle].
  WS_DEVICE void store(const Head& head, T* row, int swizzle = 0) const {
    T* places[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) places[i] = row + (columns_[i] ^ swizzle);
    if (problem_.head_size == Width) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) *places[i] = head.elements[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) *places[i] = head.elements[i];
    }
  }

 private:
  // A lane's other elements repeat the head's first pair, and are never stored.
  WS_DEVICE bool has(int i) const { return 2 * (i / 2 * kWarpSize + lane()) < problem_.head_size; }

  template <class Entry>
  WS_DEVICE Tables tables_of(int back) const {
    const Rotation& rotation = problem_.rotation;
    const auto* cos = reinterpret_cast<const Entry*>(tables_[0]) - back * rotation.width;
    const auto* sin = reinterpret_cast<const Entry*>(tables_[1]) - back * rotation.width;
    Tables tables;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const unsigned column = smaller<unsigned>(columns_[i], rotation.width - 1);
      tables.cos[i] = to_float(cos[column]);
      tables.sin[i] = to_float(sin[column]);
    }
    return tables;
  }

  WS_DEVICE void normalise(Role role, float (&values)[kCount]) const {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float inverse =
        rsqrtf(__fdividef(warp_reduce<Sum>(squares), problem_.head_size) + problem_.norms.eps);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const T gain = role == kQuery ? gains_[kQuery].elements[i] : gains_[kKey].elements[i];
      values[i] *= inverse * (problem_.norms.offset + to_float(gain));
    }
  }

  const StepProblem& problem_;
  const char* tables_[2];
  int columns_[kCount];
  Head gains_[2];
};

}  // namespace warpsmith::attention

// A warp normalises and rotates one head of the newest token.
#pragma once

#include "device/reducers.cuh"
#include "kernels/attention/fragment.cuh"
#include "kernels/attention/step.h"

namespace warpsmith::attention {

enum Role : uint8_t { kQuery, kKey, kValue };

// A lane has both elements of each pair that the rotation mixes.
template <class T, int Width>
class HeadRotator {
  static constexpr int kCount = Width / kWarpSize;

 public:
  WS_DEVICE HeadRotator(const StepProblem& problem, int sequence)
      : problem_(problem), sequence_(sequence) {
    each([&](int i, int column) {
#pragma unroll
      for (const int role : {kQuery, kKey}) {
        if (const void* gains = problem.norms.weights[role])
          gains_[role][i] = static_cast<const T*>(gains)[column];
      }
    });
  }

  struct Head {
    T elements[kCount] = {};
  };
  struct Tables {
    float cos[kCount];
    float sin[kCount];
  };

  // Loading is apart from rotating, so that a warp's loads share one trip to L2.
  WS_DEVICE Head load(Role role, int head) const {
    const T* source = static_cast<const T*>(problem_.newest[role]) +
                      sequence_ * problem_.pitches[role] + head * problem_.head_size;
    Head given;
    each([&](int i, int column) { given.elements[i] = source[column]; });
    return given;
  }

  WS_DEVICE Tables load_tables() const {
    return problem_.rotation.in_float32 ? tables_of<float>() : tables_of<T>();
  }

  // Calls put(column, value) for the lane's columns.
  template <class Put>
  WS_DEVICE void rotate(Role role, const Head& given, const Tables& tables, Put put) const {
    const int rotated = role == kValue ? 0 : problem_.rotation.width;
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_float(given.elements[i]);
    if (role != kValue && problem_.norms.weights[role] != nullptr) normalise(role, values);
    each([&](int i, int column) {
      const float sin = i % 2 == 0 ? -tables.sin[i] : tables.sin[i];
      const float turned = values[i] * tables.cos[i] + values[i ^ 1] * sin;
      put(column, from_float<T>(column < rotated ? turned : values[i]));
    });
  }

 private:
  template <class Visit>
  WS_DEVICE void each(Visit visit) const {
    const int half = problem_.rotation.interleaved ? 0 : problem_.rotation.width / 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int pair = i / 2 * kWarpSize + lane();
      const int column = pair < half ? pair + i % 2 * half : 2 * pair + i % 2;
      if (2 * pair < problem_.head_size) visit(i, column);
    }
  }

  template <class Entry>
  WS_DEVICE Tables tables_of() const {
    const int width = problem_.rotation.width;
    Entry entries[2][kCount] = {};
    each([&](int i, int column) {
#pragma unroll
      for (int table = 0; table < 2; ++table) {
        const auto* all = static_cast<const Entry*>(problem_.rotation.tables[table]);
        if (column < width) entries[table][i] = all[sequence_ * width + column];
      }
    });
    Tables tables;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      tables.cos[i] = to_float(entries[0][i]);
      tables.sin[i] = to_float(entries[1][i]);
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
      const T gain = role == kQuery ? gains_[kQuery][i] : gains_[kKey][i];
      values[i] *= inverse * (problem_.norms.offset + to_float(gain));
    }
  }

  const StepProblem& problem_;
  int sequence_;
  T gains_[2][kCount] = {};
};

}  // namespace warpsmith::attention

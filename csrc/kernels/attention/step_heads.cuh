// A warp normalises and rotates one head of the newest token.
#pragma once

#include "device/reducers.cuh"
#include "kernels/attention/fragment.cuh"
#include "kernels/attention/step.h"

namespace warpsmith::attention {

enum Role : uint8_t { kQuery, kKey, kValue };

// A lane has both coordinates that a rotation mixes, which are half a head apart.
template <class T, int Width>
class HeadTurner {
 public:
  WS_DEVICE HeadTurner(const StepProblem& problem, int sequence)
      : problem_(problem), sequence_(sequence) {
    each([&](int i, int column) {
      angles_[i] = problem.angles[sequence * problem.head_size + column];
#pragma unroll
      for (const int role : {kQuery, kKey}) {
        if (const void* gains = problem.norm_weights[role])
          gains_[role][i] = static_cast<const T*>(gains)[column];
      }
    });
  }

  // Calls put(column, value) for the lane's columns.
  template <class Put>
  WS_DEVICE void turn(Role role, int head, Put put) const {
    const T* source = static_cast<const T*>(problem_.newest[role]) +
                      sequence_ * problem_.pitches[role] + head * problem_.head_size;
    float values[kCount] = {};
    each([&](int i, int column) { values[i] = to_float(source[column]); });
    if (role != kValue && problem_.norm_weights[role] != nullptr) {
      float squares = 0;
#pragma unroll
      for (const float value : values) squares = fmaf(value, value, squares);
      const float inverse =
          rsqrtf(__fdividef(warp_reduce<Sum>(squares), problem_.head_size) + problem_.eps);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] *= inverse * to_float(role == kQuery ? gains_[kQuery][i] : gains_[kKey][i]);
    }
    each([&](int i, int column) {
      const float sine = i % 2 == 0 ? -angles_[i + 1] : angles_[i];
      const float turned = values[i] * angles_[i / 2 * 2] + values[i ^ 1] * sine;
      put(column, from_float<T>(role == kValue ? values[i] : turned));
    });
  }

 private:
  static constexpr int kCount = Width / kWarpSize;

  template <class Visit>
  WS_DEVICE void each(Visit visit) const {
    const int half = problem_.head_size / 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int pair = i / 2 * kWarpSize + lane();
      if (pair < half) visit(i, pair + i % 2 * half);
    }
  }

  const StepProblem& problem_;
  int sequence_;
  float angles_[kCount] = {};
  T gains_[2][kCount] = {};
};

}  // namespace warpsmith::attention

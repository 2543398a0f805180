// One thread turns a pair's two sums, for one row of the input, into results.
#pragma once

#include "device/activations.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// It is made before the sums, so that its loads are not waited for.
template <class T>
class PairEnding {
 public:
  PairEnding() = default;

  WS_DEVICE PairEnding(const Problem& problem, int pair, int row) {
    Place places[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      places[half] = problem.place(pair, half);
      if (const void* bias = problem.weights[places[half].weight].bias)
        biases_[half] = static_cast<const T*>(bias)[places[half].row];
    }
    const int64_t offset = int64_t{row} * problem.output_pitch + places[0].column;
    target_ = static_cast<T*>(problem.output) + offset;
    distance_ = problem.ending == Ending::kGated ? 0 : places[1].column - places[0].column;
    if (const auto* residual = static_cast<const T*>(problem.residual)) {
      residuals_[0] = residual[offset];
      residuals_[1] = residual[offset + distance_];
    }
    if (problem.ending != Ending::kHeads) return;

    const Rotation& rotation = problem.rotation;
    if (places[0].weight < 2) {
      const float* angle = rotation.angles + int64_t{row} * rotation.head_size +
                           problem.span.divide_as<uint32_t>(pair).remainder;
      cosine_ = angle[0];
      sine_ = angle[distance_];
      is_rotated_ = true;
    }
    if (places[0].weight > 0) {
      target_ = static_cast<T*>(rotation.caches[places[0].weight - 1]) + places[0].row;
      slot_ = rotation.slots[row];
      is_cached_ = true;
    }
  }

  WS_DEVICE void finish(const Problem& problem, float2 sums) const {
    if (is_cached_ && (slot_ < 0 || slot_ >= problem.rotation.capacity)) return;
    float first = sums.x + to_float(biases_[0]);
    float second = sums.y + to_float(biases_[1]);
    if (problem.ending == Ending::kGated) first = Silu<T>::value(first) * second;
    if (is_rotated_) {
      const float turned = first * cosine_ - second * sine_;
      second = second * cosine_ + first * sine_;
      first = turned;
    }
    T* target = target_ + int64_t{slot_} * problem.weights[1].count;
    target[0] = from_float<T>(first + to_float(residuals_[0]));
    if (distance_ > 0) target[distance_] = from_float<T>(second + to_float(residuals_[1]));
  }

 private:
  T* target_ = nullptr;
  int distance_ = 0;  // to the second result, if there is one
  T biases_[2] = {};
  T residuals_[2] = {};
  float cosine_ = 1;
  float sine_ = 0;
  int slot_ = 0;
  bool is_rotated_ = false;
  bool is_cached_ = false;
};

}  // namespace warpsmith::projection

// One thread turns a pair's two accumulators, for one row of the input, into results.
#pragma once

#include "device/activations.cuh"
#include "kernels/projection/problem.h"

namespace warpsmith::projection {

// It is made before the sums, so that its loads are not waited for.
template <class T, bool MayKeep>
class PairEpilogue {
 public:
  PairEpilogue() = default;

  WS_DEVICE PairEpilogue(const Problem& problem, int pair, int row) {
    Place places[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      places[half] = problem.place(pair, half);
      if (const void* bias = problem.weights[places[half].weight].bias)
        biases_[half] = static_cast<const T*>(bias)[places[half].row];
    }
    const int64_t offset = int64_t{row} * problem.output_pitch + places[0].column;
    target_ = static_cast<T*>(problem.output) + offset;
    distance_ = problem.epilogue.gated ? 0 : places[1].column - places[0].column;
    if (const auto* residual = static_cast<const T*>(problem.epilogue.residual)) {
      residuals_[0] = residual[offset];
      residuals_[1] = residual[offset + distance_];
    }
  }

  WS_DEVICE bool is_idle() const { return target_ == nullptr; }

  WS_DEVICE void finish(const Problem& problem, float2 sums) const {
    float first = sums.x + to_float(biases_[0]);
    float second = sums.y + to_float(biases_[1]);
    if (MayKeep && __builtin_expect(problem.epilogue.kept != nullptr, 0))
      keep(problem, first, second);
    if (problem.epilogue.activates) {
      with_activation<T>(problem.epilogue.activation, [&](auto activation) {
        first = activation.value(first);
        if (!problem.epilogue.gated) second = activation.value(second);
      });
    }
    if (problem.epilogue.gated) first *= second;
    target_[0] = from_float<T>(first + to_float(residuals_[0]));
    if (distance_ > 0) target_[distance_] = from_float<T>(second + to_float(residuals_[1]));
  }

 private:
  WS_DEVICE void keep(const Problem& problem, float first, float second) const {
    T* kept = static_cast<T*>(problem.epilogue.kept) + (target_ - static_cast<T*>(problem.output));
    const int64_t results = int64_t{problem.batches.count} * problem.rows * problem.output_pitch;
    kept[problem.epilogue.gated ? results : distance_] = from_float<T>(second);
    kept[0] = from_float<T>(first);
  }

  T* target_ = nullptr;
  int distance_ = 0;  // to the second result, if there is one
  T biases_[2] = {};
  T residuals_[2] = {};
};

}  // namespace warpsmith::projection

#pragma once

#include "kernels/attention/softmax.cuh"

namespace warpsmith::attention {

// In decoding, a sample's rows are its heads' queries, head after head.
WS_DEVICE int64_t offset_of_row(const Problem& problem, const Heads& heads, int sample, int row) {
  return heads.offset(sample, row / problem.queries, row % problem.queries);
}

WS_DEVICE void keep_statistics(const Problem& problem, int sample, int row, float top, float sum) {
  if (problem.statistics == nullptr) return;
  *reinterpret_cast<float2*>(problem.statistics + problem.statistics_offset(sample, 0, row)) =
      Exponents(problem).statistics(top, sum);
}

}  // namespace warpsmith::attention

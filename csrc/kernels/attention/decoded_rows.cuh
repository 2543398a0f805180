#pragma once

#include "kernels/attention/softmax.cuh"

namespace warpsmith::attention {

// In decoding, a sample's rows are its heads' queries, head after head. Where the queries are
// packed, each head has room for problem.queries, of which the sample may use fewer.
struct DecodedRows {
  Span queries;

  WS_DEVICE DecodedRows(const Problem& problem, const Paging& paging, int sample)
      : queries{0, problem.queries} {
    if (paging.bundles != nullptr) {
      const int first = sample - paging.tokens;
      if (first < 0) {
        queries = {sample, 1};
      } else {
        const int most = smaller(paging.few, paging.tokens - first);
        queries = {first, larger(smaller(paging.bundles[first].count, most), 0)};
      }
    }
    if (paging.query_starts == nullptr) return;
    const int start = paging.query_starts[sample];
    const int end = paging.query_starts[sample + 1];
    const bool is_taken =
        start >= 0 && start <= end && end <= paging.tokens && end - start <= paging.few;
    queries = {start, is_taken ? end - start : 0};
  }

  WS_DEVICE bool has(const Problem& problem, int row) const {
    return row % problem.queries < queries.length;
  }
  WS_DEVICE int64_t offset(const Problem& problem, const Heads& heads, int sample, int row) const {
    return heads.offset(sample, row / problem.queries, queries.start + row % problem.queries);
  }
};

WS_DEVICE void keep_statistics(const Problem& problem, int sample, int row, float top, float sum) {
  if (problem.statistics == nullptr) return;
  *reinterpret_cast<float2*>(problem.statistics + problem.statistics_offset(sample, 0, row)) =
      Exponents(problem).statistics(top, sum);
}

}  // namespace warpsmith::attention

// The online softmax of a warp's 16 rows, and the same weights made again in the backward pass.
#pragma once

#include "device/reducers.cuh"
#include "kernels/attention/soft_cap.cuh"

namespace warpsmith::attention {

// A weight is 2^((score - top) factor). As a rule scores are plain dot products, and that is one
// multiply-add. With a bias they are scaled already, and the subtraction must come first: the
// lowest float is a common bias, and would overflow.
struct Exponents {
  float factor;
  bool biased;

  WS_DEVICE explicit Exponents(const Problem& problem, bool may_be_masked = true)
      : biased(may_be_masked && problem.mask.is_additive()) {
    factor = biased ? kLog2E : problem.scale * kLog2E;
  }

  WS_DEVICE explicit Exponents(float scale) : factor(scale * kLog2E), biased(false) {}

  // What turns weights under one top into those under a higher.
  WS_DEVICE float between(float top, float higher) const {
    if (top == minus_infinity()) return 0.0F;
    return ptx::exp2_approx(biased ? (top - higher) * factor
                                   : __fmul_rn(top, factor) - __fmul_rn(higher, factor));
  }

  // What Args::statistics keeps of a row.
  WS_DEVICE float2 statistics(float top, float sum) const {
    if (sum == 0) return {0.0F, -minus_infinity()};
    if (biased) return {top, __logf(sum)};
    return {0.0F, (__fmul_rn(top, factor) + __log2f(sum)) * (1 / kLog2E)};
  }
};

WS_DEVICE float inverse_or_zero(float sum) {
  return sum == 0 ? 0.0F : ptx::reciprocal_approx(sum);
}

struct OnlineSoftmax {
  // The top need only be near the maximum, and lags until weights would pass 2 to this power. So
  // most tiles need no shuffle, and leave the sums as they are.
  static constexpr float kLag = 8;

  float tops[2] = {minus_infinity(), minus_infinity()};
  float sums[2] = {};  // of this lane's columns alone, until finish()

  // Turns scores into weights. Returns whether the top moved, in all lanes alike; what was made
  // from earlier weights must then be multiplied by `corrections`.
  template <int Count>
  WS_DEVICE bool weigh(float (&scores)[Count], const Exponents& exponents,
                       float (&corrections)[2]) {
    const bool moves = follow(scores, exponents, corrections);
    exponentiate(scores, exponents);
    return moves;
  }

  // The first half of weigh(), which has all its branches.
  template <int Count>
  WS_DEVICE bool follow(const float (&scores)[Count], const Exponents& exponents,
                        float (&corrections)[2]) {
    float highest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < Count; ++i) highest[half_of(i)] = fmaxf(highest[half_of(i)], scores[i]);
    const float rise = fmaxf(highest[0] - tops[0], highest[1] - tops[1]);
    const bool moves = __any_sync(kEveryLane, rise * exponents.factor > kLag);
    if (moves) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = fmaxf(highest[half], tops[half]);
        top = fmaxf(top, shuffle_xor(top, 1));
        top = fmaxf(top, shuffle_xor(top, 2));
        corrections[half] = exponents.between(tops[half], top);
        sums[half] *= corrections[half];
        tops[half] = top;
      }
    }
    return moves;
  }

  template <int Count>
  WS_DEVICE void exponentiate(float (&scores)[Count], const Exponents& exponents) {
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      offsets[half] = tops[half] == minus_infinity() ? 0.0F : tops[half];
    if (exponents.biased) {
#pragma unroll
      for (int i = 0; i < Count; ++i) scores[i] -= offsets[half_of(i)];
    }
#pragma unroll
    for (float& offset : offsets)
      offset = exponents.biased ? 0.0F : __fmul_rn(offset, exponents.factor);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = ptx::exp2_approx(fmaf(scores[i], exponents.factor, -offsets[half_of(i)]));
      sums[half_of(i)] += scores[i];
    }
  }

  WS_DEVICE void finish(bool spoiled) {
    warp_reduce_each<Sum>(sums, kLanesInRow);
    if (spoiled) sums[0] = sums[1] = not_a_number();
  }

  // After finish(), and in only one of the parts of a row's keys. A sink is one more score, whose
  // value is zeros. `heads` are those of the lane's two rows.
  template <int Count>
  WS_DEVICE void add_sinks(const Sinks& sinks, const int (&heads)[2], const Exponents& exponents,
                           float (&output)[Count]) {
    if (sinks.data == nullptr) return;
    const float to_score = kLog2E * ptx::reciprocal_approx(exponents.factor);
    float corrections[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = load_as(sinks.dtype, sinks.data, heads[half]) * to_score;
      const float top = fmaxf(tops[half], sink);
      corrections[half] = exponents.between(tops[half], top);
      sums[half] = fmaf(sums[half], corrections[half], exponents.between(sink, top));
      tops[half] = top;
    }
    scale_rows(output, corrections);
  }

  template <int Count>
  WS_DEVICE void normalise(float (&output)[Count], float factor = 1) const {
    scale_rows(output, {inverse_or_zero(sums[0]) * factor, inverse_or_zero(sums[1]) * factor});
  }

  // In place of normalise(): one of the lane's rows, as Split::partial has it.
  template <int Count>
  WS_DEVICE void leave_partial(const float (&output)[Count], int half, float* partial,
                               int width) const {
    auto* pairs = reinterpret_cast<float2*>(partial);
#pragma unroll
    for (int i = 2 * half; i < Count; i += 4)
      pairs[(lane_column() + column_of(i)) / 2] = {output[i], output[i + 1]};
    leave_totals(half, partial + width);
  }

  WS_DEVICE void leave_totals(int half, float* totals) const {
    if (lane() % kLanesInRow == 0) *reinterpret_cast<float2*>(totals) = {tops[half], sums[half]};
  }

  // `row` is the warp's first.
  WS_DEVICE void keep(const Problem& problem, const Job& job, int row,
                      const Exponents& exponents) const {
    if (problem.statistics == nullptr) return;
    const int half = lane() % 2;
    const int query = row + lane_row(half);
    if (lane() % kLanesInRow >= 2 || query >= job.queries.length) return;
    const int64_t offset =
        problem.statistics_offset(job.sample, job.head, job.queries.start + query);
    *reinterpret_cast<float2*>(problem.statistics + offset) =
        exponents.statistics(half == 0 ? tops[0] : tops[1], half == 0 ? sums[0] : sums[1]);
  }
};

// The queries' terms, from the first that the warp's fragment has.
template <bool RowsAreKeys>
struct QueryTerms {
  const float* terms;
  int pitch;

  // Caps the scores. The cap's slope goes into the weights' gradients here, so that no register
  // holds it: differentiate() then takes from them the delta that is added back.
  template <class T, int Count>
  WS_DEVICE void cap(float (&scores)[Count], float (&gradients)[Count], float cap) const {
    if (cap == 0) return;
    const float inverse = ptx::reciprocal_approx(cap);
    each<Count>(kDelta, [&](int i, float delta) {
      const float share = tanh_for<T>(scores[i] * inverse);
      scores[i] = cap * share;
      gradients[i] = fmaf(gradients[i] - delta, fmaf(-share, share, 1), delta);
    });
  }

  // Scores become the forward pass's weights, normalised.
  template <int Count>
  WS_DEVICE void weigh(float (&scores)[Count], const Exponents& exponents) const {
    if (exponents.biased) each<Count>(kShift, [&](int i, float shift) { scores[i] -= shift; });
    each<Count>(kLogSum, [&](int i, float log_sum) {
      scores[i] = ptx::exp2_approx(fmaf(scores[i], exponents.factor, -log_sum));
    });
  }

  // The weights' gradients become the scaled scores'.
  template <int Count>
  WS_DEVICE void differentiate(float (&gradients)[Count], const float (&weights)[Count]) const {
    each<Count>(kDelta,
                [&](int i, float delta) { gradients[i] = weights[i] * (gradients[i] - delta); });
  }

 private:
  template <int Count, class Visit>
  WS_DEVICE void each(Term term, Visit visit) const {
    const float* line = terms + term * pitch;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float2 pair =
          RowsAreKeys ? *reinterpret_cast<const float2*>(line + lane_column() + column_of(i))
                      : float2{line[lane_row(0)], line[lane_row(1)]};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        visit(i + j, (RowsAreKeys ? j % 2 : j / 2) == 0 ? pair.x : pair.y);
    }
  }
};

}  // namespace warpsmith::attention

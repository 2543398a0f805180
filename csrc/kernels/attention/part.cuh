// A query's result over some of the keys, held by a warp, and the rule that joins two.
#pragma once

#include "device/activations.cuh"
#include "device/reducers.cuh"
#include "kernels/attention/decoded_rows.cuh"

namespace warpsmith::attention {

inline constexpr int kPartsInBatch = 8;

// A lane's N columns.
template <int N>
struct Part {
  float values[N] = {};
  float top = minus_infinity();
  float sum = 0;

  WS_DEVICE void read(const float* partial) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = partial[i * kWarpSize + lane()];
    top = partial[N * kWarpSize];
    sum = partial[N * kWarpSize + 1];
  }

  WS_DEVICE void write(float* partial) const {
#pragma unroll
    for (int i = 0; i < N; ++i) partial[i * kWarpSize + lane()] = values[i];
    if (lane() > 0) return;
    partial[N * kWarpSize] = top;
    partial[N * kWarpSize + 1] = sum;
  }

  // Those at first, first + pitch, and so on. A batch's loads are in flight together.
  template <int Batch = kPartsInBatch>
  WS_DEVICE void absorb(const float* first, int64_t pitch, int count, const Exponents& exponents) {
    for (; count > 0; count -= Batch, first += Batch * pitch) {
      Part parts[Batch];
      float highest = top;
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (i < count) parts[i].read(first + i * pitch);
      }
#pragma unroll
      for (const Part& part : parts) highest = fmaxf(highest, part.top);
      Part total{{}, highest};
      total.add(*this, exponents);
#pragma unroll
      for (const Part& part : parts) total.add(part, exponents);
      *this = total;
    }
  }

  // The same with fewer registers for each part, since one lane keeps its top and its sum.
  template <int Batch>
  WS_DEVICE void absorb_many(const float* first, int64_t pitch, int count,
                             const Exponents& exponents) {
    for (; count > 0; count -= Batch, first += Batch * pitch) {
      float2 own{minus_infinity(), 0};
      if (lane() < smaller(count, Batch))
        own = *reinterpret_cast<const float2*>(first + lane() * pitch + N * kWarpSize);
      float others[Batch][N] = {};
#pragma unroll
      for (int i = 0; i < Batch * N; ++i) {
        if (i / N < count) others[i / N][i % N] = first[i / N * pitch + i % N * kWarpSize + lane()];
      }
      Part total{{}, fmaxf(top, warp_reduce<Max>(own.x))};
      const float own_factor = exponents.between(own.x, total.top);
      total.sum = warp_reduce<Sum>(own.y * own_factor);
      total.add(*this, exponents);
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const float factor = __shfl_sync(kEveryLane, own_factor, i);
#pragma unroll
        for (int j = 0; j < N; ++j) total.values[j] = fmaf(others[i][j], factor, total.values[j]);
      }
      *this = total;
    }
  }

  WS_DEVICE void add(const Part& lower, const Exponents& exponents) {
    const float factor = exponents.between(lower.top, top);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = fmaf(lower.values[i], factor, values[i]);
    sum = fmaf(lower.sum, factor, sum);
  }

  template <class T>
  WS_DEVICE void gate_by(const T* gate, int width) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float z = to_float(gate[smaller(i * kWarpSize + lane(), width - 1)]);
      values[i] = sigmoid_gated<T>(values[i], z, 0).value;
    }
  }

  // Once it has absorbed all the others.
  template <class T>
  WS_DEVICE void store(T* row, int width) const {
    const float inverse = inverse_or_zero(sum);
    row += lane();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i * kWarpSize < width - lane()) row[i * kWarpSize] = from_float<T>(values[i] * inverse);
    }
  }

  // The same for any dtype, with the statistics. `offset` is the row's in the output.
  WS_DEVICE void finish(const Problem& problem, int sample, int row, int64_t offset) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int column = i * kWarpSize + lane();
      if (column >= problem.output.width) break;
      store_as(problem.dtype, problem.output.data, offset + column,
               values[i] * inverse_or_zero(sum));
    }
    if (lane() == 0) keep_statistics(problem, sample, row, top, sum);
  }
};

}  // namespace warpsmith::attention

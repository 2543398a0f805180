// From a thread's float32 sums to results in memory. Every kernel ends here.
#pragma once

#include "device/activations.cuh"
#include "device/block.cuh"
#include "device/strip.cuh"
#include "kernels/matmul/launchers.h"

namespace warpsmith::matmul {

// The kept sums are those that the activation sees.
enum class Target { kKept, kOutput };

// `place` knows where the sums belong, and has add_bias(sums), add_residual(sums) and store(sums).
// If the product is gated, read_ups(array) gives the sums at the same place in the second half.
template <class T, class Place, int Count, class ReadUps>
WS_DEVICE void run_epilogue(const Epilogue& epilogue, Target target, Place& place,
                            float (&sums)[Count], ReadUps read_ups) {
  if (epilogue.bias != nullptr) place.add_bias(sums);
  if (target == Target::kOutput) {
    if (__builtin_expect(epilogue.activates, 0)) {
      with_activation<T>(epilogue.activation, [&](auto activation) {
#pragma unroll
        for (float& sum : sums) sum = activation.value(sum);
      });
    }
    if (epilogue.gated) {
      float ups[Count];
      read_ups(ups);
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] *= ups[i];
    }
    if (epilogue.residual != nullptr) place.add_residual(sums);
  }
  place.store(sums);
}

// What is added to a strip of sums. It can be asked for before they are ready.
template <class T, int Width>
struct Addends {
  Pack<T, Width> bias{};
  Pack<T, Width> residual{};

  WS_DEVICE void load(const Problem& problem, int batch, int row, int column) {
    const int count = problem.n - column;
    if (const auto* all = static_cast<const T*>(problem.epilogue.bias))
      bias = load_strip<Width>(all + column, count);
    if (const auto* all = static_cast<const T*>(problem.epilogue.residual); all && row < problem.m)
      residual =
          load_strip<Width>(all + (int64_t{batch} * problem.m + row) * problem.n + column, count);
  }
};

// The place of `Width` adjacent sums of one row.
template <class T, int Width>
struct Strip {
  const Addends<T, Width>& addends;
  T* to;
  int count;  // up to the end of the row

  WS_DEVICE void add_bias(float (&sums)[Width]) const { add(sums, addends.bias); }
  WS_DEVICE void add_residual(float (&sums)[Width]) const { add(sums, addends.residual); }

  static WS_DEVICE void add(float (&sums)[Width], const Pack<T, Width>& pack) {
#pragma unroll
    for (int i = 0; i < Width; ++i) sums[i] += to_float(pack[i]);
  }

  WS_DEVICE void store(const float (&sums)[Width]) const { store_strip(to, sums, count); }
};

// Finished sums from (row, column) of the output on, and their ups if the product is gated.
template <class T, int Width>
WS_DEVICE void finish_strip(const Problem& problem, int batch, int row, int column,
                            const Pack<float, Width>& strip, const Pack<float, Width>& ups,
                            const Addends<T, Width>& addends) {
  const Epilogue& epilogue = problem.epilogue;
  const int64_t offset = (int64_t{batch} * problem.m + row) * problem.n + column;
  const auto run = [&](Target target, T* results, const Pack<float, Width>& pack) {
    float sums[Width];
    widen(pack, sums);
    const Strip<T, Width> place{addends, results + offset, problem.n - column};
    run_epilogue<T>(epilogue, target, place, sums, [&](auto& values) { widen(ups, values); });
  };
  // Out of line: a short kernel spends more time fetching this code than running it.
  if (__builtin_expect(epilogue.kept != nullptr, 0)) {
    T* kept = static_cast<T*>(epilogue.kept);
    run(Target::kKept, kept, strip);
    if (epilogue.gated) run(Target::kKept, kept + problem.batches * problem.m * problem.n, ups);
  }
  run(Target::kOutput, static_cast<T*>(epilogue.output), strip);
}

// Where a job that has a slice of K leaves the sums of one row of its tile.
WS_DEVICE float* partial_row(const Problem& problem, int partial, int row) {
  return problem.partials +
         (int64_t{partial} * problem.tiling.tile_rows + row) * 2 * problem.half_width();
}

// For (row, column) of a job's tile, and for the same place in its second half.
template <class T, int Width>
struct TileAddends {
  Addends<T, Width> first;
  Addends<T, Width> second;

  WS_DEVICE TileAddends(const Problem& problem, const Job& job, int row, int column) {
    if (job.partial >= 0) return;
    first.load(problem, job.batch, job.row + row, job.column + column);
    if (problem.epilogue.gated) return;
    second.load(problem, job.batch, job.row + row, job.column + column + problem.half_width());
  }
};

// The sums at those two places.
template <class T, int Width>
WS_DEVICE void finish_strips(const Problem& problem, const Job& job, int row, int column,
                             const Pack<float, Width>& first, const Pack<float, Width>& second,
                             const TileAddends<T, Width>& addends) {
  if (job.row + row >= problem.m || job.column + column >= problem.n) return;
  if (job.partial >= 0) {
    float* partials = partial_row(problem, job.partial, row) + column;
    *reinterpret_cast<Pack<float, Width>*>(partials) = first;
    *reinterpret_cast<Pack<float, Width>*>(partials + problem.half_width()) = second;
    return;
  }
  column += job.column;
  finish_strip<T>(problem, job.batch, job.row + row, column, first, second, addends.first);
  if (problem.epilogue.gated) return;
  finish_strip<T>(problem, job.batch, job.row + row, column + problem.half_width(), second, second,
                  addends.second);
}

template <class T, int Width>
WS_DEVICE void finish_strips(const Problem& problem, const Job& job, int row, int column,
                             const Pack<float, Width>& first, const Pack<float, Width>& second) {
  finish_strips<T, Width>(problem, job, row, column, first, second, {problem, job, row, column});
}

// A block asks L2 for its tile of the residual, so that the epilogue does not wait for memory.
template <class T>
WS_DEVICE void prefetch_residual(const Problem& problem, const Job& job) {
  constexpr int kLine = 128 / sizeof(T);
  const auto* residual = static_cast<const T*>(problem.epilogue.residual);
  const int row = job.row + threadIdx.x;
  if (residual == nullptr || threadIdx.x >= problem.tiling.tile_rows || row >= problem.m) return;
  const int end = smaller(job.column + problem.tiling.tile_columns, problem.n);
#pragma unroll 1
  for (int column = job.column; column < end; column += kLine)
    ptx::prefetch_to_l2(residual + (int64_t{job.batch} * problem.m + row) * problem.n + column);
}

// A block's sums, gathered in dynamic shared memory. However its threads held them, results then
// leave in whole rows, from one short loop.
template <int Rows, int Columns>
struct AccumulatorTile {
  static constexpr int kRows = Rows;
  static constexpr int kBytes = Rows * Columns * sizeof(float);

  // Swizzled, so that eight columns of four rows lie in different banks.
  static WS_DEVICE float& at(int row, int column) {
    return dynamic_shared<float>()[row * Columns + (column ^ row % 4 * 8)];
  }

  template <class T>
  static WS_DEVICE void prefetch(const Problem& problem, const Job& job) {
    prefetch_residual<T>(problem, job);
  }

  // These are the job's rows from `first_row` on. A thread takes `Width` columns of each half.
  template <class T, int Width = 4>
  static WS_DEVICE void finish(const Problem& problem, const Job& job, int first_row = 0) {
    constexpr int kStrips = Columns / 2 / Width;
    const int column = threadIdx.x % kStrips * Width;
    const int stride = blockDim.x / kStrips;
    int row = threadIdx.x / kStrips;
    // They are loaded a row ahead, since a store keeps later loads behind it.
    TileAddends<T, Width> next(problem, job, first_row + row, column);
    __syncthreads();
#pragma unroll 1
    for (; row < Rows; row += stride) {
      const TileAddends<T, Width> addends = next;
      if (row + stride < Rows) next = {problem, job, first_row + row + stride, column};
      finish_strips<T>(problem, job, first_row + row, column, load_pack<Width>(&at(row, column)),
                       load_pack<Width>(&at(row, Columns / 2 + column)), addends);
    }
  }
};

}  // namespace warpsmith::matmul

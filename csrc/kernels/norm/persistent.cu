// All three gradients in one sweep over the rows.
//
// One block stays on each SM, and its teams take rows in turn. A thread always has the same
// columns, so it adds up their weight and bias gradients in registers, and writes them once. Those
// sums leave room for few threads, so the next rows travel to shared memory meanwhile. A thread
// reads only what it copied itself. Memory bandwidth bounds it.
#include "device/block.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/norm/programs.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::norm {

// The rows are taken from the last back, since the kernel before has left its last ones in L2.
WS_DEVICE int64_t from_the_end(const GradientProblem& problem, int64_t count) {
  return larger<int64_t>(problem.rows - 1 - count, 0);
}

// Over a team: part of a warp, or whole warps. Turns alternate between two sets of slots, so one
// barrier a turn is enough.
WS_DEVICE float2 team_sums(float2 sums, int team, int line, int turn) {
  __shared__ float2 of_warp[2][kPersistentThreads / kWarpSize];
  sums = warp_reduce<SumOfPairs>(sums, team);
  if (team <= kWarpSize) return sums;
  if (threadIdx.x % kWarpSize == 0) of_warp[turn % 2][threadIdx.x / kWarpSize] = sums;
  __syncthreads();
  const int warps = team / kWarpSize;
  const int lanes = lanes_for(warps);
  const int warp = threadIdx.x & (lanes - 1);
  return warp_reduce<SumOfPairs>(warp < warps ? of_warp[turn % 2][line * warps + warp] : float2{},
                                 lanes);
}

// Each thread's packs of the gradient, the input and perhaps the addend, for several turns.
template <class T>
struct RowRing {
  const GradientProblem& problem;
  Pack<T>* slots;  // this thread's first
  int packs_per_thread;
  rows::Places<kVectorWidth<T>> places;

  WS_DEVICE int tensors() const { return problem.addend != nullptr ? 3 : 2; }
  WS_DEVICE Pack<T>& at(int stage, int tensor, int i) const {
    return slots[((stage * tensors() + tensor) * packs_per_thread + i) * blockDim.x];
  }

  WS_DEVICE void copy(int stage, int tensor, const void* data, int64_t start) const {
    const auto* row = reinterpret_cast<const Pack<T>*>(static_cast<const T*>(data) + start);
#pragma unroll
    for (int i = 0; i < kPersistentPacks; ++i) {
      if (places.exists(i)) ptx::copy_async_in_run(&at(stage, tensor, i), row + places.pack(i));
    }
  }

  WS_DEVICE void fetch(int stage, int64_t count) const {
    if (count < problem.rows) {
      const int64_t row = from_the_end(problem, count);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        copy(stage, i, problem.inputs[i].data, problem.inputs[i].row_start(row));
      if (tensors() == 3) copy(stage, 2, problem.addend, row * problem.width);
    }
    ptx::commit_copies();
  }

  WS_DEVICE void await_oldest() const {
    static_assert(kMostStages == 4);
    if (problem.stages == 2) ptx::wait_for_copy_groups<1>();
    if (problem.stages == 3) ptx::wait_for_copy_groups<2>();
    if (problem.stages == 4) ptx::wait_for_copy_groups<3>();
  }
};

// As floats, in vectors that neighbouring threads read with no bank conflicts.
template <class T>
struct SharedWeights {
  static constexpr int N = kVectorWidth<T>;
  Pack<float>* vectors;
  int packs;

  WS_DEVICE void fill(const rows::Parameter& weight) const {
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
      float values[N];
      rows::read_scale<T>(weight, pack * N, values);
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        vectors[i * packs + pack] = narrow<float>(reinterpret_cast<float (&)[4]>(values[4 * i]));
      }
    }
    __syncthreads();
  }

  WS_DEVICE void read(int pack, float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const Pack<float> vector = vectors[i * packs + pack];
      widen(vector, reinterpret_cast<float (&)[4]>(values[4 * i]));
    }
  }
};

template <class T, bool Centred>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    persistent(const __grid_constant__ GradientProblem problem, int packs_per_thread,
               float* partials) {
  constexpr int N = kVectorWidth<T>;
  constexpr int kParameters = Centred ? 2 : 1;
  const ColumnBlock& block = problem.block;
  const int line = block.line_of(threadIdx.x);
  const int packs = static_cast<int>(problem.width) / N;
  const rows::Places<N> places{0, block.column_of(threadIdx.x), block.across, packs};
  const SharedWeights<T> weights{dynamic_shared<Pack<float>>(), packs};
  Pack<T>* const stages = dynamic_shared<Pack<T>>() + packs * (N / 4);
  const RowRing<T> ring{problem, stages + threadIdx.x, packs_per_thread, places};
  const int rows_a_turn = gridDim.x * block.down;
  int64_t row = blockIdx.x * block.down + line;
  const auto statistics_of = [&](int64_t row) {
    return problem.statistics[from_the_end(problem, row)];
  };
  ptx::await_previous_grid();

#pragma unroll 1
  for (int stage = 0; stage < problem.stages; ++stage) ring.fetch(stage, row + stage * rows_a_turn);
  Statistics next = statistics_of(row);
  weights.fill(problem.weight);

  float totals[kParameters][kPersistentPacks][N] = {};
  for (int turn = 0, stage = 0; row - line < problem.rows; ++turn, row += rows_a_turn) {
    const RowGradient formula{{Centred ? next.mean : 0.0F, next.inverse_deviation}};
    next = statistics_of(row + rows_a_turn);
    // Calls visit(i, grad, weight, normed) for each of this thread's packs.
    const auto each_pack = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPersistentPacks; ++i) {
        if (row >= problem.rows || !places.exists(i)) continue;
        float grad[N];
        float weight[N];
        float normed[N];
        widen(Pack<T>(ring.at(stage, 0, i)), grad);
        widen(Pack<T>(ring.at(stage, 1, i)), normed);
        weights.read(places.pack(i), weight);
#pragma unroll
        for (float& x : normed) x = formula.normed(x);
        visit(i, grad, weight, normed);
      }
    };
    ring.await_oldest();

    float2 sums = SumOfPairs::identity();
    each_pack([&](int i, auto& grad, auto& weight, auto& normed) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        sums = formula.push(sums, grad[j] * weight[j], normed[j]);
        totals[0][i][j] = fmaf(grad[j], normed[j], totals[0][i][j]);
        if constexpr (Centred) totals[1][i][j] += grad[j];
      }
    });
    if constexpr (!Centred) sums.x = 0.0F;
    const float2 means = formula.means(problem, team_sums(sums, block.across, line, turn));

    T* output = static_cast<T*>(problem.output) + from_the_end(problem, row) * problem.width;
    each_pack([&](int i, auto& grad, auto& weight, auto& normed) {
      float results[N];
      widen(ring.tensors() == 3 ? ring.at(stage, 2, i) : Pack<T>{}, results);
#pragma unroll
      for (int j = 0; j < N; ++j)
        results[j] = formula.gradient(means, grad[j] * weight[j], normed[j], results[j]);
      store_pack(output + places.position(i), narrow<T>(results));
    });
    ring.fetch(stage, row + problem.stages * rows_a_turn);
    stage = stage + 1 < problem.stages ? stage + 1 : 0;
  }

#pragma unroll
  for (int parameter = 0; parameter < kParameters; ++parameter) {
#pragma unroll
    for (int i = 0; i < kPersistentPacks; ++i) {
      if (i >= packs_per_thread) break;
      __syncthreads();
      column_reduce<Sum>(totals[parameter][i], block, reinterpret_cast<float*>(stages));
      if (line > 0 || !places.exists(i)) continue;
      float* partial = partials + problem.partial(blockIdx.x, parameter) + places.position(i);
#pragma unroll
      for (int j = 0; j < N; j += 4) {
        store_pack(partial + j,
                   narrow<float>(reinterpret_cast<float (&)[4]>(totals[parameter][i][j])));
      }
    }
  }
}

Status launch_persistent(const GradientPlan& plan, float* partials, Stream stream) {
  const LaunchShape shape{plan.problem.parts, plan.threads, plan.shared_bytes};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return launch_kernel(
        "norm::persistent", plan.problem.centred ? persistent<T, true> : persistent<T, false>,
        shape.starting_early(), stream, plan.problem, plan.packs_per_thread, partials);
  });
}

}  // namespace warpsmith::norm

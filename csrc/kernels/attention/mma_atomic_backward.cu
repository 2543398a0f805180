// The backward pass of a plain call on mma.sync, in five GEMMs as wgmma's is. Shared memory's
// bandwidth bounds it on Hopper, and the tensor cores do on older GPUs.
//
// A block owns some keys, with their dK and dV in its warps' registers. The queries and dO pass by
// in tiles. A warp computes Pᵀ and dSᵀ for its 16 keys, adds to dV and dK, and leaves dSᵀ in shared
// memory. During the next tile the warps multiply all of that by K, and add their parts of dQ to
// float32 sums in global memory, atomically.
#include "device/block.cuh"
#include "device/fragment_tile.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/attention/engines.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {
namespace atomic {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

template <class Element, int Width>
struct Shared {
  using T = Element;
  using Engine = MmaEngine<T, Width>;
  static constexpr int kWidth = Width;
  static constexpr int kKeys = AtomicTiles{Width}.keys();
  static constexpr int kQueries = AtomicTiles{Width}.queries();
  static constexpr bool kSplitsRoles = AtomicTiles{Width}.splits_roles();

  // The keys, and then the values. Where those go on to registers, they only pass through `stages`.
  T keys[(kSplitsRoles ? 2 : 1) * kKeys * Width];
  T stages[2][2 * kQueries * Width];  // of the queries and dO
  FragmentTile<T, kQueries, kKeys, /*Transposed=*/true> of_scores[2];
  float terms[2][kTerms * kQueries];
  float weights[kSplitsRoles ? kKeys * kQueries : 1];
  // The accumulators leave these no registers. The last three are of the current head of queries.
  Job job;
  Band band;
  int64_t query_start;
  int64_t of_output_start;
  int64_t first_tile;

  WS_DEVICE T* values() { return kSplitsRoles ? keys + kKeys * Width : stages[0]; }
  // The warp's first key, among the block's.
  static WS_DEVICE int warp_row() { return threadIdx.x / kWarpSize * kWarpRows % kKeys; }
};

// What a warp works on: one tile of one head of queries.
template <class S>
struct Step {
  using T = typename S::T;
  static constexpr int kCount = S::kQueries / 2;
  const GradientProblem& problem;
  S& shared;
  Tile tile;
  int stage;
  int head;

  WS_DEVICE const T* queries() const { return shared.stages[stage]; }
  WS_DEVICE const T* of_outputs() const { return queries() + S::kQueries * S::kWidth; }
  WS_DEVICE QueryTerms<true> terms() const { return {shared.terms[stage], S::kQueries}; }

  WS_DEVICE void hide(float (&scores)[kCount]) const {
    const Job& job = shared.job;
    const int row = job.row + S::warp_row();
    const bool is_whole = !tile.altered && row + kWarpRows <= job.keys.length;
    if (is_whole && is_inside(shared.band, row, kWarpRows, tile.column, S::kQueries)) return;
    MaskRows<T, true>{problem, job.sample, head, row}.template apply<true>(scores, tile);
    hide_outside(scores, shared.band, row, tile.column);
    hide_missing_rows(scores, job.keys.length - row);
  }

  WS_DEVICE void weigh(float (&scores)[kCount]) const {
    terms().weigh(scores, Exponents(problem.scale));
  }

  // Turns dPᵀ into dSᵀ, and leaves a copy for dQ.
  WS_DEVICE void differentiate(float (&gradients)[kCount], const float (&weights)[kCount]) const {
    terms().differentiate(gradients, weights);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float pair[2] = {gradients[i], gradients[i + 1]};
      T* line =
          shared.of_scores[stage].at(lane_column() + column_of(i), S::warp_row() + lane_row(0));
      *reinterpret_cast<Pack<T, 2>*>(line + half_of(i) * 8 * S::kQueries) = narrow<T>(pair);
    }
  }
};

// The second warp of each scheduler. It adds to dQ at the other end of a step than the first, so
// that one's GEMMs run during the other's exponentials.
WS_DEVICE bool is_second_warp() {
  return threadIdx.x >= kThreads / 2;
}

template <class S>
WS_DEVICE void store_gradients(const GradientProblem& problem, const S& shared, bool of_keys,
                               float (&sums)[S::kWidth / 2]) {
  const Job& job = shared.job;
  if (of_keys) scale_rows(sums, {problem.scale, problem.scale});
  store_rows<typename S::Engine>(sums, of_keys ? problem.of_key : problem.of_value, problem.dtype,
                                 job, job.keys, job.row + S::warp_row());
}

// A warp has both dK and dV of its keys. It also holds their values, and narrow keys themselves.
template <class S>
class BothGradients {
 public:
  WS_DEVICE explicit BothGradients(S& shared)
      : keys_(shared.keys + S::warp_row() * S::kWidth),
        values_(shared.values() + S::warp_row() * S::kWidth) {}

  WS_DEVICE void add(const Step<S>& step) {
    float weights[1][Step<S>::kCount];
    float gradients[1][Step<S>::kCount];
    Engine::template multiply<8>(weights, keys_, step.queries());
    step.hide(weights[0]);
    Engine::multiply(gradients, values_, step.of_outputs());
    step.weigh(weights[0]);
    Engine::accumulate(of_values_, weights, step.of_outputs());
    step.differentiate(gradients[0], weights[0]);
    Engine::accumulate(of_keys_, gradients, step.queries());
  }

  WS_DEVICE void store(const GradientProblem& problem, const S& shared) {
    store_gradients(problem, shared, /*of_keys=*/true, of_keys_[0]);
    store_gradients(problem, shared, /*of_keys=*/false, of_values_[0]);
  }

 private:
  using Engine = typename S::Engine;
  using Held = typename Engine::template HeldRows<1>;

  std::conditional_t<S::kWidth == 64, Held, const typename S::T*> keys_;
  Held values_;
  float of_keys_[1][S::kWidth / 2] = {};
  float of_values_[1][S::kWidth / 2] = {};
};

// For wide heads, where one gradient fills a warp's registers. Two warps share 16 keys. The first
// computes Pᵀ and has dV. The second computes dPᵀ, gets Pᵀ through shared memory, and has dK.
template <class S>
class OneGradient {
 public:
  WS_DEVICE explicit OneGradient(S&) {}

  WS_DEVICE void add(const Step<S>& step) {
    constexpr int kCount = Step<S>::kCount;
    const bool has_keys = is_second_warp();
    const auto* own =
        (has_keys ? step.shared.values() : step.shared.keys) + S::warp_row() * S::kWidth;
    float tile[1][kCount];
    Engine::template multiply<8>(tile, own, has_keys ? step.of_outputs() : step.queries());
    float* passed = step.shared.weights + S::warp_row() * S::kQueries + lane();
    const int barrier = 1 + S::warp_row() / kWarpRows;
    if (has_keys) {
      ptx::barrier_wait(barrier, 2 * kWarpSize);
      float weights[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) weights[i] = passed[i * kWarpSize];
      step.differentiate(tile[0], weights);
    } else {
      step.hide(tile[0]);
      step.weigh(tile[0]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) passed[i * kWarpSize] = tile[0][i];
      ptx::barrier_arrive(barrier, 2 * kWarpSize);
    }
    Engine::accumulate(sums_, tile, has_keys ? step.queries() : step.of_outputs());
  }

  WS_DEVICE void store(const GradientProblem& problem, const S& shared) {
    store_gradients(problem, shared, /*of_keys=*/is_second_warp(), sums_[0]);
  }

 private:
  using Engine = typename S::Engine;
  float sums_[1][S::kWidth / 2] = {};
};

// dQ += dS K, for the tile of queries from `query` on. Each warp has 16 rows of some columns.
template <class S>
WS_DEVICE void add_query_gradients(const GradientProblem& problem, const S& shared, int stage,
                                   unsigned query) {
  constexpr int kDown = S::kQueries / kWarpRows;
  constexpr int kColumns = S::kWidth / (kWarps / kDown);
  constexpr int kTileRows = queries_in_sums(S::kWidth);
  const int row = threadIdx.x / kWarpSize % kDown * kWarpRows;
  const int column = threadIdx.x / kWarpSize / kDown * kColumns;
  float part[kColumns / 8][4] = {};
#pragma unroll
  for (int k = 0; k < S::kKeys; k += 16) {
    uint32_t left[4];
    shared.of_scores[stage].load(left, row, 0, k);
#pragma unroll
    for (int j = 0; j < kColumns / 8; j += 2) {
      uint32_t right[4];
      S::Engine::template load<true>(right, shared.keys, k, column + 8 * j);
      ptx::mma<typename S::T>(part[j], left, right[0], right[1]);
      ptx::mma<typename S::T>(part[j + 1], left, right[2], right[3]);
    }
  }
  // As query_gradients() in terms.cu reads them.
  const int patch = (column / kPanelWidth * kTileRows + query % kTileRows + row) / kWarpRows;
  float* sums = problem.query_sums + (shared.first_tile + query / kTileRows) * kQuerySumsATile +
                (patch * kPanelWidth + column % kPanelWidth) * kWarpRows + lane();
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) atomicAdd(sums + i * kWarpSize, part[i / 4][i % 4]);
}

template <class S>
WS_DEVICE void fetch_queries(const GradientProblem& problem, S& shared, unsigned query, int stage) {
  constexpr int kTileRows = queries_in_sums(S::kWidth);
  const auto copy = [&](int which, const Heads& heads, int64_t start) {
    copy_tile<typename S::Engine, S::kQueries, kThreads>(
        shared.stages[stage] + which * S::kQueries * S::kWidth, heads, problem.dtype, start,
        shared.band.columns, query);
  };
  copy(0, problem.query, shared.query_start);
  copy(1, problem.of_output, shared.of_output_start);
  if (const unsigned i = 4 * threadIdx.x; i < kTerms * S::kQueries) {
    const int64_t line = (shared.first_tile + query / kTileRows) * kTerms + i / S::kQueries;
    const float* source = problem.terms + line * kTileRows + query % kTileRows + i % S::kQueries;
    ptx::copy_async_zero_filled(shared.terms[stage] + i, source, kVectorBytes);
  }
}

// Adds what one head of queries gives.
template <class S, class Gradients>
WS_DEVICE void walk_queries(const GradientProblem& problem, S& shared, int head,
                            Gradients& gradients) {
  const Job& job = shared.job;
  __syncthreads();
  if (threadIdx.x == 0) {
    shared.query_start = problem.query.offset(job.sample, head, job.queries.start);
    shared.of_output_start = problem.of_output.offset(job.sample, head, job.queries.start);
    shared.first_tile = problem.query_tile<queries_in_sums(S::kWidth)>(job, head, 0);
  }
  __syncthreads();
  TileWalk<S::kKeys, S::kQueries, /*RowsAreKeys=*/true, /*Masked=*/true> walk(problem, job, head);
  Tile tile = walk.next();
  if (tile) fetch_queries(problem, shared, tile.column, 0);
  for (int stage = 0, last = -1;; stage = 1 - stage) {
    // Past the barrier this tile is whole, and so is the last one's dSᵀ.
    ptx::wait_for_copies();
    __syncthreads();
    if (last >= 0 && (is_second_warp() || !tile))
      add_query_gradients(problem, shared, 1 - stage, last);
    if (!tile) return;
    const Tile next = walk.next();
    if (next) fetch_queries(problem, shared, next.column, 1 - stage);
    gradients.add({problem, shared, tile, stage, head});
    if (last >= 0 && !is_second_warp()) add_query_gradients(problem, shared, 1 - stage, last);
    last = tile.column;
    tile = next;
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
    backward(const __grid_constant__ GradientProblem problem) {
  if constexpr (kCodeCapability >= 80) {
    S& shared = *dynamic_shared<S>();
    const Job& job = shared.job;
    ptx::await_previous_grid();
    if (threadIdx.x == 0) {
      shared.job = problem.by_keys.job(problem, blockIdx.x);
      shared.band = problem.band(job, /*rows_are_keys=*/true);
    }
    __syncthreads();
    if (job.row < 0) return;

    const auto copy = [&](typename S::T* target, const Heads& heads) {
      copy_tile<typename S::Engine, S::kKeys, kThreads>(target, heads, problem.dtype, job.sample,
                                                        job.head, job.keys, job.row);
    };
    copy(shared.keys, problem.key);
    copy(shared.values(), problem.value);
    ptx::wait_for_copies();
    __syncthreads();
    std::conditional_t<S::kSplitsRoles, OneGradient<S>, BothGradients<S>> gradients(shared);
    // A head of keys takes gradients from every head of queries in its group.
    for (int head = job.head * problem.group; head < (job.head + 1) * problem.group; ++head)
      walk_queries(problem, shared, head, gradients);
    gradients.store(problem, shared);
  }
}

}  // namespace atomic

Status launch_atomic_mma(const GradientPlan& plan, Stream stream) {
  return dispatch_engine</*TensorCores=*/true>(plan.problem.dtype, plan.width, [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    using S = atomic::Shared<typename Engine::Element, Engine::kWidth>;
    static_assert(sizeof(S) <= AtomicTiles{Engine::kWidth}.shared_bytes());
    const LaunchShape shape{plan.problem.by_keys.jobs, atomic::kThreads, sizeof(S)};
    return launch_kernel("attention::mma", atomic::backward<S>, shape.starting_early(), stream,
                         plan.problem);
  });
}

}  // namespace warpsmith::attention

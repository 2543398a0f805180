// Hopper's backward pass, in five products. backward.cuh has the formulas.
//
// A block keeps 128 keys and values, 64 for each consumer warpgroup, and their gradients stay in
// registers while the queries pass through. The scores are made transposed, so that Pᵀ and dSᵀ are
// left operands as they stand. dQ needs all 128 keys of dS: the groups meet in shared memory, and
// each makes half. TMA then adds that to float32 sums in global memory, in no fixed order.
#include "kernels/attention/wgmma_tiles.cuh"

namespace warpsmith::attention {

inline constexpr int kBackwardWarps = 8;
inline constexpr int kBackwardThreads = 3 * kWarpgroupSize;
inline constexpr int kBackwardStages = 2;
inline constexpr int kWarpSums = kQuerySumsATile / kBackwardWarps;

// A block's shared memory.
template <int Width, Scores Kind, bool Drops = false>
struct Backward {
  static constexpr int kWidth = Width;
  static constexpr bool kMasked = Kind >= Scores::kMasked;
  static constexpr bool kTakesAny = Kind == Scores::kAny;
  static constexpr bool kDrops = Drops;  // dropout, without the rest of kAny
  static constexpr int kQueries = queries_in_sums(larger(Width, kPanelWidth));
  static constexpr int kQuerySums = smaller(Width, kPanelWidth) / 2;  // of a thread

  Panels<kWgmmaKeys, Width> keys;
  Panels<kWgmmaKeys, Width> values;
  Panels<kQueries, Width> queries[kBackwardStages];
  Panels<kQueries, Width> of_outputs[kBackwardStages];
  // Steps alternate between the two, so one barrier a step is enough.
  Panels<kWgmmaKeys, kQueries> of_scores[2];
  float4 of_queries[kBackwardWarps][kWarpSums / 4];
  float terms[kBackwardStages][kTerms * kQueries];
  PipelineBarriers barriers;
  uint64_t keys_landed;
  Step steps[kBackwardStages];
  int heads[kBackwardStages];
  float* sums[kBackwardStages];
  Job job;
};

template <class S>
WS_DEVICE void produce(const GradientProblem& problem, const BackwardMaps& maps, S& shared,
                       Pipeline& ring) {
  const Job& job = shared.job;
  if (ptx::is_elected()) {
    const ptx::Corner at = corner_of<true>(problem, job, job.head, job.row);
    shared.keys.load(maps.key, at, &shared.keys_landed);
    shared.values.load(maps.value, at, &shared.keys_landed);
    ptx::mbarrier_arrive_expecting(&shared.keys_landed, 2 * sizeof(shared.keys));
  }
  for (int head = job.head * problem.group; head < (job.head + 1) * problem.group; ++head) {
    TileWalk<kWgmmaKeys, S::kQueries, /*RowsAreKeys=*/true, S::kMasked> walk(problem, job, head);
    const int64_t first_tile = problem.query_tile(job, head, 0);
    while (const Tile tile = walk.next()) {
      const int64_t index = first_tile + tile.column / S::kQueries;
      const ptx::Corner at = corner_of<false>(problem, job, head, tile.column);
      uint64_t* barrier = ring.acquire();
      if (const int stage = ring.stage(); ptx::is_elected()) {
        shared.steps[stage] = Step::of(tile);
        shared.heads[stage] = head;
        shared.sums[stage] = problem.query_sums + index * kQuerySumsATile;
        shared.queries[stage].load(maps.query, at, barrier);
        shared.of_outputs[stage].load(maps.of_output, at, barrier);
        ptx::tma_load_range(shared.terms[stage], problem.terms + index * kTerms * S::kQueries,
                            sizeof(shared.terms[0]), barrier);
        ptx::mbarrier_arrive_expecting(barrier,
                                       2 * sizeof(shared.queries[0]) + sizeof(shared.terms[0]));
      }
      ring.advance();
    }
  }
  uint64_t* barrier = ring.acquire();
  if (!ptx::is_elected()) return;
  shared.steps[ring.stage()] = {Step::kStop};
  ptx::mbarrier_arrive(barrier);
}

// This group's part of dS K: half of the columns or, for narrow heads, half of the queries.
template <class T, class S>
WS_DEVICE void start_query_gradients(float (&sums)[S::kQuerySums], const S& shared, int turn,
                                     int group) {
  const auto a = shared.of_scores[turn].template operand<true>();
  const auto b = shared.keys.template operand<true>();
  const int query = S::kWidth <= kPanelWidth ? group * kGroupRows : 0;
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kWgmmaKeys; k += 16)
    ptx::wgmma<T, true, true>(sums, a.at(query, k), b.at(group * kGroupRows - query, k), k > 0);
  ptx::wgmma_commit();
}

// As the registers hold them. query_gradients() in terms.cu puts them in order.
template <int Count>
WS_DEVICE void add_to_sums(float* sums, float4* staging, const float (&gradients)[Count]) {
  await_stores();
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    staging[i / 4 * kWarpSize + lane()] = {gradients[i], gradients[i + 1], gradients[i + 2],
                                           gradients[i + 3]};
  ptx::tma_fence_shared_writes();
  __syncwarp();
  if (ptx::is_elected()) ptx::tma_add_range(sums, staging, kWarpSize * sizeof(gradients));
}

template <class T, class S>
WS_DEVICE void consume(const GradientProblem& problem, const BackwardMaps& maps, S& shared,
                       Pipeline& ring, int warp) {
  const Job& job = shared.job;
  const int group = warp / 4;
  const int row = job.row + warp * kWarpRows;
  const Band band = problem.band(job, /*rows_are_keys=*/true);
  const int keys_left = job.keys.length - row;
  const Exponents exponents(problem, S::kMasked);
  float of_keys[S::kWidth / 2] = {};
  float of_values[S::kWidth / 2] = {};
  ptx::mbarrier_wait(&shared.keys_landed, 0);

  for (int turn = 0;; turn ^= 1, ring.advance()) {
    ring.wait_until_full();
    const int stage = ring.stage();
    const Step step = shared.steps[stage].read();
    if (step.has(Step::kStop)) break;
    float weights[S::kQueries / 2];
    float gradients[S::kQueries / 2];
    start_scores<T>(weights, shared.keys, group * kGroupRows, shared.queries[stage]);
    start_scores<T>(gradients, shared.values, group * kGroupRows, shared.of_outputs[stage]);

    const bool drops = S::kDrops || (S::kTakesAny && problem.dropout.is_on());
    KeptWeights<S::kQueries / 2, /*RowsAreKeys=*/true> kept;
    if (drops) kept.draw(problem, job.sample, shared.heads[stage], row, step.tile().column);

    const QueryTerms<true> terms{shared.terms[stage], S::kQueries};
    ptx::wgmma_wait<S::kTakesAny ? 0 : 1>();
    pin(weights);
    if constexpr (S::kTakesAny) {
      pin(gradients);
      if (drops) kept.drop_others(gradients, problem.dropout.factor);
      terms.cap<T>(weights, gradients, problem.cap);
    }
    if constexpr (S::kMasked)
      MaskRows<T, true>{problem, job.sample, shared.heads[stage], row}.apply(weights, step.tile());
    hide_outside(weights, band, row, step.tile().column);
    hide_missing_rows(
        weights,
        S::kTakesAny || S::kDrops ? job.keys.length - row : keys_left);  // no register
    terms.weigh(weights, exponents);
    pin(weights);
    ptx::wgmma_wait<0>();
    pin(gradients);
    if constexpr (S::kDrops) kept.drop_others(gradients, problem.dropout.factor);
    terms.differentiate(gradients, weights);
    if constexpr (S::kTakesAny) {
      add_to_mask_gradient<true>(problem, gradients, job.sample, shared.heads[stage], row,
                                 step.tile().column);
    }

    uint32_t rounded_weights[S::kQueries / 16][4];
    uint32_t rounded_gradients[S::kQueries / 16][4];
    round_to_operands<T>(weights, rounded_weights);
    if (drops) kept.drop_others(rounded_weights);
    round_to_operands<T>(gradients, rounded_gradients);
    start_sums<T>(of_values, rounded_weights, shared.of_outputs[stage], true);
    shared.of_scores[turn].write(warp * kWarpRows, rounded_gradients);
    ptx::barrier_wait(1, 2 * kWarpgroupSize);
    float of_queries[S::kQuerySums];
    start_query_gradients<T>(of_queries, shared, turn, group);
    start_sums<T>(of_keys, rounded_gradients, shared.queries[stage], true);

    ptx::wgmma_wait<1>();
    pin(of_queries);
    add_to_sums(shared.sums[stage] + warp * kWarpSums, shared.of_queries[warp], of_queries);
    ptx::wgmma_wait<0>();
    release_by_lanes(shared.barriers, stage);
  }

  // The results leave through the keys' and the values' places, once the other group has done.
  pin(of_keys);
  pin(of_values);
  const ptx::Corner at = corner_of<true>(problem, job, job.head, row);
  if (S::kTakesAny || S::kDrops)
    scale_rows(of_values, {problem.dropout.factor, problem.dropout.factor});
  shared.values.template store<T>(warp * kWarpRows, of_values, maps.of_value, at);
  scale_rows(of_keys, {problem.scale, problem.scale});
  ptx::barrier_wait(1, 2 * kWarpgroupSize);
  shared.keys.template store<T>(warp * kWarpRows, of_keys, maps.of_key, at);
  await_stores();
}

template <class T, class S>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    wgmma_backward(const __grid_constant__ GradientProblem problem,
                   const __grid_constant__ BackwardMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  if (threadIdx.x < 6) ptx::tma_prefetch_map((&maps.query)[threadIdx.x]);
  ptx::await_previous_grid();
  if (threadIdx.x == kWarpSize) {
    shared.job = problem.by_keys.job(problem, blockIdx.x);
    ptx::mbarrier_init(&shared.keys_landed, 1);
  }
  Pipeline ring(shared.barriers, kBackwardStages, /*producers=*/1, kBackwardWarps * kWarpSize,
                /*cluster=*/1);
  if (shared.job.row < 0) return;
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / kWarpSize, 0);
  if (warp >= kBackwardWarps) {
    ptx::give_up_registers<24>();
    if (warp == kBackwardWarps) produce(problem, maps, shared, ring);
  } else {
    ptx::claim_registers<240>();
    consume<T>(problem, maps, shared, ring, warp);
  }
}

template <class S>
Status launch_shape(const GradientProblem& problem, const BackwardMaps& maps, Stream stream) {
  static_assert(sizeof(S) <= kHopperSharedBytes);
  const LaunchShape shape{problem.by_keys.jobs, kBackwardThreads, sizeof(S)};
  const bool is_half = problem.dtype == DType::kFloat16;
  return launch_kernel("attention::wgmma",
                       is_half ? wgmma_backward<Half, S> : wgmma_backward<BFloat16, S>,
                       shape.starting_early(), stream, problem, maps);
}

template <int Width>
Status launch_width(const GradientProblem& problem, const BackwardMaps& maps, Stream stream) {
  switch (scores_of(problem)) {
    case Scores::kPlain:
      return launch_shape<Backward<Width, Scores::kPlain>>(problem, maps, stream);
    case Scores::kMasked:
      return launch_shape<Backward<Width, Scores::kMasked>>(problem, maps, stream);
    default:
      return launch_shape<Backward<Width, Scores::kAny>>(problem, maps, stream);
  }
}

Status launch_wgmma(const GradientPlan& plan, const BackwardMaps& maps, Stream stream) {
  const GradientProblem& problem = plan.problem;
  if (larger(problem.query.width, problem.value.width) <= 32 &&
      scores_of(problem) == Scores::kPlain)
    return launch_shape<Backward<32, Scores::kPlain>>(problem, maps, stream);
  // The models that train with dropout have heads of 64. Without kAny's code, the exponentials
  // overlap the second product.
  if (plan.width == 64 && problem.dropout.is_on() && problem.cap == 0 &&
      problem.of_mask.data == nullptr) {
    return problem.mask.data == nullptr
               ? launch_shape<Backward<64, Scores::kPlain, true>>(problem, maps, stream)
               : launch_shape<Backward<64, Scores::kMasked, true>>(problem, maps, stream);
  }
  return (plan.width == 64 ? launch_width<64> : launch_width<128>)(problem, maps, stream);
}

}  // namespace warpsmith::attention

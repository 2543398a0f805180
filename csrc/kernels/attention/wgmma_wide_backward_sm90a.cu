// Hopper's backward pass for heads of up to 256, in two launches. backward.cuh has the formulas.
//
// At this width, one gradient of 64 rows fills a warpgroup's registers. A block could hold only 64
// keys, and adding its part of dQ atomically would move as many bytes as all its loads. So one
// launch makes dK and dV, and a second makes P and dP again for dQ. That is seven GEMMs for five,
// but there are no float32 sums to clear and to round, and every run gives the same bits.
#include "kernels/attention/wgmma_tiles.cuh"

namespace warpsmith::attention {
namespace wide {

constexpr int kConsumerWarps = 8;
constexpr int kConsumers = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumers + kWarpgroupSize;
constexpr int kColumns = kGroupRows;
constexpr int kCount = kColumns / 2;  // of a thread's scores

using Columns = Panels<kColumns, kWidestHead>;
using Sums = float[kWidestHead / 2];

WS_DEVICE void stop(Pipeline& ring, Step* steps) {
  uint64_t* barrier = ring.acquire();
  if (!ptx::is_elected()) return;
  steps[ring.stage()] = {Step::kStop};
  ptx::mbarrier_arrive(barrier);
}

// sums += fragment columns. The other warpgroup has the tensor cores while this one waits.
template <class T>
WS_DEVICE void accumulate(Sums& sums, const float (&fragment)[kCount], const Columns& columns) {
  uint32_t words[kCount / 8][4];
  round_to_operands<T>(fragment, words);
  start_sums<T>(sums, words, columns, true);
  ptx::wgmma_wait<0>();
}

// A block owns 64 keys, and its warpgroups have different roles. The first makes Pᵀ and has dV. The
// second makes dPᵀ, gets Pᵀ through shared memory, and has dK.
template <class T, bool Plain>
struct ByKeys {
  static constexpr bool kRowsAreKeys = true;

  Panels<kWideKeys, kWidestHead> own[2];  // the keys and the values
  Columns tiles[2][2];
  float4 passed[2][4][kCount / 4][kWarpSize];
  float terms[2][kTerms * kColumns];
  PipelineBarriers barriers;
  uint64_t own_landed;
  Step steps[4];
  int heads[2];
  Job job;

  // A step takes two stages of the ring. Its queries are needed before its dO, but are done with
  // later. So the two change places on every lap, and the first stage to be freed is dO's.
  WS_DEVICE Columns& queries_at(int slot) { return tiles[slot / 2 % 2][slot / 4]; }
  WS_DEVICE Columns& of_outputs_at(int slot) { return tiles[slot / 2 % 2][1 - slot / 4]; }

  struct Rings {
    Pipeline ring;
    WS_DEVICE explicit Rings(ByKeys& shared)
        : ring(shared.barriers, 4, /*producers=*/1, kConsumers, /*cluster=*/1) {}
  };

  WS_DEVICE void produce(const GradientProblem& problem, const BackwardMaps& maps, Rings& rings) {
    Pipeline& ring = rings.ring;
    if (ptx::is_elected()) {
      const ptx::Corner at = corner_of<true>(problem, job, job.head, job.row);
      own[0].load(maps.key, at, &own_landed);
      own[1].load(maps.value, at, &own_landed);
      ptx::mbarrier_arrive_expecting(&own_landed, sizeof(own));
    }
    for (int head = job.head * problem.group; head < (job.head + 1) * problem.group; ++head) {
      TileWalk<kWideKeys, kColumns, kRowsAreKeys, !Plain> walk(problem, job, head);
      while (const Tile tile = walk.next()) {
        const ptx::Corner at = corner_of<false>(problem, job, head, tile.column);
        const int slot = ring.slot();
        uint64_t* barrier = ring.acquire();
        if (const int turn = ring.stage() / 2; ptx::is_elected()) {
          steps[ring.stage()] = Step::of(tile);
          heads[turn] = head;
          queries_at(slot).load(maps.query, at, barrier);
          const float* first = problem.terms_of<kWideQueries>(job, head, tile.column);
#pragma unroll
          for (int i = 0; i < kTerms; ++i) {
            ptx::tma_load_range(terms[turn] + i * kColumns, first + i * kWideQueries,
                                kColumns * sizeof(float), barrier);
          }
          ptx::mbarrier_arrive_expecting(barrier, sizeof(Columns) + sizeof(terms[0]));
        }
        ring.advance();
        barrier = ring.acquire();
        if (ptx::is_elected()) {
          of_outputs_at(slot).load(maps.of_output, at, barrier);
          ptx::mbarrier_arrive_expecting(barrier, sizeof(Columns));
        }
        ring.advance();
      }
    }
    stop(ring, steps);
  }

  // Warps that have the same keys meet at a barrier of their own.
  static WS_DEVICE int meeting(int turn, int warp) { return 1 + 4 * turn + warp % 4; }

  // Turns scores into the weights that dropout keeps. The other warpgroup gets every weight times
  // the cap's slope, and negated if it is dropped.
  WS_DEVICE void weigh(const GradientProblem& problem, float (&scores)[kCount], Tile tile, int turn,
                       int warp) {
    const int row = job.row + warp * kWarpRows;
    const bool drops = !Plain && problem.dropout.is_on();
    KeptWeights<kCount, kRowsAreKeys> kept;
    if (drops) kept.draw(problem, job.sample, heads[turn], row, tile.column);
    ptx::wgmma_wait<0>();
    pin(scores);
    float factors[kCount];
    cap_with_slopes<T>(scores, factors, Plain ? 0 : problem.cap);
    if constexpr (!Plain)
      MaskRows<T, true>{problem, job.sample, heads[turn], row}.apply(scores, tile);
    hide_outside(scores, problem.band(job, kRowsAreKeys), row, tile.column);
    hide_missing_rows(scores, job.keys.length - row);
    QueryTerms<true>{terms[turn], kColumns}.weigh(scores, Exponents(problem, !Plain));
#pragma unroll
    for (int i = 0; i < kCount; ++i) factors[i] *= scores[i];
    if (drops) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) factors[i] = kept.has(i) ? factors[i] : -factors[i];
      kept.drop_others(scores);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      passed[turn][warp][i / 4][lane()] = {factors[i], factors[i + 1], factors[i + 2],
                                           factors[i + 3]};
    ptx::barrier_arrive(meeting(turn, warp), 2 * kWarpSize);
  }

  // Turns dPᵀ into dSᵀ.
  WS_DEVICE void differentiate(const GradientProblem& problem, float (&gradients)[kCount],
                               Tile tile, int turn, int warp) {
    ptx::barrier_wait(meeting(turn, warp), 2 * kWarpSize);
    float weights[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = passed[turn][warp % 4][i / 4][lane()];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z,
      weights[i + 3] = four.w;
    }
    ptx::wgmma_wait<0>();
    pin(gradients);
    if (!Plain && problem.dropout.is_on()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        gradients[i] = weights[i] > 0 ? gradients[i] * problem.dropout.factor : 0.0F;
        weights[i] = fabsf(weights[i]);
      }
    }
    QueryTerms<true>{terms[turn], kColumns}.differentiate(gradients, weights);
    if constexpr (!Plain) {
      add_to_mask_gradient<true>(problem, gradients, job.sample, heads[turn],
                                 job.row + warp % 4 * kWarpRows, tile.column);
    }
  }

  template <bool OfKeys>
  WS_DEVICE void make_gradient(const GradientProblem& problem, const BackwardMaps& maps,
                               Pipeline& ring, int warp) {
    Sums sums = {};
    for (;; ring.advance()) {
      ring.wait_until_full();
      const int slot = ring.slot();
      const int stage = ring.stage();
      const Step step = steps[stage].read();
      if (step.has(Step::kStop)) break;
      ring.advance();
      float fragment[kCount];
      if constexpr (OfKeys) {
        ring.wait_until_full();
        start_scores<T>(fragment, own[1], 0, of_outputs_at(slot));
        differentiate(problem, fragment, step.tile(), stage / 2, warp);
        release_by_lanes(barriers, stage);
        accumulate<T>(sums, fragment, queries_at(slot));
        release_by_lanes(barriers, stage + 1);
      } else {
        start_scores<T>(fragment, own[0], 0, queries_at(slot));
        weigh(problem, fragment, step.tile(), stage / 2, warp);
        ring.wait_until_full();  // first, or this could arrive twice in one phase of the barrier
        release_by_lanes(barriers, stage + 1);
        accumulate<T>(sums, fragment, of_outputs_at(slot));
        release_by_lanes(barriers, stage);
      }
    }
    // The results leave through the tile that only this warpgroup has read.
    pin(sums);
    const float factor = OfKeys ? problem.scale : problem.dropout.factor;
    scale_rows(sums, {factor, factor});
    const int line = warp % 4 * kWarpRows;
    own[OfKeys].template store<T>(line, sums, OfKeys ? maps.of_key : maps.of_value,
                                  corner_of<true>(problem, job, job.head, job.row + line));
  }

  WS_DEVICE void consume(const GradientProblem& problem, const BackwardMaps& maps, Rings& rings,
                         int warp) {
    warp < 4 ? make_gradient<false>(problem, maps, rings.ring, warp)
             : make_gradient<true>(problem, maps, rings.ring, warp);
  }
};

// A block owns 128 queries, and each warpgroup has dQ of half of them. Keys stay until the end of a
// step, and have two stages. Values are done with early, so one is enough.
template <class T, bool Plain>
struct ByQueries {
  static constexpr bool kRowsAreKeys = false;

  Panels<kWideQueries, kWidestHead> queries;
  Panels<kWideQueries, kWidestHead> of_outputs;
  Columns keys[2];
  Columns values;
  float terms[kTerms * kWideQueries];
  PipelineBarriers key_barriers;
  PipelineBarriers value_barriers;
  uint64_t own_landed;
  Step steps[2];
  Job job;

  struct Rings {
    Pipeline keys;
    Pipeline values;
    WS_DEVICE explicit Rings(ByQueries& shared)
        : keys(shared.key_barriers, 2, /*producers=*/1, kConsumerWarps, /*cluster=*/1),
          values(shared.value_barriers, 1, /*producers=*/1, kConsumerWarps, /*cluster=*/1) {}
  };

  WS_DEVICE void produce(const GradientProblem& problem, const BackwardMaps& maps, Rings& rings) {
    if (ptx::is_elected()) {
      const ptx::Corner at = corner_of<false>(problem, job, job.head, job.row);
      queries.load(maps.all_queries, at, &own_landed);
      of_outputs.load(maps.all_of_outputs, at, &own_landed);
      ptx::tma_load_range(terms, problem.terms_of<kWideQueries>(job, job.head, job.row),
                          sizeof(terms), &own_landed);
      ptx::mbarrier_arrive_expecting(&own_landed, 2 * sizeof(queries) + sizeof(terms));
    }
    TileWalk<kWideQueries, kColumns, kRowsAreKeys, !Plain> walk(problem, job, job.head);
    while (const Tile tile = walk.next()) {
      const ptx::Corner at = corner_of<true>(problem, job, job.head / problem.group, tile.column);
      uint64_t* barrier = rings.keys.acquire();
      if (ptx::is_elected()) {
        steps[rings.keys.stage()] = Step::of(tile);
        keys[rings.keys.stage()].load(maps.key, at, barrier);
        ptx::mbarrier_arrive_expecting(barrier, sizeof(Columns));
      }
      rings.keys.advance();
      barrier = rings.values.acquire();
      if (ptx::is_elected()) {
        values.load(maps.value, at, barrier);
        ptx::mbarrier_arrive_expecting(barrier, sizeof(Columns));
      }
      rings.values.advance();
    }
    stop(rings.keys, steps);
  }

  WS_DEVICE void consume(const GradientProblem& problem, const BackwardMaps& maps, Rings& rings,
                         int warp) {
    const int line = warp * kWarpRows;
    const int row = job.row + line;
    const Band band = problem.band(job);
    const QueryTerms<false> own_terms{terms + line, kWideQueries};
    const bool drops = !Plain && problem.dropout.is_on();
    Sums sums = {};
    for (;; rings.keys.advance(), rings.values.advance()) {
      rings.keys.wait_until_full();
      const int stage = rings.keys.stage();
      const Step step = steps[stage].read();
      if (step.has(Step::kStop)) break;
      float weights[kCount];
      float gradients[kCount];
      start_scores<T>(weights, queries, warp / 4 * kGroupRows, keys[stage]);
      rings.values.wait_until_full();
      start_scores<T>(gradients, of_outputs, warp / 4 * kGroupRows, values);
      KeptWeights<kCount, kRowsAreKeys> kept;
      if (drops) kept.draw(problem, job.sample, job.head, row, step.tile().column);

      ptx::wgmma_wait<Plain ? 1 : 0>();
      pin(weights);
      if constexpr (!Plain) {
        release_by_warp(value_barriers, 0);
        pin(gradients);
        if (drops) kept.drop_others(gradients, problem.dropout.factor);
        own_terms.cap<T>(weights, gradients, problem.cap);
        MaskRows<T, false>{problem, job.sample, job.head, row}.apply(weights, step.tile());
      }
      hide_outside(weights, band, row, step.tile().column);
      own_terms.weigh(weights, Exponents(problem, !Plain));
      if constexpr (Plain) {
        pin(weights);
        ptx::wgmma_wait<0>();
        release_by_warp(value_barriers, 0);
        pin(gradients);
      }
      own_terms.differentiate(gradients, weights);
      accumulate<T>(sums, gradients, keys[stage]);
      release_by_warp(key_barriers, stage);
    }
    pin(sums);
    scale_rows(sums, {problem.scale, problem.scale});
    queries.template store<T>(line, sums, maps.of_query,
                              corner_of<false>(problem, job, job.head, row));
  }
};

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
    backward(const __grid_constant__ GradientProblem problem,
             const __grid_constant__ BackwardMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  if (threadIdx.x < sizeof(maps) / sizeof(TensorMap))
    ptx::tma_prefetch_map((&maps.query)[threadIdx.x]);
  ptx::await_previous_grid();
  if (threadIdx.x == kWarpSize) {
    shared.job = (S::kRowsAreKeys ? problem.by_keys : problem.by_queries).job(problem, blockIdx.x);
    ptx::mbarrier_init(&shared.own_landed, 1);
  }
  typename S::Rings rings(shared);
  if (shared.job.row < 0) return;
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / kWarpSize, 0);
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<40>();
    if (warp == kConsumerWarps) shared.produce(problem, maps, rings);
  } else {
    ptx::claim_registers<232>();
    ptx::mbarrier_wait(&shared.own_landed, 0);
    shared.consume(problem, maps, rings, warp);
    await_stores();
  }
}

template <class S>
Status launch_side(const GradientProblem& problem, const BackwardMaps& maps, Stream stream) {
  static_assert(sizeof(S) <= kHopperSharedBytes);
  const int jobs = S::kRowsAreKeys ? problem.by_keys.jobs : problem.by_queries.jobs;
  const LaunchShape shape{jobs, kThreads, sizeof(S)};
  return launch_kernel("attention::wgmma", backward<S>, shape.starting_early(), stream, problem,
                       maps);
}

template <class T, bool Plain>
Status launch_both(const GradientProblem& problem, const BackwardMaps& maps, Stream stream) {
  WS_RETURN_IF_FAILED((launch_side<ByKeys<T, Plain>>(problem, maps, stream)));
  return launch_side<ByQueries<T, Plain>>(problem, maps, stream);
}

template <class T>
Status launch(const GradientProblem& problem, const BackwardMaps& maps, Stream stream) {
  const bool is_plain = scores_of(problem) == Scores::kPlain;
  return (is_plain ? launch_both<T, true> : launch_both<T, false>)(problem, maps, stream);
}

}  // namespace wide

Status launch_wgmma_wide(const GradientPlan& plan, const BackwardMaps& maps, Stream stream) {
  const bool is_half = plan.problem.dtype == DType::kFloat16;
  return (is_half ? wide::launch<Half> : wide::launch<BFloat16>)(plan.problem, maps, stream);
}

}  // namespace warpsmith::attention

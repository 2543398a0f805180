// Step 4, for Hopper: TMA feeds wgmma, and the softmax hides behind the products.
//
// One block stays on each SM. A producer warp takes job after job, and fills a ring with keys and
// values in the order that they are needed. Each consumer warpgroup has 64 queries. In one step it
// starts this tile's scores and the last tile's sums, and works out the weights while those sums
// run. The groups take turns to start products, so that one's exponentials fall under another's.
// Steps run on from one job into the next, and the tensor cores never wait for a new start.
#pragma once

#include "kernels/attention/wgmma_tiles.cuh"

namespace warpsmith::attention {

// kWgmmaShapes[Index], as constants that device code can use, and its shared memory.
template <int Index>
struct Forward {
  static constexpr WgmmaShape kShape = kWgmmaShapes[Index];
  static constexpr int kWidth = kShape.width;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kRows = kShape.rows();
  static constexpr int kColumns = kShape.columns;
  static constexpr bool kMasked = kShape.scores >= Scores::kMasked;
  static constexpr bool kDrops = kShape.scores == Scores::kAny;
  static constexpr int kThreads = kShape.threads();
  static constexpr int kQueryStages = kShape.query_stages();
  static constexpr int kStages = kShape.stages();

  // A tile of biases takes the ring's next stages, after the values.
  static constexpr int kBiasColumns = smaller(kColumns, kWidth);
  using Biases = Panels<kRows, kBiasColumns>;

  Panels<kRows, kWidth> queries[kQueryStages];
  Panels<kColumns, kWidth> ring[kStages];
  PipelineBarriers query_barriers;
  PipelineBarriers ring_barriers;
  Job jobs[kQueryStages];
  Step steps[kStages];

  WS_DEVICE Biases& biases(int stage) {
    static_assert(sizeof(Biases) <= sizeof(ring[0]));
    return reinterpret_cast<Biases&>(ring[stage]);
  }
};

// A whole warp walks the tiles, and one of its lanes asks for them.
template <class S>
WS_DEVICE void produce(const Problem& problem, const Schedule& schedule, const ForwardMaps& maps,
                       S& shared, Pipeline& queries, Pipeline& ring) {
  const auto send = [&](const TensorMap& map, ptx::Corner at, Step step) {
    uint64_t* barrier = ring.acquire();
    if (ptx::is_elected()) {
      shared.steps[ring.stage()] = step;
      if (!step.has(Step::kStop)) shared.ring[ring.stage()].load(map, at, barrier);
      ptx::mbarrier_arrive_expecting(barrier, step.has(Step::kStop) ? 0 : sizeof(shared.ring[0]));
    }
    ring.advance();
  };
  // A tile's values follow the next tile's keys.
  ptx::Corner owed{0, -1};
  const auto send_keys = [&](ptx::Corner at, Step step) {
    send(maps.key, at, step);
    if (owed.y >= 0) send(maps.value, owed, {});
    owed = at;
  };

  const auto send_biases = [&](const Job& job, Tile tile) {
    if constexpr (S::kMasked) {
      if (!tile.altered || !problem.mask.in_tiles) return;
      for (int i = 0; i < S::kColumns; i += S::kBiasColumns, ring.advance()) {
        uint64_t* barrier = ring.acquire();
        if (!ptx::is_elected()) continue;
        shared.biases(ring.stage())
            .load(maps.bias, {tile.column + i, job.row, job.head, job.sample}, barrier);
        ptx::mbarrier_arrive_expecting(barrier, sizeof(typename S::Biases));
      }
    }
  };

  for (int index = blockIdx.x; index < schedule.jobs;) {
    const Job job = schedule.job(problem, index);
    // Taken as late as will hide the wait, so that the last jobs go to the blocks that are free.
    bool has_taken = false;
    const auto take_next = [&] {
      if (has_taken) return;
      has_taken = true;
      if (schedule.taken != nullptr && lane() == 0) index = atomicInc(schedule.taken, ~0U);
    };
    if (job.row >= 0) {
      uint64_t* barrier = queries.acquire();
      if (ptx::is_elected()) {
        shared.jobs[queries.stage()] = job;
        shared.queries[queries.stage()].load(
            maps.query, corner_of<false>(problem, job, job.head, job.row), barrier);
        ptx::mbarrier_arrive_expecting(barrier, sizeof(shared.queries[0]));
      }
      queries.advance();

      const ptx::Corner keys = corner_of<true>(problem, job, job.head / problem.group, 0);
      TileWalk<S::kRows, S::kColumns, /*RowsAreKeys=*/false, S::kMasked> walk(
          problem, job, job.head, schedule.piece_keys);
      Tile tile = walk.next();
      // Queries that see nothing take one tile past the end, which arrives as zeros.
      if (!tile) tile = {job.keys.length, false};
      for (uint32_t flags = Step::kOpensJob; tile; tile = walk.next(), flags = 0) {
        if (walk.is_done()) take_next();
        send_keys({0, keys.y + tile.column, keys.z, keys.w}, Step::of(tile, flags));
        send_biases(job, tile);
      }
    }
    take_next();
    index = __shfl_sync(kEveryLane, index, 0) + gridDim.x;
  }
  send_keys({}, {Step::kStop});
}

// The groups' turns to start products, through a named barrier each.
template <int Groups>
struct ProductTurns {
  int group;

  WS_DEVICE void open() const {
    if (group == Groups - 1) pass();
  }
  WS_DEVICE void wait() const { ptx::barrier_wait(1 + group, 2 * kWarpgroupSize); }
  WS_DEVICE void pass() const {
    ptx::barrier_arrive(group == Groups - 1 ? 1 : 2 + group, 2 * kWarpgroupSize);
  }
  // Every arrival is met.
  WS_DEVICE void close() const {
    if (group == 0) wait();
  }
};

template <class T, class S>
class Consumer {
 public:
  WS_DEVICE Consumer(const Problem& problem, const Split& split, const ForwardMaps& maps, S& shared,
                     Pipeline& queries, Pipeline& ring, int warp)
      : problem_(problem),
        split_(split),
        maps_(maps),
        shared_(shared),
        queries_(queries),
        ring_(ring),
        warp_(warp),
        exponents_(problem, S::kMasked) {}

  WS_DEVICE void run() {
    const ProductTurns<S::kGroups> turns{warp_ / 4};
    int keys = next_stage();
    Step step = shared_.steps[keys].read();
    if (step.has(Step::kStop)) return;
    turns.open();

    float scores[S::kColumns / 2];
    uint32_t weights[S::kColumns / 16][4];
    float output[S::kWidth / 2] = {};
    float corrections[2];
    open_job();
    turns.wait();
    start_scores<T>(scores, shared_.queries[queries_.stage()], warp_ / 4 * kGroupRows,
                    shared_.ring[keys]);
    turns.pass();
    draw(step.tile());
    ptx::wgmma_wait<0>();
    release_by_warp(shared_.ring_barriers, keys);
    weigh(scores, step.tile(), corrections);
    round_to_operands<T>(scores, weights);

    bool has_sums = false;
    while (true) {
      // The producer may be waiting for the place of the results before it sends more keys.
      if (!__all_sync(kEveryLane, leaving_ < 0 || ring_.is_full())) free_results();
      keys = next_stage();
      step = shared_.steps[keys].read();
      if (step.has(Step::kStop)) break;
      const bool opens = step.has(Step::kOpensJob);
      const int last_job = queries_.stage();
      if (opens) {
        queries_.advance();
        open_job();
      }
      turns.wait();
      start_scores<T>(scores, shared_.queries[queries_.stage()], warp_ / 4 * kGroupRows,
                      shared_.ring[keys]);
      const int values = next_stage();
      start_sums<T>(output, weights, shared_.ring[values], has_sums);
      turns.pass();
      free_results();
      const OnlineSoftmax before = softmax_;
      if (opens) softmax_ = {};
      draw(step.tile());

      ptx::wgmma_wait<1>();
      release_by_warp(shared_.ring_barriers, keys);
      const bool moved = weigh(scores, step.tile(), corrections);
      // This returns at once. Without its loop, ptxas moves the wait above the exponentials.
      queries_.wait_until_full();
      ptx::wgmma_wait<0>();
      release_by_warp(shared_.ring_barriers, values);
      pin(output);
      if (opens) {
        close_job(last_job, before, output);
      } else if (moved) {
        scale_rows(output, corrections);
      }
      has_sums = !opens;
      round_to_operands<T>(scores, weights);
    }

    start_sums<T>(output, weights, shared_.ring[next_stage()], has_sums);
    ptx::wgmma_wait<0>();
    pin(output);
    close_job(queries_.stage(), softmax_, output);
    await_stores();
    turns.close();
  }

 private:
  WS_DEVICE int next_stage() {
    ring_.wait_until_full();
    const int stage = ring_.stage();
    ring_.advance();
    return stage;
  }

  WS_DEVICE void open_job() {
    queries_.wait_until_full();
    const Job& job = shared_.jobs[queries_.stage()];
    band_ = problem_.band(job);
    row_ = job.row + warp_ * kWarpRows;
  }

  WS_DEVICE void draw(Tile tile) {
    if constexpr (S::kDrops) {
      const Job& job = shared_.jobs[queries_.stage()];
      kept_.draw(problem_, job.sample, job.head, row_, tile.column);
    }
  }

  WS_DEVICE bool weigh(float (&scores)[S::kColumns / 2], Tile tile, float (&corrections)[2]) {
    pin(scores);
    if constexpr (S::kMasked) {
      const Job& job = shared_.jobs[queries_.stage()];
      cap_scores<T>(scores, problem_.cap);
      if (tile.altered && problem_.mask.in_tiles) {
        add_biases(scores);
      } else {
        MaskRows<T, false>{problem_, job.sample, job.head, row_}.apply(scores, tile);
      }
    }
    hide_outside(scores, band_, row_, tile.column);
    const bool moved = softmax_.weigh(scores, exponents_, corrections);
    if constexpr (S::kDrops) kept_.drop_others(scores);
    pin(scores);
    return moved;
  }

  WS_DEVICE void add_biases(float (&scores)[S::kColumns / 2]) {
#pragma unroll
    for (int first = 0; first < S::kColumns / 2; first += S::kBiasColumns / 2) {
      const int stage = next_stage();
#pragma unroll
      for (int i = 0; i < S::kBiasColumns / 16; ++i) {
        Pack<T> words;
        ptx::load_matrices<false>(words.words,
                                  shared_.biases(stage).matrices(warp_ * kWarpRows, i));
        float biases[8];
        widen(words, biases);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          scores[first + 8 * i + j] = fmaf(scores[first + 8 * i + j], problem_.scale, biases[j]);
      }
      __syncwarp();
      release_by_warp(shared_.ring_barriers, stage);
    }
  }

  // The results leave through the place of the job's queries.
  WS_DEVICE void close_job(int stage, OnlineSoftmax softmax, float (&output)[S::kWidth / 2]) {
    const Job& job = shared_.jobs[stage];
    const int row = job.row + warp_ * kWarpRows;
    softmax.finish(job.spoiled);
    if (S::kMasked && job.piece == 0)
      softmax.add_sinks(problem_.sinks, {job.head, job.head}, exponents_, output);
    leaving_ = stage;
    if (split_.ranges > 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (row + lane_row(half) >= problem_.queries) continue;
        float* partial = split_.partial(problem_, job.sample * split_.ranges + job.piece,
                                        job.head * problem_.queries + row + lane_row(half));
        softmax.leave_partial(output, half, partial, split_.partial_width);
      }
      return;
    }
    softmax.normalise(output, S::kDrops ? problem_.dropout.factor : 1);
    shared_.queries[stage].template store<T>(warp_ * kWarpRows, output, maps_.output,
                                             corner_of<false>(problem_, job, job.head, row));
    softmax.keep(problem_, job, row, exponents_);
  }

  WS_DEVICE void free_results() {
    if (leaving_ < 0) return;
    await_stores();
    release_by_lanes(shared_.query_barriers, leaving_);
    leaving_ = -1;
  }

  const Problem& problem_;
  const Split& split_;
  const ForwardMaps& maps_;
  S& shared_;
  Pipeline& queries_;
  Pipeline& ring_;
  const int warp_;
  const Exponents exponents_;
  OnlineSoftmax softmax_;
  KeptWeights<S::kDrops ? S::kColumns / 2 : 8, /*RowsAreKeys=*/false> kept_;
  Band band_;
  int row_;
  int leaving_ = -1;  // the stage whose results TMA may still be reading
};

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    wgmma_forward(const __grid_constant__ Problem problem,
                  const __grid_constant__ Schedule schedule, const __grid_constant__ Split split,
                  const __grid_constant__ ForwardMaps maps) {
  extern __shared__ __align__(1024) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  constexpr int kConsumerWarps = 4 * S::kGroups;
  if (threadIdx.x < 4) ptx::tma_prefetch_map((&maps.query)[threadIdx.x]);
  Pipeline queries(shared.query_barriers, S::kQueryStages, /*producers=*/1,
                   kConsumerWarps * kWarpSize,
                   /*cluster=*/1);
  Pipeline ring(shared.ring_barriers, S::kStages, /*producers=*/1, kConsumerWarps, /*cluster=*/1);
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / kWarpSize, 0);
  ptx::await_previous_grid();
  if (warp >= kConsumerWarps) {
    ptx::give_up_registers<S::kGroups == 2 ? 40 : 32>();
    if (warp == kConsumerWarps) produce(problem, schedule, maps, shared, queries, ring);
  } else {
    ptx::claim_registers<S::kGroups == 2 ? 232 : 160>();
    Consumer<T, S>(problem, split, maps, shared, queries, ring, warp).run();
  }
}

// A file builds the shapes of one panel, or the others.
template <bool Narrow, int Index = 0>
Status launch_wgmma_forward(const Plan& plan, const ForwardMaps& maps, Stream stream) {
  if constexpr (Index == std::size(kWgmmaShapes)) {
    return Status::failure("attention: the plan's shape was not built");
  } else {
    using S = Forward<Index>;
    static_assert(sizeof(S) == S::kShape.shared_bytes() && S::kStages >= 3);
    if constexpr ((S::kWidth <= kPanelWidth) == Narrow) {
      if (plan.shape == Index) {
        const LaunchShape shape{plan.blocks, S::kThreads, sizeof(S)};
        const bool is_half = plan.problem.dtype == DType::kFloat16;
        return launch_kernel(
            "attention::wgmma", is_half ? wgmma_forward<Half, S> : wgmma_forward<BFloat16, S>,
            shape.starting_early(), stream, plan.problem, plan.schedule, plan.split, maps);
      }
    }
    return launch_wgmma_forward<Narrow, Index + 1>(plan, maps, stream);
  }
}

}  // namespace warpsmith::attention

// Few queries against many keys, paged or not. Memory bandwidth bounds it.
//
// The queries that share a head of keys are the rows of one tile, so each key is read once. The
// keys of all sequences are laid end to end and cut into equal ranges, by the lengths that the GPU
// finds, so uneven sequences cost nothing and the grid never changes. A warp takes one range of one
// head through a ring of its own; its neighbours take the other heads of the same tokens. A second
// kernel merges the sequences that were cut.
#include "device/block.cuh"
#include "device/grid.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/attention/decoded_rows.cuh"
#include "kernels/attention/engines.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

// The keys that any query of a sample sees.
struct SeenKeys {
  int begin = 0;
  int end = 0;
  bool spoiled = false;

  WS_DEVICE SeenKeys(const Problem& problem, const Paging& paging, int sample) {
    if (paging.lengths == nullptr) {
      end = smaller(problem.keys, problem.queries + problem.reach_ahead);
      return;
    }
    const int length = paging.lengths[sample];
    spoiled = length < 0 || length > problem.keys;
    end = spoiled ? 0 : length;
    begin = larger(end - 1 - problem.reach_back, 0);
  }

  // An empty sequence has one, so that some range writes its zeros.
  WS_DEVICE int chunks() const { return larger((end - begin + kChunkKeys - 1) / kChunkKeys, 1); }
};

// Eight lanes copy a row, so a lane has a part in four of a tile's 16.
inline constexpr int kRowLanes = 8;
inline constexpr int kLaneRows = kChunkKeys * kRowLanes / kWarpSize;

WS_DEVICE int copied_row(int i) {
  return lane() / kRowLanes + i * (kWarpSize / kRowLanes);
}

template <class Engine, bool Once = true>
WS_DEVICE void copy_row(typename Engine::Element* tile, int i, const Heads& heads, DType dtype,
                        int64_t offset, bool exists) {
  constexpr int N = kVectorWidth<typename Engine::Element>;
#pragma unroll(Engine::kTensorCores ? 4 : 1)
  for (int first = 0; first < Engine::kWidth; first += kRowLanes * N) {
    const int column = first + lane() % kRowLanes * N;
    Engine::template copy<Once>(tile + Engine::place(copied_row(i), column), heads, dtype, offset,
                                column, exists);
  }
}

// Copies chunk after chunk of a sequence's keys and values. It looks pages up a chunk ahead.
template <class Engine>
class ChunkReader {
 public:
  static constexpr int kElements = kChunkKeys * Engine::kPitch;

  WS_DEVICE ChunkReader(const Problem& problem, const Paging& paging, int sample, int head, int key,
                        int end)
      : problem_(problem), paging_(paging), sample_(sample), head_(head), key_(key), end_(end) {
    look_up();
  }

  WS_DEVICE void fetch(typename Engine::Element* stage) {
    if (key_ < end_) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const bool is_needed = key_ + copied_row(i) < end_;
        const bool is_there =
            paging_.lengths == nullptr || (pages_[i] >= 0 && pages_[i] < paging_.pages);
        met_bad_page_ = met_bad_page_ || (is_needed && !is_there);
        copy_row<Engine>(stage, i, problem_.key, problem_.dtype,
                         problem_.key.offset(pages_[i], head_, tokens_[i]), is_needed && is_there);
        copy_row<Engine>(stage + kElements, i, problem_.value, problem_.dtype,
                         problem_.value.offset(pages_[i], head_, tokens_[i]),
                         is_needed && is_there);
      }
      key_ += kChunkKeys;
      look_up();
    }
    ptx::commit_copies();
  }

  WS_DEVICE bool met_bad_page() const { return __any_sync(kEveryLane, met_bad_page_); }

 private:
  WS_DEVICE void look_up() {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      pages_[i] = sample_;
      tokens_[i] = key_ + copied_row(i);
      if (paging_.lengths == nullptr || tokens_[i] >= end_) continue;
      const auto [entry, token] = paging_.page_size.divide_as<uint32_t>(tokens_[i]);
      pages_[i] = paging_.table[sample_ * paging_.table_pitch + entry];
      tokens_[i] = token;
    }
  }

  const Problem& problem_;
  const Paging& paging_;
  int sample_;
  int head_;
  int key_;
  int end_;
  int pages_[kLaneRows];
  int tokens_[kLaneRows];
  bool met_bad_page_ = false;
};

// What one warp does for one sequence.
struct Segment {
  int sample;
  int key_head;
  int first_row;
  int end_row;
  int first_chunk;
  int end_chunk;
  int part;  // negative if it has all the keys
};

template <class Engine>
WS_DEVICE void attend(const Problem& problem, const Paging& paging, const Split& split,
                      const Segment& segment) {
  using T = typename Engine::Element;
  constexpr int kStageElements = 2 * ChunkReader<Engine>::kElements;
  const int stages = split.stages;
  T* const queries =
      dynamic_shared<T>() +
      threadIdx.x / kWarpSize * (kWarpRows * Engine::kPitch + stages * kStageElements);
  T* const ring = queries + kWarpRows * Engine::kPitch;
  const int sample = segment.sample;
  const SeenKeys seen(problem, paging, sample);
  const int first = seen.begin + segment.first_chunk * kChunkKeys;
  const int end = smaller(seen.end, seen.begin + segment.end_chunk * kChunkKeys);
  ChunkReader<Engine> reader(problem, paging, sample, segment.key_head, first, end);
  __syncwarp();
#pragma unroll 1
  for (int i = 0; i < kLaneRows; ++i) {
    const int row = segment.first_row + copied_row(i);
    copy_row<Engine, /*Once=*/false>(queries, i, problem.query, problem.dtype,
                                     offset_of_row(problem, problem.query, sample, row),
                                     row < segment.end_row);
  }

  int rows[2];
  int places[2];  // of the queries among the keys
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = smaller(segment.first_row + lane_row(half), segment.end_row - 1);
    places[half] = paging.lengths != nullptr ? seen.end - 1 : rows[half] % problem.queries;
  }
  const Exponents exponents(problem);
  float output[1][Engine::kWidth / 2] = {};
  OnlineSoftmax softmax;
  // The first turns only fill the ring.
  for (int key = first - (stages - 1) * kChunkKeys, stage = 0; key < end; key += kChunkKeys) {
    __syncwarp();
    reader.fetch(ring + stage * kStageElements);
    stage = stage + 1 < stages ? stage + 1 : 0;
    if (key < first) continue;
    float biases[kChunkKeys / 2] = {};
    if (problem.mask.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kChunkKeys / 2; ++i) {
        biases[i] =
            bias_at(problem.mask, sample, rows[half_of(i)] / problem.queries, places[half_of(i)],
                    smaller(key + lane_column() + column_of(i), end - 1));
      }
    }
    stages == 2 ? ptx::wait_for_copy_groups<1>() : ptx::wait_for_copy_groups<2>();
    __syncwarp();

    const T* keys = ring + stage * kStageElements;
    float scores[1][kChunkKeys / 2];
    Engine::multiply(scores, queries, keys);
#pragma unroll
    for (int i = 0; i < kChunkKeys / 2; ++i) {
      const int column = key + lane_column() + column_of(i);
      const int ahead = column - places[half_of(i)];
      const bool shown = column < end && ahead <= problem.reach_ahead &&
                         -ahead <= problem.reach_back && biases[i] != minus_infinity();
      const float score = fmaf(scores[0][i], exponents.biased ? problem.scale : 1.0F, biases[i]);
      scores[0][i] = shown ? score : minus_infinity();
    }
    float corrections[2];
    if (softmax.weigh(scores[0], exponents, corrections)) scale_rows(output[0], corrections);
    Engine::accumulate(output, scores, keys + kStageElements / 2);
  }
  ptx::wait_for_copies();

  softmax.finish(reader.met_bad_page() || seen.spoiled);
  if (segment.part < 0) softmax.normalise(output[0]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (segment.first_row + lane_row(half) >= segment.end_row) continue;
    if (segment.part >= 0) {
      softmax.leave_partial(output[0], half, split.partial(problem, segment.part, rows[half]),
                            Engine::kWidth);
      continue;
    }
    store_row<Engine>(output[0], half, problem.output, problem.dtype,
                      offset_of_row(problem, problem.output, sample, rows[half]));
    if (lane() % kLanesInRow == 0)
      keep_statistics(problem, sample, rows[half], softmax.tops[half], softmax.sums[half]);
  }
}

template <class Engine>
__global__ void __launch_bounds__(kMostDecodingWarps* kWarpSize, 1)
    decoding(const __grid_constant__ Problem problem, const __grid_constant__ Paging paging,
             const __grid_constant__ Split split) {
  if constexpr (kIsBuilt<Engine>) {
    const int worker = __shfl_sync(kEveryLane, static_cast<int>(thread_in_grid() / kWarpSize), 0);
    const int range = worker / split.streams;
    const int key_head = worker % split.streams / split.row_tiles;
    const int group_rows = problem.group * problem.queries;
    const int first_row = key_head * group_rows + worker % split.row_tiles * kWarpRows;
    const auto cost_of = [&](int sample) {
      return sample < problem.samples ? kChunksToStart + SeenKeys(problem, paging, sample).chunks()
                                      : 0;
    };
    // Three loads wait for each other before the first key comes, so the first two start early.
    if (paging.lengths != nullptr) {
      const int64_t entry = thread_in_grid() * (kSectorBytes / sizeof(int));
      if (entry < problem.samples) ptx::prefetch_to_l2(paging.lengths + entry);
      const int width = paging.page_size.divide_as<uint32_t>(problem.keys).quotient;
      if (entry < (problem.samples - 1) * paging.table_pitch + width)
        ptx::prefetch_to_l2(paging.table + entry);
    }
    ptx::await_previous_grid();

    int total = 0;
    for (int sample = lane(); sample < problem.samples; sample += kWarpSize)
      total += cost_of(sample);
    total = __shfl_sync(kEveryLane, warp_running_total(total), kWarpSize - 1);
    const Ranges ranges{total, smaller(split.ranges, total / kFewestChunks)};
    if (range >= ranges.count) return;
    const int from = ranges.start(range);
    const int to = ranges.start(range + 1);

    // Each lane places one of the next 32 sequences.
    for (int base = 0, before = 0; base < problem.samples && before < to; base += kWarpSize) {
      const int cost = cost_of(base + lane());
      const int lane_end = before + warp_running_total(cost);
      const int lane_start = lane_end - cost + kChunksToStart;
      before = __shfl_sync(kEveryLane, lane_end, kWarpSize - 1);
      uint32_t met = __ballot_sync(kEveryLane, cost > 0 && lane_start < to && lane_end > from);
      for (; met != 0; met &= met - 1) {
        const int owner = __ffs(met) - 1;
        const int start = __shfl_sync(kEveryLane, lane_start, owner);
        const int end = __shfl_sync(kEveryLane, lane_end, owner);
        // Both rise along the keys, so no two segments have the same sum.
        const int part = range + base + owner;
        if (split.parts != nullptr && first_row == 0 && start >= from && lane() == 0)
          reinterpret_cast<int2*>(split.parts)[base + owner] = {
              part, ranges.holding(end - 1) - range + 1};
        const bool is_cut = start < from || end > to;
        attend<Engine>(problem, paging, split,
                       {base + owner, key_head, first_row, (key_head + 1) * group_rows,
                        larger(from - start, 0), smaller(to, end) - start, is_cut ? part : -1});
      }
    }
  }
}

Status launch_decoding(const Plan& plan, Stream stream) {
  const auto launch_for = [&](auto tag) {
    using Engine = typename decltype(tag)::Type;
    const LaunchShape shape{plan.blocks, plan.warps * kWarpSize, plan.shared_bytes};
    return launch_kernel("attention::decoding", decoding<Engine>, shape.starting_early(), stream,
                         plan.problem, plan.paging, plan.split);
  };
  const DType dtype = plan.problem.dtype;
  WS_RETURN_IF_FAILED(plan.tensor_cores ? dispatch_engine<true>(dtype, plan.width, launch_for)
                                        : dispatch_engine<false>(dtype, plan.width, launch_for));
  return launch_merge(plan, stream);
}

}  // namespace warpsmith::attention

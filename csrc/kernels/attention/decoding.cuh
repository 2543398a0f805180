// A warp attends to a run of one head's keys, paged or not, for up to 16 queries.
//
// The queries that share a head of keys are the rows of one tile, so each key is read once. Each
// warp has a ring of its own in shared memory, and waits for no other.
#pragma once

#include "device/block.cuh"
#include "kernels/attention/decoded_rows.cuh"
#include "kernels/attention/fp8_engine.cuh"
#include "kernels/attention/masking.cuh"

namespace warpsmith::attention {

// The keys that any query of a sample sees.
struct SeenKeys {
  DecodedRows rows;
  int begin = 0;
  int end = 0;
  bool spoiled = false;
  int sequence;  // whose pages they are

  WS_DEVICE SeenKeys(const Problem& problem, const Paging& paging, int sample)
      : rows(problem, paging, sample),
        sequence(paging.bundles != nullptr ? rows.queries.start : sample) {
    if (paging.lengths == nullptr) {
      end = smaller(problem.keys, problem.queries + problem.reach_ahead);
      return;
    }
    const int length = paging.lengths[sequence];
    spoiled = length < 0 || length > problem.keys;
    end = spoiled ? 0 : length;
    begin = larger(end - rows.queries.length - problem.reach_back, 0);
    if (paging.bundles == nullptr) return;
    const int shared = larger(smaller(paging.bundles[sequence].keys, end), 0);
    (sample < paging.tokens ? begin : end) = shared;
  }

  // An empty sequence has one, so that some range writes its zeros.
  WS_DEVICE int chunks() const { return larger((end - begin + kChunkKeys - 1) / kChunkKeys, 1); }
};

// Eight lanes copy a row, so a lane has a part in four of a tile's 16.
inline constexpr int kRowLanes = 8;
inline constexpr int kLaneRows = kChunkKeys * kRowLanes / kWarpSize;

WS_DEVICE int copied_row(int i, int own_lane = lane()) {
  return own_lane / kRowLanes + i * (kWarpSize / kRowLanes);
}

template <class Engine, bool Once = true>
WS_DEVICE void copy_row(typename Engine::Element* tile, int i, const Heads& heads, DType dtype,
                        int64_t offset, bool exists) {
  constexpr int N = kVectorWidth<typename Engine::Element>;
  // The widest fp8 heads leave no registers to keep these addresses in.
  const int own = N == kVectorBytes && Engine::kWidth == 256 ? ptx::opaque(lane()) : lane();
#pragma unroll(Engine::kTensorCores ? 4 : 1)
  for (int first = 0; first < Engine::kWidth; first += kRowLanes * N) {
    const int column = first + own % kRowLanes * N;
    Engine::template copy<Once>(tile + Engine::place(copied_row(i, own), column), heads, dtype,
                                offset, column, exists);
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
        copy_row<Engine>(stage, i, problem_.key, paging_.dtype,
                         problem_.key.offset(pages_[i], head_, tokens_[i]), is_needed && is_there);
        copy_row<Engine>(stage + kElements, i, problem_.value, paging_.dtype,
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
  float* partials;  // for its rows' results, or null if it has all the keys
};

// A warp's queries, and then its ring.
template <class Engine>
WS_DEVICE typename Engine::Element* shared_of_warp(int warp, int stages) {
  return dynamic_shared<typename Engine::Element>() +
         warp * (kWarpRows + 2 * kChunkKeys * stages) * Engine::kPitch;
}

template <class Engine>
WS_DEVICE void attend(const Problem& problem, const Paging& paging, const Split& split,
                      const Segment& segment) {
  using T = typename Engine::Element;
  using Cache = typename CacheOf<Engine>::Type;
  constexpr bool kWidens = !std::is_same_v<Cache, Engine>;
  constexpr int kStageElements = 2 * ChunkReader<Cache>::kElements;
  // Where fp8's lines are half as long, the ring has room for twice the stages.
  constexpr bool kIsDeeper = kWidens && Cache::kPitch == Engine::kWidth;
  const int stages = split.stages * (kIsDeeper ? 2 : 1);
  T* const queries = shared_of_warp<Engine>(threadIdx.x / kWarpSize, split.stages);
  auto* const ring =
      reinterpret_cast<typename Cache::Element*>(queries + kWarpRows * Engine::kPitch);
  const int sample = segment.sample;
  const SeenKeys seen(problem, paging, sample);
  const int first = seen.begin + segment.first_chunk * kChunkKeys;
  const int end = smaller(seen.end, seen.begin + segment.end_chunk * kChunkKeys);
  ChunkReader<Cache> reader(problem, paging, seen.sequence, segment.key_head, first, end);
  __syncwarp();
#pragma unroll 1
  for (int i = 0; i < kLaneRows; ++i) {
    const int row = segment.first_row + copied_row(i);
    copy_row<Engine, /*Once=*/false>(queries, i, problem.query, problem.dtype,
                                     seen.rows.offset(problem, problem.query, sample, row),
                                     row < segment.end_row && seen.rows.has(problem, row));
  }

  int rows[2];
  int places[2];  // of the queries among the keys
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = smaller(segment.first_row + lane_row(half), segment.end_row - 1);
    places[half] = rows[half] % problem.queries;
    if (paging.lengths != nullptr) places[half] += seen.end - seen.rows.queries.length;
  }
  const Exponents exponents(problem);
  float output[1][Engine::kWidth / 2] = {};
  OnlineSoftmax softmax;
  Engine engine;
  constexpr bool kMayBeScaled = kWidens || !Engine::kTensorCores;
  const auto scale_of = [&](const float* scales) {
    return kMayBeScaled && scales != nullptr ? scales[segment.key_head] : 1.0F;
  };
  // The first turns only fill the ring.
  for (int key = first - (stages - 1) * kChunkKeys, stage = 0; key < end; key += kChunkKeys) {
    __syncwarp();
    reader.fetch(ring + stage * kStageElements);
    stage = stage + 1 < stages ? stage + 1 : 0;
    if (key < first) continue;
    float biases[kChunkKeys / 2] = {};
    if (!kWidens && problem.mask.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kChunkKeys / 2; ++i) {
        biases[i] =
            bias_at(problem.mask, sample, rows[half_of(i)] / problem.queries, places[half_of(i)],
                    smaller(key + lane_column() + column_of(i), end - 1));
      }
    }
    stages == 2 ? ptx::wait_for_copy_groups<1>() : ptx::wait_for_copy_groups<kIsDeeper ? 3 : 2>();
    __syncwarp();

    const auto* keys = ring + stage * kStageElements;
    float scores[1][kChunkKeys / 2];
    engine.multiply(scores, queries, keys);
    if (kMayBeScaled)
      scale_rows(scores[0], {scale_of(paging.scales[0]), scale_of(paging.scales[0])});
    cap_scores<T>(scores[0], problem.cap);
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
    engine.accumulate(output, scores, keys + kStageElements / 2);
  }
  ptx::wait_for_copies();
  __syncwarp();  // the partial results may take the ring's place

  bool is_spoiled = reader.met_bad_page() || seen.spoiled;
  if constexpr (kWidens) is_spoiled = engine.met_nan() || is_spoiled;
  if (kMayBeScaled) scale_rows(output[0], {scale_of(paging.scales[1]), scale_of(paging.scales[1])});
  softmax.finish(is_spoiled);
  if (segment.first_chunk == 0 && segment.end_chunk > 0) {
    softmax.add_sinks(problem.sinks, {rows[0] / problem.queries, rows[1] / problem.queries},
                      exponents, output[0]);
  }
  if (segment.partials == nullptr) softmax.normalise(output[0]);
  const DecodedRows own(problem, paging, sample);  // again, to spare the loop its registers
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (segment.first_row + lane_row(half) >= segment.end_row || !own.has(problem, rows[half]))
      continue;
    if constexpr (kWidens) {
      float* partial = segment.partials + lane_row(half) * split.pitch();
      T* row = static_cast<T*>(problem.output.data) +
               own.offset(problem, problem.output, sample, rows[half]);
      engine.each_four(output[0], half, [&](int column, const float (&values)[4]) {
        if (segment.partials != nullptr) return store_pack(partial + column, narrow<float>(values));
        if (column < problem.output.width) store_pack(row + column, narrow<T>(values));
      });
      if (segment.partials != nullptr) softmax.leave_totals(half, partial + Engine::kWidth);
      continue;
    }
    if (segment.partials != nullptr) {
      softmax.leave_partial(output[0], half, segment.partials + lane_row(half) * split.pitch(),
                            Engine::kWidth);
      continue;
    }
    store_row<Engine>(output[0], half, problem.output, problem.dtype,
                      own.offset(problem, problem.output, sample, rows[half]));
    if (lane() % kLanesInRow == 0)
      keep_statistics(problem, sample, rows[half], softmax.tops[half], softmax.sums[half]);
  }
}

}  // namespace warpsmith::attention

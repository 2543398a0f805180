// What the kernels know of a call, and how it is cut into jobs.
#pragma once

#include "core/dtype.h"
#include "core/indexer.h"

namespace warpsmith::attention {

// Of a sequence. A position then fits in one word with three flags.
inline constexpr int kLongest = (1 << 28) - 1;
inline constexpr int kWarpRows = 16;

// [B, H, S, D], by its strides. Those of D are 1.
struct Heads {
  void* data = nullptr;
  int64_t sample = 0;
  int64_t head = 0;
  int64_t token = 0;
  int width = 0;
  bool in_vectors = false;  // every row is whole, aligned 16-byte vectors

  WS_HOST_DEVICE int64_t offset(int sample_index, int head_index, int token_index) const {
    return sample_index * sample + head_index * head + token_index * token;
  }
};

// A mask is summarised in square cells, before the kernel that skips them.
inline constexpr int kCellSize = 64;
inline constexpr unsigned kCellShows = 1;   // some pair in it is visible
inline constexpr unsigned kCellAlters = 2;  // some pair in it is hidden, or has a bias

struct Cells {
  // Each is 1 where the mask is broadcast.
  int samples = 0;
  int heads = 0;
  int queries = 0;
  int keys = 0;
  uint8_t* flags = nullptr;
  // Of a boolean mask, kCellSize words a cell: one for each query, or one for each key.
  uint64_t* bits[2] = {};

  WS_HOST_DEVICE int64_t count() const { return int64_t{samples} * heads * queries * keys; }
  // Of the cell that holds this pair. Past the end it is the last.
  WS_HOST_DEVICE int64_t index(int sample, int head, int query, int key) const {
    const int64_t matrix = int64_t{smaller(sample, samples - 1)} * heads + smaller(head, heads - 1);
    return (matrix * queries + smaller(query / kCellSize, queries - 1)) * keys +
           smaller(key / kCellSize, keys - 1);
  }
};

struct Mask {
  const void* data = nullptr;
  DType dtype = DType::kBits8;
  int64_t sample = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;
  bool in_pairs = false;  // neighbouring keys' biases can be read as one
  bool in_tiles = false;  // TMA can bring the biases
  Cells cells;

  WS_HOST_DEVICE bool is_additive() const { return dtype != DType::kBits8; }
};

// One logit for each head of queries, or null.
struct Sinks {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

inline constexpr int kDropoutLevels = 1 << 15;

// A weight is dropped if its random number, one of kDropoutLevels, is below the threshold.
struct Dropout {
  const void* seed = nullptr;
  int threshold = 0;
  float factor = 1;  // of the weights that are kept

  WS_HOST_DEVICE bool is_on() const { return threshold > 0; }
};

// A sequence's tokens, within its sample.
struct Span {
  int start = 0;
  int length = 0;
};

// Row i of the scores sees the columns from i + lowest to i + highest, of those that exist.
struct Band {
  int lowest;
  int highest;
  int columns;

  WS_HOST_DEVICE int begin(int row) const { return larger(row + lowest, 0); }
  WS_HOST_DEVICE int end(int row) const { return smaller(row + highest + 1, columns); }
};

// One block's work: some rows of one head, against all the columns that they see. The rows are
// queries, except in the kernels that make the keys' gradients.
struct Job {
  int sample = 0;
  int head = 0;
  int row = -1;  // the first, within its sequence. Negative if there is nothing to do.
  Span queries;
  Span keys;
  int sequence = 0;      // among those packed together
  bool spoiled = false;  // the packing made no sense, so the result is NaN
  int piece = 0;
};

struct Problem {
  Heads query;
  Heads key;
  Heads value;
  Heads output;
  float* statistics = nullptr;
  DType dtype = DType::kFloat32;
  int samples = 0;
  int heads = 0;
  int group = 1;  // query heads that share a head of keys
  int queries = 0;
  int keys = 0;
  float scale = 1;
  // How far a query sees from its own place.
  int reach_back = kLongest;
  int reach_ahead = kLongest;
  Mask mask;
  // Packed sequences are all in one sample.
  const int* query_starts = nullptr;
  const int* key_starts = nullptr;
  int sequences = 0;
  float cap = 0;  // the soft cap over the scale, so that it applies to plain dot products
  Sinks sinks;
  Dropout dropout;

  WS_HOST_DEVICE bool is_packed() const { return query_starts != nullptr; }

  // The usual call, whose kernels spend no registers on the rest. It may have a boolean mask.
  bool is_plain() const { return !mask.is_additive() && cap == 0 && !dropout.is_on(); }

  WS_HOST_DEVICE Band band(const Job& job, bool rows_are_keys = false) const {
    const int place = is_packed() ? job.keys.length - job.queries.length : 0;
    if (rows_are_keys) return {-place - reach_ahead, reach_back - place, job.queries.length};
    return {place - reach_back, place + reach_ahead, job.keys.length};
  }

  // Of a query's two statistics.
  WS_HOST_DEVICE int64_t statistics_offset(int sample, int head, int token) const {
    return 2 * ((int64_t{sample} * heads + head) * queries + token);
  }
};

// Tokens before the first packed sequence and after the last are two more sequences.
inline constexpr int kSpareSequences = 2;

// Packed sequence number n has the tiles from this one to the next sequence's. That is enough for
// any length, and needs no running total.
WS_HOST_DEVICE int first_tile(int start, int sequence, int rows) {
  return start / rows + sequence;
}

// The order of the jobs. A section is as many heads as L2 holds the keys and values of, and within
// one the longest jobs come first.
struct Schedule {
  bool rows_are_keys = false;
  bool last_first = false;
  int rows = 0;   // of a job
  int tiles = 0;  // jobs of one head
  int heads = 0;  // of one sample
  int section = 1;
  int jobs = 0;
  // Where jobs would be few, each has only a piece of the keys.
  int pieces = 1;
  int piece_keys = 0;
  Job* packed = nullptr;      // for each tile, all but its head
  unsigned* taken = nullptr;  // counts jobs, where blocks take them as they become free

  WS_HOST_DEVICE Job job(const Problem& problem, unsigned index) const {
    const auto piece = static_cast<int>(index % pieces);
    index /= pieces;
    const unsigned first = index / (section * tiles) * section;
    const unsigned within = index - first * tiles;
    const unsigned count =
        smaller<unsigned>(section, static_cast<unsigned>(jobs) / (pieces * tiles) - first);
    const unsigned matrix = first + within % count;
    const auto turn = static_cast<int>(within / count);
    const int tile = last_first ? tiles - 1 - turn : turn;
    Job job{0, 0, tile * rows, {0, problem.queries}, {0, problem.keys}};
    if (problem.is_packed()) job = packed[tile];
    job.sample = static_cast<int>(matrix / heads);
    job.head = static_cast<int>(matrix % heads);
    job.piece = piece;
    return job;
  }
};

// What the backward pass needs of each query, in tiles of the queries' schedule.
enum Term : uint8_t { kLogSum, kDelta, kShift, kTerms };

struct GradientProblem : Problem {
  Heads of_output;
  Heads of_query;
  Heads of_key;
  Heads of_value;
  Schedule by_queries;
  Schedule by_keys;
  float* terms = nullptr;       // [tile][Term][row]
  float* query_sums = nullptr;  // the queries' gradients, where blocks add to them
  int query_sums_a_tile = 0;
  bool query_sums_by_element = false;  // a fragment's lanes are adjacent, and not each lane's four
  float* of_sinks = nullptr;
  Heads of_mask;  // its tokens are the queries, and its columns the keys
  int64_t of_mask_key = 0;

  // A kernel that knows by_queries.rows gives it as `Rows`, and is spared the divisions.
  template <int Rows = 0>
  WS_HOST_DEVICE int64_t query_tile(const Job& job, int head, int query) const {
    const int rows = Rows > 0 ? Rows : by_queries.rows;
    return (int64_t{job.sample} * heads + head) * by_queries.tiles +
           first_tile(job.queries.start, job.sequence, rows) + query / rows;
  }
  template <int Rows = 0>
  WS_HOST_DEVICE float* terms_of(const Job& job, int head, int query) const {
    const int rows = Rows > 0 ? Rows : by_queries.rows;
    return terms + query_tile<Rows>(job, head, query) * kTerms * rows + query % rows;
  }
};

// Neighbouring sequences that begin with the same keys, which are then read once for all of them.
// Each sequence has such an entry.
struct Bundle {
  int keys;   // that it shares, or 0
  int first;  // of the sequences that share them
  int count;  // of those, in the first one's entry; 0 in the others
};

// Keys and values that lie in pages. Their `sample` stride is then a page's.
struct Paging {
  const int* table = nullptr;
  int64_t table_pitch = 0;
  const int* lengths = nullptr;
  int pages = 0;
  Divisor page_size;
  DType dtype = DType::kFloat32;  // of the keys and values, paged or not: kBits8 is fp8
  const float* scales[2] = {};
  // With packed queries. The decoding kernels take sequences of up to `few`, and only those.
  const int* query_starts = nullptr;
  int tokens = 0;
  int few = 0;
  // Or one for each of `tokens` sequences. Sample i is then sequence i and its own keys, and sample
  // `tokens` + i is the bundle that it leads, of up to `few`, and their shared keys.
  const Bundle* bundles = nullptr;
};

// `total` chunks of keys, in `count` ranges that differ by at most one.
struct Ranges {
  int total;
  int count;

  WS_HOST_DEVICE int start(int range) const {
    return static_cast<int>(int64_t{range} * total / count);
  }
  WS_HOST_DEVICE int holding(int chunk) const {
    return static_cast<int>((int64_t{chunk + 1} * count - 1) / total);
  }
};

// Results over parts of the keys, which a second kernel merges. The decoding kernel lays the keys
// of all sequences end to end and cuts them into ranges; wgmma cuts each sample's into that many.
struct Split {
  int row_tiles = 0;  // of the queries that share a head of keys
  int streams = 0;    // those, over all heads
  int ranges = 0;
  int stages = 0;        // of a warp's ring
  int* parts = nullptr;  // decoding's: for each sequence, its first part and how many it has
  float* partials = nullptr;
  int partial_width = 0;
  int prefetched_keys = 0;  // that a warp asks L2 for while the previous kernel runs

  WS_HOST_DEVICE int pitch() const { return partial_width + kVectorBytes / 4; }
  // A query's results, then their top and their sum. Rows are the heads' queries, head after head.
  WS_HOST_DEVICE float* partial(const Problem& problem, int part, int row) const {
    return partials + (int64_t{part} * problem.heads * problem.queries + row) * pitch();
  }
};

}  // namespace warpsmith::attention

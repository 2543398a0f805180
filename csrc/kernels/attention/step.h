// All that a decoding step does between its first projection and its second, in one launch. Each
// sequence's newest query and key are normalised, if there are weights for that, and rotated; the
// key and the value go to the caches; and the query attends to the caches.
//
// The caches' older tokens, the table, the lengths and the norms' weights are read while earlier
// kernels run, so no kernel still in the stream may write to them. A length below 1 or beyond the
// table, or a page that does not exist, gives NaN.
#pragma once

#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/attention/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::attention {

enum class StepVariant : uint8_t { kPieces };
inline constexpr VariantNames<StepVariant, 1> kStepVariants{{"pieces"}};

// A lane looks at each, to cut them into pieces. More sequences stay whole, so the longest should
// be a small part of their work.
inline constexpr int kMostStepSequences = kWarpSize;

// As in StepArgs. A lane then has a query, a key or a value.
inline constexpr int kMostEarlier = (kWarpSize - kWarpRows) / 2 - 1;

// The rotary embedding of the first `width` elements of a head, as in kernels/rope.
struct Rotation {
  const void* tables[2] = {};  // the cosines and the sines: [sequences, width]
  bool in_float32 = false;     // or else of the heads' dtype
  int width = 0;
  bool interleaved = false;
};

// RMS norms of the queries and of the keys, with a scale of offset + weight.
struct HeadNorms {
  const void* weights[2] = {};  // [D], or null
  float offset = 0;
  float eps = 0;
};

// All is contiguous but the sequences of `newest`, and the heads of its queries.
struct NewestArgs {
  TensorView newest[3];  // queries, keys and values: [sequences, H, D] of 16 bits
  TensorView caches[2];  // [pages, page size, H, D]
  Rotation rotation;
  HeadNorms norms;
  TensorView output;  // as the queries
};

// The step without its attention, for any number of tokens. The output is the queries, normalised
// and rotated. A token whose slot lies outside the caches is not stored.
struct StoreArgs : NewestArgs {
  const int* slots = nullptr;
};

struct StepArgs : NewestArgs {
  TensorView table;              // [sequences, entries] of int32
  const int* lengths = nullptr;  // with the newest token
  float scale = 1;
  float softcap = 0;  // 0 for none
  Sinks sinks;
  int64_t window = 0;  // 0 for none
  // [sequences, heads of keys]: zeros, before and after. Without them, one more launch makes its
  // own.
  int* arrivals = nullptr;
  // The caches hold the newest keys and values already, and so a length may be 0. Any earlier
  // kernel may then have written any input.
  bool is_stored = false;
  // Null, or for each sequence the number of those just before it that are its own earlier tokens,
  // with the same pages. It is read as early as the lengths are, and a length may then be 0.
  const int* earlier = nullptr;
  // Null, or laid out as the queries are. Its sigmoid multiplies the output.
  const void* gate = nullptr;
};

// A block holds this many keys and values at once, in about 100 KiB: half of a Hopper SM.
struct StepShape {
  int width;
  int warps;
  int warp_keys;

  WS_HOST_DEVICE constexpr int keys() const { return warps * warp_keys; }
  constexpr int shared_bytes() const { return (16 + 2 * keys()) * width * 2; }
  // Of one query's result over some keys, with its top and its sum.
  WS_HOST_DEVICE constexpr int partial_pitch() const { return width + 4; }
  // That share a head of keys. A warp leaves their results where its keys and values were.
  constexpr int most_queries() const {
    return smaller(kWarpRows, warp_keys * width / partial_pitch());
  }
};

// The small shapes fit in 64 KiB.
WS_HOST_DEVICE constexpr StepShape step_shape(int head_size, bool is_small = false) {
  if (head_size <= 64) return {64, is_small ? 4 : 8, 48};
  return head_size <= 128 ? StepShape{128, is_small ? 3 : 6, 32}
                          : StepShape{256, is_small ? 3 : 4, 16};
}

// The keys in a piece: the fewest whole `units` with which `pieces_for(keys)`, the pieces of all
// sequences, are at most `slots`. There must be a slot for each sequence.
template <class Count>
WS_HOST_DEVICE int piece_keys(int all_keys, int unit, int slots, Count pieces_for) {
  int keys = larger((all_keys + slots * unit - 1) / (slots * unit), 1) * unit;
  while (pieces_for(keys) > slots) keys += unit;
  return keys;
}

struct StepProblem {
  const void* newest[3] = {};
  int64_t pitches[3] = {};
  const void* gate = nullptr;
  void* caches[2] = {};
  const int* table = nullptr;
  const int* lengths = nullptr;
  Rotation rotation;
  HeadNorms norms;
  Sinks sinks;
  int* arrivals = nullptr;
  bool is_stored = false;
  const int* earlier = nullptr;
  void* output = nullptr;
  float scale = 1;
  float cap = 0;  // as in Problem
  int window = 0;
  int sequences = 0;
  int key_heads = 0;
  int group = 0;  // of queries, that share a head of keys
  int head_size = 0;
  int query_pitch = 0;  // from a head to the next
  int pages = 0;
  int entries = 0;
  int longest = 0;  // that the table has room for
  Divisor page_size;
  int slots = 0;               // for pieces, with a block for each head of keys
  bool has_two_waves = false;  // of blocks, or nearly, if all the slots are used
};

struct StepPlan {
  StepVariant variant = StepVariant::kPieces;
  StepProblem problem;
  DType dtype = DType::kBFloat16;
  bool is_small = false;  // as in step_shape
  int blocks = 0;
  size_t workspace_bytes = 0;
};

struct StorePlan {
  StepVariant variant = StepVariant::kPieces;
  StepProblem problem;
  const int* slots = nullptr;
  DType dtype = DType::kBFloat16;
  size_t workspace_bytes = 0;
};

WS_API Selection<StorePlan> select(const StoreArgs& args, const DeviceFacts& facts,
                                   std::optional<StepVariant> variant = std::nullopt);
WS_API Status launch(const StorePlan& plan, void* workspace, Stream stream);
WS_API Selection<StepPlan> select(const StepArgs& args, const DeviceFacts& facts,
                                  std::optional<StepVariant> variant = std::nullopt);
WS_API Status launch(const StepPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::attention

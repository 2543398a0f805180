// softmax(scale q kᵀ + mask) v, and its gradients, without ever holding the scores.
//
// Tensors are [B, H, S, D] with any strides but the last, which is 1, and all float32, float16 or
// bfloat16. The keys' H divides the queries', the values may differ in D, and D is at most 256.
// The tensor cores need 16-bit rows of whole, aligned vectors. A query that sees no key gives
// zeros.
#pragma once

#include "core/contest.h"
#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/attention/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::attention {

enum class Variant : uint8_t { kNaive, kTiled, kMma, kWgmma, kDecoding, kBlockDecoding };
inline constexpr VariantNames<Variant, 6> kVariants{
    {"naive", "tiled", "mma", "wgmma", "decoding", "block_decoding"}};

inline constexpr int kWidestHead = 256;
// Of the scale, and of its inverse.
inline constexpr float kLeastScale = 1e-30F;

inline constexpr double kMostDropout = 1 - 1.0 / kDropoutLevels;

// Sequences end to end in one sample, each ending with its last query beside its last key. Both
// arrays have `sequences` + 1 entries. If either falls or leaves the tensor, every result is NaN.
struct Packing {
  const int* query_starts = nullptr;
  const int* key_starts = nullptr;
  int64_t sequences = 0;
  int64_t most_keys = 0;  // a hint, for the order of the work
};

// A sample has one query, which is its sequence's last token. The keys and values are
// [pages, H, page size, D]. A length or a needed page that is out of range makes that sample NaN.
struct Pages {
  const int* table = nullptr;
  int64_t table_pitch = 0;
  int64_t table_width = 0;
  const int* lengths = nullptr;
  // The keys and values may both be fp8 (e4m3), as kBits8. These then multiply each head's, unless
  // they are null.
  const float* scales[2] = {};
  // Or the queries are one sample, in which each sequence's last few lie end to end. The starts
  // have `sequences` + 1 entries. If they fall or leave the tensor, some results are NaN.
  const int* query_starts = nullptr;
  int64_t sequences = 0;
  int64_t most_queries = 0;  // of a sequence. One with more may give NaN.
  // Or there is an entry for each sample, and no bundle has more than `most_queries`. It goes with
  // no window and no sinks.
  const Bundle* bundles = nullptr;
};

struct Args {
  TensorView query;
  TensorView key;
  TensorView value;
  TensorView output;
  float scale = 1;  // above 0
  bool causal = false;
  int64_t window = 0;  // with `causal`, the keys that a query sees, or 0 for all
  // [B, H, queries, keys]. A boolean one is kBits8, with any strides. An additive one is float32 or
  // of the queries' dtype, and its last stride is 1.
  std::optional<TensorView> mask;
  // For the backward pass, or null: [B, H, queries, 2]. A weight is exp(score - first - second);
  // one number would lose the sum beside a huge bias.
  float* statistics = nullptr;
  std::optional<Packing> packing;
  std::optional<Pages> pages;
  // If above 0, a scaled score s becomes softcap * tanh(s / softcap), before the mask.
  float softcap = 0;
  // [H], floating and contiguous: one more logit in each row's softmax, which has no value.
  std::optional<TensorView> sinks;
  // The share of the weights to drop, from 0 to kMostDropout. It is rounded to a multiple of 2^-15.
  double dropout = 0;
  const int64_t* seed = nullptr;  // for dropout, on the GPU
};

struct GradientArgs {
  Args forward;  // after it has run
  TensorView of_output;
  TensorView of_query;
  TensorView of_key;
  TensorView of_value;
  bool repeatable = false;  // rules out the kernels that add to the queries' gradients atomically
  // With sinks, [B, H, queries]: each query's share of its sink's gradient.
  float* of_sinks = nullptr;
  // An additive mask's gradient is added to this float32 tensor, atomically. It has the mask's
  // sizes, with any strides.
  std::optional<TensorView> of_mask;
};

// In a plan, pointers into the workspace are still offsets.
struct Plan {
  Variant variant = Variant::kNaive;
  Problem problem;
  Schedule schedule;
  Paging paging;
  Split split;
  bool tensor_cores = false;
  int width = 0;  // to which the kernel pads a head
  int shape = 0;  // among wgmma's
  int blocks = 0;
  int warps = 0;  // of a block, and its shared memory, except for wgmma
  int shared_bytes = 0;
  size_t workspace_bytes = 0;
};

// Pages with packed queries. A decoding kernel takes the sequences that have few, and a tiled one
// the others, if there may be any.
struct PagedArgs : Args {};
struct PagedPlan {
  Variant variant = Variant::kDecoding;
  Plan few;
  std::optional<Plan> many;
  size_t workspace_bytes = 0;
};

struct GradientPlan {
  Variant variant = Variant::kTiled;
  GradientProblem problem;
  int width = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Selection<GradientPlan> select(const GradientArgs& args, const DeviceFacts& facts,
                                      std::optional<Variant> variant = std::nullopt);
WS_API Selection<PagedPlan> select(const PagedArgs& args, const DeviceFacts& facts,
                                   std::optional<Variant> variant = std::nullopt);
// Why PyTorch's own kernels should take such a call, or null. `scores` counts all heads'.
struct Workload {
  DType dtype;
  int64_t width;
  int64_t queries;
  double scores;
  bool with_backward;
  bool with_mask = false;
  bool with_dropout = false;
};
WS_API const char* slower_than_pytorch(const Workload& work, const DeviceFacts& facts);
WS_API Contest contest_of(const Workload& work);

WS_API Status launch(const Plan& plan, void* workspace, Stream stream);
WS_API Status launch(const PagedPlan& plan, void* workspace, Stream stream);
WS_API Status launch(const GradientPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::attention

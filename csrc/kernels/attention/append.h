// Writes tokens' keys and values into paged caches, in place.
//
// The tokens are [T, H, D] and the caches [pages, page size, H, D], all of one floating dtype and
// with any strides. Token t goes to slots[t] = page * page size + offset. A slot outside the cache
// is skipped. Both caches may instead be fp8 (e4m3), as kBits8. An element is then divided by its
// head's scale, and saturates. If two tokens have one slot, each element there is either's.
#pragma once

#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::attention {

enum class AppendVariant : uint8_t { kScalar, kVectorized };
inline constexpr VariantNames<AppendVariant, 2> kAppendVariants{{"scalar", "vectorized"}};

struct AppendArgs {
  TensorView tokens[2];
  TensorView caches[2];
  TensorView slots;             // kInt64, or kBits32 for int32
  const float* scales[2] = {};  // [H], or null for ones
};

// Sizes and strides count units: vectors, or single elements.
struct Appended {
  const void* tokens = nullptr;
  void* cache = nullptr;
  int64_t token_strides[3] = {};
  int64_t cache_strides[4] = {};
  Divisor width;
  const float* scales = nullptr;
};

struct AppendProblem {
  Appended tensors[2];
  const void* slots = nullptr;
  int64_t slot_stride = 0;
  bool wide_slots = false;
  int64_t capacity = 0;
  Divisor page_size;
  Divisor heads;
  int64_t key_units = 0;  // the values' come after them
  int64_t units = 0;
  DType dtype = DType::kFloat32;  // of the tokens
};

struct AppendPlan {
  AppendVariant variant = AppendVariant::kScalar;
  AppendProblem problem;
  int unit_bytes = 0;  // in the cache
  bool is_fp8 = false;
  size_t workspace_bytes = 0;
};

WS_API Selection<AppendPlan> select(const AppendArgs& args, const DeviceFacts& facts,
                                    std::optional<AppendVariant> variant = std::nullopt);
WS_API Status launch(const AppendPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::attention

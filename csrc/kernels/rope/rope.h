// Rotary embedding of queries and keys, in one launch.
//
// Inputs and outputs are [B, H, S, D], with any strides, and all float32, float16 or bfloat16. The
// queries and the keys may differ in H. The tables are [B, S, R] with R even and at most D, in the
// same dtype or in float32; a stride of 0 shares them among the samples. Elements past R are
// copied. An output may be its input.
#pragma once

#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::rope {

enum class Variant : uint8_t { kScalar, kVectorized };
inline constexpr VariantNames<Variant, 2> kVariants{{"scalar", "vectorized"}};

inline constexpr int kThreads = 128;
inline constexpr int kHeadsPerThread = 4;

struct Args {
  TensorView inputs[2];
  TensorView outputs[2];
  TensorView cos;
  TensorView sin;
  bool interleaved = false;  // pairs are neighbours, and not R / 2 apart
  bool transposed = false;   // the rotation's transpose, which is its gradient
};

struct Strided {
  void* data = nullptr;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t token = 0;
  int64_t step = 0;
};

// Two packs of a head, by their first elements, that hold both members of all their pairs.
struct Unit {
  int first;
  int second;
  bool rotates;
};

// A thread's share: one unit of a few heads, for one token.
struct Job {
  int64_t batch;
  int64_t token;
  int tensor;  // 0 for the queries, and 1 for the keys
  int64_t head;
  Unit unit;
};

struct Problem {
  Strided inputs[2];
  Strided outputs[2];
  Strided tables[2];
  bool float32_tables = false;
  bool interleaved = false;
  bool transposed = false;
  bool heads_first = false;  // a token's heads lie closer together than a head's tokens
  int64_t heads[2] = {};
  int width = 0;
  int rotated = 0;
  int64_t jobs = 0;
  Divisor units;
  Divisor head_groups;  // the queries', then the keys'
  Divisor tokens;

  // For packs of n elements. `second` may be past the head's end.
  WS_HOST_DEVICE Unit unit(int index, int n) const {
    const int half = rotated / 2;
    if (index * n >= half) return {2 * index * n, (2 * index + 1) * n, false};
    if (interleaved && n == 1) return {2 * index, 2 * index + 1, true};
    return {index * n, half + index * n, true};
  }

  WS_HOST_DEVICE Job job(int64_t index, int n) const {
    const auto [rest, unit_index] = units.divide(index);
    const auto [upper, inner] = (heads_first ? head_groups : tokens).divide(rest);
    const auto [batch, outer] = (heads_first ? tokens : head_groups).divide(upper);
    const int64_t head = (heads_first ? inner : outer) * kHeadsPerThread;
    const bool is_key = head >= heads[0];
    return {batch, heads_first ? outer : inner, is_key ? 1 : 0,
            is_key ? head - round_up(heads[0], kHeadsPerThread) : head,
            unit(static_cast<int>(unit_index), n)};
  }
};

struct Plan {
  Variant variant = Variant::kScalar;
  DType dtype = DType::kFloat32;
  int pack_width = 1;
  Problem problem;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::rope

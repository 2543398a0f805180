// A few rows times weights that may be quantised. It is matmul's kernel for a few rows, and all of
// a decoding step but its attention.
//
//   output = epilogue(prologue(input) weightsᵀ + bias)
//
// A quantised weight is (code - zero) * scale. A row's codes are padded to a multiple of 32, and
// 4-bit codes are in the order that formats.cuh gives. Each group of a row has one word: its scale
// in the lower half and its zero, a whole number, in the upper. Both are bfloat16, except that the
// scale is float16 if the zero's sign is set. For fp8 codes, the word is a float32 scale.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/projection/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::projection {

// The first writes the weights out with UnpackArgs and leaves the rest to matmul.
enum class Variant : uint8_t { kUnpacked, kStreaming };
inline constexpr VariantNames<Variant, 2> kVariants{{"unpacked", "streaming"}};

// Each tensor's last stride is 1.
struct Weight {
  TensorView values;           // [N, K] of the input's dtype, or N rows of codes, as any raw bits
  TensorView groups;           // [N, groups] of kBits32, if quantised
  const void* bias = nullptr;  // [N] of the input's dtype
};

struct Args {
  TensorView input;  // [rows, K], float16 or bfloat16; or float32, with plain weights and no norm
  SmallVector<Weight, kMostWeights> weights;
  Format format;
  TensorView output;  // [batches * rows, columns], contiguous
  Prologue prologue;
  Epilogue epilogue;
  // A promise that no kernel still in the stream writes to the weights, so that they may be read
  // while the previous one runs.
  bool weights_are_settled = false;
  Batches batches;
};

struct Plan {
  Variant variant = Variant::kStreaming;
  Problem problem;
  DType dtype = DType::kBFloat16;
  int blocks = 0;
  int warps = 0;
  int shared_bytes = 0;
  bool has_short_ring = false;
  int segment = 0;  // of K, for one launch
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// Where no tiled kernel takes the codes: with more rows, unpacking once for matmul beats streaming
// them for every eight. Measured on an H200, with sides of 2048 to 14336.
constexpr int most_streamed_rows(int bits) {
  return bits == 4 ? 40 : 32;
}

// Where one does, and in a decoding step: the rows of one block.
inline constexpr int kMostFusedRows = kMostBlockRows;

struct UnpackArgs {
  Weight weight;
  Format format;
  TensorView output;  // [N, K], floating, with rows of whole, aligned vectors
};

struct UnpackPlan {
  Variant variant = Variant::kUnpacked;
  Rows rows;
  int bits = 0;
  bool is_fp8 = false;
  DType dtype = DType::kFloat32;
  void* output = nullptr;
  int64_t output_pitch = 0;
  Divisor eights_in_row;
  Divisor eights_in_group;
  int64_t eights = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<UnpackPlan> select(const UnpackArgs& args, const DeviceFacts& facts,
                                    std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const UnpackPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::projection

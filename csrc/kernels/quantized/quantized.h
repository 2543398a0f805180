// Any number of rows times quantised weights, which are unpacked in registers:
//
//   output = epilogue(input weightsᵀ + bias)
//   output = input weight + residual              if transposed
//
// The second is the input's gradient. kernels/projection/projection.h has the weights' layout. Sums
// are float32. Each weight is rounded to the input's dtype, except on Hopper with few rows.
#pragma once

#include "kernels/matmul/matmul.h"
#include "kernels/projection/projection.h"
#include "kernels/quantized/problem.h"

namespace warpsmith::quantized {

enum class Variant : uint8_t { kMma, kWgmma };
inline constexpr VariantNames<Variant, 2> kVariants{{"mma", "wgmma"}};

struct Args {
  // [rows, K] of float16 or bfloat16, in whole, aligned vectors: zeros pad K to a multiple of 8.
  TensorView input;
  // Their results stand side by side or, if gated, are the two factors. Only kWgmma takes several
  // that are not gated, or gated ones with biases.
  SmallVector<projection::Weight, projection::kMostWeights> weights;
  projection::Format format;
  TensorView output;  // [rows, columns], contiguous and aligned
  projection::Epilogue epilogue;
  bool transposed = false;
  bool weights_are_settled = false;  // as in projection::Args
};

struct Plan {
  Variant variant = Variant::kWgmma;
  // The tiles, the schedule and the epilogue. For kWgmma, its m counts the weights' rows and its n
  // the input's, since the weights are that instruction's first operand.
  matmul::Plan product;
  Weights weights;
  const void* input = nullptr;
  int64_t input_pitch = 0;
  int tokens = 0;  // rows of the input in a tile
  size_t workspace_bytes = 0;
};

// Whether the input is rather rounded too, for matmul's fp8 product. Groups of 128 are then taken
// to be blocks: each 128 rows have the same scales.
inline bool multiplies_in_fp8(const projection::Format& format, int64_t depth,
                              const DeviceFacts& facts) {
  return format.is_fp8 && facts.has_fp8_mma() &&
         (format.group_size >= depth || format.group_size == matmul::kFp8Block);
}

// Whether a product is left to projection's streaming kernel. Each of its blocks stages the whole
// input, which with several long rows takes longer than 4-bit weights do (measured on an H200).
inline bool is_streamed(const projection::Format& format, int64_t rows, int64_t depth,
                        const DeviceFacts& facts) {
  const bool is_long = rows > 4 && rows * depth >= 7 * 4096;
  return rows <= projection::kMostFusedRows &&
         !(is_long && format.bits == 4 && facts.has_hopper_kernels);
}

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::quantized

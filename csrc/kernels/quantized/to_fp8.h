// Rounds a matrix to fp8 (e4m3) for a product, in the kernel that computes the matrix.
//
// A scale takes the largest magnitude of its elements to 448, and is at least 2^-126. An element is
// multiplied by its scale's reciprocal, and then rounded to nearest.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/projection/problem.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::to_fp8 {

// A block takes a row, or a tile of 128 x 128.
enum class Variant : uint8_t { kRows, kTiles };
inline constexpr VariantNames<Variant, 2> kVariants{{"rows", "tiles"}};

inline constexpr int kRun = 128;
inline constexpr int kHeldTurns = 2;  // of 16 columns, in a thread of kRows
inline constexpr int kRowMultiple = projection::kUnitDepth;

// What shares a scale: a row, 1 x 128 elements, or 128 x 128.
enum class Scaling : uint8_t { kRow, kRun, kBlock };

struct Target {
  uint8_t* codes = nullptr;  // aligned and contiguous. Zeros pad each row to kRowMultiple.
  float* scales = nullptr;   // [a row's runs, or 1][rows], so a block's scale stands 128 times
  Scaling scaling = Scaling::kRow;
};

// The matrix is the first input, perhaps normalised. With a second it is act(first) * second, and
// with a third, act'(first) * second * third. Those are a gate and its gradient.
struct Args {
  SmallVector<TensorView, 3> inputs;  // alike, of 16 bits, with rows of whole, aligned vectors
  Activation activation = Activation::kSilu;
  projection::Norm norm;
  Target target;
  Target transposed;  // if it has codes
};

struct Plan {
  Variant variant = Variant::kRows;
  DType dtype = DType::kBFloat16;
  const void* inputs[3] = {};
  int64_t pitches[3] = {};
  int rows = 0;
  int columns = 0;
  Activation activation = Activation::kSilu;
  projection::Norm norm;
  Target target;
  Target transposed;
  int64_t blocks = 0;
  int threads = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::to_fp8

// A copy that reorders: the output takes the input's elements and lays them out its own way.
//
// To transpose, pass a view of the input with two dimensions swapped and a contiguous output. The
// two have one shape and one dtype, of 1, 2, 4 or 8 bytes, whose bits are never interpreted. The
// input has any strides; the output is dense in any order, 16-byte aligned, and apart from it.
#pragma once

#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::transpose {

enum class Variant : uint8_t {
  kNaive,
  kShared,
  kPadded,
  kSwizzled,
  kStaggered,
  kNarrow,
  kBatched,
  kGather
};
inline constexpr VariantNames<Variant, 8> kVariants{
    {"naive", "shared", "padded", "swizzled", "staggered", "narrow", "batched", "gather"}};

struct Args {
  TensorView input;
  TensorView output;
};

// A batch of matrices. A row's elements are close together in the input, and a column's are
// adjacent in the output.
struct Problem {
  const void* input = nullptr;
  void* output = nullptr;
  int64_t input_span = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t input_row_stride = 0;
  int64_t input_column_stride = 0;
  int64_t output_column_stride = 0;
  int64_t batches = 0;
  Indexer input_batch;
  Indexer output_batch;

  int tile_rows = 0;
  int tile_columns = 0;
  Divisor tiles_down;
  Divisor tiles_across;

  int64_t tiles() const { return batches * tiles_down.value() * tiles_across.value(); }
};

struct Plan {
  Variant variant = Variant::kSwizzled;
  DType dtype = DType::kBits32;
  int64_t count = 0;
  Problem problem;
  bool vectors_fit = false;    // both sides are whole, aligned vectors
  int matrices_per_block = 0;  // kBatched
  StridedSource source;        // kGather: the input in the output's order
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// Whether reading `input` in the order of `output` would waste most of each memory sector, so that
// a kernel does better to read a reordered copy.
WS_API bool reads_against_the_grain(const TensorView& input, const TensorView& output);

}  // namespace warpsmith::transpose

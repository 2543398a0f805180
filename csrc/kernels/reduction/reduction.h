// Reductions over any set of dimensions.
//
// The input is float32, float16 or bfloat16, with any strides. The output has the input's rank and
// size 1 in each dimension to reduce; it is int64 for kArgMax and otherwise any of the three.
// Partial results are float32. kArgMax counts positions over the reduced dimensions in row-major
// order and gives the first maximum; NaN is the largest value. Only kVectorized sums repeatably.
#pragma once

#include "core/column_block.h"
#include "core/column_tiles.h"
#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/slabs.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::reduction {

enum class Function : uint8_t { kSum, kMean, kMax, kArgMax, kMaxAndTies };

enum class Variant : uint8_t { kAtomic, kTree, kShuffle, kVectorized };
inline constexpr VariantNames<Variant, 4> kVariants{{"atomic", "tree", "shuffle", "vectorized"}};

struct Args {
  Function function = Function::kSum;
  TensorView input;
  TensorView output;
  // kMaxAndTies: how many elements equal each maximum, laid out as the output.
  float* ties = nullptr;
};

// A row is the elements that become one output. Rows are numbered in the input's memory order.
struct Problem {
  StridedSource input;  // its index runs along a row
  Indexer row_start;
  int64_t rows = 0;
  int64_t length = 0;

  void* output = nullptr;
  float* ties = nullptr;
  DType output_dtype = DType::kFloat32;
  Indexer destination;
  bool plain_output = false;  // of the input's dtype, and in the rows' order
  float divisor = 1.0F;
  float reciprocal = 1.0F;

  // With few rows, each is cut into pieces, whose results go to the workspace as [piece][row].
  Divisor pieces;
  int64_t piece_length = 0;

  void divide_by(float length) {
    divisor = length;
    reciprocal = 1.0F / length;
  }
};

// kVectorized has a kernel for each way in which rows can lie in memory.
enum class Kernel : uint8_t {
  kRows,            // a row is contiguous
  kShortRows,       // and is a few aligned vectors
  kAlignedRuns,     // a row is made of runs of aligned vectors
  kStridedRows,     // or of any runs
  kColumns,         // neighbouring rows are adjacent and aligned
  kShiftedColumns,  // or only adjacent
  kShortColumns,    // and short
  kScalarColumns,   // neighbouring rows are nearer than a row's own elements
  kStaged,          // rows are short, and the tensor is contiguous
};

struct Pass {
  Function function = Function::kSum;
  DType dtype = DType::kFloat32;
  Problem problem;
  Kernel kernel = Kernel::kRows;
  int threads = 0;
  int team = 0;  // threads that share a row, in the row and staged kernels
  ColumnBlock columns;
  ColumnTiles column_packs;  // the columns of each thread
  Slabs slabs;
  size_t partial_bytes = 0;
};

// Dimensions that lie apart, such as N and H x W of an image batch, are reduced in two passes, with
// a float32 intermediate at the start of the workspace.
struct Plan {
  Variant variant = Variant::kVectorized;
  Pass first;
  std::optional<Pass> second;
  size_t intermediate_bytes = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::reduction

// Softmax and log-softmax along one dimension, and their gradients.
//
// All tensors have one shape. Inputs have any strides and the output is contiguous; it may be an
// input too, if that is contiguous. The dtypes are float32, float16 or bfloat16 and equal, except
// that the forward pass may widen 16 bits to float32 and the backward pass narrow them again.
#pragma once

#include "core/column_block.h"
#include "core/column_tiles.h"
#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/quarters.h"
#include "core/selection.h"
#include "core/slabs.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/rows/rows.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::softmax {

enum class Function : uint8_t {
  kSoftmax,             // (x)
  kLogSoftmax,          // (x)
  kSoftmaxBackward,     // (grad, the forward pass's output)
  kLogSoftmaxBackward,  // (grad, the forward pass's output)
};

enum class Variant : uint8_t {
  kThreePass,
  kOnline,
  kRegisters,
  kShared,
  kCluster,
  kSplit,
  kStaged,
  kColumns
};
inline constexpr VariantNames<Variant, 8> kVariants{
    {"three_pass", "online", "registers", "shared", "cluster", "split", "staged", "columns"}};

using rows::kMaxInputs;

constexpr int input_count(Function function) {
  return function == Function::kSoftmax || function == Function::kLogSoftmax ? 1 : 2;
}

struct Args {
  Function function = Function::kSoftmax;
  SmallVector<TensorView, kMaxInputs> inputs;
  TensorView output;
  int dim = 0;  // from 0 to rank - 1
};

using RowSource = rows::Source;

// A row is the elements along `dim`.
struct Problem : rows::Problem {
  Divisor inner;  // elements in the dimensions after `dim`, which is the output's step

  WS_HOST_DEVICE int64_t output_start(int64_t row) const {
    const QuotientRemainder split = inner.divide(row);
    return split.quotient * width * inner.value() + split.remainder;
  }
};

// How kColumns moves neighbouring columns, from the best case to the worst.
enum class ColumnAccess : uint8_t {
  kPacked,       // as one vector
  kShort,        // an element at a time, and a whole column to a thread
  kStaggered,    // as shifted vectors, where they are adjacent but not aligned
  kInterleaved,  // a few long ones, as flat vectors
  kQuarters,     // an element at a time
};

struct ColumnLayout {
  ColumnBlock block;
  ColumnTiles cut;    // kShort: into blocks; kStaggered: into warps
  Quarters quarters;  // kQuarters
  Divisor tiles;      // blocks side by side
};

struct Plan : rows::Shape {
  Variant variant = Variant::kRegisters;
  Function function = Function::kSoftmax;
  DType input_dtype = DType::kFloat32;
  DType output_dtype = DType::kFloat32;
  Problem problem;
  Slabs slabs;  // kStaged
  // The rest are kColumns'.
  ColumnAccess access = ColumnAccess::kPacked;
  ColumnLayout columns;
  bool keep_columns = false;  // in shared memory, between the two passes
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::softmax

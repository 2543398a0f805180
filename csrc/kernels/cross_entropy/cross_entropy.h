// Cross entropy of logits along the last dimension against class indices, and its gradient.
//
// Logits are float32, float16 or bfloat16, with any strides. Whatever there is one of for each row
// is contiguous. A target that is neither a class nor `ignore_index` makes its row's loss and
// gradient NaN. Sums are float32, and the same on every run.
#pragma once

#include "core/column_block.h"
#include "core/status.h"
#include "kernels/rows/rows.h"
#include "kernels/runtime/bad_index.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::cross_entropy {

enum class Function : uint8_t {
  kLoss,
  kGradient,  // from the loss's log_sums
  kBoth,      // with one read of the logits, and no smoothing
};

// kFused is kBoth's only variant.
enum class Variant : uint8_t { kColumns, kRegisters, kSplit, kStaged, kFused };
inline constexpr VariantNames<Variant, 4> kVariants{{"columns", "registers", "split", "staged"}};
inline constexpr VariantNames<Variant, 5> kLinearVariants{
    {"columns", "registers", "split", "staged", "fused"}};

struct Labels {
  const int64_t* targets = nullptr;
  rows::Parameter weights;  // of the classes
  int64_t ignore_index = 0;
  float smoothing = 0;
  BadIndex* bad_index = nullptr;  // if given, hears of a target that is no class
};

// What a model does to its logits first: z = scale x, and then cap tanh(z / cap) if there is a cap.
struct LogitMap {
  float scale = 1;
  float cap = 0;

  bool changes_logits() const { return scale != 1 || cap != 0; }
};

// A row's log-sum-exp as two terms. Beside a large maximum, their sum would lose the second.
struct alignas(8) LogSum {
  float max;
  float rest;
};

struct Totals {
  float divisor;        // of the losses' sum
  float class_weights;  // summed, if there is smoothing
};

// One number for each row, in any floating dtype. With a step of 0, one for all.
struct PerRow {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t step = 1;
};

struct RowArgs {
  Labels labels;
  PerRow losses;               // written, but not by kGradient
  LogSum* log_sums = nullptr;  // kLoss writes them, if not null
  // These two are for a gradient.
  PerRow upstream;  // the gradient of the result; 1 if null
  const Totals* totals = nullptr;
  LogitMap logit_map;
};

struct Args : RowArgs {
  Function function = Function::kLoss;
  rows::Inputs inputs;  // the logits
  TensorView gradient;  // like the logits, which it may be
};

struct Problem : rows::Problem, RowArgs {
  // The rest are kColumns'.
  Indexer output_row_start;
  int64_t output_step = 0;
  ColumnBlock block;
};

struct Plan : rows::Shape {
  Variant variant = Variant::kRegisters;
  Function function = Function::kLoss;
  DType dtype = DType::kFloat32;
  Problem problem;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::cross_entropy

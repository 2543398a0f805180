// RMS and layer normalisation along the last dimension, and their gradients.
//
// The tensors of a call have one shape and one dtype: float32, float16 or bfloat16. Inputs have any
// strides. Outputs are contiguous and 16-byte aligned, and may be inputs too. Statistics and sums
// are float32, and the same on every run.
#pragma once

#include "core/column_block.h"
#include "core/status.h"
#include "kernels/rows/rows.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::norm {

using Variant = rows::Kernel;
inline constexpr VariantNames<Variant, 5> kVariants{
    {"registers", "shared", "cluster", "split", "staged"}};

// What the backward pass needs of a row. RMS normalisation has a mean of 0.
struct alignas(8) Statistics {
  float mean;
  float inverse_deviation;
};

struct Args {
  bool centred = false;  // layer normalisation
  // One, or two, whose sum is rounded to their dtype, written to `sum`, and normalised.
  rows::Inputs inputs;
  TensorView output;
  rows::Parameter weight;
  rows::Parameter bias;  // only if centred
  float epsilon = 0;
  void* sum = nullptr;
  Statistics* statistics = nullptr;  // one for each row, if wanted
};

struct Problem : rows::Problem {
  rows::Parameter weight;
  rows::Parameter bias;
  float epsilon = 0;
  float inverse_width = 0;
  // The parameters are all there, in the rows' dtype, and each pack's share of them is a vector.
  bool vector_parameters = false;
  void* sum = nullptr;
  Statistics* statistics = nullptr;
};

struct Plan : rows::Shape {
  Variant variant = Variant::kRegisters;
  DType dtype = DType::kFloat32;
  bool centred = false;
  Problem problem;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// The first five make the input's gradient as the forward pass makes its output, and the
// parameters' gradients in a pass of their own.
enum class GradientKernel : uint8_t { kRegisters, kShared, kCluster, kSplit, kStaged, kPersistent };
inline constexpr VariantNames<GradientKernel, 6> kGradientKernels{
    {"registers", "shared", "cluster", "split", "staged", "persistent"}};

// One number for each column, in any floating dtype. Null if it is not wanted.
struct ParameterGradient {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct GradientArgs {
  bool centred = false;
  rows::Inputs inputs;  // the output's gradient, and what was normalised
  TensorView output;    // the input's gradient
  const Statistics* statistics = nullptr;
  rows::Parameter weight;
  const void* addend = nullptr;  // contiguous; the gradient that reached `sum` directly
  ParameterGradient of_weight;
  ParameterGradient of_bias;
};

struct GradientProblem : rows::Problem {
  const Statistics* statistics = nullptr;
  rows::Parameter weight;
  const void* addend = nullptr;
  float inverse_width = 0;
  bool centred = false;
  ParameterGradient of_parameters[2];  // the weight's and the bias's

  // The rows are dealt to `parts` blocks or lines of blocks. Each writes its sums for every column
  // to the workspace, as float[parts][2][width].
  int parts = 0;
  ColumnBlock block;
  int stages = 0;  // kPersistent: turns of rows on their way to shared memory

  WS_HOST_DEVICE int64_t partial(int64_t part, int parameter) const {
    return (part * 2 + parameter) * width;
  }
};

struct GradientPlan : rows::Shape {
  GradientKernel variant = GradientKernel::kRegisters;
  DType dtype = DType::kFloat32;
  GradientProblem problem;
};

WS_API Selection<GradientPlan> select(const GradientArgs& args, const DeviceFacts& facts,
                                      std::optional<GradientKernel> variant = std::nullopt);
WS_API Status launch(const GradientPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::norm

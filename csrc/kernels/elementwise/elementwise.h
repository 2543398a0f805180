// Functions of one element of each input: sums, activations, gated activations and their gradients.
//
// All tensors have one dtype (float32, float16 or bfloat16) and one shape; an input broadcasts
// through a stride of 0. Inputs have any strides. The outputs are dense in any one order of
// dimensions and 16-byte aligned. An input may be an output too, if it has the same strides.
// Arithmetic is float32, rounded once.
#pragma once

#include "core/activation.h"
#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::elementwise {

enum class Function : uint8_t {
  kAdd,               // (x, y) -> x + scale * y
  kAffine,            // (x) -> scale * x + shift
  kActivate,          // (x) -> act(x)
  kActivateBackward,  // (grad, x) -> grad * act'(x)
  kGate,              // (gate, up) -> act(gate) * up
  kGateBackward,      // (grad, gate, up) -> the gradients of gate and of up, and perhaps kGate
  kShareAmongMaxima,  // (x, maximum, share) -> share where x is the maximum, else 0
};

using warpsmith::Activation;

enum class Variant : uint8_t { kNaive, kGridStride, kVectorized };
inline constexpr VariantNames<Variant, 3> kVariants{{"naive", "grid_stride", "vectorized"}};

inline constexpr int kMaxInputs = 3;
inline constexpr int kMaxOutputs = 3;

constexpr int input_count(Function function) {
  if (function == Function::kAffine || function == Function::kActivate) return 1;
  if (function == Function::kGateBackward || function == Function::kShareAmongMaxima) return 3;
  return 2;
}

// That a call must have.
constexpr int output_count(Function function) {
  return function == Function::kGateBackward ? 2 : 1;
}

// kGateBackward may also make the gate's value again, so that the forward pass need not keep it.
constexpr int most_outputs(Function function) {
  return function == Function::kGateBackward ? 3 : 1;
}

struct Formula {
  Function function = Function::kAdd;
  Activation activation = Activation::kSilu;
  float scale = 1.0F;
  float shift = -0.0F;  // adding +0 would turn -0 into +0
};

struct Args {
  Formula formula;
  SmallVector<TensorView, kMaxInputs> inputs;
  SmallVector<TensorView, kMaxOutputs> outputs;
};

// Positions count the outputs' elements in memory order.
struct Problem {
  Formula formula;
  int64_t count = 0;
  void* outputs[kMaxOutputs] = {};
  StridedSource inputs[kMaxInputs];
};

struct Plan {
  Variant variant = Variant::kVectorized;
  DType dtype = DType::kFloat32;
  Problem problem;
  VectorFit fit = VectorFit::kNone;  // the worst among the inputs
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::elementwise

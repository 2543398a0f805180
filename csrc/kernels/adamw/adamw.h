// One step of AdamW for many tensors, in place. Each is read and written once, in float32
// arithmetic.
//
// Stochastic rounding draws its numbers from a hash of a tensor's `place`, its step and an
// element's index. So replicas of a model stay equal, and a run that is resumed goes on as it would
// have.
#pragma once

#include <vector>

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::adamw {

enum class Variant : uint8_t { kFused };
inline constexpr VariantNames<Variant, 1> kVariants{{"fused"}};

// In 8 bits, each block of moments has its largest magnitude as its scale. A code c stands for
//   scale * sign(c) * (c / 127)^2     in the first moment, whose codes are int8
//   scale * (c / 255)^4               in the second, whose codes are uint8
// Codes are always rounded stochastically, and their arrays are padded to whole blocks.
inline constexpr int kBlockLength = 256;

// Each array has `count` adjacent elements.
struct Parameter {
  void* weights = nullptr;
  const void* gradients = nullptr;
  void* first_moments = nullptr;
  void* second_moments = nullptr;
  float* scales = nullptr;      // of codes: the two moments', for each block
  const float* step = nullptr;  // this one's number, from 1
  int64_t count = 0;
  uint32_t place = 0;
};

struct Options {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  bool stochastic_rounding = false;  // of bfloat16 weights and moments
  // Numbers on the GPU, or null.
  const float* lr_factor = nullptr;
  const float* gradient_factor = nullptr;
  const float* skips = nullptr;  // unless it is 0, nothing changes
};

struct Args {
  DType dtype = DType::kFloat32;        // of the weights and the gradients
  DType state_dtype = DType::kFloat32;  // the same, kFloat32, or kBits8 for codes
  std::vector<Parameter> parameters;
  Options options;
};

// Of one thread block.
inline constexpr int kThreads = 256;
inline constexpr int kElements = 4 * kThreads / kWarpSize * kBlockLength;

struct Plan {
  Variant variant = Variant::kFused;
  Args args;  // without empty tensors
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::adamw

// Products over groups of rows, whose sizes are on the GPU. The rows of a group are adjacent, in
// the order of the groups.
//
// All tensors have one dtype (float32, float16 or bfloat16), and the inputs' rows are contiguous.
// Sums are float32, rounded once, and the same on every run. Whatever the sizes hold, nothing
// outside the tensors is touched.
#pragma once

#include "kernels/experts/problem.h"
#include "kernels/matmul/matmul.h"
#include "kernels/quantized/problem.h"

namespace warpsmith::experts {

// The first two are steps of the ladder. They take the fastest kernel, and have no gate. kLoop
// launches it once for each group.
enum class Variant : uint8_t { kLoop, kGrouped, kTiled, kMma, kWgmma };
inline constexpr VariantNames<Variant, 5> kVariants{{"loop", "grouped", "tiled", "mma", "wgmma"}};

// A matrix for each group.
struct Stack {
  // [groups, N, K] with any strides or, quantised, contiguous [groups, N, *] codes.
  TensorView values;
  TensorView groups;  // the codes' words, as in projection.h
  projection::Format format;

  bool is_quantized() const { return format.bits < 16; }
};

// output[row] = gate(input[row] weight[group]ᵀ + bias[group])
struct ProductArgs {
  TensorView input;             // [*, K]
  const int* tokens = nullptr;  // for each row of the output, the input's; null if that is the same
  const int* sizes = nullptr;
  Stack weight;
  TensorView output;  // [rows, N], or half as wide with a gate; contiguous
  // For an input's gradient: it is multiplied by the weight itself, so N and K change places.
  bool transposed = false;
  const void* bias = nullptr;  // [groups, N], contiguous
  std::optional<Gate> gate;    // kTiled has none
  void* kept = nullptr;        // [rows, N], contiguous: gets the gate's input
  // Rows past the groups get zeros. If a size is negative or their sum is too large, all get NaN.
  // Otherwise such rows are left as they are.
  bool fills_rest = false;
};

// output[group] = left[its rows]ᵀ right[its rows], which is zeros for an empty group.
struct GradientArgs {
  TensorView left;              // [*, M]
  const int* tokens = nullptr;  // for each row of `right`, that of `left`
  const int* sizes = nullptr;
  TensorView right;   // [rows, N]
  TensorView output;  // [groups, M, N]; contiguous, or else so with M and N swapped
};

// What kTiled needs to read a quantised weight, an element at a time.
struct Codes {
  projection::Rows rows;
  projection::Format format;
  bool transposed = false;
};

struct Plan {
  Variant variant = Variant::kWgmma;
  Variant kernel = Variant::kWgmma;
  DType dtype = DType::kBFloat16;
  bool is_gradient = false;
  Problem problem;
  int64_t blocks = 0;
  Codes codes;
  quantized::Weights weights;  // kMma, with a quantised weight
  int capability = 0;          // kMma: that of the library's code
  size_t workspace_bytes = 0;

  bool is_quantized() const { return codes.format.bits < 16; }
};

WS_API Selection<Plan> select(const ProductArgs& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Selection<Plan> select(const GradientArgs& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// Whether a product with `tokens` is faster from a copy of its rows, with the copy's time.
WS_API bool should_gather_first(const Plan& plan);

}  // namespace warpsmith::experts

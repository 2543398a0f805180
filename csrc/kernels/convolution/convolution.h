// Direct 2-D convolution (a cross-correlation, as PyTorch's), and its two gradients.
//
// All tensors have one dtype: float32, float16 or bfloat16. Images have any strides, and the weight
// is contiguous. Sums are float32, rounded once, and the same on every run.
#pragma once

#include "core/contest.h"
#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::convolution {

enum class Variant : uint8_t { kNaive, kShared, kConstant, kDepthwise };
inline constexpr VariantNames<Variant, 4> kVariants{{"naive", "shared", "constant", "depthwise"}};

// Which of the three tensors is written, from the other two. For a gradient, `output` holds the
// output's.
enum class Pass : uint8_t { kOutput, kInputGradient, kWeightGradient };

// Down, then across.
struct Pair {
  int64_t y;
  int64_t x;
};

struct Args {
  TensorView input;            // [N, C, H, W]
  TensorView weight;           // [O, C / groups, filter's height, filter's width]
  TensorView output;           // [N, O, H', W']
  const void* bias = nullptr;  // O adjacent elements, for kOutput
  Pair stride{1, 1};
  Pair padding{0, 0};
  Pair dilation{1, 1};
  int64_t groups = 1;
  Pass pass = Pass::kOutput;
};

struct Images {
  void* data = nullptr;
  int channels = 0;
  int height = 0;
  int width = 0;
  int64_t strides[4] = {};
  bool has_vectors = false;  // each pixel's channels are whole, aligned 16-byte vectors

  WS_HOST_DEVICE bool holds(int y, int x) const {
    return y >= 0 && y < height && x >= 0 && x < width;
  }
  template <class T>
  WS_HOST_DEVICE T* at(int image, int channel, int y, int x) const {
    return static_cast<T*>(data) + image * strides[0] + channel * strides[1] + y * strides[2] +
           x * strides[3];
  }
};

// How the filter lies on one axis of the input.
struct Window {
  int taps = 1;
  int stride = 1;
  int padding = 0;
  int dilation = 1;

  WS_HOST_DEVICE int source(int result, int tap) const {
    return result * stride - padding + tap * dilation;
  }
  // The inputs that this many neighbouring results read.
  WS_HOST_DEVICE int reach(int results) const {
    return (results - 1) * stride + (taps - 1) * dilation + 1;
  }
};

// A thread's element or a block's tile, each counted in its own units.
struct Place {
  int image;
  int channel;
  int y;
  int x;
};

// Numbers places with x fastest.
struct Places {
  Divisor channels;
  Divisor down;
  Divisor across;
  int64_t count = 0;

  WS_HOST_DEVICE Place operator[](int64_t index) const {
    const auto row = across.divide(index);
    const auto plane = down.divide(row.quotient);
    const auto image = channels.divide(plane.quotient);
    return {static_cast<int>(image.quotient), static_cast<int>(image.remainder),
            static_cast<int>(plane.remainder), static_cast<int>(row.remainder)};
  }
};

struct Problem {
  Images input;
  Images output;
  void* weight = nullptr;
  const void* bias = nullptr;
  int images = 0;
  int group_inputs = 1;
  int group_outputs = 1;
  Window down;
  Window across;
  Places places;
  // kDepthwise makes an input's gradient as a convolution too: of the output's gradient, spread out
  // with zeros if the stride was 2, and the filter turned round.
  bool spreads = false;
  bool turns_filter = false;

  WS_HOST_DEVICE int filter_size() const { return group_inputs * down.taps * across.taps; }
  WS_HOST_DEVICE int first_input(int output_channel) const {
    return output_channel / group_outputs * group_inputs;
  }
};

struct Plan {
  Variant variant = Variant::kNaive;
  Pass pass = Pass::kOutput;
  DType dtype = DType::kFloat32;
  Problem problem;
  int64_t blocks = 0;
  int shared_bytes = 0;
  size_t workspace_bytes = 0;
};

// The size of the output along an axis; below 1 if the filter does not fit.
WS_API int64_t output_size(int64_t input, int64_t taps, int64_t stride, int64_t padding,
                           int64_t dilation);

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
// `workspace` is 16-byte aligned and holds plan.workspace_bytes.
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// Why cuDNN is expected to be faster than this plan, or null.
WS_API const char* slower_than_cudnn(const Plan& plan, const DeviceFacts& facts);
WS_API Contest contest_of(const Plan& plan);

}  // namespace warpsmith::convolution

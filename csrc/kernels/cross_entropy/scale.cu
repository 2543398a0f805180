// Scales a gradient by a number that is on the GPU, and rounds it once. Memory bandwidth bounds it.
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/cross_entropy/launchers.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::cross_entropy {

constexpr int kScaleThreads = 256;
constexpr int kScalePacks = 4;

template <class In, class Out>
__global__ void __launch_bounds__(kScaleThreads)
    scale(In* input, Out* output, int64_t count, PerRow factor) {
  constexpr int N = kVectorWidth<In>;
  const auto position = [](int i) {
    return ((int64_t{blockIdx.x} * kScalePacks + i) * kScaleThreads + threadIdx.x) * N;
  };
  ptx::await_previous_grid();
  const float by = load_as(factor.dtype, factor.data, 0);
  Pack<In> packs[kScalePacks];
#pragma unroll
  for (int i = 0; i < kScalePacks; ++i) {
    if (position(i) + N <= count) packs[i] = load_pack<N>(input + position(i));
  }
#pragma unroll
  for (int i = 0; i < kScalePacks; ++i) {
    if (position(i) + N > count) break;
    float values[N];
    widen(packs[i], values);
#pragma unroll
    for (float& value : values) value *= by;
    store_pack(output + position(i), narrow<Out>(values));
  }
  const int64_t last = count / N * N + threadIdx.x;
  if (blockIdx.x == 0 && last < count) output[last] = from_float<Out>(to_float(input[last]) * by);
}

template <class In, class Out>
Status launch_scale(const ScaleArgs& args, Stream stream) {
  const int64_t count = args.output.count();
  const LaunchShape shape{ceil_div(count, kScaleThreads * kScalePacks * kVectorWidth<In>),
                          kScaleThreads};
  return launch_kernel("cross_entropy::scale", scale<In, Out>, shape.starting_early(), stream,
                       static_cast<In*>(args.input.data), static_cast<Out*>(args.output.data),
                       count, args.factor);
}

Status launch(const ScalePlan& plan, void* /*workspace*/, Stream stream) {
  return dispatch_floating(plan.args.output.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return plan.args.input.dtype == DType::kFloat32 ? launch_scale<float, T>(plan.args, stream)
                                                    : launch_scale<T, T>(plan.args, stream);
  });
}

}  // namespace warpsmith::cross_entropy

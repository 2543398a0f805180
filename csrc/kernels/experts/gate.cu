// The gate's backward pass, and the gate by itself where no product has it as its epilogue. A warp
// takes one slot's row, and memory bounds it.
//
// A routing weight's gradient is the output's gradient times the expert's result. That equals the
// activations' gradient times the activations, so the experts' results need not be kept.
#include "kernels/experts/gate.cuh"

#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "device/strip.cuh"
#include "kernels/experts/slots.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::experts {

// The gates and the ups become their gradients, and `grads` the weighted activations. Returns the
// share in the routing weight's gradient.
template <class T, int N>
WS_DEVICE float differentiate_gate(const Gate& gate, float weight, float (&gates)[N],
                                   float (&ups)[N], float (&grads)[N]) {
  ValueAndSlope activated[N];
  with_gate_activation<T>(gate, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < N; ++i) activated[i] = activation.with_slope(clamped_gate(gate, gates[i]));
  });
  float product = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float factor = up_factor(gate, ups[i]);
    const float grad = grads[i] * weight;
    product = fmaf(grads[i], activated[i].value * factor, product);
    grads[i] = weight * (activated[i].value * factor);
    gates[i] = gates[i] > gate.limit ? 0 : grad * factor * activated[i].slope;
    ups[i] = fabsf(ups[i]) > gate.limit ? 0 : grad * activated[i].value;
  }
  return product;
}

template <class T>
__global__ void __launch_bounds__(kSlotThreads) gate(const __grid_constant__ GateArgs args) {
  constexpr int N = kVectorWidth<T>;
  const int lane = threadIdx.x % kWarpSize;
  const int slot = blockIdx.x * kSlotWarps + threadIdx.x / kWarpSize;
  const bool is_backward = args.weights.data != nullptr;
  const bool interleaved = args.gate.interleaved;
  ptx::await_previous_grid();
  if (slot >= args.choices.slots) return;
  const int expert = args.choices[slot];
  const int64_t row = args.rows[slot];
  const float weight = is_backward ? load_as(args.weights.dtype, args.weights.data, slot) : 1;
  const bool is_here = args.choices.is_here(expert);

  float product = expert < 0 ? not_a_number() : 0;
#pragma unroll 1
  for (int column = lane * N; is_here && column < args.width; column += kWarpSize * N) {
    const int left = args.width - column;
    const int64_t own = row * args.width + column;
    const int64_t first = interleaved ? 2 * own : own + row * args.width;
    const int64_t second = first + (interleaved ? N : args.width);
    const int lefts[] = {interleaved ? 2 * left : left, interleaved ? 2 * left - N : left};
    float gates[N];
    float ups[N];
    float grads[N];
    widen(load_strip<N>(static_cast<const T*>(args.sums) + first, lefts[0]), gates);
    widen(load_strip<N>(static_cast<const T*>(args.sums) + second, lefts[1]), ups);
    widen(load_strip<N>(static_cast<const T*>(args.grad) + own, is_backward ? left : 0), grads);
    if (interleaved) separate(gates, ups);
    product += differentiate_gate<T>(args.gate, weight, gates, ups, grads);
    store_strip(static_cast<T*>(args.activated) + own, grads, left);
    if (!is_backward) continue;
    if (interleaved) interleave(gates, ups);
    store_strip(static_cast<T*>(args.of_sums) + first, gates, lefts[0]);
    store_strip(static_cast<T*>(args.of_sums) + second, ups, lefts[1]);
  }
  if (!is_backward) return;

  if (is_here && args.bias != nullptr) {
    const int64_t width = args.output_width;
    const T* bias = static_cast<const T*>(args.bias) + expert * width;
    const T* grad = static_cast<const T*>(args.output_grad) + slot / args.choices.top_k * width;
#pragma unroll 8
    for (int column = lane; column < width; column += kWarpSize)
      product = fmaf(to_float(bias[column]), to_float(grad[column]), product);
  }
  product = warp_reduce<Sum>(product);
  if (lane > 0) return;
  store_as(args.of_weights.dtype, args.of_weights.data, slot, product);
  if (args.sorted_weights != nullptr) args.sorted_weights[row] = weight;
}

Status launch(const SlotPlan<GateArgs>& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{plan.blocks, kSlotThreads};
  return dispatch_floating(plan.args.dtype, [&](auto tag) {
    return launch_kernel("experts::gate", gate<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, plan.args);
  });
}

}  // namespace warpsmith::experts

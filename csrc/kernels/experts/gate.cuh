// Thread scope: the gated activation between an expert's two products.
#pragma once

#include "device/activations.cuh"
#include "kernels/experts/problem.h"

namespace warpsmith::experts {

template <class T>
struct Swish {
  float alpha;

  WS_DEVICE float value(float x) const {
    return MathFor<T>::divide(x, 1.0F + MathFor<T>::exp(x * -alpha));
  }
  WS_DEVICE ValueAndSlope with_slope(float x) const {
    return sigmoid_gated<T>(x, alpha * x, alpha);
  }
};

template <class T, class Body>
WS_DEVICE void with_gate_activation(const Gate& gate, Body body) {
  if (gate.activation == Activation::kSilu) return body(Swish<T>{gate.alpha});
  with_activation<T>(gate.activation, body);
}

// Both keep a NaN.
WS_DEVICE float clamped_gate(const Gate& gate, float x) {
  return -ptx::max_or_nan(-x, -gate.limit);
}
WS_DEVICE float up_factor(const Gate& gate, float x) {
  return ptx::max_or_nan(clamped_gate(gate, x), -gate.limit) + gate.up_offset;
}

// The results replace the gates.
template <class T, int N>
WS_DEVICE void apply_gate(const Gate& gate, float (&gates)[N], const float (&ups)[N]) {
  with_gate_activation<T>(gate, [&](auto activation) {
#pragma unroll
    for (float& x : gates) x = activation.value(clamped_gate(gate, x));
  });
#pragma unroll
  for (int i = 0; i < N; ++i) gates[i] *= up_factor(gate, ups[i]);
}

// From alternating gates and ups, which fill the first array and then the second.
template <int N>
WS_DEVICE void separate(float (&gates)[N], float (&ups)[N]) {
  float all[2 * N];
#pragma unroll
  for (int i = 0; i < N; ++i) (all[i] = gates[i], all[N + i] = ups[i]);
#pragma unroll
  for (int i = 0; i < N; ++i) (gates[i] = all[2 * i], ups[i] = all[2 * i + 1]);
}

// The other way.
template <int N>
WS_DEVICE void interleave(float (&gates)[N], float (&ups)[N]) {
  float all[2 * N];
#pragma unroll
  for (int i = 0; i < N; ++i) (all[2 * i] = gates[i], all[2 * i + 1] = ups[i]);
#pragma unroll
  for (int i = 0; i < N; ++i) (gates[i] = all[i], ups[i] = all[N + i]);
}

}  // namespace warpsmith::experts

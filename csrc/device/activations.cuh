// Thread scope: activations and their slopes, in float32, as exact as a result of type T can show.
// Each has the form x * gate(x), with a gate that rises from 0 to 1.
#pragma once

#include "core/activation.h"
#include "device/numeric.cuh"

namespace warpsmith {

struct ValueAndSlope {
  float value;
  float slope;
};

// x * sigmoid(z) and its slope, given dz/dx. Working from exp(-|z|) keeps 1 - sigmoid(z) from
// cancelling and the exponential from overflowing.
template <class T>
WS_DEVICE ValueAndSlope sigmoid_gated(float x, float z, float z_slope) {
  const float decay = MathFor<T>::exp(-fabsf(z));
  const float upper = MathFor<T>::divide(1.0F, 1.0F + decay);
  const float lower = decay * upper;
  const float gate = z > 0.0F ? upper : lower;
  return {x * gate, fmaf(x, upper * lower * z_slope, gate)};
}

template <class T>
struct Silu {
  static WS_DEVICE float value(float x) {
    return MathFor<T>::divide(x, 1.0F + MathFor<T>::exp(-x));
  }
  static WS_DEVICE ValueAndSlope with_slope(float x) { return sigmoid_gated<T>(x, x, 1.0F); }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which stays exact in the negative tail where the first cancels.
template <class T>
struct GeluTanh {
  static constexpr float kLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  static WS_DEVICE float value(float x) {
    return MathFor<T>::divide(x, 1.0F + MathFor<T>::exp(-x * fmaf(x * x, kCubic, kLinear)));
  }
  static WS_DEVICE ValueAndSlope with_slope(float x) {
    const float square = fminf(x * x, 1e4F);  // the gate is flat there, and 0 * inf is NaN
    return sigmoid_gated<T>(x, x * fmaf(square, kCubic, kLinear),
                            fmaf(square, 3.0F * kCubic, kLinear));
  }
};

template <class T>
struct Gelu {
  // The normal distribution function. erff has two branches and about 25 instructions, too many
  // for a 16-bit stream. The logarithm of the tail is nearly a parabola, so a short polynomial and
  // one exp2 give it: a minimax fit, within 4e-5 relative up to |x| = 5.6, where float16 ends, and
  // 7e-4 up to 13, where bfloat16 does.
  static WS_DEVICE float gate(float x) {
    if constexpr (MathFor<T>::kFull) {
      return fmaf(0.5F, erff(x * 0.7071067811865476F), 0.5F);
    } else {
      const float t = fminf(fabsf(x), 14.5F);
      float exponent = 4.305749288e-08F;
      exponent = fmaf(exponent, t, -2.499530183e-06F);
      exponent = fmaf(exponent, t, 6.245037430e-05F);
      exponent = fmaf(exponent, t, -8.918268358e-04F);
      exponent = fmaf(exponent, t, 8.221898947e-03F);
      exponent = fmaf(exponent, t, -5.313769485e-02F);
      exponent = fmaf(exponent, t, -4.594737446e-01F);
      exponent = fmaf(exponent, t, -1.150839826e+00F);
      const float tail = ptx::exp2_approx(fmaf(exponent, t, -1.0F));
      return x > 0.0F ? 1.0F - tail : tail;
    }
  }

  static WS_DEVICE float value(float x) { return x * gate(x); }
  static WS_DEVICE ValueAndSlope with_slope(float x) {
    const float density = 0.3989422804014327F * MathFor<T>::exp(-0.5F * x * x);
    const float below = gate(x);
    return {x * below, fmaf(x, density, below)};
  }
};

struct Relu {
  static WS_DEVICE float value(float x) { return ptx::max_or_nan(x, 0.0F); }
  static WS_DEVICE ValueAndSlope with_slope(float x) { return {value(x), x <= 0.0F ? 0.0F : 1.0F}; }
};

// Calls body with the activation of this name, as an empty object.
template <class T, class Body>
WS_DEVICE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kSilu:
      return body(Silu<T>{});
    case Activation::kGelu:
      return body(Gelu<T>{});
    case Activation::kGeluTanh:
      return body(GeluTanh<T>{});
    default:
      return body(Relu{});
  }
}

}  // namespace warpsmith

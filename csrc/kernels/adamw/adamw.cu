// Memory bounds it. A warp takes one block of 256 elements at a time, which is what shares a scale
// in 8 bits.
#include "kernels/adamw/adamw.h"

#include <cmath>

#include "device/strip.cuh"
#include "kernels/adamw/rounding.cuh"
#include "kernels/runtime/batch.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::adamw {

using Parameters = Batch<Parameter, kElements>;

// The complements and the logarithms come from float64, since the betas are near 1.
struct Rule {
  float lr;
  float rate1;  // 1 - beta1
  float rate2;
  float log_beta1;
  float log_beta2;
  float eps;
  float weight_decay;
  bool stochastic_rounding;
  const float* lr_factor;
  const float* gradient_factor;
  const float* skips;
};

// A lane has two strips of four elements, half a block apart, so that every dtype is coalesced.
inline constexpr int kParts = 2;
inline constexpr int kStrip = 4;
inline constexpr int kPartLength = kWarpSize * kStrip;
using Values = float[kParts][kStrip];

// The rule, for one tensor at its step.
class Update {
 public:
  WS_DEVICE Update(const Rule& rule, float step) : rule_(rule) {
    const float lr = rule.lr * (rule.lr_factor == nullptr ? 1 : *rule.lr_factor);
    factor_ = rule.gradient_factor == nullptr ? 1 : *rule.gradient_factor;
    decay_ = lr * rule.weight_decay;
    step_size_ = lr / -expm1f(step * rule.log_beta1);
    correction_ = rsqrtf(-expm1f(step * rule.log_beta2));
  }

  WS_DEVICE void apply(float& weight, float gradient, float& first, float& second) const {
    gradient *= factor_;
    first = fmaf(rule_.rate1, gradient, fmaf(-rule_.rate1, first, first));
    second = fmaf(rule_.rate2 * gradient, gradient, fmaf(-rule_.rate2, second, second));
    const float divisor = fmaf(ptx::sqrt_approx(second), correction_, rule_.eps);
    weight -= fmaf(decay_, weight, step_size_ * __fdividef(first, divisor));
  }

 private:
  const Rule& rule_;
  float factor_;
  float decay_;
  float step_size_;
  float correction_;
};

// A lane's share of one array. `left` is the distance to its end.
template <class T>
class Strips {
 public:
  WS_DEVICE Strips(const void* array, int64_t first)
      : data_(static_cast<T*>(const_cast<void*>(array)) + first) {}

  WS_DEVICE bool has_vectors() const { return is_aligned(data_, sizeof(Pack<T, kStrip>)); }

  template <bool IsWhole>
  WS_DEVICE void load(int left) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const T* from = data_ + part * kPartLength;
      packs_[part] =
          IsWhole ? load_pack<kStrip>(from) : load_strip<kStrip>(from, left - part * kPartLength);
    }
  }

  WS_DEVICE void read(Values& values) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) widen(packs_[part], values[part]);
  }

  // noise_of(part, i) is needed only for stochastic rounding.
  template <class NoiseOf>
  WS_DEVICE void store(Values& values, int left, bool is_stochastic, NoiseOf noise_of) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (std::is_same_v<T, BFloat16> && is_stochastic) {
#pragma unroll
        for (int i = 0; i < kStrip; ++i)
          values[part][i] = rounded_to_bfloat16(values[part][i], noise_of(part, i));
      }
      store_strip(data_ + part * kPartLength, values[part], left - part * kPartLength);
    }
  }

 private:
  T* data_;
  Pack<T, kStrip> packs_[kParts];
};

// The same for a moment in 8 bits. The whole warp calls store().
template <class Codes>
class CodedStrips {
 public:
  WS_DEVICE CodedStrips(void* array, int64_t first, float* scale)
      : words_(static_cast<uint32_t*>(array) + first / kStrip), scale_(scale) {}

  WS_DEVICE bool has_vectors() const { return true; }

  template <bool IsWhole>
  WS_DEVICE void load(int /*left*/) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) codes_[part] = words_[part * kWarpSize];
    old_scale_ = *scale_;
  }

  WS_DEVICE void read(Values& values) const {
#pragma unroll
    for (int i = 0; i < kParts * kStrip; ++i)
      values[i / kStrip][i % kStrip] =
          Codes::value(codes_[i / kStrip] >> i % kStrip * 8 & 0xff, old_scale_);
  }

  template <class NoiseOf>
  WS_DEVICE void store(Values& values, int /*left*/, bool /*is_stochastic*/,
                       NoiseOf noise_of) const {
    const float scale = scale_of(values);
    const float factor = Codes::factor(scale);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < kStrip; ++i)
        word |= Codes::code(values[part][i], factor, noise_of(part, i)) << 8 * i;
      words_[part * kWarpSize] = word;
    }
    if (threadIdx.x % kWarpSize == 0) *scale_ = scale;
  }

 private:
  uint32_t* words_;
  float* scale_;
  uint32_t codes_[kParts];
  float old_scale_;
};

template <class State>
WS_DEVICE auto moments_of(const Parameter& own, int64_t first) {
  if constexpr (std::is_same_v<State, uint8_t>) {
    float* scales = own.scales + first / kBlockLength * 2;
    struct {
      CodedStrips<FirstCodes> first;
      CodedStrips<SecondCodes> second;
    } both{{own.first_moments, first, scales}, {own.second_moments, first, scales + 1}};
    return both;
  } else {
    struct {
      Strips<State> first;
      Strips<State> second;
    } both{{own.first_moments, first}, {own.second_moments, first}};
    return both;
  }
}

// `first` is this lane's first element.
template <class T, class State>
WS_DEVICE void update_block(const Parameter& own, const Update& update, int64_t first, uint32_t key,
                            bool is_stochastic) {
  const int left = static_cast<int>(smaller<int64_t>(own.count - first, kBlockLength));
  Strips<T> weights(own.weights, first);
  Strips<T> gradients(own.gradients, first);
  auto moments = moments_of<State>(own, first);
  // With one branch around them all, the loads are in flight together.
  const auto load = [&](auto is_whole) {
    constexpr bool kIsWhole = decltype(is_whole)::value;
    weights.template load<kIsWhole>(left);
    gradients.template load<kIsWhole>(left);
    moments.first.template load<kIsWhole>(left);
    moments.second.template load<kIsWhole>(left);
  };
  left >= kPartLength + kStrip&& weights.has_vectors() && gradients.has_vectors() &&
          moments.first.has_vectors() && moments.second.has_vectors()
      ? load(std::true_type())
      : load(std::false_type());

  Values w;
  Values g;
  Values m;
  Values v;
  weights.read(w);
  gradients.read(g);
  moments.first.read(m);
  moments.second.read(v);
  Noise noise[kParts][kStrip];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      update.apply(w[part][i], g[part][i], m[part][i], v[part][i]);
      noise[part][i] = {mixed((static_cast<uint32_t>(first) + part * kPartLength + i) ^ key)};
    }
  }
  weights.store(w, left, is_stochastic, [&](int p, int i) { return noise[p][i].of_weight(); });
  moments.first.store(m, left, is_stochastic, [&](int p, int i) { return noise[p][i].of_first(); });
  moments.second.store(v, left, is_stochastic,
                       [&](int p, int i) { return noise[p][i].of_second(); });
}

template <class T, class State>
__global__ void __launch_bounds__(kThreads)
    step(const __grid_constant__ Parameters batch, const __grid_constant__ Rule rule) {
  if (rule.skips != nullptr && *rule.skips != 0) return;
  int64_t begin;
  const Parameter& own = batch.own(begin);
  const float number = *own.step;
  const Update update(rule, number);
  const uint32_t key = mixed(mixed(own.place + 1) + static_cast<uint32_t>(number));
  const int64_t end = smaller(begin + kElements, own.count);
#pragma unroll 1
  for (int64_t block = begin + threadIdx.x / kWarpSize * kBlockLength; block < end;
       block += kThreads / kWarpSize * kBlockLength) {
    update_block<T, State>(own, update, block + threadIdx.x % kWarpSize * kStrip, key,
                           rule.stochastic_rounding);
  }
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  const Args& args = plan.args;
  const Options& x = args.options;
  const auto narrow = [](double number) { return static_cast<float>(number); };
  const Rule rule{narrow(x.lr),
                  narrow(1 - x.beta1),
                  narrow(1 - x.beta2),
                  narrow(std::log(x.beta1)),
                  narrow(std::log(x.beta2)),
                  narrow(x.eps),
                  narrow(x.weight_decay),
                  x.stochastic_rounding,
                  x.lr_factor,
                  x.gradient_factor,
                  x.skips};
  return dispatch_floating(args.dtype, [&](auto tag) -> Status {
    using T = typename decltype(tag)::Type;
    const auto kernel = args.state_dtype == DType::kBits8 ? step<T, uint8_t>
                        : args.state_dtype == args.dtype  ? step<T, T>
                                                          : step<T, float>;
    return Parameters::for_each(args.parameters, [&](const Parameters& batch, int blocks) {
      return launch_kernel("adamw::step", kernel, {blocks, kThreads}, stream, batch, rule);
    });
  });
}

}  // namespace warpsmith::adamw

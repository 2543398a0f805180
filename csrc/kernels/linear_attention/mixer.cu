// One kernel in place of three, each of which would mostly wait for memory in a decoding step.
//
// A block takes one key head of one sequence, and its value heads in turn, so no other block needs
// its part of the convolution's state. Each thread first convolves one channel, or reads one gate.
// It then holds four columns of a few rows of the state, which it has had L2 fetch meanwhile.
#include "device/activations.cuh"
#include "device/fragment.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/lines.cuh"
#include "kernels/linear_attention/mixer.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {

// What each quarter of the threads prepares.
enum Role { kQuery, kKey, kValue, kGate };

inline constexpr int kMixerThreads = 4 * kWidestMixedHead;
inline constexpr int kMixerWarps = kMixerThreads / kWarpSize;
inline constexpr int kMixerRows = kWidestMixedHead / kMixerWarps;
using Four = Pack<float, 4>;

struct MixerShared {
  alignas(kVectorBytes) float prepared[4][kWidestMixedHead];  // by role
  Four reads[2][kMixerWarps][kWarpSize];                      // q S and k S, over each warp's rows
  float decay;
  float beta;
};

// Rounded, as the separate kernels would leave it. It also moves the channel's state on.
template <class T>
WS_DEVICE float convolved(const MixerProblem& problem, const Span& span, int64_t slot,
                          int channel) {
  const int kept = problem.width - 1;
  T* state = static_cast<T*>(problem.conv_states) + slot * kept * problem.channels + channel;
  const T* newest = problem.rule.value.at<T>(span, 0, channel);
  T inputs[kTaps];
  float taps[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    inputs[i] = *(i < kept ? state + int64_t{i} * problem.channels : newest);
    taps[i] = load_unbranched(problem.filter.dtype, problem.filter.data,
                              int64_t{channel} * problem.width + smaller(i, kept));
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    if (i <= kept) sum = fmaf(taps[i], to_float(inputs[i]), sum);
    if (i > 0 && i <= kept) state[int64_t{i - 1} * problem.channels] = inputs[i];
  }
  return to_float(from_float<T>(Silu<T>::value(sum)));
}

WS_DEVICE Four four_of(const MixerShared& shared, Role role) {
  return load_pack<4>(shared.prepared[role] + 4 * lane());
}

WS_DEVICE float dot_of(const MixerShared& shared, Role first, Role second) {
  const Four a = four_of(shared, first);
  const Four b = four_of(shared, second);
  return warp_reduce<Sum>(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

WS_DEVICE void add_up_reads(const Four (&reads)[kMixerWarps][kWarpSize], float (&sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = 0;
#pragma unroll 4
  for (int warp = 0; warp < kMixerWarps; ++warp) {
    const Four part = reads[warp][lane()];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

template <class T>
WS_DEVICE void mix_head(const MixerProblem& problem, MixerShared& shared, const Span& span,
                        int64_t slot, int head, bool is_first) {
  const Problem& rule = problem.rule;
  // Opaque, or all that follows from it is kept in registers from one head to the next.
  const int thread = ptx::opaque(threadIdx.x);
  const int role = thread / kWidestMixedHead;
  const int element = thread % kWidestMixedHead;
  const int key_channels = rule.heads / rule.group * rule.key_width;
  if (role >= kValue || is_first) {
    float x = 0;
    if (role == kGate && element < rule.value_width) {
      const Heads& weight = problem.norm_weight;
      const float scale = load_unbranched(weight.dtype, weight.data, element);
      x = scale * Silu<T>::value(to_float(problem.gate.at<T>(span, 0, head)[element]));
    } else if (element < (role < kValue ? rule.key_width : rule.value_width)) {
      const int start =
          role < kValue ? head / rule.group * rule.key_width : head * rule.value_width;
      x = convolved<T>(problem, span, slot, role * key_channels + start + element);
    }
    shared.prepared[role][element] = x;
  }
  if (thread == kMixerThreads - 1) {
    const Gates gates = activated(rule, load_gates(rule, span, 0, head), head);
    shared.decay = expf(gates.log_decay);
    shared.beta = gates.beta;
  }

  const int first_row = thread / kWarpSize * kMixerRows;
  const int column = thread % kWarpSize * 4;
  const int rows = column < rule.value_width ? rule.key_width - first_row : 0;
  float* own =
      rule.final_state + rule.state_offset(slot, head) + first_row * rule.value_width + column;
  Four state[kMixerRows] = {};
  Lines<float> lines{own, ptx::opaque(rule.value_width)};
#pragma unroll
  for (int i = 0; i < kMixerRows; ++i) {
    if (const float* line = lines.next(); i < rows) state[i] = load_pack<4>(line);
  }
  __syncthreads();

  float reads[2][4] = {};
#pragma unroll
  for (int i = 0; i < kMixerRows; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j)
      reads[j / 4][j % 4] =
          fmaf(shared.prepared[j / 4][first_row + i], state[i][j % 4], reads[j / 4][j % 4]);
  }
  shared.reads[kQuery][threadIdx.x / kWarpSize][lane()] = narrow<float>(reads[kQuery]);
  shared.reads[kKey][threadIdx.x / kWarpSize][lane()] = narrow<float>(reads[kKey]);
  const float of_key = rsqrtf(dot_of(shared, kKey, kKey) + kNormEpsilon);
  __syncthreads();

  const float decay = shared.decay;
  float change[4];  // with the key's factor in it
  add_up_reads(shared.reads[kKey], change);
  const Four value = four_of(shared, kValue);
#pragma unroll
  for (int j = 0; j < 4; ++j)
    change[j] = of_key * shared.beta * fmaf(-decay * of_key, change[j], value[j]);
  lines = {own, ptx::opaque(rule.value_width)};
#pragma unroll
  for (int i = 0; i < kMixerRows; ++i) {
    float row[4];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      row[j] = fmaf(shared.prepared[kKey][first_row + i], change[j], decay * state[i][j]);
    if (float* line = lines.next(); i < rows) store_pack(line, narrow<float>(row));
  }
  if (threadIdx.x >= kWarpSize) return;

  float output[4];
  add_up_reads(shared.reads[kQuery], output);
  const float of_query = rule.scale * rsqrtf(dot_of(shared, kQuery, kQuery) + kNormEpsilon);
  const float overlap = dot_of(shared, kQuery, kKey);
  float squares = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    output[j] = of_query * fmaf(overlap, change[j], decay * output[j]);
    squares = fmaf(output[j], output[j], squares);
  }
  const float factor = rsqrtf(warp_reduce<Sum>(squares) / rule.value_width + problem.epsilon);
  const Four gate = four_of(shared, kGate);
#pragma unroll
  for (int j = 0; j < 4; ++j) output[j] *= factor * gate[j];
  if (rows > 0) store_pack(rule.output.at<T>(span, 0, head) + column, narrow<T>(output));
}

template <class T>
__global__ void __launch_bounds__(kMixerThreads, sizeof(T) == 2 ? 2 : 1)
    mix(const __grid_constant__ MixerProblem problem) {
  __shared__ MixerShared shared;
  const Problem& rule = problem.rule;
  const int key_heads = rule.heads / rule.group;
  const Span span{static_cast<int>(blockIdx.x / key_heads), 0, 1};
  const int first = blockIdx.x % key_heads * rule.group;
  // The next projection fetches its weights meanwhile.
  ptx::admit_next_grid();
  if (span.sample >= rule.sequences.count) return ptx::await_without_admitting();
  // A whole step's weights have passed through L2 since this state did. If the slot is not written
  // yet, the wrong one is fetched, which does no harm.
  if (const int64_t slot = rule.sequences.state_of(span.sample); slot >= 0) {
    const float* state = rule.final_state + rule.state_offset(slot, first);
    const int count = rule.group * rule.key_width * rule.value_width;
    for (int i = kWarpSize * threadIdx.x; i < count; i += kWarpSize * kMixerThreads)
      ptx::prefetch_to_l2(state + i);
  }
  ptx::await_without_admitting();

  const int64_t slot = rule.sequences.state_of(span.sample);
#pragma unroll 1
  for (int head = first; head < first + rule.group; ++head) {
    if (slot < 0) {
      write_blanks(rule, span, head, 0, kWidestMixedHead, slot);
      continue;
    }
    if (head > first) __syncthreads();
    mix_head<T>(problem, shared, span, slot, head, head == first);
  }
}

Status launch(const MixerPlan& plan, void* /*workspace*/, Stream stream) {
  const Problem& rule = plan.problem.rule;
  const LaunchShape shape{plan.blocks, kMixerThreads};
  return dispatch_floating(rule.value.dtype, [&](auto tag) {
    return launch_kernel("linear_attention::mix", mix<typename decltype(tag)::Type>,
                         shape.in_chain(), stream, plan.problem);
  });
}

}  // namespace warpsmith::linear_attention

// The slots that a block of the streaming kernel serves.
#pragma once

#include "device/ptx/redux.cuh"
#include "kernels/experts/scores.cuh"
#include "kernels/experts/streaming.h"

namespace warpsmith::experts {

// Lane i has the i-th slot, its expert and, if the block adds the slots up, its weight.
class ServedSlots {
 public:
  int count = 0;

  // `owner` is a slot or, if the block adds up a token's slots, that token.
  WS_DEVICE ServedSlots(const StreamingProblem& problem, int owner) : slot_(owner) {
    const Choices& choices = problem.choices;
    if (problem.sums_slots()) slot_ = owner * choices.top_k + smaller(lane(), choices.top_k - 1);
    if (problem.routes()) {
      route(problem, owner);
    } else {
      expert_ = choices[slot_];
      if (problem.sums_slots())
        weight_ = load_as(problem.weights.dtype, problem.weights.data, slot_);
    }
    count = problem.sums_slots() ? choices.top_k : choices.is_here(expert_);
    if (problem.matrix.block_rows > 1 && count > 0) take_others(choices, problem.matrix.block_rows);
  }

  WS_DEVICE int slot(int index) const { return __shfl_sync(0xffffffffU, slot_, index); }
  WS_DEVICE int expert(int index) const { return __shfl_sync(0xffffffffU, expert_, index); }
  WS_DEVICE float weight(int index) const { return __shfl_sync(0xffffffffU, weight_, index); }

 private:
  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }

  WS_DEVICE void route(const StreamingProblem& problem, int owner) {
    constexpr int kCount = kMostRoutedExperts / kWarpSize;
    const auto [token, choice] = problem.slots_a_row.divide_as<uint32_t>(owner);
    Scores<kCount> scores(problem.router, token);
    // A 16-bit logit leaves its key's last byte free for the expert, so no two keys are equal.
    uint32_t keys[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      keys[i] = scores.has(i) ? (key_of(scores.logits[i]) | 0xff) - scores.expert(i) : 0;
    // Less the last winner, the keys below it wrap around to the top.
    uint32_t winner = 0;
#pragma unroll 1
    for (int taken = 0; taken < (problem.gated ? choice + 1 : problem.choices.top_k); ++taken) {
      uint32_t best = 0;
#pragma unroll
      for (const uint32_t key : keys) best = larger(best, key - winner);
      winner += ptx::warp_max(best);
      if (lane() >= taken) expert_ = static_cast<int>(~winner & 0xff);
    }
    if (problem.gated) {
      expert_ = static_cast<int>(~winner & 0xff);
      return;
    }
    scores.sum_up();
    const float score = scores.of(scores.logit_of(expert_));
    weight_ = score * scores.factor(lane() < problem.choices.top_k ? score : 0);
  }

  // Of the slots with one expert, the first takes the next ones along, up to `most` in all.
  WS_DEVICE void take_others(const Choices& choices, int most) {
    const int first = slot_;
    int earlier = 0;
    for (int base = 0; base < choices.slots; base += kWarpSize) {
      const bool is_same = base + lane() < choices.slots && choices[base + lane()] == expert_;
      earlier += __popc(__ballot_sync(0xffffffffU, is_same && base + lane() < first));
      unsigned later = __ballot_sync(0xffffffffU, is_same && base + lane() > first);
      for (; later != 0 && count < most; later &= later - 1, ++count) {
        if (lane() == count) slot_ = base + __ffs(later) - 1;
      }
    }
    if (earlier % most != 0) count = 0;
  }

  int slot_;
  int expert_ = 0;
  float weight_ = 1;
};

}  // namespace warpsmith::experts

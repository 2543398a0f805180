// A block chooses one sequence's token. Each pass over the logits takes microseconds, so as a rule
// there are two: the first finds a bound that the k-th score cannot be below, and the second lists
// the few scores above it in shared memory, where the rest of the work is done.
// With few sequences and many tokens, a kernel on all SMs makes the first pass.
//
// The draw is the Gumbel trick: the largest score after each has been given noise of its own.
#include "device/block.cuh"
#include "device/grid.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/reducers.cuh"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/sampling/sampling.h"
#include "kernels/sampling/threshold.cuh"

namespace warpsmith::sampling {

inline constexpr int kThreads = kLikeliest;
inline constexpr int kSpreadThreads = 256;
inline constexpr int kMostListed = 4096;
using Best = ArgMaxWith<int>;

// SplitMix64's finaliser.
WS_DEVICE uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

WS_DEVICE float gumbel(uint64_t stream, int token) {
  const uint64_t bits = mixed(stream + token * 0x9e3779b97f4a7c15ULL);
  return -logf(-logf((static_cast<int>(bits >> 41) + 0.5F) * 0x1p-23F));
}

// A row of logits, after the penalty and the ban on end tokens.
template <class T>
struct Scores {
  const Plan& plan;
  const Draw& draw;
  const T* logits;
  const uint8_t* seen;
  float penalty;
  bool may_end;

  // If `is_plain`, there is neither.
  WS_DEVICE Scores(const Plan& plan, int64_t row, bool is_plain = false)
      : plan(plan),
        draw(plan.draws[row]),
        logits(static_cast<const T*>(plan.logits) + row * plan.pitch),
        penalty(is_plain ? 1 : draw.repetition_penalty),
        may_end(is_plain || draw.position >= draw.first_end) {
    const bool is_penalised = penalty != 1 && draw.slot >= 0 && draw.slot < plan.slots;
    seen = is_penalised ? plan.seen + int64_t{draw.slot} * plan.vocabulary : nullptr;
  }

  // Calls visit(token, score) for one thread's share, in order.
  template <class Visit>
  WS_DEVICE void each(Visit visit, int thread = threadIdx.x, int threads = kThreads) const {
    constexpr int N = kVectorWidth<T>;
    const bool in_vectors = is_aligned(logits, kVectorBytes) && is_aligned(seen, N);
    const int whole = in_vectors ? plan.vocabulary / N * N : 0;
#pragma unroll 2
    for (int first = thread * N; first < whole; first += threads * N) {
      float scores[N];
      widen(load_pack<N>(logits + first), scores);
      if (seen != nullptr || !may_end) {
        const auto flags = seen != nullptr ? load_pack<N>(seen + first) : Pack<uint8_t, N>{};
#pragma unroll
        for (int i = 0; i < N; ++i) scores[i] = penalised(scores[i], flags[i] != 0);
        ban(first, scores);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) visit(first + i, scores[i]);
    }
#pragma unroll 1
    for (int token = whole + thread; token < plan.vocabulary; token += threads) {
      float score[1] = {penalised(to_float(logits[token]), seen != nullptr && seen[token] != 0)};
      ban(token, score);
      visit(token, score[0]);
    }
  }

  WS_DEVICE Best::State likeliest(int thread, int threads) const {
    Best::State own = Best::identity();
    each([&](int token, float score) { own = Best::push(own, score, token); }, thread, threads);
    return own;
  }

 private:
  WS_DEVICE float penalised(float score, bool is_seen) const {
    return !is_seen ? score : score < 0 ? score * penalty : __fdividef(score, penalty);
  }

  template <int N>
  WS_DEVICE void ban(int first, float (&scores)[N]) const {
#pragma unroll 1
    for (int end = 0; !may_end && end < kMostEndTokens; ++end) {
      const int place = draw.end_tokens[end] - first;
      if (place < 0 || place >= N) continue;
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = i == place ? minus_infinity() : scores[i];
    }
  }
};

// The tokens whose keys are at or above `least_key`: from a list if they fit in one, else from the
// row.
template <class T>
struct Candidates {
  const Scores<T>& scores;
  const Best::State* list;
  int count;
  uint32_t least_key;

  template <class Visit>
  WS_DEVICE void each(Visit visit) const {
    const auto if_kept = [&](int token, float score) {
      if (key_of(score) >= least_key) visit(token, score);
    };
    if (count > kMostListed) return scores.each(if_kept);
    for (int i = threadIdx.x; i < count; i += kThreads) if_kept(list[i].position, list[i].value);
  }
};

template <class T>
WS_DEVICE int draw(const Plan& plan, const Scores<T>& scores, float top, float own_top) {
  __shared__ Threshold threshold;
  __shared__ Best::State list[kMostListed];
  __shared__ int listed;
  const Draw& rule = scores.draw;
  const float coolness = 1 / rule.temperature;
  const auto log_weight = [&](float score) { return score == top ? 0 : (score - top) * coolness; };
  const bool has_top_k = rule.top_k > 0 && rule.top_k < plan.vocabulary;

  if (threadIdx.x == 0) listed = 0;
  uint32_t least_key = key_of(kLowestFloat);
  // k threads each have a score at or above the k-th of their best.
  if (has_top_k)
    least_key =
        larger(least_key, threshold.find(rule.top_k, [&](auto add) { add(key_of(own_top), 1); }));
  __syncthreads();
  if (has_top_k) {
    scores.each([&](int token, float score) {
      if (key_of(score) < least_key) return;
      const int place = atomicAdd(&listed, 1);
      if (place < kMostListed) list[place] = {token, score};
    });
    __syncthreads();
  }
  Candidates<T> kept{scores, list, has_top_k ? listed : kMostListed + 1, least_key};

  // Top-k counts tokens, and top-p adds up their probabilities in units of 2^-30.
#pragma unroll 1
  for (int cut = has_top_k ? 0 : 1; cut < (rule.top_p < 1 ? 2 : 1); ++cut) {
    float unit = 0;
    if (cut == 1) {
      uint64_t total = 0;
      kept.each(
          [&](int, float score) { total += __float2uint_rn(__expf(log_weight(score)) * 0x1p31F); });
      unit = 0x1p61F / static_cast<float>(block_reduce<WholeSum>(total));
    }
    const int target = cut == 0 ? rule.top_k : larger(1, static_cast<int>(rule.top_p * 0x1p30F));
    kept.least_key = larger(kept.least_key, threshold.find(target, [&](auto add) {
      kept.each([&](int, float score) {
        add(key_of(score), cut == 0 ? 1 : __float2int_rn(__expf(log_weight(score)) * unit));
      });
    }));
  }

  const float least = rule.min_p > 0 ? logf(rule.min_p) : minus_infinity();
  const uint64_t stream = mixed(rule.stream + rule.position);
  Best::State best = Best::identity();
  kept.each([&](int token, float score) {
    if (log_weight(score) >= least)
      best = Best::merge(best, {token, log_weight(score) + gumbel(stream, token)});
  });
  return block_reduce<Best>(best).position;
}

// Each warp finds what one thread of `sample` would.
template <class T>
__global__ void __launch_bounds__(kSpreadThreads)
    first_pass(const __grid_constant__ Plan plan, Best::State* likeliest) {
  constexpr int kSequenceThreads = kLikeliest * kWarpSize;
  const int thread = static_cast<int>(thread_in_grid());
  ptx::await_previous_grid();
  const Scores<T> scores(plan, thread / kSequenceThreads);
  const Best::State best =
      warp_reduce<Best>(scores.likeliest(thread % kSequenceThreads, kSequenceThreads));
  if (thread % kWarpSize == 0) likeliest[thread / kWarpSize] = best;
}

template <class T>
WS_DEVICE float log_prob_of(const Scores<T>& plain, int token) {
  float top = kLowestFloat;
  float sum = 0;
  plain.each([&](int, float score) {
    if (score > top) {
      sum *= __expf(top - score);
      top = score;
    }
    sum += __expf(score - top);
  });
  const float highest = block_reduce<Max>(top);
  sum = block_reduce<Sum>(sum * __expf(top - highest));
  return (to_float(plain.logits[token]) - highest) - logf(sum);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    sample(const __grid_constant__ Plan plan, Best::State* likeliest) {
  const int64_t row = blockIdx.x;
  ptx::await_previous_grid();
  const Scores<T> scores(plan, row);
  const Best::State own =
      likeliest != nullptr ? likeliest[thread_in_grid()] : scores.likeliest(threadIdx.x, kThreads);
  const Best::State best = block_reduce<Best>(own);
  int token = best.position;
  // NaN and infinity leave nothing to weigh.
  if (scores.draw.temperature > 0 && isfinite(best.value))
    token = draw(plan, scores, best.value, own.value);
  if (token < 0 || token >= plan.vocabulary) token = best.position;  // options that keep nothing
  const float log_prob = scores.draw.wants_log_prob != 0
                             ? log_prob_of(Scores<T>(plan, row, /*is_plain=*/true), token)
                             : 0;
  if (threadIdx.x > 0) return;
  plan.chosen[row] = token;
  plan.log_probs[row] = log_prob;
}

Status launch(const Plan& plan, void* workspace, Stream stream) {
  static_assert(sizeof(Best::State) == 8);
  auto* const likeliest = plan.workspace_bytes > 0 ? static_cast<Best::State*>(workspace) : nullptr;
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (plan.workspace_bytes > 0) {
      const LaunchShape shape{plan.rows * (kLikeliest * kWarpSize / kSpreadThreads),
                              kSpreadThreads};
      WS_RETURN_IF_FAILED(launch_kernel("sampling::first_pass", first_pass<T>,
                                        shape.starting_early(), stream, plan, likeliest));
    }
    return launch_kernel("sampling::sample", sample<T>,
                         LaunchShape{plan.rows, kThreads}.starting_early(), stream, plan,
                         likeliest);
  });
}

}  // namespace warpsmith::sampling

// The gradients of one chunk, once the two scans have left its R, dV, S and dS. Chunks are then
// independent. With W = (dO Rᵀ) D beta on and below the diagonal, and G = -(dV Rᵀ) D beta below it:
//
//   dQ = query_read dO Sᵀ + W K
//   dK = key_write R dSᵀ - key_read dV Sᵀ + Wᵀ Q + (G + Gᵀ) K
//
// A warp has 16 tokens. It computes its rows of Wᵀ and Gᵀ anew, which costs less than fetching them
// from the other warps. dg_t adds up all that passes token t: from an earlier token or the old
// state, to a later token or the new state. beta_t scales all that leaves token t, so the same
// terms without it give its gradient. They are summed in float32, before any rounding.
//
// Memory latency bounds it. The states pass through in slabs, so that two blocks fit an SM.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/load.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/tile.cuh"

namespace warpsmith::linear_attention {

struct GradientTiles {
  Tile<kKeyWidth> queries;
  Tile<kKeyWidth> keys;
  Tile<2 * kSlab> of_output;
  Tile<2 * kSlab> of_values;
  Tile<2 * kSlab> residuals;  // and later the state's second slab
  Tile<kKeyWidth> slab;
};

struct GradientVectors {
  Factors factors;
  float of_beta[kChunk];
  float arriving[kChunk];  // at a token, less what leaves it for later tokens
  float leaving[kChunk];   // a token, for the new state
  float passing[4];        // from the old state to the new, by warp
};

inline constexpr int kGradientBytes = sizeof(GradientTiles) + sizeof(GradientVectors);
static_assert(kGradientBytes <= kGradientSharedBytes);

template <class T, class Products>
class ChunkGradients {
 public:
  WS_DEVICE ChunkGradients(const Problem& problem, const ChunkJob& job, int slice)
      : problem_(problem),
        job_(job),
        slice_(slice),
        tiles_(tiles_in_shared<GradientTiles>()),
        vectors_(*reinterpret_cast<GradientVectors*>(&tiles_ + 1)),
        factors_(vectors_.factors) {}

  WS_DEVICE void run() {
    fetch();
    Operand symmetric;
    Operand weights;
    Operand turned;
    find_symmetric(symmetric);
    find_weights<false>(weights);

    // Each slab's copy runs under some other work.
    KeySums of_keys;
    Products::template start<T, true>(of_keys, tiles_.residuals, 0, tiles_.slab, false);
    Products::template finish<0>(of_keys);
    __syncthreads();
    load_slab(tiles_.slab, problem_.of_states, 1);
    find_weights<true>(turned);
    ptx::wait_for_copies();
    Products::publish();
    Products::template start<T, true>(of_keys, tiles_.residuals, kSlab, tiles_.slab, true);
    Products::template finish<0>(of_keys);
    __syncthreads();
    load_slab(tiles_.slab, problem_.states, 0);
    load_slab(tiles_.residuals, problem_.states, 1);

    float dots[2];
    find_dots(dots, of_keys, tiles_.keys);
    add_shares(vectors_.of_beta, {dots[0] * left_at_end(factors_, own_row(0)),
                                  dots[1] * left_at_end(factors_, own_row(1))});
    const float written[2] = {factors_.key_write[own_row(0)], factors_.key_write[own_row(1)]};
    add_shares(vectors_.leaving, {dots[0] * written[0], dots[1] * written[1]});
    scale_rows(of_keys, written);
    Products::template start<T, true>(of_keys, turned, tiles_.queries, true);
    Products::template start<T, true>(of_keys, symmetric, tiles_.keys, true);
    Products::template finish<0>(of_keys);
    find_passing();
    ptx::wait_for_copies();
    Products::publish();

    KeySums sums;
    read_state(sums, tiles_.of_output, factors_.query_read);
    find_dots(dots, sums, tiles_.queries);
    add_shares(vectors_.arriving, dots);
    Products::template start<T, true>(sums, weights, tiles_.keys, true);
    Products::template finish<0>(sums);
    emit<0>(sums, tiles_.queries, tiles_.of_output, problem_.parts.query);

    read_state(sums, tiles_.of_values, factors_.key_read);
    find_dots(dots, sums, tiles_.keys);
    add_shares(vectors_.arriving, {-dots[0], -dots[1]});
#pragma unroll
    for (int i = 0; i < kKeyWidth / 2; ++i) of_keys[i] -= sums[i];
    emit<1>(of_keys, tiles_.keys, tiles_.of_values, problem_.parts.key);
    emit_gates();
  }

 private:
  using KeySums = float[kKeyWidth / 2];
  using Square = float[kChunk / 2];
  using Operand = uint32_t[kChunk / kBlock][4];

  WS_DEVICE int part() const { return job_.head * problem_.slices + slice_; }
  WS_DEVICE bool has_slab(int which) const { return 2 * slice_ + which < problem_.slabs(); }
  WS_DEVICE const uint16_t* slab_in(const void* slabs, int which) const {
    const int64_t index = job_.index * problem_.slabs() + 2 * slice_ + which;
    return static_cast<const StateSlab*>(slabs)[index].elements;
  }
  WS_DEVICE void load_slab(Tile<kKeyWidth>& tile, const void* slabs, int which) const {
    tile.load_blocks(slab_in(slabs, which), has_slab(which));
  }

  WS_DEVICE void fetch() {
    const int first = slice_ * 2 * kSlab;
    const int width = problem_.value_width;
    const int key_head = job_.head / problem_.group;
    job_.load<T>(tiles_.of_values, problem_.of_value, job_.head, width, first);
    job_.load<T>(tiles_.residuals, problem_.residuals, job_.head, width, first);
    job_.load<T>(tiles_.of_output, problem_.of_output, job_.head, width, first);
    job_.load<T>(tiles_.queries, problem_.unit_query, key_head, problem_.key_width);
    job_.load<T>(tiles_.keys, problem_.unit_key, key_head, problem_.key_width);
    load_slab(tiles_.slab, problem_.of_states, 0);
    load_factors(factors_, problem_.records[job_.index].factors);
    // The other slabs have no room here yet. A thread asks L2 for one line of each.
    constexpr int kInLine = sizeof(StateSlab) / sizeof(uint16_t) / kChunkThreads;
    ptx::prefetch_to_l2(slab_in(problem_.states, 0) + threadIdx.x * kInLine);
    if (has_slab(1)) {
      ptx::prefetch_to_l2(slab_in(problem_.of_states, 1) + threadIdx.x * kInLine);
      ptx::prefetch_to_l2(slab_in(problem_.states, 1) + threadIdx.x * kInLine);
    }

    if (threadIdx.x < kChunk) {
      for (float* sums : {vectors_.of_beta, vectors_.arriving, vectors_.leaving})
        sums[threadIdx.x] = 0;
    }
    ptx::wait_for_copies();
    Products::publish();
  }

  // G + Gᵀ
  WS_DEVICE void find_symmetric(Operand& symmetric) {
    Square lower;
    Square upper;
    Square overlaps;
    Products::template start<T, false>(lower, tiles_.of_values, 0, tiles_.residuals, false);
    Products::template start<T, false>(upper, tiles_.residuals, 0, tiles_.of_values, false);
    Products::template start<T, false>(overlaps, tiles_.keys, 0, tiles_.keys, false);
    Products::template finish<0>(lower, upper, overlaps);
    const Diagonal offset_of;
    const Factors& factors = afresh(factors_);
    const float* norms = factors.inverse_norms[1];
    float of_beta[2] = {};
    float arriving[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const int half = half_of(i);
      const bool is_lower = offset_of(i) < 0;
      const float weight =
          -decay_at(factors, i, is_lower) * norms[own_row(half)] * of_column(norms, i);
      const float plain = offset_of(i) == 0 ? 0.0F : (is_lower ? lower[i] : upper[i]) * weight;
      const float betas[2] = {factors.beta[own_row(half)], of_column(factors.beta, i)};
      lower[i] = plain * (is_lower ? betas[1] : betas[0]);
      of_beta[half] = fmaf(is_lower ? 0.0F : plain, overlaps[i], of_beta[half]);
      arriving[half] = fmaf(is_lower ? lower[i] : -lower[i], overlaps[i], arriving[half]);
    }
    add_shares(vectors_.of_beta, of_beta);
    add_shares(vectors_.arriving, arriving);
    round_to_operands<T>(lower, symmetric);
  }

  // W, or Wᵀ
  template <bool Turned>
  WS_DEVICE void find_weights(Operand& weights) {
    Square of_scores;
    Square scores;
    Products::template start<T, false>(of_scores, Turned ? tiles_.residuals : tiles_.of_output, 0,
                                       Turned ? tiles_.of_output : tiles_.residuals, false);
    Products::template start<T, false>(scores, Turned ? tiles_.keys : tiles_.queries, 0,
                                       Turned ? tiles_.queries : tiles_.keys, false);
    Products::template finish<0>(of_scores, scores);
    const Diagonal offset_of;
    const Factors& factors = afresh(factors_);
    float of_beta[2] = {};
    float arriving[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      const int half = half_of(i);
      const int distance = Turned ? offset_of(i) : -offset_of(i);
      const float norms = problem_.scale * factors.inverse_norms[Turned][own_row(half)] *
                          of_column(factors.inverse_norms[!Turned], i);
      const float weight = of_scores[i] * norms * decay_at(factors, i, !Turned);
      const float plain = distance >= 0 ? weight : 0.0F;
      of_scores[i] = plain * (Turned ? factors.beta[own_row(half)] : of_column(factors.beta, i));
      of_beta[half] = fmaf(plain, scores[i], of_beta[half]);
      const float passed = distance > 0 ? of_scores[i] : 0.0F;
      arriving[half] = fmaf(Turned ? -passed : passed, scores[i], arriving[half]);
    }
    if constexpr (Turned) add_shares(vectors_.of_beta, of_beta);
    add_shares(vectors_.arriving, arriving);
    round_to_operands<T>(of_scores, weights);
  }

  // <S, dS>. The two are never in shared memory together, but both are in L2 by now.
  WS_DEVICE void find_passing() {
    float sum = 0;
#pragma unroll 1
    for (int which = 0; which < 2 && has_slab(which); ++which) {
      const uint16_t* slabs[2] = {slab_in(problem_.states, which),
                                  slab_in(problem_.of_states, which)};
      const auto* state = reinterpret_cast<const Pack<T>*>(slabs[0]) + threadIdx.x;
      const auto* of_state = reinterpret_cast<const Pack<T>*>(slabs[1]) + threadIdx.x;
#pragma unroll
      for (int i = 0; i < sizeof(StateSlab) / kVectorBytes; i += kChunkThreads) {
        float a[kInVector];
        float b[kInVector];
        widen(Pack<T>(state[i]), a);
        widen(Pack<T>(of_state[i]), b);
#pragma unroll
        for (int j = 0; j < kInVector; ++j) sum = fmaf(a[j], b[j], sum);
      }
    }
    sum = warp_reduce<Sum>(sum) * ptx::exp2_approx(factors_.log_decay[kChunk - 1]);
    if (lane() == 0) vectors_.passing[chunk_warp()] = sum;
  }

  // sums = factors rows Sᵀ
  WS_DEVICE void read_state(KeySums& sums, const Tile<2 * kSlab>& rows, const float* factors) {
    Products::template start<T, true>(sums, rows, 0, tiles_.slab, false);
    Products::template start<T, true>(sums, rows, kSlab, tiles_.residuals, true);
    Products::template finish<0>(sums);
    scale_rows(sums, {factors[own_row(0)], factors[own_row(1)]});
  }

  // Calls visit(i, x) with the tile's element x in the place of each of this lane's sums.
  template <class Visit>
  static WS_DEVICE void each_beside(const Tile<kKeyWidth>& tile, Visit visit) {
#pragma unroll
    for (int across = 0; across < kKeyWidth / kBlock; ++across) {
      uint32_t words[4];
      float values[8];
      tile.read_rows(words, across);
      widen_block<T>(words, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(8 * across + i, values[i]);
    }
  }

  // This lane's share of its two rows' dot products.
  static WS_DEVICE void find_dots(float (&dots)[2], const KeySums& sums,
                                  const Tile<kKeyWidth>& tile) {
    dots[0] = dots[1] = 0;
    each_beside(tile,
                [&](int i, float x) { dots[half_of(i)] = fmaf(sums[i], x, dots[half_of(i)]); });
  }

  static WS_DEVICE void add_shares(float* by_token, const float (&shares)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_reduce<Sum>(shares[half], kLanesInRow);
      if (lane() % kLanesInRow == 0) by_token[own_row(half)] += sum;
    }
  }

  // Back through the norm, and out through the warp's own lines of a tile that it has done with.
  template <int Which>
  WS_DEVICE void emit(KeySums& sums, const Tile<kKeyWidth>& inputs, Tile<kKeyWidth>& staging,
                      const Heads& target) const {
    if (problem_.normalises) {
      float along[2];
      find_dots(along, sums, inputs);
      warp_reduce_each<Sum>(along, kLanesInRow);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float inverse_norm = factors_.inverse_norms[Which][own_row(half)];
        along[half] *= inverse_norm * inverse_norm;
      }
      each_beside(inputs, [&](int i, float x) { sums[i] = fmaf(-along[half_of(i)], x, sums[i]); });
      const float* gains = problem_.records[job_.index].gains[Which];
      if constexpr (kDTypeOf<T> == DType::kFloat16)
        scale_rows(sums, {gains[own_row(0)], gains[own_row(1)]});
    }
    uint32_t words[kKeyWidth / kBlock][4];
    round_to_operands<T>(sums, words);
#pragma unroll
    for (int i = 0; i < kKeyWidth / kBlock; ++i)
      Products::template write<false>(staging, chunk_warp(), i, words[i]);
    __syncwarp();
    const int vector = lane() % kBlock;
    const int first = chunk_warp() * kBlock + lane() / kBlock;
    const int end = vector * kInVector < problem_.key_width ? job_.span.length : 0;
    Lines<T> lines{target.at<T>(job_.span, first, part()) + vector * kInVector, 2 * target.token};
#pragma unroll
    for (int i = 0; i < kBlock; i += 2)
      lines.store_next(staging.at(first + i, vector), first + i < end);
  }

  WS_DEVICE void emit_gates() {
    __syncthreads();
    const int token = threadIdx.x;
    if (token >= job_.span.length) return;
    float sum = 0;
#pragma unroll
    for (const float share : vectors_.passing) sum += share;
#pragma unroll 16
    for (int i = 0; i < kChunk; ++i) sum += i < token ? vectors_.leaving[i] : vectors_.arriving[i];
    store_to(problem_.parts.log_decay, job_.span, token, part(), 0, sum);
    store_to(problem_.parts.beta, job_.span, token, part(), 0, vectors_.of_beta[token]);
  }

  const Problem& problem_;
  const ChunkJob job_;
  const int slice_;
  GradientTiles& tiles_;
  GradientVectors& vectors_;
  Factors& factors_;
};

template <class T, class Products>
__global__ void __launch_bounds__(kChunkThreads, 2)
    gradients(const __grid_constant__ Problem problem) {
  ptx::await_previous_grid();
  const ChunkJob job = ChunkJob::of(problem, blockIdx.x / problem.slices);
  if (job.span.length > 0)
    ChunkGradients<T, Products>(problem, job, blockIdx.x % problem.slices).run();
}

}  // namespace warpsmith::linear_attention

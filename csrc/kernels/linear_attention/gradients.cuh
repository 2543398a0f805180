// The gradients of one chunk, once the two scans have left its R, dV, S and dS. Chunks are then
// independent. With W = (dO Rᵀ) D beta on and below the diagonal, and G = -(dV Rᵀ) D beta below it:
//
//   dQ = query_read dO Sᵀ + W K
//   dK = beta key_write R dSᵀ - key_read dV Sᵀ + Wᵀ Q + (G + Gᵀ) K
//
// A warp has 16 tokens. It computes its rows of Wᵀ and Gᵀ anew, which costs less than fetching them
// from the other warps. dg_t adds up all that passes token t: from an earlier token or the old
// state, to a later token or the new state. beta_t scales all that leaves token t, so the same
// terms without it give its gradient. They are summed in float32, before any rounding.
//
// Memory bounds it. So that two blocks fit an SM, three of the states' four slabs wait in L2, and
// take the places of tiles that are done with.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/load.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/tile.cuh"

namespace warpsmith::linear_attention {

struct GradientTiles {
  Tile<kKeyWidth> queries;
  Tile<kKeyWidth> keys;
  Tile<kKeyWidth> first_slab;  // of S
  Tile<2 * kSlab> residuals;   // and later the second
  Tile<2 * kSlab> of_values;   // and later the first slab of dS
  Tile<2 * kSlab> of_output;   // and later the second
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
    Operand residuals[2];
    find_symmetric(symmetric);
    find_weights<false>(weights, [] {});
    find_weights<true>(turned, [&] {
#pragma unroll
      for (int i = 0; i < 2 * kSlab / kBlock; ++i)
        tiles_.residuals.read_rows(residuals[i / 4][i % 4], i);
      replace(tiles_.residuals, problem_.states, 1);
    });
    prefetch_slab(problem_.of_states, 0);
    prefetch_slab(problem_.of_states, 1);

    await_tiles();
    KeySums of_keys;
    float dots[2];
    read_state(of_keys, tiles_.of_values, 0);
    scale_rows(of_keys, {-factors_.key_read[own_row(0)], -factors_.key_read[own_row(1)]});
    find_dots(dots, of_keys, tiles_.keys);
    add_shares(vectors_.arriving, dots);
    Products::template start<T, true>(of_keys, turned, tiles_.queries, true);
    Products::template start<T, true>(of_keys, symmetric, tiles_.keys, true);
    Products::template finish<0>(of_keys);

    KeySums sums;
    read_state(sums, tiles_.of_output, 1);
    scale_rows(sums, {factors_.query_read[own_row(0)], factors_.query_read[own_row(1)]});
    find_dots(dots, sums, tiles_.queries);
    add_shares(vectors_.arriving, dots);
    Products::template start<T, true>(sums, weights, tiles_.keys, true);
    Products::template finish<0>(sums);
    emit<0>(sums, tiles_.queries, problem_.parts.query);

    await_tiles();
    Products::template start<T, true>(sums, residuals[0], tiles_.of_values, false);
    Products::template start<T, true>(sums, residuals[1], tiles_.of_output, true);
    find_passing();
    Products::template finish<0>(sums);
    scale_rows(sums, {factors_.key_write[own_row(0)], factors_.key_write[own_row(1)]});
    find_dots(dots, sums, tiles_.keys);
    const float beta[2] = {factors_.beta[own_row(0)], factors_.beta[own_row(1)]};
    add_shares(vectors_.of_beta, dots);
    add_shares(vectors_.leaving, {beta[0] * dots[0], beta[1] * dots[1]});
#pragma unroll
    for (int i = 0; i < kKeyWidth / 2; ++i)
      of_keys[i] = fmaf(beta[half_of(i)], sums[i], of_keys[i]);
    emit<1>(of_keys, tiles_.keys, problem_.parts.key);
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

  // Begins a slab's copy, once every warp has done with the tile.
  WS_DEVICE void replace(Tile<kKeyWidth>& tile, const void* slabs, int which) const {
    __syncthreads();
    tile.load_blocks(slab_in(slabs, which), has_slab(which));
  }

  WS_DEVICE void prefetch_slab(const void* slabs, int which) const {
    constexpr int kEach = 32;  // the elements that memory delivers at once
    if (!has_slab(which)) return;
#pragma unroll
    for (int i = 0; i < kSlab * kKeyWidth; i += kChunkThreads * kEach)
      ptx::prefetch_to_l2(slab_in(slabs, which) + i + threadIdx.x * kEach);
  }

  static WS_DEVICE void await_tiles() {
    ptx::wait_for_copies();
    Products::publish();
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
    load_factors(factors_, problem_.records[job_.index].factors);
    if (threadIdx.x < kChunk) {
      vectors_.of_beta[threadIdx.x] = 0;
      vectors_.arriving[threadIdx.x] = vectors_.leaving[threadIdx.x] = 0;
    }
    await_tiles();
    // Only now, so that memory has work while the squares are made.
    tiles_.first_slab.load_blocks(slab_in(problem_.states, 0));
    prefetch_slab(problem_.states, 1);
  }

  // ptxas would put the rounding off until the product, and spill. It does not move a shuffle.
  static WS_DEVICE void round_now(const Square& square, Operand& operand) {
    round_to_operands<T>(square, operand);
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i)
      operand[i / 4][i % 4] = __shfl_sync(kEveryLane, operand[i / 4][i % 4], lane());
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
    round_now(lower, symmetric);
  }

  // W, or Wᵀ. `meanwhile` is called once the products have read their tiles.
  template <bool Turned, class Meanwhile>
  WS_DEVICE void find_weights(Operand& weights, Meanwhile meanwhile) {
    Square of_scores;
    Square scores;
    Products::template start<T, false>(of_scores, Turned ? tiles_.residuals : tiles_.of_output, 0,
                                       Turned ? tiles_.of_output : tiles_.residuals, false);
    Products::template start<T, false>(scores, Turned ? tiles_.keys : tiles_.queries, 0,
                                       Turned ? tiles_.queries : tiles_.keys, false);
    Products::template finish<0>(of_scores, scores);
    meanwhile();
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
    round_now(of_scores, weights);
  }

  // <S, dS>. Their tiles are laid out alike.
  WS_DEVICE void find_passing() {
    const Tile<kKeyWidth>* pairs[2][2] = {{&tiles_.first_slab, &tiles_.of_values},
                                          {&tiles_.residuals, &tiles_.of_output}};
    float sums[2] = {};
#pragma unroll 2
    for (int i = 0; i < sizeof(StateSlab) / kVectorBytes; i += kChunkThreads) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float a[kInVector];
        float b[kInVector];
        widen(reinterpret_cast<const Pack<T>*>(pairs[which][0])[i + threadIdx.x], a);
        widen(reinterpret_cast<const Pack<T>*>(pairs[which][1])[i + threadIdx.x], b);
#pragma unroll
        for (int j = 0; j < kInVector; ++j) sums[which] = fmaf(a[j], b[j], sums[which]);
      }
    }
    const float sum = warp_reduce<Sum>(sums[0] + sums[1]);
    if (lane() == 0)
      vectors_.passing[chunk_warp()] = sum * ptx::exp2_approx(factors_.log_decay[kChunk - 1]);
  }

  // sums = rows Sᵀ. A slab of dS then takes the rows' place.
  WS_DEVICE void read_state(KeySums& sums, Tile<2 * kSlab>& rows, int slab) {
    Products::template start<T, true>(sums, rows, 0, tiles_.first_slab, false);
    Products::template start<T, true>(sums, rows, kSlab, tiles_.residuals, true);
    Products::template finish<0>(sums);
    replace(rows, problem_.of_states, slab);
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

  // Back through the norm, and out through the warp's own lines of the inputs' tile.
  template <int Which>
  WS_DEVICE void emit(KeySums& sums, Tile<kKeyWidth>& inputs, const Heads& target) const {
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
      Products::template write<false>(inputs, chunk_warp(), i, words[i]);
    __syncwarp();
    const int vector = lane() % kBlock;
    const int first = chunk_warp() * kBlock + lane() / kBlock;
    const int end = vector * kInVector < problem_.key_width ? job_.span.length : 0;
    Lines<T> lines{target.at<T>(job_.span, first, part()) + vector * kInVector, 2 * target.token};
#pragma unroll
    for (int i = 0; i < kBlock; i += 2)
      lines.store_next(inputs.at(first + i, vector), first + i < end);
  }

  // By one warp, two tokens a lane.
  WS_DEVICE void emit_gates() {
    __syncthreads();
    if (chunk_warp() > 0) return;
    const int token = 2 * lane();
    const int mirrored = kChunk - 2 - token;
    const float* leaving = vectors_.leaving;
    const float* arriving = vectors_.arriving;
    const float later = sum_of_earlier_lanes(arriving[mirrored] + arriving[mirrored + 1]);
    float sum = sum_of_earlier_lanes(leaving[token] + leaving[token + 1]) +
                shuffle_xor(later, kWarpSize - 1) + arriving[token + 1];
#pragma unroll
    for (const float share : vectors_.passing) sum += share;
    const float sums[2] = {sum + arriving[token], sum + leaving[token]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token + i >= job_.span.length) return;
      store_to(problem_.parts.log_decay, job_.span, token + i, part(), 0, sums[i]);
      store_to(problem_.parts.beta, job_.span, token + i, part(), 0, vectors_.of_beta[token + i]);
    }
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

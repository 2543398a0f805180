// The part of a chunk that does not depend on the state, for all chunks at once.
//
// Within a chunk, token i's residual v - k S depends on the earlier ones' through
//   A[i][j] = (k_i . k_j) D[i][j] beta_j, for j < i, with D[i][j] the decay from j to i.
// So the residuals are R = T (V - what the keys read from the old state), with T = (I + A)^-1.
// A block makes T, and the scores P[i][j] = (q_i . k_j) D[i][j], for j <= i. The tensor cores give
// the dot products, and then a thread solves for each column of T, in float32.
//
// The norms become factors of the products, so queries and keys are not rounded a second time.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/tile.cuh"

namespace warpsmith::linear_attention {

// To base 2. Less than this leaves nothing in float32 either, and would swamp the running sum.
inline constexpr float kLeastLogDecay = -128;

struct PrepareShared {
  union {
    Tile<kKeyWidth> tiles[2];              // the queries and the keys
    float transposed[kChunk][kChunk + 8];  // A, padded against bank conflicts
  };
  Factors factors;
};

// By one warp, two tokens a lane.
WS_DEVICE void sum_gates(const Problem& problem, const ChunkJob& job, Factors& factors) {
  const int token = 2 * lane();
  Gates given[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    given[i] = load_gates(problem, job.span, smaller(token + i, job.span.length - 1), job.head);
  float steps[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // Past the sequence's end they leave the state as it is.
    const Gates gates =
        token + i < job.span.length ? activated(problem, given[i], job.head) : Gates{};
    steps[i] = ptx::max_or_nan(gates.log_decay * kLog2E, kLeastLogDecay);
    factors.beta[token + i] = gates.beta;
  }
  const float sum = sum_of_earlier_lanes(steps[0] + steps[1]) + steps[0];
  factors.log_decay[token] = sum;
  factors.log_decay[token + 1] = sum + steps[1];
}

// A thread takes one query or one key.
template <class T>
WS_DEVICE void find_factors(const Problem& problem, PrepareShared& shared, Record& record) {
  const int which = threadIdx.x / kChunk;
  const int token = threadIdx.x % kChunk;
  const auto vector = [&](int i) -> Pack<T>& {
    return *reinterpret_cast<Pack<T>*>(shared.tiles[which].at(token, i));
  };
  float inverse_norm = 1;
  float gain = 1;
  float x[kInVector];
  if (problem.normalises) {
    float squares[2] = {};
#pragma unroll 4
    for (int i = 0; i < kKeyWidth / kInVector; ++i) {
      widen(vector(i), x);
#pragma unroll
      for (int j = 0; j < kInVector; ++j) squares[j % 2] = fmaf(x[j], x[j], squares[j % 2]);
    }
    inverse_norm = rsqrtf(squares[0] + squares[1] + kNormEpsilon);
  }
  if (kDTypeOf<T> == DType::kFloat16 && problem.normalises) {
    // By the power of two in the factor, which rounds nothing.
    gain = __uint_as_float(__float_as_uint(inverse_norm) & 0x7f800000U);
    inverse_norm /= gain;
#pragma unroll 4
    for (int i = 0; i < kKeyWidth / kInVector; ++i) {
      widen(vector(i), x);
#pragma unroll
      for (float& element : x) element *= gain;
      vector(i) = narrow<T>(x);
    }
  }
  Factors& factors = shared.factors;
  const float sum = factors.log_decay[token];
  const float read = ptx::exp2_approx(sum) * inverse_norm;
  factors.inverse_norms[which][token] = inverse_norm;
  record.gains[which][token] = gain;
  if (which == 0) {
    factors.query_read[token] = read * problem.scale;
  } else {
    factors.key_read[token] = read;
    factors.key_write[token] = ptx::exp2_approx(factors.log_decay[kChunk - 1] - sum) * inverse_norm;
  }
}

// Forward substitution, over the rows from First to End. Every lane reads the same part of A.
template <int First, int End>
WS_DEVICE void substitute(float (&column)[kChunk], float is_own, const PrepareShared& shared) {
#pragma unroll
  for (int j = First; j < End; ++j) {
    if (j - First == lane()) column[j] += is_own;
#pragma unroll
    for (int i = (j + 1) / 4 * 4; i < kChunk; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&shared.transposed[j][i]);
      const float a[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (i + n > j) column[i + n] = fmaf(-a[n], column[j], column[i + n]);
      }
    }
  }
}

// T is stored transposed, so that a thread's column is a line.
template <class T>
WS_DEVICE void invert(const PrepareShared& shared, Record& record) {
  // The first 32 columns are most of the work, and blocks give them to different schedulers.
  const int own = (threadIdx.x + (blockIdx.x + blockIdx.x / 4) * kWarpSize) % kChunkThreads;
  if (own >= kChunk) return;
  float column[kChunk] = {};
  if (own < kWarpSize) substitute<0, kWarpSize>(column, 1, shared);
  substitute<kWarpSize, kChunk>(column, own >= kWarpSize, shared);
  auto* line = reinterpret_cast<Pack<T>*>(record.inverse) + own / kBlock * 128 + own % kBlock;
#pragma unroll
  for (int i = 0; i < kChunk / kInVector; ++i) {
    float values[kInVector];
#pragma unroll
    for (int j = 0; j < kInVector; ++j) values[j] = column[i * kInVector + j];
    if (is_stored(Shape::kUpper, own / kBlock, i / 2)) line[i * kBlock] = narrow<T>(values);
  }
}

template <class T, class Products>
__global__ void __launch_bounds__(kChunkThreads, 4)
    prepare(const __grid_constant__ Problem problem) {
  PrepareShared& shared = tiles_in_shared<PrepareShared>();
  ptx::await_previous_grid();
  const ChunkJob job = ChunkJob::of(problem, blockIdx.x);
  if (job.span.length <= 0) return;
  Record& record = problem.records[job.index];
  Factors& factors = shared.factors;
  Tile<kKeyWidth>& queries = shared.tiles[0];
  Tile<kKeyWidth>& keys = shared.tiles[1];
  const int key_head = job.head / problem.group;
  job.load<T>(queries, problem.query, key_head, problem.key_width);
  job.load<T>(keys, problem.key, key_head, problem.key_width);
  if (chunk_warp() == 0) sum_gates(problem, job, factors);
  ptx::wait_for_copies();
  __syncthreads();
  find_factors<T>(problem, shared, record);
  Products::publish();

  if (threadIdx.x < sizeof(factors) / kVectorBytes)
    reinterpret_cast<uint4*>(&record.factors)[threadIdx.x] =
        reinterpret_cast<uint4*>(&factors)[threadIdx.x];
  if (kDTypeOf<T> == DType::kFloat16 && problem.normalises && job.head % problem.group == 0) {
    const auto keep = [&](Tile<kKeyWidth>& tile, const Heads& copy) {
      Lines<T> lines = tile.share_of(copy.at<T>(job.span, 0, key_head), copy.token);
      tile.each_vector([&](const uint4* place, int line, int column) {
        lines.store_next(place, line < job.span.length && column < problem.key_width);
      });
    };
    keep(queries, problem.unit_query);
    keep(keys, problem.unit_key);
  }

  // K Kᵀ is symmetric, so its upper half gives Aᵀ while the lower half of Q Kᵀ gives P.
  float scores[kChunk / 2];
  float overlaps[kChunk / 2];
  Products::template start<T, false>(scores, queries, 0, keys, false);
  Products::template start<T, false>(overlaps, keys, 0, keys, false);
  Products::template finish<0>(scores, overlaps);
  const Diagonal offset_of;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const int row = own_row(half_of(i));
    const bool is_lower = offset_of(i) <= 0;
    const float weight = of_column(factors.inverse_norms[1], i) * decay_at(factors, i, is_lower);
    const float score = scores[i] * weight * (factors.inverse_norms[0][row] * problem.scale);
    scores[i] = is_lower ? score : 0.0F;
    overlaps[i] *= weight * (factors.inverse_norms[1][row] * factors.beta[row]);
  }
  uint32_t rounded[kChunk / kBlock][4];
  round_to_operands<T>(scores, rounded);
  store_blocks<Shape::kLower>(record.scores, rounded);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChunk / 2; i += 2) {
    float* place = &shared.transposed[own_row(half_of(i))][lane_column() + column_of(i)];
    *reinterpret_cast<float2*>(place) = {overlaps[i], overlaps[i + 1]};
  }
  __syncthreads();
  invert<T>(shared, record);
}

}  // namespace warpsmith::linear_attention

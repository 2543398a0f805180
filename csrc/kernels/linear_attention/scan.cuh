// Carries the state through a sequence's chunks. With prepare.cuh's T and P, for each chunk:
//
//   R = T (V - key_read K S)     U = beta R
//   O = query_read Q S + P U     S = decay S + Kᵀ key_write U
//
// Everything is computed transposed, so that the values' columns are the products' rows. A warp
// then owns 16 columns of S, in its float32 sums, and every product takes its left operand from the
// registers in which the last one left it. The warps never exchange anything, and the state never
// leaves the registers. A block has 64 columns; cp.async brings the next chunks meanwhile.
//
// The chain of dependent products bounds one block, and memory bandwidth bounds a full GPU.
#pragma once

#include <type_traits>

#include "device/ptx/dependent_launch.cuh"
#include "kernels/linear_attention/gates.cuh"
#include "kernels/linear_attention/tile.cuh"

namespace warpsmith::linear_attention {

enum class Pass : uint8_t {
  kForward,
  kReplay,   // for the backward pass: it keeps R and each chunk's state, and gives no output
  kReverse,  // carries the state's gradient back
};

struct KeyStage {
  Tile<kKeyWidth> keys;
  Tile<kChunk> inverse;
  Tile<kSlab> values;  // or the output's gradient. A warp's results leave through its own columns.
  alignas(kVectorBytes) ScanFactors factors;
};

struct QueryTiles {
  Tile<kKeyWidth> queries;
  Tile<kChunk> scores;
};

struct FullStage : QueryTiles, KeyStage {};

using StateSums = float[kKeyWidth / 2];
using TokenSums = float[kChunk / 2];
using StateOperand = uint32_t[kKeyWidth / kBlock][4];
using TokenOperand = uint32_t[kChunk / kBlock][4];

// One slab of one head of one sequence.
template <class T, class Products, Pass Which>
class Scan {
 public:
  using Stage = std::conditional_t<Which == Pass::kReplay, KeyStage, FullStage>;
  static_assert(sizeof(Stage) == stage_bytes(Which != Pass::kReplay));

  WS_DEVICE explicit Scan(const Problem& problem) : problem_(problem) {
    const unsigned slabs = problem.slabs();
    slab_ = blockIdx.x % slabs;
    head_ = blockIdx.x / slabs % problem.heads;
    sequence_ = blockIdx.x / slabs / problem.heads;
    span_ = problem.sequences.span(sequence_);
    chunks_ = (span_.length + kChunk - 1) / kChunk;
    first_record_ = problem.sequences.first_piece(sequence_, kChunk) * problem.heads + head_;
  }

  WS_DEVICE void run(int stages) {
    constexpr bool kIsReverse = Which == Pass::kReverse;
    const int64_t slot = problem_.sequences.state_of(sequence_);
    if (slot < 0) return write_blanks(problem_, span_, head_, slab_ * kSlab, kSlab, slot);
    Stage* ring = &tiles_in_shared<Stage>();
#pragma unroll 1
    for (int step = 0; step < stages - 1; ++step) fetch(ring[step], step);

    StateSums state = {};
    if (const float* first = kIsReverse ? problem_.of_final_state : problem_.initial_state)
      each_element(first, slot, [&](int i, const float& stored) { state[i] = stored; });

    for (int step = 0, turn = 0; step < chunks_; ++step) {
      if (stages == 1) {
        __syncthreads();
        fetch(ring[0], step);
      }
      stages > 2 ? ptx::wait_for_copy_groups<1>() : ptx::wait_for_copy_groups<0>();
      Products::publish();
      // Into the stage that the last step used, while the tensor cores are busy.
      const auto prefetch = [&] {
        if (stages > 1) fetch(ring[(turn == 0 ? stages : turn) - 1], step + stages - 1);
      };
      if constexpr (kIsReverse) {
        retreat(state, ring[turn], job_of(step), prefetch);
      } else {
        advance(state, ring[turn], job_of(step), prefetch);
      }
      turn = turn + 1 == stages ? 0 : turn + 1;
    }

    if (float* last = kIsReverse ? problem_.of_initial_state : problem_.final_state)
      each_element(last, slot, [&](int i, float& stored) { stored = state[i]; });
  }

 private:
  WS_DEVICE ChunkJob job_of(int step) const {
    const int chunk = Which == Pass::kReverse ? chunks_ - 1 - step : step;
    const Span span{span_.sample, span_.first + chunk * kChunk, span_.length - chunk * kChunk};
    return {span, head_, first_record_ + int64_t{chunk} * problem_.heads};
  }

  template <class Float, class Visit>
  WS_DEVICE void each_element(Float* states, int64_t slot, Visit visit) const {
    const int width = problem_.value_width;
    const int column = slab_ * kSlab + own_row(0);
    Float* own = states + problem_.state_offset(slot, head_) + lane_column() * width + column;
#pragma unroll
    for (int i = 0; i < kKeyWidth / 2; ++i) {
      // Both widths are multiples of 8.
      if (column + 8 * half_of(i) < width && column_of(i) < problem_.key_width)
        visit(i, own[static_cast<unsigned>(column_of(i) * width) + 8 * half_of(i)]);
    }
  }

  WS_DEVICE void fetch(Stage& stage, int step) const {
    if (step < chunks_) {
      const ChunkJob job = job_of(step);
      const Record& record = problem_.records[job.index];
      const int key_head = head_ / problem_.group;
      const Heads& values = Which == Pass::kReverse ? problem_.of_output : problem_.value;
      job.load<T>(stage.keys, problem_.unit_key, key_head, problem_.key_width);
      job.load<T>(stage.values, values, head_, problem_.value_width, slab_ * kSlab);
      stage.inverse.template load_blocks<Shape::kUpper>(record.inverse);
      load_factors<ScanFactors>(stage.factors, record.factors);
      if constexpr (Which != Pass::kReplay) {
        job.load<T>(stage.queries, problem_.unit_query, key_head, problem_.key_width);
        stage.scores.template load_blocks<Shape::kLower>(record.scores);
      }
    }
    ptx::commit_copies();
  }

  WS_DEVICE void keep(void* slabs, const ChunkJob& job, const StateOperand& state) const {
    StateSlab& own = static_cast<StateSlab*>(slabs)[job.index * problem_.slabs() + slab_];
    store_blocks(own.elements, state);
  }

  // Turned back in shared memory, so that the warp writes 32 bytes of each token.
  WS_DEVICE void emit(const Heads& tensor, Stage& stage, const ChunkJob& job,
                      const TokenOperand& words) const {
#pragma unroll
    for (int i = 0; i < kChunk / kBlock; ++i)
      Products::template write<true>(stage.values, i, chunk_warp(), words[i]);
    __syncwarp();
    const int vector = 2 * chunk_warp() + lane() % 2;
    const int column = slab_ * kSlab + vector * kInVector;
    const int first = lane() / 2;
    const int end = column < problem_.value_width ? job.span.length : 0;
    Lines<T> lines{tensor.at<T>(job.span, first, head_) + column, kBlock * tensor.token};
#pragma unroll
    for (int i = 0; i < kChunk; i += kBlock)
      lines.store_next(stage.values.at(first, vector) + i * kBankGroups, first + i < end);
  }

  static WS_DEVICE void decay(StateSums& state, const ScanFactors& factors) {
    const float whole = ptx::exp2_approx(factors.log_decay[kChunk - 1]);
    scale_rows(state, {whole, whole});
  }

  template <class Prefetch>
  WS_DEVICE void advance(StateSums& state, Stage& stage, const ChunkJob& job, Prefetch prefetch) {
    constexpr bool kHasOutput = Which == Pass::kForward;
    const ScanFactors& factors = stage.factors;
    StateOperand old_state;
    TokenSums sums;
    TokenSums output;
    round_to_operands<T>(state, old_state);
    Products::template start<T, false>(sums, old_state, stage.keys, false);
    if constexpr (kHasOutput)
      Products::template start<T, false>(output, old_state, stage.queries, false);
    prefetch();
    if constexpr (!kHasOutput) keep(problem_.states, job, old_state);

    TokenOperand operand;
#pragma unroll
    for (int i = 0; i < kChunk / kBlock; ++i) stage.values.read_columns(operand[i], i);
    Products::template finish<kHasOutput ? 1 : 0>(sums);
    float differences[kChunk / 2];
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      float values[8];
      widen_block<T>(operand[i / 8], values);
      differences[i] = fmaf(-of_column(factors.key_read, i), sums[i], values[i % 8]);
    }
    round_to_operands<T>(differences, operand);
    TokenSums changes;
    Products::template start<T, true>(changes, operand, stage.inverse, false);
    decay(state, factors);
    if constexpr (kHasOutput) {
      Products::template finish<1>(output);
      scale_columns(output, factors.query_read);
    }

    TokenOperand residuals;
    TokenOperand updates;
    TokenOperand decayed;
    Products::template finish<0>(changes);
    round_to_operands<T>(changes, residuals);
    scale_columns(changes, factors.beta);
    round_to_operands<T>(changes, updates);
    scale_columns(changes, factors.key_write);
    round_to_operands<T>(changes, decayed);
    if constexpr (kHasOutput)
      Products::template start<T, false>(output, updates, stage.scores, true);
    Products::template start<T, true>(state, decayed, stage.keys, true);
    if constexpr (kHasOutput) {
      TokenOperand rounded;
      Products::template finish<1>(output);
      round_to_operands<T>(output, rounded);
      emit(problem_.output, stage, job, rounded);
    } else {
      emit(problem_.residuals, stage, job, residuals);
    }
    Products::template finish<0>(state);
  }

  // dV = Tᵀ beta (Pᵀ dO + key_write K dS)    dS = decay dS + Qᵀ query_read dO - Kᵀ key_read dV
  template <class Prefetch>
  WS_DEVICE void retreat(StateSums& of_state, Stage& stage, const ChunkJob& job,
                         Prefetch prefetch) {
    const ScanFactors& factors = stage.factors;
    StateOperand later;
    TokenSums of_updates;
    round_to_operands<T>(of_state, later);
    decay(of_state, factors);
    Products::template start<T, false>(of_updates, later, stage.keys, false);
    prefetch();
    keep(problem_.of_states, job, later);

    TokenOperand of_output;
    TokenOperand scaled;
    float widened[kChunk / 2];
#pragma unroll
    for (int i = 0; i < kChunk / kBlock; ++i) {
      stage.values.read_columns(of_output[i], i);
      widen_block<T>(of_output[i], reinterpret_cast<float (&)[8]>(widened[8 * i]));
    }
    scale_columns(widened, factors.query_read);
    round_to_operands<T>(widened, scaled);
    Products::template finish<0>(of_updates);
    scale_columns(of_updates, factors.key_write);
    Products::template start<T, true>(of_updates, of_output, stage.scores, true);
    Products::template start<T, true>(of_state, scaled, stage.queries, true);

    TokenOperand rounded;
    TokenSums of_values;
    Products::template finish<1>(of_updates);
    scale_columns(of_updates, factors.beta);
    round_to_operands<T>(of_updates, rounded);
    Products::template start<T, false>(of_values, rounded, stage.inverse, false);
    Products::template finish<0>(of_values, of_state);
    TokenOperand result;
    TokenOperand taken;
    round_to_operands<T>(of_values, result);
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) of_values[i] *= -of_column(factors.key_read, i);
    round_to_operands<T>(of_values, taken);
    Products::template start<T, true>(of_state, taken, stage.keys, true);
    emit(problem_.of_value, stage, job, result);
    Products::template finish<0>(of_state);
  }

  const Problem& problem_;
  int sequence_;
  int head_;
  int slab_;
  Span span_;
  int chunks_;
  int64_t first_record_;
};

template <class T, class Products, Pass Which>
__global__ void __launch_bounds__(kChunkThreads, 2)
    scan(const __grid_constant__ Problem problem, int stages) {
  ptx::await_previous_grid();
  Scan<T, Products, Which>(problem).run(stages);
}

}  // namespace warpsmith::linear_attention

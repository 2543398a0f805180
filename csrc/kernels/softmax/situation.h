// What the two files of the selection share.
#pragma once

#include "core/pieces.h"
#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {

// For the kernels' own static shared memory.
inline constexpr int kSharedMargin = 1024;

// The plan so far, and what the choice depends on beyond it.
struct Situation {
  Plan plan;
  const DeviceFacts& facts;
  bool contiguous_inputs = true;
  bool aligned_starts = false;  // every tensor begins on a pack
  bool in_place = false;
  bool even_vectors = false;      // in every tensor, the rows are whole packs and evenly spaced
  bool aligned_rows = false;      // every row of the output is whole packs
  bool aligned_columns = false;   // in every tensor, neighbouring rows make whole packs
  bool adjacent_columns = false;  // in every tensor, neighbouring rows are one element apart
  int64_t even_rows = 1;          // how many rows in turn are evenly spaced in every tensor

  bool along_last_dim() const { return plan.problem.inner.value() == 1; }
  // Threads that read each other's columns would, in place, find them overwritten.
  bool can_overlap() const { return adjacent_columns && !in_place; }
  int64_t packs() const { return larger<int64_t>(1, plan.problem.width / pack_width(plan)); }
  // Of one position of every input together.
  int input_bytes() const { return input_count(plan.function) * size_of(plan.input_dtype); }
  int64_t row_bytes() const { return packs() * pack_width(plan) * input_bytes(); }
};

inline void cut_rows(Problem& problem, int64_t pieces, int64_t granule) {
  problem.piece_length = piece_length_for(problem.width, pieces, granule);
  problem.pieces = Divisor(ceil_div(problem.width, problem.piece_length));
}

Selection<Plan> plan_columns(const Situation& situation);

}  // namespace warpsmith::softmax

// What the two files of the selection share.
#pragma once

#include "kernels/softmax/launchers.h"

namespace warpsmith::softmax {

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
  // Of one position of every input together.
  int input_bytes() const { return input_count(plan.function) * size_of(plan.input_dtype); }
};

WS_API Selection<Plan> plan_columns(const Situation& situation);

}  // namespace warpsmith::softmax

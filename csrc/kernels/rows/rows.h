// What softmax, the norms and the losses share: reduce each row of the last dimension, then map its
// elements with the result. A family brings the arithmetic, as a program (held.cuh), and these
// kernels decide where the row waits in between.
#pragma once

#include "core/device_facts.h"
#include "core/indexer.h"
#include "core/selection.h"
#include "core/tensor_view.h"
#include "core/walk.h"

namespace warpsmith::rows {

enum class Kernel : uint8_t { kRegisters, kShared, kCluster, kSplit, kStaged };

inline constexpr int kMaxInputs = 2;
inline constexpr int kMaxThreads = 512;
// At most. With two, a width just past a power of two leaves half the lanes idle: a bfloat16
// softmax of width 520 took 312 us against 193 on an H100.
inline constexpr int kPacksPerThread = 4;
// A program that takes one more fills its lanes at widths just past a power of two.
inline constexpr int kStretchedPacks = kPacksPerThread + 1;
inline constexpr int kPacksPerLine = 8;
// For the kernels' own static shared memory.
inline constexpr int kSharedMargin = 1024;
// Programs that look at an element's position hold it in 32 bits.
inline constexpr int64_t kWidest = int64_t{1} << 30;

using Inputs = SmallVector<TensorView, kMaxInputs>;

// Rows are numbered in the output's order.
struct Source {
  const void* data = nullptr;
  Indexer row_start;
  int64_t span = 0;
  int64_t step = 0;
  int64_t row_gap = 0;  // from one row to the next, along the fastest other dimension
};

// One number for each column, adjacent, in the rows' dtype or in float32. Null if absent.
struct Parameter {
  const void* data = nullptr;
  bool is_float32 = false;
  float offset = 0;  // a norm adds it to its weight, in float32
};

struct Problem {
  Source inputs[kMaxInputs];
  void* output = nullptr;
  int64_t output_row_gap = 0;
  int64_t rows = 0;
  int64_t width = 0;

  // A row that several blocks share is cut into pieces.
  Divisor pieces;
  int64_t piece_length = 0;
};

struct Shape {
  Kernel kernel = Kernel::kRegisters;
  int threads = 0;
  int shared_bytes = 0;
  int team = 0;              // threads that share a row
  int packs_per_thread = 0;  // kRegisters
  bool short_rows = false;   // kRegisters: a lane for each pack
  bool even_rows = false;    // kRegisters: as Situation::even_vectors
  int rows_per_block = 0;    // kStaged
  size_t workspace_bytes = 0;
};

// What the choice depends on beyond the problem's sizes.
struct Situation {
  DeviceFacts facts;
  int inputs = 1;
  int element_bytes = 0;      // of an input
  int pack_width = 0;         // elements that move together
  int state_bytes = 0;        // of a row's statistics, at most
  bool aligned_rows = false;  // every row of the output is whole packs
  bool even_vectors = false;  // in every tensor, the rows are whole packs and evenly spaced
  bool dense = false;         // every tensor is contiguous, and begins on a vector
  bool holds_rows = true;     // the program both reduces and maps
  bool stretches = false;     // it takes kStretchedPacks of even rows
  // Of all inputs together. Longer rows wait in shared memory, where they cost no occupancy.
  int most_register_packs = 512;
};

WS_API Walk walk_of_rows(const TensorView& view, int along);
// Needs walk.fits_indexer().
WS_API Source source_of(const TensorView& view, const Walk& walk, int along);
// Whether each row of the last dimension is whole, aligned vectors.
WS_API bool has_vector_rows(const TensorView& view);
// Whether it is contiguous, and begins on a vector.
WS_API bool is_dense(const TensorView& view);
// Whether its rows are evenly spaced, and adjacent elements in themselves.
WS_API bool can_be_output(const TensorView& view);

// Fills `problem` from tensors of one shape and dtype. Without an output, only the rows' statistics
// are wanted.
WS_API Selection<Situation> describe(const Inputs& inputs, const TensorView* output,
                                     const DeviceFacts& facts, Problem& problem);

WS_API void cut(Problem& problem, int64_t pieces, int64_t granule);
// With no `kernel`, the fastest. It cuts the problem's rows to match.
WS_API Selection<Shape> shape_for(const Situation& situation, Problem& problem,
                                  std::optional<Kernel> kernel = std::nullopt);

inline constexpr int kSplitThreads = 256;
// Where teams are parts of warps. 256 measured up to 3% slower, and 64 up to 30%.
inline constexpr int kTeamBlockThreads = 128;
inline constexpr Refusal kTooManyRows{"a block for every row is more than a grid holds"};

}  // namespace warpsmith::rows

// What steps 5 and 6 share: a ring of tiles in shared memory, which cp.async fills some steps ahead
// of the one that is being multiplied.
#pragma once

#include "device/padded_tile.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

template <class A, class B>
struct Stage {
  A a;
  B b;
};

// Copies a job's operands to stages, one step along K after another. Operand a goes to tiles of
// type A, and `TransposedA` says how it lies in global memory.
template <class A, bool TransposedA, class B, bool TransposedB, int Threads>
class StageLoader {
 public:
  using T = typename A::Element;

  WS_DEVICE StageLoader(const Problem& problem, const Job& job)
      : StageLoader(Panels<T>(problem, job, job.first_step * A::kDepth)) {}

  // The copies of one step are a group. They can be spread over `parts` calls: all at once, they
  // would fill the load queue and stall the warp. Past the end of K they give zeros.
  WS_DEVICE void fetch(Stage<A, B>& stage, int part = 0, int parts = 1) {
    a_.copy(stage.a, 0, part, parts);
    first_half_.copy(stage.b, 0, part, parts);
    second_half_.copy(stage.b, kHalf, part, parts);
    if (part + 1 == parts) ptx::commit_copies();
  }

 private:
  static constexpr int kHalf = B::kRows / 2;
  template <class Tile, int Rows, bool Transposed>
  using Copier = std::conditional_t<Tile::kTransposed == Transposed,
                                    TileCopier<T, Rows, Tile::kDepth, Transposed, Threads>,
                                    TurningCopier<Rows, Tile::kDepth, Threads>>;

  template <class Result, bool Transposed>
  static WS_DEVICE Result copier_of(const Matrix<T>& matrix) {
    return Result(matrix.corner, Transposed ? matrix.depth_stride : matrix.row_stride, matrix.rows,
                  matrix.depth);
  }

  WS_DEVICE explicit StageLoader(const Panels<T>& panels)
      : a_(copier_of<decltype(a_), TransposedA>(panels.a)),
        first_half_(copier_of<decltype(first_half_), TransposedB>(panels.b[0])),
        second_half_(copier_of<decltype(second_half_), TransposedB>(panels.b[1])) {}

  Copier<A, A::kRows, TransposedA> a_;
  Copier<B, kHalf, TransposedB> first_half_;
  Copier<B, kHalf, TransposedB> second_half_;
};

}  // namespace warpsmith::matmul

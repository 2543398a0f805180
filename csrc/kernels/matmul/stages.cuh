// The main loop of steps 5 and 6: a ring of tiles in shared memory, filled by cp.async several
// steps ahead of the one that is being multiplied.
#pragma once

#include "device/padded_tile.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/matmul/epilogue.cuh"
#include "kernels/matmul/matrix.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::matmul {

// Operand a is copied to tiles of type A. `TransposedA` says how it lies in global memory.
template <class A, bool TransposedA, class B, bool TransposedB, int Threads, int Count>
struct Stages {
  using T = typename A::Element;
  static constexpr TileSize kTile = staged_tile(sizeof(T));
  static constexpr int kRows = kTile.rows;
  static constexpr int kColumns = kTile.columns;
  static constexpr int kDepth = kTile.depth;
  static constexpr int kThreads = Threads;
  using Accumulators = AccumulatorTile<kRows, kColumns>;  // takes the ring's place at the end

  struct Stage {
    A a;
    B b;
  };

  static LaunchShape shape(const Plan& plan) {
    return LaunchShape{plan.blocks, Threads,
                       larger<int>(Count * sizeof(Stage), Accumulators::kBytes)}
        .starting_early();
  }

  // Calls multiply(a, b, k) for every `Stride` of K in each step's tiles. The copies for a later
  // step are spread between those calls: all at once, they would fill the load queue and stall the
  // warp.
  template <int Stride, class Multiply>
  static WS_DEVICE void run(const Problem& problem, const Job& job, Multiply multiply) {
    constexpr int kParts = kDepth / Stride;
    const Panels<T> panels(problem, job, job.first_step * kDepth);
    auto a = copier<A, kRows, TransposedA>(panels.a);
    auto first_half = copier<B, kColumns / 2, TransposedB>(panels.b[0]);
    auto second_half = copier<B, kColumns / 2, TransposedB>(panels.b[1]);
    Stage* ring = dynamic_shared<Stage>();
    const auto fetch = [&](Stage& stage, int part, int parts) {
      a.copy(stage.a, 0, part, parts);
      first_half.copy(stage.b, 0, part, parts);
      second_half.copy(stage.b, kColumns / 2, part, parts);
      if (part + 1 == parts) ptx::commit_copies();
    };
    ptx::await_previous_grid();

#pragma unroll 1
    for (int step = 0; step < Count - 1; ++step) fetch(ring[step], 0, 1);
#pragma unroll 1
    for (int step = 0, current = 0, last = Count - 1; step < job.steps; ++step) {
      ptx::wait_for_copy_groups<Count - 2>();
      // One barrier says both that this stage has landed and that all have left the last.
      __syncthreads();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        fetch(ring[last], part, kParts);
        multiply(ring[current].a, ring[current].b, part * Stride);
      }
      last = current;
      current = current + 1 == Count ? 0 : current + 1;
    }
    // The last steps fetched past the job's end, which spares the loop a branch.
    ptx::wait_for_copies();
    __syncthreads();
  }

 private:
  template <class Tile, int Rows, bool Transposed>
  static WS_DEVICE auto copier(const Matrix<T>& matrix) {
    using Copier = std::conditional_t<Tile::kTransposed == Transposed,
                                      TileCopier<T, Rows, kDepth, Transposed, Threads>,
                                      TurningCopier<Rows, kDepth, Threads>>;
    return Copier(matrix.corner, Transposed ? matrix.depth_stride : matrix.row_stride, matrix.rows,
                  matrix.depth);
  }
};

}  // namespace warpsmith::matmul

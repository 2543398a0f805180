// The operands as a kernel sees them.
#pragma once

#include "device/numeric.cuh"
#include "kernels/matmul/launchers.h"

namespace warpsmith::matmul {

// One operand of one batch, from some row and some K on.
template <class T>
struct Matrix {
  const T* corner;
  int64_t row_stride;
  int64_t depth_stride;
  int rows;
  int depth;
  bool transposed;

  WS_DEVICE Matrix(const Problem& problem, const Operand& operand, int batch, int row, int all_rows,
                   int k)
      : row_stride(operand.row_stride),
        depth_stride(operand.depth_stride),
        rows(all_rows - row),
        depth(problem.k - k),
        transposed(operand.transposed) {
    const auto [outer, inner] = problem.inner_batches.divide_as<uint32_t>(batch);
    corner = static_cast<const T*>(operand.data) + inner * operand.batch_strides[0] +
             outer * operand.batch_strides[1] + row * row_stride + k * depth_stride;
  }

  WS_DEVICE const T* address(int row, int k) const {
    return corner + row * row_stride + k * depth_stride;
  }
  // Zero outside the matrix, so that a tile may hang over its edges.
  WS_DEVICE T operator()(int row, int k) const {
    return row < rows && k < depth ? *address(row, k) : T();
  }
};

// What a job reads: rows of a, and the two halves of its columns of b.
template <class T>
struct Panels {
  Matrix<T> a;
  Matrix<T> b[2];

  WS_DEVICE Panels(const Problem& problem, const Job& job, int k = 0)
      : a(problem, problem.a, job.batch, job.row, problem.m, k),
        b{{problem, problem.b[0], job.batch, job.column, problem.n, k},
          {problem, problem.b[1], job.batch, job.column + problem.half_gap(), problem.n, k}} {}
};

// A thread's share in copying `Rows` x `Depth` of a matrix, from `k` on, to shared memory.
// Neighbouring threads take elements that are neighbours in memory. Loading and storing are apart,
// so that the loads of several tiles can be in flight together.
template <class T, int Rows, int Depth, int Threads>
class ElementLoad {
 public:
  WS_DEVICE ElementLoad(const Matrix<T>& matrix, int k)
      : row_(matrix.transposed ? threadIdx.x % Rows : threadIdx.x / Depth),
        along_(matrix.transposed ? threadIdx.x / Rows : threadIdx.x % Depth),
        row_step_(matrix.transposed ? 0 : Threads / Depth),
        along_step_(matrix.transposed ? Threads / Rows : 0) {
    const T* source = matrix.address(row_, k + along_);
    const int64_t step = row_step_ * matrix.row_stride + along_step_ * matrix.depth_stride;
    const int inside = row_ >= matrix.rows || k + along_ >= matrix.depth ? 0
                       : matrix.transposed ? (matrix.depth - k - along_ - 1) / (Threads / Rows) + 1
                                           : (matrix.rows - row_ - 1) / (Threads / Depth) + 1;
#pragma unroll
    for (int i = 0; i < kEach; ++i, source += step) values_[i] = i < inside ? *source : T();
  }

  // To tile[k][first_row + row].
  template <int Pitch>
  WS_DEVICE void store(float (&tile)[Depth][Pitch], int first_row) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      tile[along_ + i * along_step_][first_row + row_ + i * row_step_] = to_float(values_[i]);
  }

 private:
  static constexpr int kEach = Rows * Depth / Threads;
  static_assert(kEach * Threads == Rows * Depth);

  int row_;
  int along_;
  int row_step_;
  int along_step_;
  T values_[kEach];
};

// The block copies one step's tiles, `Rows` of a and `Columns` of b, and waits for them.
template <template <class, int, int, int> class Load, int Rows, int Columns, int Threads, class T,
          int Depth, int PitchA, int PitchB>
WS_DEVICE void load_tiles(float (&a)[Depth][PitchA], float (&b)[Depth][PitchB],
                          const Panels<T>& panels, int k) {
  const Load<T, Rows, Depth, Threads> of_a(panels.a, k);
  const Load<T, Columns / 2, Depth, Threads> first_half(panels.b[0], k);
  const Load<T, Columns / 2, Depth, Threads> second_half(panels.b[1], k);
  of_a.store(a, 0);
  first_half.store(b, 0);
  second_half.store(b, Columns / 2);
  __syncthreads();
}

}  // namespace warpsmith::matmul

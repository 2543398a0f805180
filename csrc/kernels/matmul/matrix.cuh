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
  WS_DEVICE float operator()(int row, int k) const {
    return row < rows && k < depth ? to_float(*address(row, k)) : 0.0F;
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

// The block copies `Rows` x `Depth` of a matrix, from `k` on, to tile[k][first_row + row].
// Neighbouring threads take elements that are neighbours in memory.
template <int Rows, int Threads, class T, int Depth, int Pitch>
WS_DEVICE void load_tile(float (&tile)[Depth][Pitch], int first_row, const Matrix<T>& matrix,
                         int k) {
  constexpr int kEach = Rows * Depth / Threads;
  static_assert(kEach * Threads == Rows * Depth);
  const int row = matrix.transposed ? threadIdx.x % Rows : threadIdx.x / Depth;
  const int along = matrix.transposed ? threadIdx.x / Rows : threadIdx.x % Depth;
  const int row_step = matrix.transposed ? 0 : Threads / Depth;
  const int along_step = matrix.transposed ? Threads / Rows : 0;
  const T* source = matrix.address(row, k + along);
  const int64_t step = row_step * matrix.row_stride + along_step * matrix.depth_stride;
  const int inside = row >= matrix.rows || k + along >= matrix.depth ? 0
                     : matrix.transposed ? (matrix.depth - k - along - 1) / (Threads / Rows) + 1
                                         : (matrix.rows - row - 1) / (Threads / Depth) + 1;
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = i < inside ? to_float(source[i * step]) : 0.0F;
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    tile[along + i * along_step][first_row + row + i * row_step] = values[i];
}

}  // namespace warpsmith::matmul

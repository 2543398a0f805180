// The loads of the portable grouped kernels, for weights that are not quantised.
#pragma once

#include "kernels/experts/row_copier.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::experts {

// As matmul::StageLoader, for a product.
template <class A, bool, class B, bool TransposedB, int Threads>
class ProductLoader {
 public:
  using T = typename A::Element;

  WS_DEVICE ProductLoader(const Problem& problem, const GroupJob& job)
      : a_(problem, job), halves_{half_of(problem, job, 0), half_of(problem, job, kHalf)} {}

  WS_DEVICE void fetch(matmul::Stage<A, B>& stage, int part = 0, int parts = 1) {
    a_.copy(stage.a, 0, part, parts);
    halves_[0].copy(stage.b, 0, part, parts);
    halves_[1].copy(stage.b, kHalf, part, parts);
    if (part + 1 == parts) ptx::commit_copies();
  }

 private:
  static constexpr int kHalf = B::kRows / 2;
  using WeightCopier = TileCopier<T, kHalf, B::kDepth, TransposedB, Threads>;

  static WS_DEVICE WeightCopier half_of(const Problem& problem, const GroupJob& job, int first) {
    const int64_t* strides = problem.weight_strides;
    const int row = problem.column_of(job, first);
    return {static_cast<const T*>(problem.weight) + job.batch * strides[0] + row * strides[1],
            strides[TransposedB ? 2 : 1], job.batch < problem.groups ? problem.n - row : 0,
            problem.k};
  }

  RowCopier<T, A::kRows, A::kDepth, false, Threads> a_;
  WeightCopier halves_[2];
};

// The same for a gradient.
template <class A, bool, class B, bool, int Threads>
class GradientLoader {
 public:
  WS_DEVICE GradientLoader(const Problem& problem, const GroupJob& job)
      : a_(problem.a, job, job.row, problem.m), b_(problem.b, job, job.column, problem.n) {}

  WS_DEVICE void fetch(matmul::Stage<A, B>& stage, int part = 0, int parts = 1) {
    a_.copy(stage.a, 0, part, parts);
    b_.copy(stage.b, 0, part, parts);
    if (part + 1 == parts) ptx::commit_copies();
  }

 private:
  RowCopier<typename A::Element, A::kRows, A::kDepth, true, Threads> a_;
  RowCopier<typename B::Element, B::kRows, B::kDepth, true, Threads> b_;
};

}  // namespace warpsmith::experts

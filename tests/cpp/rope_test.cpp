#include "kernels/rope/rope.h"

#include <map>
#include <tuple>

#include "gpus.h"

namespace warpsmith::rope {
namespace {

Args args_for(const TensorView& q, int64_t key_heads, int64_t rotated, bool interleaved = false) {
  const TensorView k = tensor(q.dtype, {q.sizes[0], key_heads, q.sizes[2], q.sizes[3]});
  const TensorView table = tensor(q.dtype, {q.sizes[0], q.sizes[2], rotated});
  return {{q, k}, {q, k}, table, table, interleaved};
}

void expect_each_element_once(const Args& args, Variant variant) {
  const auto selection = select(args, kHopper, variant);
  if (!selection) return;
  const Problem& problem = selection.plan().problem;
  const int n = selection.plan().pack_width;
  std::map<std::tuple<int, int64_t, int64_t, int64_t, int>, int> visits;
  for (int64_t index = 0; index < problem.jobs; ++index) {
    const Job job = problem.job(index, n);
    const int64_t end = smaller(job.head + kHeadsPerThread, problem.heads[job.tensor]);
    for (int i = 0; i < 2 * n; ++i) {
      const int position = (i < n ? job.unit.first : job.unit.second) + i % n;
      if (position >= problem.width) continue;
      ASSERT_EQ(job.unit.rotates, position < problem.rotated);
      for (int64_t head = job.head; head < end; ++head) {
        ASSERT_EQ(++(visits[{job.tensor, job.batch, head, job.token, position}]), 1);
      }
    }
  }
  EXPECT_EQ(static_cast<int64_t>(visits.size()), args.inputs[0].count() + args.inputs[1].count());
}

TEST(RopeJobs, CoverEveryElementOnce) {
  for (const auto& [width, rotated] :
       {std::pair{64, 64}, {72, 16}, {80, 24}, {80, 20}, {7, 6}, {8, 0}}) {
    for (const int64_t heads : {0, 1, 4, 5}) {
      const TensorView dense = tensor(DType::kBFloat16, {2, heads, 3, width});
      const TensorView view = swapped(tensor(DType::kBFloat16, {2, 3, heads, width}), 1, 2);
      for (const Variant variant : {Variant::kScalar, Variant::kVectorized}) {
        expect_each_element_once(args_for(dense, 6, rotated), variant);
        expect_each_element_once(args_for(view, 1, rotated, true), variant);
      }
    }
  }
}

TEST(RopeSelection, TakesTheWidestPackThatFits) {
  const auto width_for = [](int64_t rotated, int offset_bytes) {
    const TensorView q = tensor(DType::kBFloat16, {2, 4, 3, 128}, offset_bytes);
    return select(args_for(q, 2, rotated), kTuring).plan().pack_width;
  };
  EXPECT_EQ(width_for(128, 0), 8);
  EXPECT_EQ(width_for(24, 0), 4);
  EXPECT_EQ(width_for(128, 8), 4);
  EXPECT_EQ(width_for(20, 0), 2);
  EXPECT_EQ(width_for(128, 2), 1);
  EXPECT_FALSE(select(args_for(tensor(DType::kFloat32, {2, 4, 3, 8}), 2, 10), kTuring));
}

}  // namespace
}  // namespace warpsmith::rope

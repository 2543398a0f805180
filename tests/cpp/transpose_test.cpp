#include <set>

#include "gpus.h"
#include "kernels/transpose/launchers.h"
#include "kernels/transpose/squares.h"

namespace warpsmith::transpose {
namespace {

Selection<Plan> turn(const TensorView& matrix, const DeviceFacts& gpu = kHopper) {
  const TensorView input = swapped(matrix, 0, 1);
  return select({input, tensor(input.dtype, input.sizes)}, gpu);
}

TEST(TransposeSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& input) {
    const auto selection = turn(input, gpu);
    ASSERT_TRUE(selection) << selection.reason();
    if (selection.plan().variant == Variant::kGather) return;
    const Problem& problem = selection.plan().problem;
    EXPECT_GT(selection.plan().variant, Variant::kShared);
    EXPECT_GE(problem.tiles_down.value() * problem.tile_rows, problem.rows);
    EXPECT_GE(problem.tiles_across.value() * problem.tile_columns, problem.columns);
    EXPECT_LT(problem.tile_rows * problem.tile_columns * size_of(input.dtype),
              gpu.shared_bytes_per_block);
  });
}

TEST(TransposeSelection, FollowsTheShape) {
  const auto chosen = [](const Dims& sizes) {
    return turn(tensor(DType::kBits16, sizes)).plan().variant;
  };
  EXPECT_EQ(chosen({4096, 1000}), Variant::kSwizzled);
  EXPECT_EQ(chosen({4095, 1000}), Variant::kStaggered);
  EXPECT_EQ(chosen({100001, 3}), Variant::kNarrow);
  EXPECT_EQ(chosen({1, 4096}), Variant::kGather);
}

// Eight neighbouring lanes must reach eight bank groups, as they write and as they read.
template <int N>
void expect_no_conflicts(int down_bits, int across_bits) {
  SCOPED_TRACE(testing::Message() << N << " " << down_bits << " " << across_bits);
  const Squares<N> squares{down_bits, across_bits};
  const int threads = 1 << (down_bits + across_bits);
  std::set<int> places;
  for (int first = 0; first < threads; first += kBankGroups) {
    for (int i = 0; i < N; ++i) {
      std::set<int> written;
      std::set<int> read;
      for (int thread = first; thread < first + kBankGroups; ++thread) {
        const int place = squares.place(
            squares.vector_index(squares.across_of(thread) * N + i, squares.down_of(thread)));
        places.insert(place);
        written.insert(place % kBankGroups);
        read.insert(squares.place(thread + i * threads) % kBankGroups);
      }
      ASSERT_EQ(read.size(), kBankGroups);
      if ((N << down_bits) >= kBankGroups) ASSERT_EQ(written.size(), kBankGroups);
    }
  }
  EXPECT_EQ(places.size(), threads * N);
  EXPECT_EQ(*places.rbegin(), threads * N - 1);
}

TEST(Swizzle, IsAPermutationWithoutBankConflicts) {
  for (int down_bits = 0; down_bits <= 8; ++down_bits) {
    for (int across_bits = larger(0, 3 - down_bits); down_bits + across_bits <= 8; ++across_bits) {
      expect_no_conflicts<2>(down_bits, across_bits);
      expect_no_conflicts<4>(down_bits, across_bits);
      expect_no_conflicts<8>(down_bits, across_bits);
      expect_no_conflicts<16>(down_bits, across_bits);
    }
  }
}

}  // namespace
}  // namespace warpsmith::transpose

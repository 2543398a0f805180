#include <random>
#include <set>

#include "core/column_block.h"
#include "core/peel.h"
#include "core/quarters.h"
#include "core/walk.h"
#include "gpus.h"

namespace warpsmith {
namespace {

TEST(Divisor, EqualsDivisionUpTo63Bits) {
  std::mt19937_64 random(1);
  const auto draw = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int trial = 0; trial < 100000; ++trial) {
    const int64_t divisor = larger<int64_t>(1, draw());
    const int64_t multiple = draw() / divisor * divisor;
    for (const int64_t n : {draw(), multiple, larger<int64_t>(0, multiple - 1), INT64_MAX}) {
      const QuotientRemainder split = Divisor(divisor).divide(n);
      ASSERT_EQ(split.quotient, n / divisor) << n << " / " << divisor;
      ASSERT_EQ(split.remainder, n % divisor);
      const auto low = static_cast<uint32_t>(n % kShortPositions);
      ASSERT_EQ(Divisor(divisor).divide_as(low).quotient, low / divisor);
      ASSERT_EQ(Divisor(divisor).divide_as(low).remainder, low % divisor);
    }
  }
}

TEST(Walk, MergesAxesThatContinueEachOther) {
  const TensorView view = tensor(DType::kFloat32, {2, 1, 3, 4});
  EXPECT_TRUE(walk_of(view, logical_order(4)).is_dense());
  const TensorView turned = swapped(view, 0, 3);
  EXPECT_EQ(walk_of(turned, logical_order(4)).rank(), 3);
  EXPECT_TRUE(walk_of(turned, memory_order(turned)).is_dense());
}

TEST(Walk, IndexersFindEveryElement) {
  const TensorView view{nullptr, DType::kFloat32, {3, 5, 2, 7}, {int64_t{1} << 33, 0, 100, 3}};
  const Walk walk = walk_of(view, logical_order(4));
  for (int64_t position = 0; position < view.count(); ++position) {
    const int64_t offset =
        position / 70 * view.strides[0] + position / 7 % 2 * 100 + position % 7 * 3;
    EXPECT_EQ(walk.indexer()(position), offset);
    EXPECT_EQ(walk.run_indexer()(position), offset);
  }
}

TEST(Peel, CoversARowOnceWithAlignedPacks) {
  alignas(128) static const float memory[256] = {};
  for (int offset = 0; offset < 8; ++offset) {
    for (int length = 0; length < 40; ++length) {
      const Peel<4> peel(memory + offset, length);
      ASSERT_LE(peel.edges, max_edges(4));
      std::vector<int> visits(length);
      for (int edge = 0; edge < peel.edges; ++edge) ++visits.at(peel.edge_position(edge));
      for (int pack = 0; pack < peel.packs; ++pack) {
        ASSERT_TRUE(is_aligned(memory + offset + peel.pack_position(pack), kVectorBytes));
        for (int i = 0; i < 4; ++i) ++visits.at(peel.pack_position(pack) + i);
      }
      ASSERT_EQ(visits, std::vector<int>(length, 1));
    }
  }
}

TEST(Quarters, GiveEachColumnToOneThread) {
  for (int64_t run = 1; run < 40; ++run) {
    const Quarters quarters(run);
    std::vector<int> owners(3 * run);
    for (int64_t thread = 0; thread < quarters.threads_for(3 * run); ++thread) {
      const ColumnSet own = quarters.of_thread(thread);
      ASSERT_EQ(own.first / run, (own.first + 3 * own.gap) / run);
      for (int i = 0; i < (own.gap == 0 ? 1 : 4); ++i) ++owners.at(own.first + i * own.gap);
    }
    ASSERT_EQ(owners, std::vector<int>(3 * run, 1));
    ASSERT_GE(quarters.of_thread(quarters.threads_for(3 * run)).first, 3 * run);
  }
}

TEST(ColumnBlock, GivesEachThreadItsOwnPlace) {
  for (const int64_t adjacent : kSizes) {
    for (const int64_t rows : kSizes) {
      const ColumnBlock block = column_block(256, adjacent, rows, 16, 8);
      ASSERT_LE(block.threads(), 256);
      std::set<int> places;
      for (int thread = 0; thread < block.threads(); ++thread) {
        places.insert(block.line_of(thread) * block.columns() + block.column_of(thread));
      }
      ASSERT_EQ(places.size(), block.threads());
      ASSERT_EQ(*places.rbegin(), block.threads() - 1);
    }
  }
}

}  // namespace
}  // namespace warpsmith

#include <set>

#include "gpus.h"
#include "kernels/attention/planning.h"

namespace warpsmith::attention {
namespace {

Args args_of(const Dims& query, int64_t key_heads, int64_t keys, DType dtype = DType::kBFloat16) {
  const TensorView key = tensor(dtype, {query[0], key_heads, keys, query[3]});
  return {tensor(dtype, query), key, key, tensor(dtype, query)};
}

GradientArgs gradients_of(const Args& args) {
  return {args, args.output, args.query, args.key, args.value};
}

TEST(AttentionSelection, TakesEveryHeadSizeOnAmpereAndLater) {
  for (const DeviceFacts& gpu : {kAmpere, kAda, kHopper, kBlackwell}) {
    for (int64_t width = 1; width <= kWidestHead; ++width) {
      for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
        const bool is_fast = dtype == DType::kFloat16 && width % 8 == 0;
        const Args args = args_of({2, 4, 300, width}, 2, 500, dtype);
        const auto forward = select(args, gpu);
        const auto backward = select(gradients_of(args), gpu);
        const auto decoding = select(args_of({2, 4, 1, width}, 2, 500, dtype), gpu);
        ASSERT_TRUE(forward && backward && decoding) << width;
        const Variant best = gpu.has_hopper_kernels ? Variant::kWgmma : Variant::kMma;
        EXPECT_EQ(forward.plan().variant, is_fast ? best : Variant::kTiled);
        EXPECT_EQ(backward.plan().variant, is_fast ? best : Variant::kTiled);
        EXPECT_GE(decoding.plan().variant, Variant::kDecoding);
        EXPECT_LE(decoding.plan().shared_bytes, gpu.shared_bytes_per_block);
        if (forward.plan().variant == Variant::kWgmma) {
          EXPECT_GE(kWgmmaShapes[forward.plan().shape].width, width);
        }
      }
    }
  }
}

TEST(AttentionSelection, TuringTakesEveryHeadSizeForwardAndUpTo128Backward) {
  for (const int64_t width : {128, 256}) {
    const Args args = args_of({2, 4, 300, width}, 2, 500);
    EXPECT_EQ(select(args, kTuring).plan().variant, Variant::kTiled);
    EXPECT_GE(select(args_of({2, 4, 1, width}, 2, 500), kTuring).plan().variant,
              Variant::kDecoding);
    EXPECT_EQ(static_cast<bool>(select(gradients_of(args), kTuring)), width <= 128);
  }
}

TEST(AttentionSelection, RepeatableGradientsHaveNoAtomics) {
  GradientArgs args = gradients_of(args_of({2, 4, 300, 64}, 2, 500));
  args.repeatable = true;
  EXPECT_EQ(select(args, kHopper).plan().variant, Variant::kMma);
  EXPECT_FALSE(select(args, kHopper, Variant::kWgmma));
  for (const bool repeatable : {false, true}) {
    args.repeatable = repeatable;
    EXPECT_EQ(select(args, kAda).plan().problem.query_sums == nullptr, repeatable);
  }
}

TEST(AttentionSelection, WideHeadsAreRepeatableOnHopper) {
  GradientArgs args = gradients_of(args_of({2, 4, 300, 256}, 2, 500));
  args.repeatable = true;
  const GradientPlan plan = select(args, kHopper).plan();
  EXPECT_EQ(plan.variant, Variant::kWgmma);
  EXPECT_EQ(plan.problem.query_sums, nullptr);
}

TEST(AttentionSelection, DropoutGetsAKernelThatHasIt) {
  const int64_t seed = 1;
  for (const int64_t queries : {1, 300}) {
    Args args = args_of({1, 4, queries, 64}, 2, 50000);
    args.dropout = 0.1;
    EXPECT_FALSE(select(args, kHopper));
    args.seed = &seed;
    const Plan plan = select(args, kHopper).plan();
    EXPECT_EQ(kWgmmaShapes[plan.shape].scores, Scores::kAny);
    EXPECT_EQ(plan.schedule.pieces, 1);
    EXPECT_EQ(select(args, kAda).plan().variant, Variant::kMma);
    EXPECT_EQ(select(gradients_of(args), kAda).plan().problem.query_sums, nullptr);
  }
}

TEST(AttentionSelection, AnUntunedGpuTakesOursForMasksAndDecoding) {
  const auto is_ours = [](int64_t queries, bool with_mask, const DeviceFacts& gpu) {
    return slower_than_pytorch({DType::kBFloat16, 128, queries, 1e8, false, with_mask}, gpu) ==
           nullptr;
  };
  EXPECT_TRUE(is_ours(2048, true, kAda));
  EXPECT_TRUE(is_ours(1, false, kAda));
  EXPECT_FALSE(is_ours(2048, false, kAda));
  EXPECT_FALSE(is_ours(2048, true, kTuring));
}

TEST(AttentionSelection, WorkspacesAreLinearInTheLength) {
  Args args = args_of({1, 16, 131072, 128}, 16, 131072);
  args.causal = true;
  EXPECT_LE(select(args, kHopper).plan().workspace_bytes, 256U);
  args.mask = {args.query.data, DType::kBits8, {1, 16, 131072, 131072}, {0, 0, 0, 1}};
  EXPECT_LE(select(args, kHopper).plan().workspace_bytes, size_t{2} << 20);
  EXPECT_LE(select(gradients_of(args), kHopper).plan().workspace_bytes, 4.2 * args.query.count());
}

TEST(AttentionSelection, TilesFitTheLength) {
  const auto shape_of = [](int64_t tokens, bool causal) {
    Args args = args_of({64, 16, tokens, 64}, 16, tokens);
    args.causal = causal;
    const WgmmaShape& shape = kWgmmaShapes[select(args, kHopper).plan().shape];
    return std::pair(shape.rows(), shape.columns);
  };
  EXPECT_EQ(shape_of(200, false), std::pair(128, 208));
  EXPECT_EQ(shape_of(6144, false), std::pair(192, 128));
  EXPECT_EQ(shape_of(512, true), std::pair(128, 128));
}

TEST(AttentionSchedule, HasEveryJobOnce) {
  for (const bool causal : {false, true}) {
    for (const Dims& query : {Dims{3, 7, 9000, 128}, Dims{1, 7, 40, 128}, Dims{50, 14, 300, 64}}) {
      Args args = args_of(query, 7, 9000);
      args.causal = causal;
      const Plan plan = select(args, kHopper).plan();
      const Schedule& schedule = plan.schedule;
      std::set<std::array<int, 4>> met;
      for (int i = 0; i < schedule.jobs; ++i) {
        const Job job = schedule.job(plan.problem, i);
        ASSERT_TRUE(job.sample < query[0] && job.head < query[1] && job.row < query[2]);
        met.insert({job.sample, job.head, job.row, job.piece});
      }
      EXPECT_EQ(met.size(),
                query[0] * query[1] * ceil_div(query[2], schedule.rows) * schedule.pieces);
      EXPECT_EQ(schedule.pieces > 1, !causal && query[2] == 40);
    }
  }
}

TEST(AttentionSchedule, PackedSequencesHaveTilesEnough) {
  for (int start = 0; start < 200; ++start) {
    for (int length = 0; length < 200; ++length)
      ASSERT_GE(first_tile(start + length, 4, 64) - first_tile(start, 3, 64), ceil_div(length, 64));
  }
}

TEST(AttentionDecoding, BlocksTakeWholeSequencesIfShortOrIfTheyFillTheGpu) {
  const auto variant_for = [](int64_t samples, int64_t keys) {
    return select(args_of({samples, 32, 1, 128}, 8, keys), kHopper).plan().variant;
  };
  EXPECT_EQ(variant_for(1, 200), Variant::kBlockDecoding);
  EXPECT_EQ(variant_for(16, 9000), Variant::kBlockDecoding);
  EXPECT_EQ(variant_for(1, 9000), Variant::kDecoding);
  EXPECT_EQ(variant_for(17, 9000), Variant::kDecoding);
}

TEST(AttentionDecoding, OnlySequencesWithManyQueriesNeedATiledKernel) {
  const int unread[9] = {};
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const int64_t most : {1, 5, 16, 17, 300}) {
      const TensorView queries = tensor(DType::kFloat16, {1, 32, 512, 128});
      const TensorView cache = tensor(DType::kFloat16, {100, 8, 16, 128});
      PagedArgs args{{queries, cache, cache, queries}};
      args.pages = Pages{unread, 64, 64, unread, {}, unread, 8, most};
      const auto selection = select(args, gpu);
      ASSERT_TRUE(selection) << selection.reason();
      const PagedPlan& plan = selection.plan();
      EXPECT_EQ(plan.many.has_value(), most > 16);
      EXPECT_EQ(plan.few.paging.few, most > 16 ? 4 : most);
    }
  }
}

TEST(AttentionDecoding, BundlesAlwaysLeaveTheirPartsToBeMerged) {
  const int unread[1] = {};
  const Bundle bundle{};
  for (const DeviceFacts& gpu : kEveryGpu) {
    const TensorView queries = tensor(DType::kFloat16, {700, 16, 1, 128});
    const TensorView cache = tensor(DType::kFloat16, {100, 8, 16, 128});
    Args args{queries, cache, cache, queries};
    args.pages = Pages{unread, 1, 1, unread, {}, nullptr, 0, 8, &bundle};
    const Plan plan = select(args, gpu).plan();
    EXPECT_EQ(plan.variant, Variant::kDecoding);
    EXPECT_EQ(plan.split.row_tiles, 1);
    EXPECT_NE(plan.split.partials, nullptr);
    args.causal = true;
    args.window = 5;
    EXPECT_FALSE(select(args, gpu));
  }
}

TEST(AttentionDecoding, EachChunkIsInTheRangeThatHoldsIt) {
  for (const int total : {3, 64, 1000, 8257}) {
    for (int count = 1; count <= smaller(total, 140); ++count) {
      const Ranges ranges{total, count};
      for (int chunk = 0; chunk < total; ++chunk) {
        const int range = ranges.holding(chunk);
        ASSERT_TRUE(ranges.start(range) <= chunk && chunk < ranges.start(range + 1));
      }
    }
  }
}

TEST(AttentionBand, TransposedIsTheSamePairs) {
  Problem problem;
  const int starts[1] = {};
  problem.query_starts = starts;
  problem.reach_ahead = 0;
  problem.reach_back = 2;
  const Job job{0, 0, 0, {0, 6}, {0, 9}};
  const Band of_queries = problem.band(job);
  const Band of_keys = problem.band(job, /*rows_are_keys=*/true);
  for (int query = 0; query < 6; ++query) {
    for (int key = 0; key < 9; ++key) {
      const bool seen = query + 1 <= key && key <= query + 3;
      EXPECT_EQ(of_queries.begin(query) <= key && key < of_queries.end(query), seen);
      EXPECT_EQ(of_keys.begin(key) <= query && query < of_keys.end(key), seen);
    }
  }
}

}  // namespace
}  // namespace warpsmith::attention

#include <set>

#include "gpus.h"
#include "kernels/experts/streaming.h"

namespace warpsmith::experts {
namespace {

constexpr int kNeverRead = 0;

Stack stack(DType dtype, int bits, int64_t groups, int64_t n, int64_t k) {
  if (bits == 16) return {tensor(dtype, {groups, n, k})};
  return {tensor(DType::kBits8, {groups, n, k * bits / 8}),
          tensor(DType::kBits32, {groups, n, ceil_div(k, 128)}),
          {bits, 128}};
}

ProductArgs product(DType dtype, int bits, int64_t rows, int64_t groups, int64_t n, int64_t k) {
  return {tensor(dtype, {rows, k}), nullptr, &kNeverRead, stack(dtype, bits, groups, n, k),
          tensor(dtype, {rows, n})};
}

ProductArgs gated(ProductArgs args) {
  args.tokens = &kNeverRead;
  args.gate = Gate();
  args.output = tensor(args.output.dtype, {args.output.sizes[0], args.output.sizes[1] / 2});
  return args;
}

TEST(GroupTiling, PatchesCoverEachTileOnce) {
  for (const int cluster : {1, 2}) {
    for (const int across : {1, 2, 3, 7}) {
      for (int down = 0; down < 20; ++down) {
        const GroupTiling tiling{1, 1, cluster, across, 3, Divisor(int64_t{3} * across)};
        std::set<std::pair<int, int>> tiles;
        for (int patch = 0; patch < tiling.patches(down); ++patch) {
          GroupJob jobs[2]{};
          for (int rank = 0; rank < cluster; ++rank) {
            GroupJob& job = jobs[rank];
            tiling.place(job, down, patch, rank);
            ASSERT_LT(job.row, down);
            ASSERT_TRUE(job.column >= across || tiles.emplace(job.row, job.column).second);
          }
          ASSERT_EQ(jobs[0].shares_columns, jobs[1].shares_columns);
          ASSERT_TRUE(!jobs[0].shares_columns || jobs[0].column == jobs[1].column);
        }
        ASSERT_EQ(tiles.size(), down * across);
      }
    }
  }
}

TEST(GroupedSelection, HasABlockForEachTileOfTheWorstSizes) {
  // Nine groups of one row, and one with the other 1,271.
  const Plan plan = select(product(DType::kFloat16, 16, 1280, 10, 200, 64), kAda).plan();
  const GroupTiling& tiling = plan.problem.tiling;
  EXPECT_GE(plan.blocks, (9 + ceil_div(1271, tiling.tile_rows)) * tiling.across);
}

TEST(GroupedSelection, FallsBackToThePlainKernel) {
  EXPECT_EQ(select(product(DType::kFloat32, 16, 99, 4, 64, 64), kHopper).plan().kernel,
            Variant::kTiled);
  const ProductArgs odd = product(DType::kFloat16, 16, 99, 4, 64, 63);
  EXPECT_EQ(select(odd, kHopper).plan().kernel, Variant::kTiled);
  EXPECT_FALSE(select(odd, kHopper, Variant::kWgmma));
  EXPECT_FALSE(select(gated(odd), kHopper));
  EXPECT_FALSE(select(product(DType::kFloat16, 16, kMostRows + 1, 4, 64, 64), kHopper));
}

TEST(GroupedSelection, OnlyWideExpertsOnHopperGatherFirst) {
  const auto gathers_first = [](int64_t n, const DeviceFacts& gpu) {
    return should_gather_first(
        select(gated(product(DType::kFloat16, 16, 9000, 8, n, 4096)), gpu).plan());
  };
  EXPECT_TRUE(gathers_first(28672, kHopper));
  EXPECT_FALSE(gathers_first(1536, kHopper));
  EXPECT_FALSE(gathers_first(28672, kAmpere));
}

struct Layer {
  const char* name;
  int groups;
  int top_k;
  int64_t hidden;
  int64_t inner;
};

constexpr Layer kLayers[] = {
    {"Granite-3-1B", 32, 8, 1024, 512},  {"OLMoE", 64, 8, 2048, 1024},
    {"Qwen1.5-MoE", 60, 4, 2048, 1408},  {"Qwen3-30B-A3B", 128, 8, 2048, 768},
    {"gpt-oss-20b", 32, 4, 2880, 2880},  {"Mixtral-8x7B", 8, 2, 4096, 14336},
    {"GLM-4.5-Air", 128, 8, 4096, 1408}, {"Mixtral-8x22B", 8, 2, 6144, 16384},
    {"DeepSeek-V3", 256, 8, 7168, 2048},
};

template <class Check>
void for_every_layer(Check check) {
  std::vector<DeviceFacts> gpus(std::begin(kImitableGpus), std::end(kImitableGpus));
  gpus.push_back(kHopper);
  for (DeviceFacts gpu : gpus) {
    // Blackwell's own code has a shorter ring than Hopper's, on which it is imitated.
    if (gpu.compute_capability >= 100) gpu.code_capability = gpu.compute_capability;
    for (const Layer& layer : kLayers) {
      for (const int bits : {4, 8, 16}) {
        SCOPED_TRACE(testing::Message() << layer.name << " on " << gpu.name << ", " << bits);
        check(layer, bits, gpu);
        if (testing::Test::HasFailure()) return;
      }
    }
  }
}

TEST(ModelShapes, ExpertsRunOnTensorCores) {
  for_every_layer([](const Layer& layer, int bits, const DeviceFacts& gpu) {
    for (const int64_t rows : {64, 1 << 17}) {
      for (const ProductArgs& args :
           {gated(
                product(DType::kFloat16, bits, rows, layer.groups, 2 * layer.inner, layer.hidden)),
            product(DType::kFloat16, bits, rows, layer.groups, layer.hidden, layer.inner)}) {
        const auto selection = select(args, gpu);
        ASSERT_TRUE(selection) << selection.reason();
        EXPECT_EQ(selection.plan().kernel,
                  gpu.has_hopper_kernels && bits == 16 ? Variant::kWgmma : Variant::kMma);
      }
    }
  });
}

TEST(ModelShapes, DecodingStreamsItsExperts) {
  for_every_layer([](const Layer& layer, int bits, const DeviceFacts& gpu) {
    constexpr DType kDType = DType::kFloat16;
    for (const int tokens : {1, 4}) {
      const Choices choices{&kNeverRead, false, tokens * layer.top_k, layer.top_k, layer.groups};
      EXPECT_TRUE(should_stream(choices));
      const TensorView activated = tensor(kDType, {choices.slots, layer.inner});
      const StreamingArgs first{tensor(kDType, {tokens, layer.hidden}),
                                choices,
                                stack(kDType, bits, layer.groups, 2 * layer.inner, layer.hidden),
                                nullptr,
                                activated,
                                Gate()};
      const StreamingArgs second{activated, choices,
                                 stack(kDType, bits, layer.groups, layer.hidden, layer.inner),
                                 nullptr, tensor(kDType, {choices.slots, layer.hidden})};
      for (const StreamingArgs& args : {first, second}) {
        const auto selection = select(args, gpu);
        ASSERT_TRUE(selection) << selection.reason();
        EXPECT_LE(selection.plan().shared_bytes, gpu.shared_bytes_per_block);
      }
    }
  });
}

}  // namespace
}  // namespace warpsmith::experts

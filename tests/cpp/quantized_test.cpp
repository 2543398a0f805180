#include "gemm_jobs.h"
#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {
namespace {

Args product(projection::Format format, int64_t rows, const Dims& outputs, int64_t depth) {
  Args args{tensor(DType::kFloat16, {rows, depth}), {}, format};
  int64_t columns = 0;
  for (const int64_t count : outputs) {
    args.weights.push_back({tensor(DType::kBits8, {count, round_up(depth, 32) * format.bits / 8}),
                            tensor(DType::kBits32, {count, ceil_div(depth, format.group_size)})});
    columns += count;
  }
  args.output = tensor(DType::kFloat16, {rows, columns});
  return args;
}

Args gated(Args args) {
  args.weights.push_back(args.weights[0]);
  args.epilogue = {true, Activation::kSilu, true};
  return args;
}

Args gradient(Args args) {
  std::swap(args.input, args.output);
  args.transposed = true;
  return args;
}

void expect_sound(const Args& args, const DeviceFacts& gpu) {
  const auto selection = select(args, gpu);
  ASSERT_TRUE(selection) << selection.reason();
  const Plan& plan = selection.plan();
  matmul::Plan product = plan.product;
  const matmul::SharedLayout& layout = product.shared;
  const bool is_hopper = plan.variant == Variant::kWgmma;
  EXPECT_EQ(is_hopper, gpu.has_hopper_kernels);
  EXPECT_GE(layout.stages, is_hopper ? 3 : 2);
  const CodeTile& tile = plan.weights.tile;
  const bool has_group_ring = is_hopper && !args.transposed;
  const int ring_bytes = kWgmmaConsumerWarps * layout.staging_bytes;
  EXPECT_GE(layout.stage_bytes, 2 * plan.tokens * plan.weights.depth +
                                    (has_group_ring ? tile.code_bytes() : tile.bytes()));
  EXPECT_GE(plan.weights.word_pitch,
            (has_group_ring ? 2 * layout.stages : 1) * (4 << tile.word_shift));
  EXPECT_EQ(ring_bytes, has_group_ring ? tile.lines * plan.weights.word_pitch : 0);
  EXPECT_EQ(layout.stage_bytes % 1024, 0);
  EXPECT_LE(layout.stages * layout.stage_bytes + ring_bytes + matmul::kBarrierBytes,
            gpu.shared_bytes_per_block);
  product.variant = is_hopper ? matmul::Variant::kWgmma : matmul::Variant::kMma;
  matmul::expect_covered(product);
}

TEST(QuantizedSelection, JobsCoverEveryProductOnceOnEveryGpu) {
  std::set<int> tiles;
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const projection::Format format : {projection::Format{4, 32}, {4, 128}, {8, 32}}) {
      for (const int64_t rows : {1, 17, 64, 100, 700}) {
        for (const auto& [outputs, depth] :
             {std::pair{8, 8}, {1000, 4104}, {14336, 4096}, {8192, 28672}}) {
          SCOPED_TRACE(testing::Message()
                       << gpu.name << ": " << rows << " x " << outputs << " x " << depth);
          const Args plain = product(format, rows, {outputs}, depth);
          for (const Args& args : {plain, gated(plain), gradient(plain)}) expect_sound(args, gpu);
          if (gpu.has_hopper_kernels) tiles.insert(select(plain, gpu).plan().tokens);
          if (HasFailure()) return;
        }
      }
    }
  }
  EXPECT_EQ(tiles.size(), std::size(kWgmmaTokens));
}

TEST(QuantizedSelection, EachOfSeveralWeightsBeginsATile) {
  const Args args = product({4, 128}, 32, {200, 64, 129}, 256);
  const Plan plan = select(args, kHopper).plan();
  std::vector<std::pair<int, int>> halves;
  for (int start = 0; start < plan.product.problem.m; start += kTileOutputs) {
    const HalfTile half = plan.weights.half_of(start, 1);
    halves.emplace_back(half.weight, plan.weights.output_starts[half.weight] + half.row);
  }
  const std::vector<std::pair<int, int>> expected{{0, 64}, {0, 192}, {1, 264}, {2, 328}, {2, 456}};
  EXPECT_EQ(halves, expected);
  EXPECT_FALSE(select(args, kAda));
}

TEST(QuantizedSelection, RefusesWhatItCannotUnpack) {
  EXPECT_FALSE(select(product({4, 24}, 32, {64}, 96), kHopper));
  EXPECT_FALSE(select(product({4, 32}, 32, {64}, 100), kHopper));
  Args args = product({8, 128, true}, 32, {64}, 256);
  EXPECT_EQ(select(args, kHopper).plan().variant, Variant::kMma);
  EXPECT_EQ(select(gradient(args), kHopper).plan().variant, Variant::kWgmma);
  args.input.dtype = args.output.dtype = DType::kBFloat16;
  EXPECT_FALSE(select(args, kTuring));
}

TEST(QuantizedSelection, MultipliesInFp8OnlyByRowOrByBlock) {
  EXPECT_TRUE(multiplies_in_fp8({8, 4096, true}, 4096, kHopper));
  EXPECT_TRUE(multiplies_in_fp8({8, 128, true}, 4096, kRtx5090));
  EXPECT_FALSE(multiplies_in_fp8({8, 64, true}, 4096, kHopper));
  EXPECT_FALSE(multiplies_in_fp8({8, 128}, 4096, kHopper));
  EXPECT_FALSE(multiplies_in_fp8({8, 128, true}, 4096, kAmpere));
}

}  // namespace
}  // namespace warpsmith::quantized

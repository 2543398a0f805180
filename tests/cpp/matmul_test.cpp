#include "kernels/matmul/matmul.h"

#include <set>

#include "gemm_jobs.h"
#include "kernels/matmul/wgmma_shapes.h"

namespace warpsmith::matmul {
namespace {

// As `linear` has them: K is contiguous in both operands.
Args linear(DType dtype, int64_t m, int64_t n, int64_t k, int offset_bytes = 0) {
  return {tensor(dtype, {m, k}, offset_bytes), swapped(tensor(dtype, {n, k}), 0, 1),
          tensor(dtype, {m, n})};
}

Args gated(Args args) {
  args.up = args.b;
  args.activation = Activation::kSilu;
  return args;
}

Variant chosen(const Args& args, const DeviceFacts& gpu) {
  return select(args, gpu).plan().variant;
}

TEST(MatmulSelection, TakesEveryProductOnEveryGpu) {
  const int64_t sizes[] = {1, 3, 16, 47, 520, 4099, 131072};
  for (const DeviceFacts& gpu : kEveryGpu) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (int i = 0; i < 7 * 7 * 7; ++i) {
        const Args plain =
            linear(dtype, sizes[i % 7], sizes[i / 7 % 7], sizes[i / 49], i % 2 * size_of(dtype));
        for (const Args& args : {plain, gated(plain)}) {
          const auto selection = select(args, gpu);
          ASSERT_TRUE(selection) << selection.reason();
          const Plan& plan = selection.plan();
          ASSERT_GT(plan.blocks, 0);
          if (plan.variant != Variant::kWgmma) continue;
          ASSERT_LE(plan.blocks, gpu.sm_count);
          ASSERT_GE(plan.shared.stages, 3);
          ASSERT_LE(shared_bytes_of(plan.shared, kWgmmaShapes[plan.shape]),
                    gpu.shared_bytes_per_block);
        }
      }
    }
  }
}

TEST(MatmulSelection, JobsCoverTheProductOnce) {
  std::set<int> shapes;
  int shared_out = 0;
  int paired = 0;
  int swapped = 0;
  for (const int64_t m : {5, 24, 136, 384, 788, 1500, 3152}) {
    for (const int64_t n : {40, 264, 771, 1280, 2048, 3584, 11008}) {
      for (const int64_t k : {72, 1024, 3080, 16384}) {
        SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
        for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
          const Args args = linear(dtype, m, n, k);
          const Plan plan = select(args, kHopper).plan();
          expect_covered(plan);
          expect_covered(select(gated(args), kHopper).plan());
          if (plan.variant == Variant::kWgmma) shapes.insert(plan.shape);
          if (plan.schedule.shared_steps > 0) ++shared_out;
          paired += int{plan.schedule.paired};
          swapped += int{plan.shared.swapped};
        }
        if (HasFailure()) return;
      }
    }
  }
  EXPECT_GE(shapes.size(), kWgmmaShapeCount - 6);
  EXPECT_GT(shared_out, 20);
  EXPECT_GT(paired, 10);
  EXPECT_GT(swapped, 10);
}

TEST(MatmulSelection, InAChainABlockTakesHalfOfEverySmOrAWholeOne) {
  for (const int64_t m : {3, 8, 9, 32, 128, 700}) {
    for (const int64_t n : {40, 1024, 6144, 14336, 128256}) {
      for (const int64_t k : {72, 2048, 14336}) {
        SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
        Args args = linear(DType::kBFloat16, m, n, k);
        args.b_is_settled = true;
        for (const Plan& plan :
             {select(args, kHopper).plan(), select(gated(args), kHopper).plan()}) {
          ASSERT_EQ(plan.variant, Variant::kWgmma);
          expect_covered(plan);
          const int bytes = shared_bytes_of(plan.shared, kWgmmaShapes[plan.shape]);
          const bool is_half = 2 * (bytes + 1024) <= kHopper.shared_bytes_per_sm;
          EXPECT_TRUE(is_half ? m <= 8 && plan.blocks == kHopper.sm_count : m > 8 || n > 6144);
        }
      }
    }
  }
}

TEST(MatmulSelection, ACopyOfTheWeightIsNotSettled) {
  Args args = linear(DType::kBFloat16, 32, 1024, 1001);
  args.b_is_settled = true;
  EXPECT_FALSE(select(args, kHopper).plan().shared.b_is_settled);
}

Args in_fp8(int64_t m, int64_t n, int64_t k) {
  static constexpr float kScale = 1;
  Args args = linear(DType::kBits8, m, n, k);
  args.output.dtype = DType::kBFloat16;
  args.scales = {{&kScale}, {{&kScale}, {&kScale}}};
  return args;
}

TEST(MatmulSelection, Fp8TakesItsOwnShapesAndIsNeverSwapped) {
  std::set<int> shapes;
  for (const int64_t m : {1, 24, 136, 788, 8192}) {
    for (const int64_t n : {40, 771, 14336}) {
      for (const int64_t k : {32, 1056, 16384}) {
        const Plan plan = select(in_fp8(m, n, k), kHopper).plan();
        ASSERT_TRUE(kWgmmaShapes[plan.shape].is_fp8 && !plan.shared.swapped);
        ASSERT_EQ(plan.problem.tiling.steps, ceil_div(k, kFp8Block));
        ASSERT_LE(shared_bytes_of(plan.shared, kWgmmaShapes[plan.shape]),
                  kHopper.shared_bytes_per_block);
        expect_covered(plan);
        expect_covered(select(in_fp8(m, n, k), kRtx5090).plan());
        shapes.insert(plan.shape);
      }
    }
  }
  EXPECT_EQ(shapes.size(), 3);
  EXPECT_EQ(chosen(in_fp8(4, 64, 64), kRtx5090), Variant::kMma);
  EXPECT_FALSE(select(in_fp8(4, 64, 64), kAmpere));
  EXPECT_FALSE(select(in_fp8(4, 64, 72), kHopper));
  EXPECT_FALSE(select(in_fp8(4, 64, 64), kHopper, Variant::kStreaming));
}

TEST(MatmulSelection, LongDotProductsAndSmallBatchesDoNotStream) {
  const Plan dot = select(linear(DType::kBFloat16, 1, 1, 1 << 24), kHopper).plan();
  EXPECT_NE(dot.variant, Variant::kStreaming);
  EXPECT_NE(slower_than_cublas(dot, kHopper), nullptr);
  const auto batched = [](int64_t keys) {
    return Args{tensor(DType::kFloat16, {999, 1, 128}),
                swapped(tensor(DType::kFloat16, {999, keys, 128}), 1, 2),
                tensor(DType::kFloat16, {999, 1, keys})};
  };
  EXPECT_EQ(chosen(batched(64), kAmpere), Variant::kMma);
  EXPECT_EQ(chosen(batched(4096), kAmpere), Variant::kStreaming);
}

TEST(MatmulSelection, SwapsOperandsOnlyWhereTheEpilogueAllows) {
  const Args plain = linear(DType::kBFloat16, 788, 3072, 3072);
  const Plan plan = select(plain, kHopper).plan();
  ASSERT_TRUE(plan.shared.swapped);
  EXPECT_EQ(plan.problem.n, 788);
  EXPECT_EQ(plan.problem.a.data, plain.b.data);

  std::array longer{plain, plain, plain, gated(plain), linear(DType::kBFloat16, 788, 3071, 3072)};
  longer[0].activation = Activation::kRelu;
  longer[1].residual = plain.output.data;
  longer[2].kept = plain.output.data;
  for (const Args& args : longer) EXPECT_FALSE(select(args, kHopper).plan().shared.swapped);
}

TEST(MatmulSelection, UsesTheBestUnitsThatTheGpuHas) {
  const Args half = linear(DType::kFloat16, 1024, 1024, 1024);
  EXPECT_EQ(chosen(linear(DType::kBFloat16, 1024, 1024, 1024), kTuring), Variant::kVectorized);
  for (const DeviceFacts& gpu : {kTuring, kAmpere, kAda, kBlackwell})
    EXPECT_EQ(chosen(half, gpu), Variant::kMma);
  EXPECT_EQ(chosen(half, kHopper), Variant::kWgmma);

  Args single = linear(DType::kFloat32, 1024, 1024, 1024);
  for (const DeviceFacts& gpu : kEveryGpu) {
    EXPECT_EQ(chosen(single, gpu), Variant::kPipelined);
    EXPECT_EQ(chosen(linear(DType::kBFloat16, 4, 4096, 4096), gpu), Variant::kStreaming);
    EXPECT_EQ(chosen(linear(DType::kBFloat16, 16, 1024, 1024), gpu), Variant::kStreaming);
    EXPECT_EQ(chosen(linear(DType::kBFloat16, 16, 4096, 4096), gpu),
              gpu.has_hopper_kernels ? Variant::kWgmma : Variant::kStreaming);
  }
  single.allow_tf32 = true;
  EXPECT_EQ(chosen(single, kAda), Variant::kMma);
  EXPECT_EQ(chosen(single, kTuring), Variant::kPipelined);
}

TEST(MatmulSelection, CopiesOnlyWhatTmaCannotRead) {
  const auto copies = [](const Args& args) {
    const Plan plan = select(args, kHopper).plan();
    return std::pair(plan.repacks[0].lines, plan.repacks[1].lines);
  };
  using Lines = std::pair<int64_t, int64_t>;
  EXPECT_EQ(copies(linear(DType::kBFloat16, 4096, 50257, 768)), Lines(0, 0));
  EXPECT_EQ(copies(linear(DType::kBFloat16, 100, 200, 768, 2)), Lines(100, 0));
  EXPECT_EQ(copies(linear(DType::kBFloat16, 100, 200, 4093)), Lines(100, 200));
}

TEST(MatmulSelection, FoldsBatchesThatShareTheirWeightIntoRows) {
  Args args{tensor(DType::kFloat16, {6, 50, 64}), tensor(DType::kFloat16, {6, 64, 72}),
            tensor(DType::kFloat16, {6, 50, 72})};
  EXPECT_EQ(select(args, kHopper).plan().problem.batches, 6);
  args.b.strides[0] = 0;
  const Plan folded = select(args, kHopper).plan();
  EXPECT_EQ(folded.problem.batches, 1);
  EXPECT_EQ(folded.shared.swapped ? folded.problem.n : folded.problem.m, 300);
}

TEST(MatmulSelection, AnUntunedGpuTakesOursOnlyWhereFusionDecides) {
  const auto is_ours = [](const Args& args) {
    return slower_than_cublas(select(args, kAda).plan(), kAda) == nullptr;
  };
  EXPECT_TRUE(is_ours(gated(linear(DType::kBFloat16, 8192, 8192, 2048))));
  EXPECT_TRUE(is_ours(gated(linear(DType::kBFloat16, 4, 14336, 4096))));
  EXPECT_FALSE(is_ours(linear(DType::kBFloat16, 8192, 8192, 2048)));
  EXPECT_FALSE(is_ours(gated(linear(DType::kBFloat16, 8192, 8192, 8192))));
  EXPECT_FALSE(is_ours(gated(linear(DType::kBFloat16, 128, 1024, 1024))));
  EXPECT_FALSE(is_ours(gated(linear(DType::kFloat32, 8192, 8192, 2048))));
}

TEST(MatmulSelection, SaysWhyItRefusesOrIsSlower) {
  Args args = linear(DType::kBFloat16, 4096, 4096, 4096);
  EXPECT_EQ(slower_than_cublas(select(args, kHopper).plan(), kHopper), nullptr);
  EXPECT_NE(slower_than_cublas(select(args, kAda).plan(), kAda), nullptr);
  EXPECT_STREQ(select(args, kHopper, Variant::kStreaming).reason(), "it is for at most 16 rows");
  EXPECT_FALSE(select(args, kBlackwell, Variant::kWgmma));
  args.b.sizes[0] = 4095;
  EXPECT_STREQ(select(args, kHopper).reason(),
               "the tensors differ in dtype or do not fit in shape");
}

TEST(MatmulSelection, KeepsSmallFloat32LayersThatHaveABias) {
  const auto is_ours = [](int64_t rows, bool has_bias) {
    Args args = linear(DType::kFloat32, rows, 768, 3072);
    args.bias = has_bias ? args.output.data : nullptr;
    return slower_than_cublas(select(args, kHopper).plan(), kHopper) == nullptr;
  };
  EXPECT_TRUE(is_ours(197, true));
  EXPECT_FALSE(is_ours(197, false));
  EXPECT_FALSE(is_ours(1024, true));
}

TEST(TmaSwizzle, SpreadsEightRowsOverTheBanks) {
  for (const int row_bytes : {64, 128}) {
    for (int column = 0; column < row_bytes; column += kVectorBytes) {
      std::set<int> groups;
      for (int row = 0; row < 8; ++row) {
        const int place = swizzle_bytes(row * row_bytes + column, row_bytes);
        ASSERT_EQ(place / row_bytes, row);
        groups.insert(place / kVectorBytes % kBankGroups);
      }
      ASSERT_EQ(groups.size(), kBankGroups);
    }
  }
}

}  // namespace
}  // namespace warpsmith::matmul

// Walks the layers of common models over every known GPU. None may land on a ladder's teaching
// kernel, or on a path that unpacks a weight for each token.
#include "gpus.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/step.h"
#include "kernels/matmul/launchers.h"
#include "kernels/projection/projection.h"

namespace warpsmith {
namespace {

struct Model {
  const char* name;
  int64_t hidden;
  int64_t inner;
  int64_t heads;
  int64_t key_heads;
  int64_t head_size;
  int64_t vocabulary;

  // Each linear layer's outputs and inputs.
  std::vector<std::pair<int64_t, int64_t>> layers() const {
    return {{(heads + 2 * key_heads) * head_size, hidden},
            {hidden, heads * head_size},
            {inner, hidden},
            {hidden, inner},
            {vocabulary, hidden}};
  }
};

constexpr Model kModels[] = {
    {"GPT-2", 768, 3072, 12, 12, 64, 50257},
    {"SmolLM2-135M", 576, 1536, 9, 3, 64, 49152},
    {"Qwen2.5-0.5B", 896, 4864, 14, 2, 64, 151936},
    {"Gemma-3-1B", 1152, 6912, 4, 1, 256, 262144},
    {"Llama-3.2-1B", 2048, 8192, 32, 8, 64, 128256},
    {"Phi-2", 2560, 10240, 32, 32, 80, 51200},
    {"Phi-3-mini", 3072, 8192, 32, 32, 96, 32064},
    {"Qwen2.5-7B", 3584, 18944, 28, 4, 128, 152064},
    {"Llama-3-8B", 4096, 14336, 32, 8, 128, 128256},
    {"Gemma-2-9B", 3584, 14336, 16, 8, 256, 256000},
    {"Llama-2-13B", 5120, 13824, 40, 40, 128, 32000},
    {"Gemma-2-27B", 4608, 36864, 32, 16, 128, 256000},
    {"Qwen2.5-32B", 5120, 27648, 40, 8, 128, 152064},
    {"Llama-3-70B", 8192, 28672, 64, 8, 128, 128256},
    {"Qwen2.5-72B", 8192, 29568, 64, 8, 128, 152064},
};

template <class Check>
void for_every_model(Check check) {
  std::vector<DeviceFacts> gpus(std::begin(kImitableGpus), std::end(kImitableGpus));
  gpus.push_back(kHopper);
  for (const DeviceFacts& gpu : gpus) {
    for (const Model& model : kModels) {
      for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
        SCOPED_TRACE(testing::Message() << model.name << " on " << gpu.name << " in "
                                        << (dtype == DType::kFloat16 ? "float16" : "bfloat16"));
        check(model, dtype, gpu);
        if (testing::Test::HasFailure()) return;
      }
    }
  }
}

// Without tensor cores for the dtype, `auto` must leave the GEMM to cuBLAS.
void expect_fast(const matmul::Args& args, const DeviceFacts& gpu) {
  const auto selection = select(args, gpu);
  ASSERT_TRUE(selection) << selection.reason();
  const matmul::Plan& plan = selection.plan();
  if (plan.variant >= matmul::Variant::kMma) return;
  EXPECT_FALSE(gpu.has_mma(plan.dtype));
  EXPECT_NE(slower_than_cublas(plan, gpu), nullptr);
}

TEST(ModelShapes, GemmsRunOnTensorCores) {
  for_every_model([](const Model& model, DType dtype, const DeviceFacts& gpu) {
    EXPECT_LE(matmul::mma_shape(gpu.code_capability).shared_bytes(), gpu.shared_bytes_per_block);
    for (const auto& [outputs, inputs] : model.layers()) {
      for (const int64_t rows : {1, 8, 64, 8192}) {
        const TensorView x = tensor(dtype, {rows, inputs});
        const TensorView weight = tensor(dtype, {outputs, inputs});
        const TensorView y = tensor(dtype, {rows, outputs});
        expect_fast({x, swapped(weight, 0, 1), y}, gpu);
        if (rows < 64) continue;
        expect_fast({y, weight, x}, gpu);
        expect_fast({swapped(y, 0, 1), x, weight}, gpu);
      }
    }
  });
}

TEST(ModelShapes, DecodingStreamsItsWeights) {
  for_every_model([](const Model& model, DType dtype, const DeviceFacts& gpu) {
    for (const auto& [outputs, inputs] : model.layers()) {
      for (const int bits : {4, 8, 16}) {
        for (const int64_t rows : {1, 4, projection::kMostFusedRows}) {
          projection::Args args{tensor(dtype, {rows, inputs})};
          args.weights.push_back({bits == 16 ? tensor(dtype, {outputs, inputs})
                                             : tensor(DType::kBits8, {outputs, inputs * bits / 8}),
                                  tensor(DType::kBits32, {outputs, ceil_div(inputs, 128)})});
          args.format = {bits, 128};
          args.output = tensor(dtype, {rows, outputs});
          if (inputs == model.hidden) args.prologue.norm.weight = args.input.data;
          const auto selection = select(args, gpu);
          ASSERT_TRUE(selection) << inputs << " inputs: " << selection.reason();
          EXPECT_LT(selection.plan().shared_bytes, gpu.shared_bytes_per_block);
        }
      }
    }
  });
}

TEST(ModelShapes, DecodingAttendsInOneKernel) {
  for_every_model([](const Model& model, DType dtype, const DeviceFacts& gpu) {
    const TensorView queries = tensor(dtype, {8, model.heads, model.head_size});
    const TensorView keys = tensor(dtype, {8, model.key_heads, model.head_size});
    const TensorView cache = tensor(dtype, {512, 16, model.key_heads, model.head_size});
    attention::StepArgs args{{{queries, keys, keys}, {cache, cache}},
                             tensor(DType::kBits32, {8, 64})};
    args.output = queries;
    const auto selection = select(args, gpu);
    ASSERT_TRUE(selection) << selection.reason();
    const int size = selection.plan().problem.head_size;
    EXPECT_LE(attention::step_shape(size, selection.plan().is_small).shared_bytes(),
              gpu.shared_bytes_per_block);
  });
}

TEST(ModelShapes, AttentionRunsOnTensorCores) {
  for_every_model([](const Model& model, DType dtype, const DeviceFacts& gpu) {
    const TensorView queries = tensor(dtype, {2, model.heads, 2048, model.head_size});
    const TensorView keys = tensor(dtype, {2, model.key_heads, 2048, model.head_size});
    const attention::Args args{queries, keys, keys, queries};
    const auto is_left = [&](bool trains) {
      return attention::slower_than_pytorch({dtype, model.head_size, 2048, 1e8, trains}, gpu) !=
             nullptr;
    };
    if (!gpu.has_mma(dtype)) {
      EXPECT_TRUE(is_left(false));
      return;
    }
    const auto forward = select(args, gpu);
    ASSERT_TRUE(forward) << forward.reason();
    EXPECT_GE(forward.plan().variant, attention::Variant::kMma);
    const auto backward = select(attention::GradientArgs{args, queries, queries, keys, keys}, gpu);
    EXPECT_TRUE(backward ? backward.plan().variant >= attention::Variant::kMma : is_left(true));
  });
}

}  // namespace
}  // namespace warpsmith

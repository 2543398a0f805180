#include "kernels/elementwise/elementwise.h"

#include "gpus.h"

namespace warpsmith::elementwise {
namespace {

const TensorView& matrix() {
  static const TensorView view = tensor(DType::kBFloat16, {6, 64});
  return view;
}

VectorFit fit_beside_a_matrix(const Dims& strides, int offset_bytes = 0) {
  TensorView other = tensor(DType::kBFloat16, {6, 64}, offset_bytes);
  other.strides = strides;
  return select({{Function::kAdd}, {matrix(), other}, {matrix()}}, kHopper).plan().fit;
}

TEST(ElementwiseSelection, TakesEveryMatrixOnEveryGpu) {
  for_every_matrix([](const DeviceFacts& gpu, const TensorView& input) {
    const auto selection =
        select({{Function::kActivate}, {input}, {tensor(input.dtype, input.sizes)}}, gpu);
    ASSERT_TRUE(selection) << selection.reason();
    EXPECT_EQ(selection.plan().variant, Variant::kVectorized);
    EXPECT_EQ(selection.plan().problem.count, input.count());
  });
}

TEST(ElementwiseSelection, UsesVectorsOnlyWhereTheyFit) {
  EXPECT_EQ(fit_beside_a_matrix({64, 1}), VectorFit::kDense);
  EXPECT_EQ(fit_beside_a_matrix({128, 1}), VectorFit::kAligned);
  EXPECT_EQ(fit_beside_a_matrix({0, 1}), VectorFit::kAligned);
  EXPECT_EQ(fit_beside_a_matrix({1, 0}), VectorFit::kRepeated);
  EXPECT_EQ(fit_beside_a_matrix({65, 1}), VectorFit::kNone);
  EXPECT_EQ(fit_beside_a_matrix({64, 1}, 2), VectorFit::kNone);
}

TEST(ElementwiseSelection, RefusesWhatTheContractRulesOut) {
  const auto refused = [](const TensorView& input, const TensorView& output) {
    return !select({{Function::kActivate}, {input}, {output}}, kHopper);
  };
  EXPECT_TRUE(refused(matrix(), tensor(DType::kFloat32, {6, 64})));
  EXPECT_TRUE(refused(matrix(), tensor(DType::kBFloat16, {64, 6})));
  EXPECT_TRUE(refused(matrix(), tensor(DType::kBFloat16, {6, 64}, 2)));
  EXPECT_FALSE(select({{Function::kAdd}, {matrix()}, {matrix()}}, kHopper));
}

}  // namespace
}  // namespace warpsmith::elementwise

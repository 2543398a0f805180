// Describes the tensors to TMA, and starts the Hopper kernel of the plan's shape.
#include <random>
#include <utility>

#include "kernels/matmul/wgmma_shapes.h"
#include "kernels/runtime/tensor_map.h"

namespace warpsmith::matmul {

uint64_t new_token() {
  thread_local uint64_t token = [] {
    std::random_device entropy;
    return uint64_t{entropy()} << 32 | entropy() | 1;
  }();
  return token += 2;
}

#if WS_HOPPER_KERNELS
namespace {

Status encode_operand(const Problem& problem, const Operand& operand, int rows, Boxes boxes,
                      OperandMaps& maps) {
  const int64_t inner = problem.inner_batches.value();
  const int64_t batches[] = {inner, problem.batches / inner};
  BoxedTensor tensor{operand.data};
  tensor.sizes = {operand.transposed ? rows : problem.k, operand.transposed ? problem.k : rows};
  tensor.strides[0] = operand.pitch();
  for (int axis = 0; axis < 2; ++axis) {
    // Along an axis that it is broadcast over, the kernel asks only for the first matrix.
    const bool repeats = operand.batch_strides[axis] == 0;
    tensor.sizes[2 + axis] = repeats ? 1 : batches[axis];
    tensor.strides[1 + axis] = repeats ? operand.pitch() : operand.batch_strides[axis];
  }
  tensor.box_width = kSwizzledLineBytes / 2;
  tensor.box_lines = operand.transposed ? kWgmmaDepth : boxes.rows;
  WS_RETURN_IF_FAILED(encode_tensor_map(tensor, maps.whole));
  tensor.box_lines = rows % boxes.rows;
  return operand.transposed || tensor.box_lines == 0 ? Status()
                                                     : encode_tensor_map(tensor, maps.last);
}

BoxedTensor boxed_results(const Plan& plan, const void* data, int copies) {
  const Problem& problem = plan.problem;
  const int64_t matrix = int64_t{problem.m} * problem.n;
  const int columns = kWgmmaShapes[plan.shape].store_columns();
  const bool swapped = plan.shared.swapped;
  const int width = swapped ? problem.m : problem.n;
  return {data,
          {width, swapped ? problem.n : problem.m, problem.batches, copies},
          {width, matrix, matrix * problem.batches},
          swapped ? kWgmmaRows : columns,
          swapped ? columns : kWarpRows};
}

Status encode_maps(const Plan& plan, TensorMaps& maps) {
  const Problem& problem = plan.problem;
  const Epilogue& epilogue = problem.epilogue;
  const int weights = epilogue.gated ? 2 : 1;
  WS_RETURN_IF_FAILED(encode_operand(problem, problem.a, problem.m, plan.shared.a, maps.a));
  for (int i = 0; i < weights; ++i) {
    WS_RETURN_IF_FAILED(encode_operand(problem, problem.b[i], problem.n, plan.shared.b, maps.b[i]));
  }
  if (Problem extension = problem; problem.extension_k > 0) {
    extension.k = problem.extension_k;
    for (int i = 0; i <= weights; ++i) {
      WS_RETURN_IF_FAILED(encode_operand(extension, plan.more[i], i == 0 ? problem.m : problem.n,
                                         i == 0 ? plan.shared.a : plan.shared.b, maps.more[i]));
    }
  }
  // The first matrix's map goes on past its end, where no tile reads.
  const bool swapped = plan.shared.swapped;
  for (int i = 0; i < 2 && problem.part_starts[i] != INT32_MAX; ++i) {
    const int end =
        smaller(swapped ? problem.m : problem.n, i == 0 ? problem.part_starts[1] : INT32_MAX);
    WS_RETURN_IF_FAILED(encode_operand(problem, plan.more[i], end - problem.part_starts[i],
                                       swapped ? plan.shared.a : plan.shared.b, maps.more[i]));
  }
  if (plan.shared.ragged) return {};
  WS_RETURN_IF_FAILED(encode_tensor_map(boxed_results(plan, epilogue.output, 1), maps.output));
  if (epilogue.kept == nullptr) return {};
  return encode_tensor_map(boxed_results(plan, epilogue.kept, weights), maps.kept);
}

template <int... Index>
constexpr auto launchers_of(std::integer_sequence<int, Index...> /*shapes*/) {
  return std::array{launch_wgmma_shape<Index>...};
}

}  // namespace

Status launch_wgmma(const Plan& plan, Stream stream) {
  constexpr auto kLaunchers = launchers_of(std::make_integer_sequence<int, kWgmmaShapeCount>());
  WgmmaParams<TensorMaps> params{plan.problem, plan.schedule, plan.shared, new_token(), {}};
  if (const Status encoded = encode_maps(plan, params.operands); !encoded.ok()) {
    return Status::failure("matmul::wgmma: " + encoded.message());
  }
  return kLaunchers[plan.shape](plan, params, stream);
}

#else

Status launch_wgmma(const Plan& /*plan*/, Stream /*stream*/) {
  return Status::failure("matmul::wgmma: the library was built without 9.0a");
}

#endif

}  // namespace warpsmith::matmul

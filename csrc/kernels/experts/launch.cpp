// Starts a grouped kernel. For Hopper's, it first describes the tensors to TMA.
#include "kernels/experts/shapes.h"
#include "kernels/runtime/tensor_map.h"

namespace warpsmith::experts {
namespace {

#if WS_HOPPER_KERNELS
// With two `halves`, they lie side by side in each row.
BoxedTensor ragged(const void* data, int width, int64_t pitch, int rows, int halves = 1) {
  return {static_cast<const uint16_t*>(data) - kBoxSide * pitch,
          {width, kBoxSide, rows + 1, halves},
          {pitch, pitch, width},
          kBoxSide,
          kBoxSide};
}

Status encode_for_gradient(WgmmaParams& params) {
  const Problem& problem = params.problem;
  const int64_t pitch = problem.b.pitch;
  WS_RETURN_IF_FAILED(encode_tensor_map(
      {problem.b.data, {problem.n, problem.rows, 1, 1}, {pitch, pitch, pitch}, kBoxSide, kBoxSide},
      params.b));
  const int width = problem.is_transposed ? problem.m : problem.n;
  const int64_t matrix = int64_t{problem.m} * problem.n;
  return encode_tensor_map({problem.output,
                            {width, matrix / width, problem.groups, 1},
                            {width, matrix, matrix},
                            kBoxSide,
                            kBoxSide},
                           params.output);
}

Status encode_for_product(WgmmaParams& params) {
  const Problem& problem = params.problem;
  if (const int64_t pitch = problem.a.pitch; problem.a.tokens == nullptr) {
    WS_RETURN_IF_FAILED(encode_tensor_map({problem.a.data,
                                           {problem.k, problem.rows, 1, 1},
                                           {pitch, pitch, pitch},
                                           kBoxSide,
                                           problem.tiling.tile_rows},
                                          params.a));
  }
  const int64_t* strides = problem.weight_strides;
  BoxedTensor weight{problem.weight,
                     {problem.k, problem.n, problem.groups, 1},
                     {strides[1], strides[0], strides[0]},
                     kBoxSide,
                     params.layout.b.rows};
  if (strides[2] != 1) {
    std::swap(weight.sizes[0], weight.sizes[1]);
    weight.strides[0] = strides[2];
  }
  WS_RETURN_IF_FAILED(encode_tensor_map(weight, params.b));
  const int width = problem.gated ? problem.n / 2 : problem.n;
  WS_RETURN_IF_FAILED(
      encode_tensor_map(ragged(problem.output, width, width, problem.rows), params.output));
  if (problem.kept == nullptr) return {};
  return encode_tensor_map(
      ragged(problem.kept, problem.columns(), problem.n, problem.rows, problem.is_split() ? 2 : 1),
      params.kept);
}

Status launch_on_hopper(const Plan& plan, Stream stream) {
  WgmmaParams params{plan.problem};
  matmul::SharedLayout& layout = params.layout;
  const bool is_b_transposed = plan.is_gradient || plan.problem.weight_strides[2] != 1;
  layout.b.rows = is_b_transposed ? kBoxSide : kWgmmaShape.columns / 2;
  layout.stages = kStages;
  layout.a_bytes = kWgmmaShape.rows() * kSwizzledLineBytes;
  layout.stage_bytes = kStageBytes;
  layout.staging_bytes = kStagingBytes / 4;  // a warp's share
  const Status encoded =
      plan.is_gradient ? encode_for_gradient(params) : encode_for_product(params);
  if (!encoded.ok()) return Status::failure("experts::wgmma: " + encoded.message());
  return launch_wgmma(plan, params, stream);
}
#else
Status launch_on_hopper(const Plan& /*plan*/, Stream /*stream*/) {
  return Status::failure("experts::wgmma: the library was built without 9.0a");
}
#endif

Status launch_once(const Plan& plan, Stream stream) {
  if (plan.kernel == Variant::kWgmma) return launch_on_hopper(plan, stream);
  return plan.kernel == Variant::kMma ? launch_mma(plan, stream) : launch_tiled(plan, stream);
}

}  // namespace

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  if (plan.blocks == 0) return {};
  if (plan.variant != Variant::kLoop) return launch_once(plan, stream);
  Plan one = plan;
  for (int group = 0; group < plan.problem.groups + 2 * int{plan.problem.fills_rest}; ++group) {
    one.problem.only_group = group;
    WS_RETURN_IF_FAILED(launch_once(one, stream));
  }
  return {};
}

}  // namespace warpsmith::experts

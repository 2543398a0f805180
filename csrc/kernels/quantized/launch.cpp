#include "kernels/quantized/shapes.h"
#include "kernels/runtime/tensor_map.h"

namespace warpsmith::quantized {
namespace {

#if WS_HOPPER_KERNELS
// Of 16-bit elements.
BoxedTensor boxed_matrix(const void* data, int64_t width, int64_t rows, int64_t pitch) {
  // The pitch of a single row may be anything, and TMA would still check it.
  if (rows == 1) pitch = round_up(width, 8);
  return {data, {width, rows, 1, 1}, {pitch, pitch, pitch}};
}

Status encode_maps(const Plan& plan, WgmmaOperands& operands) {
  const matmul::Problem& problem = plan.product.problem;
  const Weights& weights = plan.weights;
  BoxedTensor input = boxed_matrix(plan.input, problem.k, problem.n, plan.input_pitch);
  input.box_width = kChunkDepth;
  // TMA is slow to fill missing rows with zeros, and only dropped sums would see them.
  input.box_lines = operands.input_box_rows = smaller(plan.tokens, problem.n);
  WS_RETURN_IF_FAILED(encode_tensor_map(input, operands.input));
  for (int i = 0; i < projection::kMostWeights && weights.rows[i].count > 0; ++i) {
    const projection::Rows& rows = weights.rows[i];
    BoxedTensor codes =
        boxed_matrix(rows.values, weights.row_bytes / 2, rows.count, rows.pitch / 2);
    codes.box_width = weights.tile.line_bytes / 2;
    codes.box_lines = kHalfLines;
    codes.reads_ahead = true;
    WS_RETURN_IF_FAILED(encode_tensor_map(codes, operands.codes[i]));
  }
  return {};
}

Status launch_on_hopper(const Plan& plan, Stream stream) {
  const matmul::Plan& product = plan.product;
  WgmmaParams params{product.problem, product.schedule, product.shared, matmul::new_token(), {}};
  params.operands.weights = plan.weights;
  // A sector's eight words, as far as the ring has room. With few tokens, four are 1 to 4% faster.
  const int words = plan.tokens <= kMostFewTokens ? 4 : 8;
  int& steps = params.operands.copied_steps = larger(words >> plan.weights.tile.word_shift, 1);
  while (steps > product.shared.stages + 1) steps /= 2;
  if (const Status encoded = encode_maps(plan, params.operands); !encoded.ok())
    return Status::failure("quantized::wgmma: " + encoded.message());
  return launch_wgmma(plan, params, stream);
}
#else
Status launch_on_hopper(const Plan& /*plan*/, Stream /*stream*/) {
  return Status::failure("quantized::wgmma: the library was built without 9.0a");
}
#endif

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.product.blocks == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr)
    return Status::failure("quantized: the plan needs a workspace");
  Plan ready = plan;
  ready.product.problem.partials = static_cast<float*>(workspace);
  if (plan.variant == Variant::kWgmma) return launch_on_hopper(ready, stream);
  WS_RETURN_IF_FAILED(launch_mma(ready, stream));
  if (plan.product.problem.tiling.split_tiles() == 0) return {};
  return matmul::launch_merge_slices(ready.product, stream);
}

}  // namespace warpsmith::quantized

#include "kernels/matmul/launchers.h"

namespace warpsmith::matmul {
namespace {

// The operands may have been repacked since the plan was made.
Status launch_streaming(const Plan& plan, Stream stream) {
  projection::Plan few_rows = plan.few_rows;
  few_rows.problem.input = plan.problem.a.data;
  for (int i = 0; i < (plan.problem.epilogue.gated ? 2 : 1); ++i)
    few_rows.problem.weights[i].values = static_cast<const char*>(plan.problem.b[i].data);
  return launch(few_rows, plan.problem.partials, stream);
}

Status launch_product(const Plan& plan, Stream stream) {
  // With no K, all that is left is the epilogue.
  switch (plan.problem.k == 0 ? Variant::kCoalesced : plan.variant) {
    case Variant::kNaive:
      return launch_naive(plan, stream);
    case Variant::kCoalesced:
      return launch_coalesced(plan, stream);
    case Variant::kShared:
      return launch_shared(plan, stream);
    case Variant::kRegisters4x4:
    case Variant::kRegisters8x8:
      return launch_registers(plan, stream);
    case Variant::kVectorized:
      return launch_vectorized(plan, stream);
    case Variant::kPipelined:
      return launch_pipelined(plan, stream);
    case Variant::kMma:
      return plan.problem.scales.exist() ? launch_fp8_mma(plan, stream) : launch_mma(plan, stream);
    case Variant::kWgmma:
      return launch_wgmma(plan, stream);
    default:
      return launch_streaming(plan, stream);
  }
}

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  if (plan.blocks == 0) return {};
  if (plan.workspace_bytes > 0 && workspace == nullptr) {
    return Status::failure("matmul: the plan needs a workspace");
  }
  Plan ready = plan;
  Problem& problem = ready.problem;
  Operand* const operands[] = {&problem.a, &problem.b[0], &problem.b[1]};
  for (size_t i = 0; i < std::size(operands); ++i) {
    if (plan.repacks[i].lines == 0) continue;
    void* copy = static_cast<char*>(workspace) + plan.repacks[i].offset;
    WS_RETURN_IF_FAILED(launch_repack(plan.repacks[i], plan.dtype, copy, stream));
    operands[i]->data = copy;
  }
  if (!problem.epilogue.gated) problem.b[1] = problem.b[0];
  problem.partials = reinterpret_cast<float*>(static_cast<char*>(workspace) + plan.partials_offset);
  WS_RETURN_IF_FAILED(launch_product(ready, stream));
  return problem.tiling.split_tiles() == 0 ? Status() : launch_merge_slices(ready, stream);
}

}  // namespace warpsmith::matmul

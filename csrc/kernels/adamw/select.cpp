#include "kernels/adamw/gradient_norm.h"

namespace warpsmith::adamw {

Selection<Plan> select(const Args& args, const DeviceFacts& /*facts*/,
                       std::optional<Variant> /*variant*/) {
  const bool has_codes = args.state_dtype == DType::kBits8;
  if (!is_floating(args.dtype) ||
      !(has_codes || args.state_dtype == args.dtype || args.state_dtype == DType::kFloat32))
    return Refusal{"the moments are not of the weights' floating dtype, float32 or 8 bits"};
  Plan plan{Variant::kFused, {args.dtype, args.state_dtype, {}, args.options}};
  int64_t blocks = 0;
  for (const Parameter& parameter : args.parameters) {
    if (parameter.count == 0) continue;
    if (has_codes && !(is_aligned(parameter.first_moments, 4) &&
                       is_aligned(parameter.second_moments, 4) && is_aligned(parameter.scales, 8)))
      return Refusal{"the codes or their scales are not aligned"};
    blocks += ceil_div(parameter.count, kElements);
    plan.args.parameters.push_back(parameter);
  }
  if (blocks > INT32_MAX) return Refusal{"it needs more blocks than a grid holds"};
  return plan;
}

Selection<NormPlan> select(const NormArgs& args, const DeviceFacts& /*facts*/,
                           std::optional<Variant> /*variant*/) {
  if (!is_floating(args.dtype)) return Refusal{"the dtype is not float32, float16 or bfloat16"};
  NormPlan plan{Variant::kFused, {args.dtype, {}, args.norm}};
  int64_t blocks = 0;
  for (const Array& array : args.arrays) {
    blocks += ceil_div(array.count, kNormElements);
    if (array.count > 0) plan.args.arrays.push_back(array);
  }
  if (blocks > INT32_MAX) return Refusal{"it needs more blocks than a grid holds"};
  plan.workspace_bytes = blocks * sizeof(float);
  return plan;
}

}  // namespace warpsmith::adamw

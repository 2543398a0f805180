#include "kernels/attention/append.h"

namespace warpsmith::attention {
namespace {

bool is_in_vectors(const TensorView& view) {
  if (view.count() == 0) return true;
  int64_t bits = view.sizes.back();
  for (int i = 0; i + 1 < view.rank(); ++i) bits |= view.sizes[i] > 1 ? view.strides[i] : 0;
  return view.strides.back() == 1 && bits % vector_width(view.dtype) == 0 &&
         is_aligned(view.data, kVectorBytes);
}

bool fits(const AppendArgs& args, int i) {
  const Dims& tokens = args.tokens[i].sizes;
  const Dims& keys = args.caches[0].sizes;
  const DType dtype = args.tokens[0].dtype;
  return tokens.size() == 3 && keys.size() == 4 && args.slots.sizes == Dims{tokens[0]} &&
         tokens[1] == keys[2] &&
         args.caches[i].sizes == Dims{keys[0], keys[1], keys[2], tokens[2]} && is_floating(dtype) &&
         args.tokens[i].dtype == dtype &&
         args.caches[i].dtype == (args.caches[0].dtype == DType::kBits8 ? DType::kBits8 : dtype);
}

void strides_in_units(const TensorView& view, int unit, int64_t* strides) {
  for (int i = 0; i + 1 < view.rank(); ++i) strides[i] = view.strides[i] / unit;
  strides[view.rank() - 1] = view.strides.back();
}

}  // namespace

Selection<AppendPlan> select(const AppendArgs& args, const DeviceFacts& /*facts*/,
                             std::optional<AppendVariant> variant) {
  if (!fits(args, 0) || !fits(args, 1))
    return Refusal{"the shapes or dtypes do not fit each other"};
  if (args.slots.dtype != DType::kInt64 && args.slots.dtype != DType::kBits32)
    return Refusal{"the slots are not int32 or int64"};
  const bool in_vectors = is_in_vectors(args.tokens[0]) && is_in_vectors(args.tokens[1]) &&
                          is_in_vectors(args.caches[0]) && is_in_vectors(args.caches[1]);
  AppendPlan plan{
      variant.value_or(in_vectors ? AppendVariant::kVectorized : AppendVariant::kScalar)};
  const bool is_vectorized = plan.variant == AppendVariant::kVectorized;
  if (is_vectorized && !in_vectors)
    return Refusal{"the heads are not whole, aligned 16-byte vectors"};

  AppendProblem& problem = plan.problem;
  problem.dtype = args.tokens[0].dtype;
  plan.is_fp8 = args.caches[0].dtype == DType::kBits8;
  const int unit = !is_vectorized ? 1 : plan.is_fp8 ? 4 : vector_width(problem.dtype);
  plan.unit_bytes = unit * size_of(args.caches[0].dtype);
  for (int i = 0; i < 2; ++i) {
    Appended& tensor = problem.tensors[i];
    tensor.tokens = args.tokens[i].data;
    tensor.scales = args.scales[i];
    tensor.cache = args.caches[i].data;
    strides_in_units(args.tokens[i], unit, tensor.token_strides);
    strides_in_units(args.caches[i], unit, tensor.cache_strides);
    tensor.width = Divisor(args.tokens[i].sizes[2] / unit);
  }
  const Dims& cache = args.caches[0].sizes;
  problem.slots = args.slots.data;
  problem.slot_stride = args.slots.strides[0];
  problem.wide_slots = args.slots.dtype == DType::kInt64;
  problem.capacity = cache[0] * cache[1];
  problem.page_size = Divisor(cache[1]);
  problem.heads = Divisor(cache[2]);
  problem.key_units = args.tokens[0].count() / unit;
  problem.units = problem.key_units + args.tokens[1].count() / unit;
  return plan;
}

}  // namespace warpsmith::attention

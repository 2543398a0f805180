#include "kernels/rope/rope.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::rope {
namespace {

constexpr int64_t kWidest = int64_t{1} << 29;

const char* complaint_about(const Args& args) {
  const TensorView& q = args.inputs[0];
  if (!is_floating(q.dtype)) return "the dtype is not float32, float16 or bfloat16";
  for (int i = 0; i < 2; ++i) {
    const TensorView& input = args.inputs[i];
    if (input.rank() != 4 || input.sizes[0] != q.sizes[0] || input.sizes[2] != q.sizes[2] ||
        input.sizes[3] != q.sizes[3] || args.outputs[i].sizes != input.sizes) {
      return "the tensors are not [B, H, S, D] with the same B, S and D";
    }
    if (input.dtype != q.dtype || args.outputs[i].dtype != q.dtype) return "the dtypes differ";
  }
  const TensorView& cos = args.cos;
  if (cos.rank() != 3 || cos.sizes != args.sin.sizes || cos.sizes[0] != q.sizes[0] ||
      cos.sizes[1] != q.sizes[2] || cos.sizes[2] > q.sizes[3] || cos.sizes[2] % 2 != 0) {
    return "the tables are not [B, S, R], with R even and at most D";
  }
  if (cos.dtype != args.sin.dtype || (cos.dtype != q.dtype && cos.dtype != DType::kFloat32)) {
    return "the tables are neither float32 nor of the queries' dtype";
  }
  return q.sizes[3] > kWidest ? "a head has more than 2^29 elements" : nullptr;
}

Strided strided(const TensorView& view) {
  const Dims& strides = view.strides;
  if (view.rank() == 3) return {view.data, strides[0], 0, strides[1], strides[2]};
  return {view.data, strides[0], strides[1], strides[2], strides[3]};
}

bool splits_into_packs(const TensorView& view, int width) {
  const int last = view.rank() - 1;
  bool fits = view.strides[last] == 1 && view.sizes[last] % width == 0 &&
              is_aligned(view.data, smaller(width * size_of(view.dtype), kVectorBytes));
  for (int dim = 0; dim < last; ++dim) {
    fits = fits && (view.sizes[dim] == 1 || view.strides[dim] % width == 0);
  }
  return fits || view.count() == 0;
}

int widest_pack(const Args& args) {
  const int vector = vector_width(args.inputs[0].dtype);
  for (int width = vector; width > 1; width /= 2) {
    bool fits = args.cos.sizes[2] / 2 % width == 0;
    for (const TensorView* view :
         {args.inputs, args.inputs + 1, args.outputs, args.outputs + 1, &args.cos, &args.sin}) {
      fits = fits && splits_into_packs(*view, width);
    }
    if (fits) return width;
  }
  return 1;
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& /*facts*/,
                       std::optional<Variant> variant) {
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  const TensorView& q = args.inputs[0];
  Plan plan;
  plan.dtype = q.dtype;
  plan.pack_width = variant == Variant::kScalar ? 1 : widest_pack(args);
  plan.variant = plan.pack_width > 1 ? Variant::kVectorized : Variant::kScalar;
  if (variant && variant != plan.variant) {
    return Refusal{
        "the heads, and the halves of their rotated part, do not split into aligned pairs"};
  }

  Problem& problem = plan.problem;
  int64_t head_groups = 0;
  for (int i = 0; i < 2; ++i) {
    problem.inputs[i] = strided(args.inputs[i]);
    problem.outputs[i] = strided(args.outputs[i]);
    problem.tables[i] = strided(i == 0 ? args.cos : args.sin);
    problem.heads[i] = args.inputs[i].sizes[1];
    head_groups += ceil_div(problem.heads[i], kHeadsPerThread);
  }
  problem.float32_tables = args.cos.dtype == DType::kFloat32;
  problem.interleaved = args.interleaved;
  problem.transposed = args.transposed;
  problem.heads_first = problem.outputs[0].head < problem.outputs[0].token;
  problem.width = static_cast<int>(q.sizes[3]);
  problem.rotated = static_cast<int>(args.cos.sizes[2]);
  const int64_t units = ceil_div(problem.width, int64_t{2} * plan.pack_width);
  problem.units = Divisor(units);
  problem.head_groups = Divisor(head_groups);
  problem.tokens = Divisor(q.sizes[2]);
  problem.jobs = q.sizes[0] * q.sizes[2] * head_groups * units;
  if (ceil_div(problem.jobs, kThreads) > kMaxBlocks)
    return Refusal{"there are more heads than a grid holds"};
  return plan;
}

}  // namespace warpsmith::rope

#include "kernels/matmul/operands.h"

#include <utility>

#include "core/walk.h"

namespace warpsmith::matmul {
namespace {

// Leaves room for a tile that hangs over the edge.
constexpr int64_t kLargestSize = (int64_t{1} << 31) - 4096;
constexpr int kWorkspaceAlignment = 256;

// An axis of the batch, with its stride in a, b and up.
struct BatchAxis {
  int64_t size = 1;
  std::array<int64_t, 3> strides{};
};
using BatchAxes = SmallVector<BatchAxis, kMaxRank>;

const char* complaint_about(const Args& args) {
  const TensorView& output = args.output;
  const int rank = output.rank();
  if (!is_floating(output.dtype)) return "the dtype is not float32, float16 or bfloat16";
  if (rank < 2 || !output.is_contiguous() || !is_aligned(output.data, kVectorBytes)) {
    return "the output is not contiguous, aligned matrices";
  }
  if (!is_aligned(args.residual, kVectorBytes) || !is_aligned(args.kept, kVectorBytes)) {
    return "the residual or the kept sums are not aligned as the output is";
  }
  if (args.a.rank() != rank) return "the tensors differ in dtype or do not fit in shape";
  Dims left = output.sizes;
  Dims right = output.sizes;
  left[rank - 1] = right[rank - 2] = args.a.sizes[rank - 1];
  const auto fits = [&](const TensorView& view, const Dims& sizes) {
    return view.sizes == sizes && view.dtype == output.dtype;
  };
  if (!fits(args.a, left) || !fits(args.b, right) || (args.up && !fits(*args.up, right))) {
    return "the tensors differ in dtype or do not fit in shape";
  }
  if (args.up && (!args.activation || args.bias != nullptr || args.residual != nullptr)) {
    return "a gated product has an activation, and no bias or residual";
  }
  if (std::max({left[rank - 2], left[rank - 1], right[rank - 1]}) >= kLargestSize) {
    return "M, N or K is 2^31 - 4096 or more";
  }
  return nullptr;
}

// Fastest first, and merged wherever every operand allows.
BatchAxes batch_axes(const Args& args) {
  BatchAxes axes;
  for (int dim = args.output.rank() - 3; dim >= 0; --dim) {
    const BatchAxis axis{
        args.output.sizes[dim],
        {args.a.strides[dim], args.b.strides[dim], (args.up ? *args.up : args.b).strides[dim]}};
    if (axis.size == 1) continue;
    bool continues = !axes.empty();
    for (size_t i = 0; continues && i < axis.strides.size(); ++i) {
      continues = axis.strides[i] == axes.back().strides[i] * axes.back().size;
    }
    if (continues) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

int length_of(const Operand& operand, int rows, int depth) {
  return operand.transposed ? rows : depth;
}

int64_t step_of(const Operand& operand) {
  return operand.transposed ? operand.row_stride : operand.depth_stride;
}

// A stride along a size of 1 means nothing, and gets the value that suits the kernels.
void orient(Operand& operand, int rows, int depth) {
  if (rows == 1) {
    operand.row_stride = round_up(depth, kVectorBytes);
    if (depth == 1) operand.depth_stride = 1;
  } else if (depth == 1) {
    operand.transposed = operand.row_stride == 1;
    operand.depth_stride = operand.transposed ? round_up(rows, kVectorBytes) : 1;
  } else {
    operand.transposed = operand.row_stride != 0 &&
                         (operand.row_stride < operand.depth_stride || operand.depth_stride == 0);
  }
}

void plan_repack(Plan& plan, Repack& copy, Operand& operand, int rows, bool transposed) {
  const Problem& problem = plan.problem;
  const int element_bytes = size_of(plan.dtype);
  operand.transposed = transposed;
  copy.source = operand.data;
  copy.step = step_of(operand);
  copy.length = length_of(operand, rows, problem.k);
  // Long lines begin on a cache line, so that a tile's share of one is not split over two.
  const int boundary = copy.length < 256 ? kVectorBytes : 128;
  const int64_t pitch = round_up(copy.length, boundary / element_bytes);
  copy.vectors_in_line = Divisor(pitch / vector_width(plan.dtype));

  Walk lines;
  lines.append(transposed ? problem.k : rows, operand.pitch());
  const int64_t batches[] = {problem.inner_batches.value(),
                             problem.batches / problem.inner_batches.value()};
  for (int axis = 0; axis < 2; ++axis) {
    int64_t& stride = operand.batch_strides[axis];
    if (stride == 0) continue;
    const int64_t packed_stride = lines.count() * pitch;
    lines.append(batches[axis], stride);
    stride = packed_stride;
  }
  copy.line_start = lines.indexer();
  copy.lines = lines.count();
  copy.source_span = copy.line_start(copy.lines - 1) + (copy.length - 1) * copy.step + 1;
  copy.offset = plan.workspace_bytes;
  plan.workspace_bytes += round_up(copy.lines * pitch * element_bytes, kWorkspaceAlignment);
  operand.row_stride = transposed ? 1 : pitch;
  operand.depth_stride = transposed ? pitch : 1;
}

// Pairs of fp8 codes as elements of the output's size. `depth_dim` is the axis of K.
bool pair_codes(TensorView& view, int depth_dim, DType dtype) {
  if (view.rank() != 2 || view.dtype != DType::kBits8 || view.strides[depth_dim] != 1) return false;
  int64_t& pitch = view.strides[1 - depth_dim];
  if (view.sizes[depth_dim] % kVectorBytes != 0 || pitch % kVectorBytes != 0) return false;
  view.sizes[depth_dim] /= 2;
  pitch /= 2;
  view.dtype = dtype;
  return view.sizes[depth_dim] > 0 && is_aligned(view.data, kVectorBytes);
}

Selection<Plan> describe_fp8(Args args) {
  const DType dtype = args.output.dtype;
  if (size_of(dtype) != 2) return Refusal{"an fp8 product's output has 16 bits"};
  if (!pair_codes(args.a, 1, dtype) || !pair_codes(args.b, 0, dtype) ||
      (args.up && !pair_codes(*args.up, 0, dtype))) {
    return Refusal{"fp8 operands must be matrices whose K is whole, aligned 16-byte vectors"};
  }
  if (args.up && args.scales.b[1].step_stride != args.scales.b[0].step_stride)
    return Refusal{"the scales of b and of up are laid out differently"};
  const Scales scales = std::exchange(args.scales, {});
  const auto described = describe(args);
  if (!described) return described;
  Plan plan = described.plan();
  plan.problem.scales = scales;
  if (!args.up) plan.problem.scales.b[1] = scales.b[0];
  return plan;
}

Selection<Plan> describe_extended(Args args) {
  const Extension extension = *std::exchange(args.extension, std::nullopt);
  const auto first = describe(args);
  args.a = extension.a;
  args.b = extension.b;
  args.up = extension.up;
  const auto second = first ? describe(args) : first;
  if (!second) return second;
  Plan plan = first.plan();
  Problem& problem = plan.problem;
  const Problem& more = second.plan().problem;
  if (args.output.rank() != 2 || args.scales.exist() || problem.k == 0 ||
      problem.epilogue.gated != more.epilogue.gated || more.k >= kLargestSize - problem.k) {
    return Refusal{"an extension goes with one 16-bit product, and is gated as that is"};
  }
  problem.extension_k = more.k;
  for (int i = 0; i < 3; ++i) {
    const Operand& operand = plan.more[i] = i == 0 ? more.a : more.b[i - 1];
    if (operand.transposed != (i == 0 ? problem.a : problem.b[0]).transposed ||
        !has_aligned_lines(second.plan(), operand, i == 0 ? problem.m : problem.n)) {
      return Refusal{"an extension's lines are not aligned, or run another way than the product's"};
    }
  }
  return plan;
}

Selection<Plan> describe_parts(Args args) {
  constexpr Refusal kUnlike{"the matrices side by side are not alike, aligned, and whole 64s wide"};
  const auto others = std::exchange(args.beside, {});
  if (args.b.rank() != 2 || args.up || args.extension || args.scales.exist()) return kUnlike;
  int64_t starts[2] = {INT32_MAX, INT32_MAX};
  for (int i = 0; i < others.size(); ++i) {
    if (others[i].rank() != 2 || others[i].dtype != args.b.dtype || others[i].sizes[1] < 2 ||
        others[i].sizes[0] != args.b.sizes[0] || args.b.sizes[1] == 0 || args.b.sizes[1] % 64 != 0)
      return kUnlike;
    starts[i] = args.b.sizes[1];
    args.b.sizes[1] += others[i].sizes[1];
  }
  const auto whole = describe(args);
  if (!whole) return whole;
  Plan plan = whole.plan();
  Problem& problem = plan.problem;
  if (problem.k < 2 || !has_aligned_lines(plan, problem.b[0], 1)) return kUnlike;
  for (int i = 0; i < others.size(); ++i) {
    problem.part_starts[i] = static_cast<int>(starts[i]);
    plan.more[i] = {others[i].data, others[i].strides[1], others[i].strides[0]};
    if (problem.b[0].transposed || !has_aligned_lines(plan, plan.more[i], 1)) return kUnlike;
  }
  return plan;
}

}  // namespace

Selection<Plan> describe(const Args& args) {
  if (!args.beside.empty()) return describe_parts(args);
  if (args.extension) return describe_extended(args);
  if (args.scales.exist()) return describe_fp8(args);
  if (const char* complaint = complaint_about(args)) return Refusal{complaint};
  Plan plan;
  plan.dtype = args.output.dtype;
  if (args.output.count() == 0) return plan;

  Problem& problem = plan.problem;
  const int last = args.output.rank() - 1;
  const TensorView& up = args.up ? *args.up : args.b;
  problem.m = static_cast<int>(args.output.sizes[last - 1]);
  problem.n = static_cast<int>(args.output.sizes[last]);
  problem.k = static_cast<int>(args.a.sizes[last]);
  problem.a = {args.a.data, args.a.strides[last - 1], args.a.strides[last]};
  problem.b[0] = {args.b.data, args.b.strides[last], args.b.strides[last - 1]};
  problem.b[1] = {up.data, up.strides[last], up.strides[last - 1]};
  problem.epilogue = {args.output.data,
                      args.kept,
                      args.bias,
                      args.residual,
                      args.activation.value_or(Activation::kSilu),
                      args.activation.has_value(),
                      args.up.has_value()};

  // Matrices that share their b, and whose rows continue each other's, are one tall matrix.
  BatchAxes axes = batch_axes(args);
  int first = 0;
  if (!axes.empty() && axes[0].strides[1] == 0 && axes[0].strides[2] == 0 &&
      (problem.m == 1 || axes[0].strides[0] == problem.m * problem.a.row_stride) &&
      axes[0].size * problem.m < kLargestSize) {
    if (problem.m == 1) problem.a.row_stride = axes[0].strides[0];
    problem.m *= static_cast<int>(axes[first++].size);
  }
  if (axes.size() - first > 2) return kTooManyAxes;
  problem.batches = 1;
  for (int i = first; i < axes.size(); ++i) {
    const auto [in_a, in_b, in_up] = axes[i].strides;
    if ((in_b == 0) != (in_up == 0)) return Refusal{"b and up are not broadcast alike"};
    if (i == first) problem.inner_batches = Divisor(axes[i].size);
    problem.batches *= axes[i].size;
    problem.a.batch_strides[i - first] = in_a;
    problem.b[0].batch_strides[i - first] = in_b;
    problem.b[1].batch_strides[i - first] = in_up;
  }
  if (problem.batches >= kLargestSize) return Refusal{"there are 2^31 - 4096 matrices or more"};
  orient(problem.a, problem.m, problem.k);
  for (Operand& b : problem.b) orient(b, problem.n, problem.k);
  return plan;
}

bool has_aligned_lines(const Plan& plan, const Operand& operand, int rows) {
  const int width = vector_width(plan.dtype);
  return step_of(operand) == 1 && is_aligned(operand.data, kVectorBytes) &&
         operand.pitch() % width == 0 &&
         operand.pitch() >= length_of(operand, rows, plan.problem.k) &&
         operand.batch_strides[0] % width == 0 && operand.batch_strides[1] % width == 0;
}

void align_operands(Plan& plan, Lines needed) {
  const bool along_k = needed == Lines::kAlongK;
  Problem& problem = plan.problem;
  const auto align = [&](Repack& copy, Operand& operand, int rows, bool transposed) {
    const bool is_whole = length_of(operand, rows, problem.k) % vector_width(plan.dtype) == 0;
    if (operand.transposed == transposed && (is_whole || needed != Lines::kWholeVectors) &&
        has_aligned_lines(plan, operand, rows))
      return;
    plan_repack(plan, copy, operand, rows, transposed);
  };
  align(plan.repacks[0], problem.a, problem.m, problem.a.transposed && !along_k);
  align(plan.repacks[1], problem.b[0], problem.n, problem.b[0].transposed && !along_k);
  if (problem.epilogue.gated)
    align(plan.repacks[2], problem.b[1], problem.n, problem.b[0].transposed);
}

}  // namespace warpsmith::matmul

#include "kernels/attention/planning.h"

#include <cmath>

#include "kernels/runtime/launch.h"

namespace warpsmith::attention {
namespace {

// Of keys and values that the blocks read at one time. Each half of an H100's L2 has 25 MB.
constexpr int64_t kSectionBytes = 16 << 20;

bool is_heads(const TensorView& view, DType dtype) {
  return view.rank() == 4 && view.dtype == dtype &&
         (view.strides[3] == 1 || view.sizes[3] <= 1 || view.count() == 0);
}

int64_t stride_of(const TensorView& view, int dim) {
  return view.sizes[dim] > 1 ? view.strides[dim] : 0;
}

const char* shape_refusal(const Args& args) {
  for (const TensorView* view : {&args.query, &args.key, &args.value, &args.output}) {
    const bool is_cache = args.pages && (view == &args.key || view == &args.value);
    const bool is_fp8 = is_cache && args.key.dtype == DType::kBits8;
    if (!is_floating(args.query.dtype) ||
        !is_heads(*view, is_fp8 ? DType::kBits8 : args.query.dtype))
      return "the tensors are not [B, H, S, D] of one floating dtype, with D contiguous";
    if (view->sizes[3] > kWidestHead) return "the head size is above 256";
    if (larger(view->sizes[0], larger(view->sizes[1], view->sizes[2])) > kLongest)
      return "a dimension has 2^28 entries or more";
  }
  const Dims& q = args.query.sizes;
  const Dims& k = args.key.sizes;
  const int64_t width = args.value.sizes[3];
  const bool fits =
      (args.pages ? q[2] == 1 || args.pages->query_starts != nullptr : k[0] == q[0]) &&
      k[3] == q[3] && (k[1] == 0 ? q[1] == 0 : q[1] % k[1] == 0 && q[1] >= k[1]) &&
      args.value.sizes == Dims{k[0], k[1], k[2], width} &&
      args.output.sizes == Dims{q[0], q[1], q[2], width} &&
      (!args.mask || args.mask->sizes == Dims{q[0], q[1], q[2], k[2]}) &&
      (!args.packing || q[0] == 1);
  return fits ? nullptr : "the shapes do not fit each other";
}

Mask mask_of(const TensorView& view) {
  Mask mask{view.data,          view.dtype,         stride_of(view, 0),
            stride_of(view, 1), stride_of(view, 2), stride_of(view, 3)};
  mask.in_pairs = mask.key == 1 && (mask.sample | mask.head | mask.query) % 2 == 0 &&
                  is_aligned(view.data, 2 * size_of(view.dtype));
  const auto cells = [&](int dim, int size) {
    return static_cast<int>(stride_of(view, dim) == 0 ? 1 : ceil_div(view.sizes[dim], size));
  };
  mask.cells = {cells(0, 1), cells(1, 1), cells(2, kCellSize), cells(3, kCellSize)};
  return mask;
}

}  // namespace

Heads heads_of(const TensorView& view) {
  Heads heads{view.data, stride_of(view, 0), stride_of(view, 1), stride_of(view, 2),
              static_cast<int>(view.sizes[3])};
  heads.in_vectors =
      is_aligned(view.data, kVectorBytes) &&
      (heads.sample | heads.head | heads.token | heads.width) % vector_width(view.dtype) == 0;
  return heads;
}

Selection<Problem> describe(const Args& args) {
  if (const char* reason = shape_refusal(args)) return Refusal{reason};
  if (!(args.scale > kLeastScale && args.scale < 1 / kLeastScale))
    return Refusal{"the scale is not positive and finite"};
  if (args.key.dtype == DType::kBits8 && args.statistics != nullptr)
    return Refusal{"an fp8 cache has no gradients"};
  if (args.window < 0 || (args.window > 0 && !args.causal))
    return Refusal{"a window is positive, and causal"};
  if (int{args.mask.has_value()} + int{args.packing.has_value()} + int{args.pages.has_value()} > 1)
    return Refusal{"masks, packing and pages do not go together"};

  const auto size = [](const TensorView& view, int dim) {
    return static_cast<int>(view.sizes[dim]);
  };
  Problem problem{heads_of(args.query),
                  heads_of(args.key),
                  heads_of(args.value),
                  heads_of(args.output),
                  args.statistics,
                  args.query.dtype,
                  size(args.query, 0),
                  size(args.query, 1),
                  larger(1, size(args.query, 1) / larger(1, size(args.key, 1))),
                  size(args.query, 2),
                  size(args.key, 2),
                  args.scale};
  problem.cap = args.softcap / args.scale;
  if (args.softcap != 0 && !(problem.cap > kLeastScale && problem.cap < 1 / kLeastScale))
    return Refusal{"the soft cap is not positive and finite"};
  if (const auto& sinks = args.sinks) {
    if (!is_floating(sinks->dtype) || !(sinks->sizes == Dims{problem.heads}) ||
        !sinks->is_contiguous()) {
      return Refusal{"the sinks are not one floating number for each head, contiguous"};
    }
    problem.sinks = {sinks->data, sinks->dtype};
  }
  if (args.dropout != 0) {
    if (!(args.dropout > 0 && args.dropout <= kMostDropout) || args.seed == nullptr)
      return Refusal{"the dropout is not between 0 and 1, or has no seed"};
    if (args.packing || args.pages) return Refusal{"packing and pages take no dropout"};
    const auto threshold = static_cast<int>(std::floor(args.dropout * kDropoutLevels + 0.5));
    problem.dropout = {args.seed, threshold,
                       kDropoutLevels / static_cast<float>(kDropoutLevels - threshold)};
  }
  if (args.causal) problem.reach_ahead = 0;
  if (args.window > 0)
    problem.reach_back = static_cast<int>(smaller<int64_t>(args.window - 1, kLongest));
  if (args.mask && args.mask->count() > 0) {
    const DType dtype = args.mask->dtype;
    if (dtype != DType::kBits8 && dtype != DType::kFloat32 && dtype != problem.dtype)
      return Refusal{"the mask is not boolean, float32 or of the queries' dtype"};
    if (dtype != DType::kBits8 && problem.keys > 1 && args.mask->strides[3] != 1)
      return Refusal{"an additive mask's keys are not adjacent"};
    problem.mask = mask_of(*args.mask);
    Mask& mask = problem.mask;
    mask.in_tiles = dtype == problem.dtype && mask.query > 0 &&
                    is_aligned(mask.data, kVectorBytes) &&
                    (mask.sample | mask.head | mask.query) % vector_width(dtype) == 0;
  }
  if (args.packing) {
    if (args.packing->sequences > kLongest) return kTooManyJobs;
    problem.query_starts = args.packing->query_starts;
    problem.key_starts = args.packing->key_starts;
    problem.sequences = static_cast<int>(args.packing->sequences);
  }
  return problem;
}

int padded_width(const Problem& problem) {
  return static_cast<int>(
      ceil_power_of_two(larger(kPanelWidth, larger(problem.query.width, problem.value.width))));
}

const char* tensor_core_refusal(Variant variant, const Problem& problem,
                                std::initializer_list<Heads> others, const DeviceFacts& facts) {
  if (problem.dtype == DType::kFloat32) return "the tensor cores take float16 and bfloat16";
  bool in_vectors = problem.query.in_vectors && problem.key.in_vectors &&
                    problem.value.in_vectors && problem.output.in_vectors;
  for (const Heads& heads : others) in_vectors = in_vectors && heads.in_vectors;
  if (!in_vectors) return "the heads are not whole, aligned 16-byte vectors";
  if (variant != Variant::kWgmma)
    return facts.has_mma(problem.dtype) ? nullptr : "Turing's tensor cores take only float16";
  if (!facts.has_hopper_kernels) return "wgmma needs a Hopper GPU and a library built for 9.0a";
  const bool is_empty = smaller(problem.queries, problem.keys) == 0 ||
                        smaller(problem.samples, problem.heads) == 0 ||
                        smaller(problem.query.width, problem.value.width) == 0;
  return is_empty ? "TMA takes no empty tensor" : nullptr;
}

Selection<Schedule> schedule_of(const Args& args, const Problem& problem, int rows,
                                bool rows_are_keys, WorkspaceLayout& layout) {
  Schedule schedule{rows_are_keys, args.causal && !rows_are_keys, rows};
  const int tokens = rows_are_keys ? problem.keys : problem.queries;
  schedule.tiles = static_cast<int>(ceil_div(tokens, rows));
  if (problem.is_packed()) {
    schedule.tiles = first_tile(tokens, problem.sequences + kSpareSequences, rows);
    layout.reserve(schedule.packed, schedule.tiles);
  }
  schedule.heads = problem.heads / (rows_are_keys ? problem.group : 1);
  const int64_t matrices = int64_t{problem.samples} * schedule.heads;
  // Persistent blocks count a little past the last job.
  if (matrices > kMaxBlocks / 4 / larger(schedule.tiles, 1)) return kTooManyJobs;
  schedule.jobs = static_cast<int>(matrices * schedule.tiles);
  if (matrices == 0 || !(args.causal || problem.is_packed())) return schedule;

  const int64_t length = args.packing    ? smaller<int64_t>(args.packing->most_keys, problem.keys)
                         : rows_are_keys ? problem.queries
                                         : problem.keys;
  // The backward pass reads the queries and their gradients, and adds to float32 sums.
  const int64_t bytes =
      larger<int64_t>(length, 1) * padded_width(problem) * (rows_are_keys ? 8 * problem.group : 4);
  const int64_t most =
      larger<int64_t>(1, kSectionBytes / bytes) * (rows_are_keys ? 1 : problem.group);
  schedule.section = static_cast<int>(ceil_div(matrices, ceil_div(matrices, most)));
  return schedule;
}

void reserve_cells(Problem& problem, bool by_queries, bool by_keys, WorkspaceLayout& layout) {
  if (problem.mask.data == nullptr) return;
  Cells& cells = problem.mask.cells;
  layout.reserve(cells.flags, cells.count());
  if (problem.mask.is_additive()) return;
  if (by_queries) layout.reserve(cells.bits[0], cells.count() * kCellSize);
  if (by_keys) layout.reserve(cells.bits[1], cells.count() * kCellSize);
}

}  // namespace warpsmith::attention

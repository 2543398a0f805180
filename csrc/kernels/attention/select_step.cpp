#include "kernels/attention/step.h"

namespace warpsmith::attention {
namespace {

// So that the lengths of all sequences have a sum in an int.
constexpr int64_t kLongestInStep = 1 << 25;

bool fits(const NewestArgs& args) {
  const auto& [queries, keys, values] = args.newest;
  const Dims& cache = args.caches[0].sizes;
  if (queries.rank() != 3 || cache.size() != 4) return false;
  const int64_t sequences = queries.sizes[0];
  const Dims token{sequences, cache[2], cache[3]};
  for (const TensorView& view : {keys, values, args.caches[0], args.caches[1], args.output}) {
    if (view.dtype != queries.dtype) return false;
  }
  return keys.sizes == token && values.sizes == token && args.caches[1].sizes == cache &&
         queries.sizes[2] == cache[3] && cache[2] > 0 && queries.sizes[1] % cache[2] == 0 &&
         args.output.sizes == queries.sizes;
}

bool is_dense(const NewestArgs& args) {
  for (const TensorView& view : args.newest) {
    const bool has_heads = &view == args.newest ? view.sizes[1] * view.strides[1] <= INT32_MAX
                                                : view.strides[1] == view.sizes[2];
    if (view.strides[2] != 1 || (view.sizes[1] > 1 && !has_heads)) return false;
  }
  for (const TensorView& cache : args.caches) {
    if (!cache.is_contiguous() || !is_aligned(cache.data, kVectorBytes)) return false;
  }
  return args.output.is_contiguous();
}

const char* newest_refusal(const NewestArgs& args) {
  const TensorView& queries = args.newest[0];
  if (size_of(queries.dtype) != 2 || !is_floating(queries.dtype))
    return "it takes float16 and bfloat16";
  if (!fits(args)) return "the shapes or dtypes do not fit each other";
  if (!is_dense(args)) return "a tensor is not contiguous, or a cache is not aligned";
  const Dims& cache = args.caches[0].sizes;
  if (cache[3] == 0 || cache[3] > 256 || cache[3] % 16 != 0)
    return "the head size is not a multiple of 16, up to 256";
  if (args.rotation.width < 0 || args.rotation.width > cache[3] || args.rotation.width % 2 != 0)
    return "the rotation is not of whole pairs within a head";
  if (cache[0] * cache[1] > INT32_MAX) return "the caches hold more than 2^31 tokens";
  return queries.sizes[0] > kLongestInStep ? "there are more than 2^25 tokens" : nullptr;
}

const char* refusal(const StepArgs& args, const DeviceFacts& facts) {
  if (const char* reason = newest_refusal(args)) return reason;
  const TensorView& queries = args.newest[0];
  const TensorView& table = args.table;
  const Dims& cache = args.caches[0].sizes;
  const StepShape shape = step_shape(static_cast<int>(cache[3]));
  if (table.rank() != 2 || table.sizes[0] != queries.sizes[0] || table.dtype != DType::kBits32 ||
      !table.is_contiguous())
    return "the table is not a contiguous row of int32 for each sequence";
  if (queries.sizes[0] > kMostStepSequences && !facts.has_hopper_kernels)
    return "more than 32 sequences are tuned only for Hopper";
  if (queries.sizes[0] * cache[2] > INT32_MAX / 4 || table.count() > INT32_MAX ||
      args.output.count() > INT32_MAX)
    return "there are too many sequences";
  if (queries.sizes[1] > shape.most_queries() * cache[2])
    return "too many queries share a head of keys";
  if (table.sizes[1] * cache[1] > kLongestInStep) return "a sequence has more than 2^25 tokens";
  if (!(args.scale > 0 && args.softcap >= 0) || args.window < 0)
    return "the scale, the soft cap or the window is not positive";
  return nullptr;
}

StepProblem problem_of(const NewestArgs& args) {
  const Dims& cache = args.caches[0].sizes;
  StepProblem problem;
  for (int i = 0; i < 3; ++i) {
    problem.newest[i] = args.newest[i].data;
    problem.pitches[i] = args.newest[i].strides[0];
  }
  for (int i = 0; i < 2; ++i) problem.caches[i] = args.caches[i].data;
  problem.rotation = args.rotation;
  problem.norms = args.norms;
  problem.output = args.output.data;
  problem.sequences = static_cast<int>(args.output.sizes[0]);
  problem.key_heads = static_cast<int>(cache[2]);
  problem.group = static_cast<int>(args.output.sizes[1] / cache[2]);
  problem.head_size = static_cast<int>(cache[3]);
  problem.query_pitch = args.output.sizes[1] > 1 ? static_cast<int>(args.newest[0].strides[1]) : 0;
  problem.pages = static_cast<int>(cache[0]);
  problem.page_size = Divisor(cache[1]);
  return problem;
}

}  // namespace

Selection<StorePlan> select(const StoreArgs& args, const DeviceFacts& /*facts*/,
                            std::optional<StepVariant> /*variant*/) {
  if (const char* reason = newest_refusal(args)) return Refusal{reason};
  return StorePlan{StepVariant::kPieces, problem_of(args), args.slots, args.output.dtype};
}

Selection<StepPlan> select(const StepArgs& args, const DeviceFacts& facts,
                           std::optional<StepVariant> /*variant*/) {
  if (const char* reason = refusal(args, facts)) return Refusal{reason};
  StepPlan plan{StepVariant::kPieces, problem_of(args), args.output.dtype};
  StepProblem& problem = plan.problem;
  problem.table = static_cast<const int*>(args.table.data);
  problem.lengths = args.lengths;
  problem.sinks = args.sinks;
  problem.gate = args.gate;
  problem.arrivals = args.arrivals;
  problem.is_stored = args.is_stored;
  problem.cap = args.softcap / args.scale;
  problem.scale = args.scale;
  problem.window =
      static_cast<int>(args.window == 0 ? kLongestInStep : smaller(args.window, kLongestInStep));
  problem.entries = static_cast<int>(args.table.sizes[1]);
  problem.longest = static_cast<int>(problem.entries * args.caches[0].sizes[1]);
  plan.is_small = step_shape(problem.head_size).shared_bytes() > facts.shared_bytes_per_block;
  problem.earlier = args.earlier;
  if (args.earlier != nullptr && (plan.is_small || args.is_stored))
    return Refusal{"drafts need 100 KiB of shared memory, and are not stored yet"};
  if (args.output.count() == 0) return plan;

  if (problem.sequences > kMostStepSequences) {
    problem.slots = problem.sequences;
    plan.blocks = problem.sequences * problem.key_heads;
    return plan;
  }
  // A block on every SM, idle or not, keeps the next kernel's blocks from falling two to one. With
  // two slots a sequence, no piece is longer than the mean length and a round.
  plan.blocks = larger(facts.sm_count, 2 * problem.sequences * problem.key_heads);
  problem.slots = plan.blocks / problem.key_heads;
  problem.has_two_waves = plan.blocks > 3 * facts.sm_count;
  // A second round takes less time than merging two pieces, and needs no counters.
  if (args.arrivals == nullptr &&
      problem.longest <= 2 * step_shape(problem.head_size, plan.is_small).keys()) {
    problem.slots = problem.sequences;
    return plan;
  }
  plan.workspace_bytes =
      sizeof(float) * plan.blocks * problem.group * step_shape(problem.head_size).partial_pitch();
  if (args.arrivals == nullptr)
    plan.workspace_bytes += sizeof(int) * problem.sequences * problem.key_heads;
  return plan;
}

}  // namespace warpsmith::attention

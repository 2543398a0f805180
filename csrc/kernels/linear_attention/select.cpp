#include <utility>

#include "kernels/linear_attention/delta_rule.h"
#include "kernels/runtime/launch.h"

namespace warpsmith::linear_attention {
namespace {

constexpr int64_t kMostHeadElements = int64_t{1} << 24;

bool has_rows(const TensorView& view) {
  return view.rank() == 4 && (view.strides[3] == 1 || view.sizes[3] <= 1 || view.count() == 0);
}

const char* complaint_about(const Inputs& in) {
  if (!has_rows(in.query) || !has_rows(in.key) || !has_rows(in.value))
    return "the queries, keys and values are not [B, T, H, D] with a contiguous last axis";
  const Dims& keys = in.key.sizes;
  const Dims& values = in.value.sizes;
  const Dims gates{keys[0], keys[1], values[2]};
  if (in.query.sizes != keys || values[0] != keys[0] || values[1] != keys[1] || keys[2] == 0 ||
      values[2] % keys[2] != 0 || in.log_decay.sizes != gates || in.beta.sizes != gates)
    return "the shapes do not fit each other";
  if (!is_floating(in.value.dtype) || !is_floating(in.log_decay.dtype) ||
      !is_floating(in.beta.dtype))
    return "a dtype is not float32, float16 or bfloat16";
  if (in.query.dtype != in.value.dtype || in.key.dtype != in.value.dtype)
    return "the queries, keys and values have different dtypes";
  if (keys[1] > kMostTokens || keys[0] > kMostTokens || values[2] * values[3] > kMostHeadElements)
    return "there are more than 2^30 tokens or samples, or 2^24 values in a token";
  if (in.sequences.tokens != keys[1] || in.sequences.samples() != keys[0])
    return "the sequences are not those of the tensors";
  if (keys[3] > kWidestRecurrentKey) return "the keys have more than 256 elements";
  return keys[3] * values[2] * values[3] == 0 ? "the states are empty" : nullptr;
}

Heads heads_of(const TensorView& view) {
  return {view.data, view.dtype, view.strides[0], view.strides[1], view.strides[2]};
}

Problem problem_of(const Inputs& in) {
  Problem problem;
  problem.sequences = in.sequences;
  problem.heads = static_cast<int>(in.value.sizes[2]);
  problem.group = static_cast<int>(problem.heads / in.key.sizes[2]);
  problem.key_width = static_cast<int>(in.key.sizes[3]);
  problem.value_width = static_cast<int>(in.value.sizes[3]);
  problem.scale = in.scale;
  problem.normalises = in.normalises;
  problem.query = problem.unit_query = heads_of(in.query);
  problem.key = problem.unit_key = heads_of(in.key);
  problem.value = heads_of(in.value);
  problem.log_decay = heads_of(in.log_decay);
  problem.beta = heads_of(in.beta);
  problem.initial_state = in.initial_state;
  if (!problem.copies_unit_vectors()) problem.records = static_cast<Record*>(in.records);
  return problem;
}

bool is_in_vectors(const TensorView& view) {
  const int width = vector_width(view.dtype);
  bool fits = is_aligned(view.data, kVectorBytes) && view.sizes[3] % width == 0;
  for (int dim = 0; dim < 3; ++dim)
    fits = fits && (view.sizes[dim] == 1 || view.strides[dim] % width == 0);
  return fits;
}

const char* why_not_chunked(const Inputs& in, const TensorView& of_output,
                            const DeviceFacts& facts) {
  if (size_of(in.value.dtype) != 2) return "the tensor cores would round float32";
  if (facts.code_capability < 80 || facts.shared_bytes_per_block < kGradientSharedBytes)
    return "it needs Ampere or later, and 99 KiB of shared memory";
  if (in.key.sizes[3] > kKeyWidth) return "the keys have more than 128 elements";
  for (const TensorView* view : {&in.query, &in.key, &in.value, &of_output}) {
    if (!is_in_vectors(*view)) return "the heads are not whole, aligned vectors of 16 bytes";
  }
  return nullptr;
}

// On an H200 with 16 heads of 128, 16 tokens take the recurrent kernel 9 µs, and the chunked ones
// 11. With 32 sequences, 4 tokens take 40 and 45 µs, and 16 take 86 and 46.
bool is_short(const Problem& problem, const DeviceFacts& facts) {
  const Sequences& sequences = problem.sequences;
  const int64_t blocks =
      int64_t{sequences.count} * problem.heads * ceil_div(problem.value_width, kWarpSize);
  const bool is_crowded = sequences.bounds == nullptr && blocks > int64_t{2} * facts.sm_count;
  return sequences.tokens <= (is_crowded ? 4 : 16);
}

int stages_for(const Problem& problem, bool reads_queries, const DeviceFacts& facts) {
  // With so few chunks a sequence, more blocks on an SM hide more than a deeper ring would.
  const Sequences& sequences = problem.sequences;
  if (sequences.pieces(kChunk) <= int64_t{2} * sequences.count) return 1;
  // Three hide the latency. A fourth keeps two blocks that start early from taking one SM while
  // another has none: on an H200, a replay with three takes 310 µs if it starts early, not 200.
  const int64_t blocks = int64_t{sequences.count} * problem.heads * problem.slabs();
  return smaller(facts.shared_bytes_per_block / stage_bytes(reads_queries),
                 blocks <= facts.sm_count ? 4 : 3);
}

// Lays the workspace out, and describes the tensors in it.
class Reserver {
 public:
  explicit Reserver(Plan& plan) : plan_(plan) {}

  size_t bytes(int64_t count, size_t each) {
    const size_t size = round_up(count * static_cast<int64_t>(each), 256);
    return std::exchange(plan_.workspace_bytes, plan_.workspace_bytes + size);
  }

  size_t heads(Heads& tensor, DType dtype, int64_t heads, int64_t width) {
    const Sequences& sequences = plan_.problem.sequences;
    tensor = Heads::dense(nullptr, dtype, sequences.tokens, heads, width);
    return bytes(sequences.samples() * tensor.sample, size_of(dtype));
  }

 private:
  Plan& plan_;
};

void reserve_for_gradients(Plan& plan) {
  Problem& problem = plan.problem;
  WorkspaceLayout& layout = plan.layout;
  Reserver reserve(plan);
  const bool is_recurrent = plan.variant == Variant::kRecurrent;
  const DType dtype = is_recurrent ? DType::kFloat32 : problem.value.dtype;
  const int64_t chunks = problem.sequences.pieces(kChunk) * problem.heads;
  problem.slices =
      static_cast<int>(ceil_div(problem.value_width, is_recurrent ? kWarpSize : 2 * kSlab));
  layout.residuals = reserve.heads(problem.residuals, dtype, problem.heads, problem.value_width);
  if (is_recurrent) {
    const int rows = recurrent_rows(problem.key_width) * kRecurrentWarps;
    layout.of_states = reserve.bytes(chunks * problem.slices * rows, kWarpSize * sizeof(float));
  } else {
    layout.states = reserve.bytes(chunks * problem.slabs(), sizeof(StateSlab));
    layout.of_states = reserve.bytes(chunks * problem.slabs(), sizeof(StateSlab));
  }
  problem.parts = problem.totals;
  if (!is_recurrent && problem.slices * problem.group == 1) return;
  const int64_t parts = int64_t{problem.heads} * problem.slices;
  layout.parts[0] = reserve.heads(problem.parts.query, dtype, parts, problem.key_width);
  layout.parts[1] = reserve.heads(problem.parts.key, dtype, parts, problem.key_width);
  layout.parts[2] = reserve.heads(problem.parts.log_decay, DType::kFloat32, parts, 1);
  layout.parts[3] = reserve.heads(problem.parts.beta, DType::kFloat32, parts, 1);
}

Selection<Plan> completed(Plan plan, const char* not_chunked, const DeviceFacts& facts,
                          std::optional<Variant> variant) {
  Problem& problem = plan.problem;
  const Variant fastest = facts.has_hopper_kernels ? Variant::kWgmma : Variant::kChunked;
  const bool is_recurrent = not_chunked != nullptr || is_short(problem, facts);
  plan.variant = variant.value_or(is_recurrent ? Variant::kRecurrent : fastest);
  const int64_t chunks = problem.sequences.pieces(kChunk) * problem.heads;
  if (chunks * ceil_div(problem.value_width, kWarpSize) > kMaxBlocks)
    return Refusal{"there are more chunks than a grid holds"};
  if (plan.variant != Variant::kRecurrent) {
    if (not_chunked != nullptr) return Refusal{not_chunked};
    if (plan.variant == Variant::kWgmma && !facts.has_hopper_kernels)
      return Refusal{"it needs Hopper"};
    plan.stages = stages_for(problem, true, facts);
    plan.replay_stages = stages_for(problem, false, facts);
    Reserver reserve(plan);
    if (problem.records == nullptr) plan.layout.records = reserve.bytes(chunks, sizeof(Record));
    if (problem.copies_unit_vectors()) {
      const int heads = problem.heads / problem.group;
      const DType dtype = problem.value.dtype;
      plan.layout.unit_query = reserve.heads(problem.unit_query, dtype, heads, problem.key_width);
      plan.layout.unit_key = reserve.heads(problem.unit_key, dtype, heads, problem.key_width);
    }
  }
  if (plan.is_gradient) reserve_for_gradients(plan);
  return plan;
}

Heads dense_like(void* data, const TensorView& view) {
  const int64_t width = view.rank() == 4 ? view.sizes[3] : 1;
  return Heads::dense(data, view.dtype, view.sizes[1], view.sizes[2], width);
}

}  // namespace

Selection<Plan> select(const Args& args, const DeviceFacts& facts, std::optional<Variant> variant) {
  const Inputs& in = args.inputs;
  if (const char* complaint = complaint_about(in)) return Refusal{complaint};
  Plan plan;
  plan.problem = problem_of(in);
  plan.problem.gate_parameters = args.gate_parameters;
  plan.problem.output = dense_like(args.output, in.value);
  plan.problem.final_state = args.final_state;
  return completed(plan, why_not_chunked(in, in.value, facts), facts, variant);
}

size_t record_bytes(const Inputs& inputs, const DeviceFacts& facts) {
  const auto selection = select(Args{inputs}, facts);
  if (!selection || selection.plan().variant == Variant::kRecurrent) return 0;
  const Problem& problem = selection.plan().problem;
  const int64_t chunks = problem.sequences.pieces(kChunk) * problem.heads;
  return problem.copies_unit_vectors() ? 0 : chunks * sizeof(Record);
}

Selection<Plan> select(const GradientArgs& args, const DeviceFacts& facts,
                       std::optional<Variant> variant) {
  const Inputs& in = args.inputs;
  if (const char* complaint = complaint_about(in)) return Refusal{complaint};
  const TensorView& grad = args.of_output;
  if (!has_rows(grad) || grad.sizes != in.value.sizes || grad.dtype != in.value.dtype)
    return Refusal{"the output's gradient is not laid out as values are"};
  if (in.sequences.slots != nullptr) return Refusal{"states in slots have no gradients"};
  Plan plan;
  plan.is_gradient = true;
  Problem& problem = plan.problem = problem_of(in);
  plan.is_prepared = problem.records != nullptr;
  problem.of_output = heads_of(grad);
  problem.of_final_state = args.of_final_state;
  problem.of_value = dense_like(args.of_value, in.value);
  problem.of_initial_state = args.of_initial_state;
  problem.totals = {dense_like(args.of_query, in.query), dense_like(args.of_key, in.key),
                    dense_like(args.of_log_decay, in.log_decay), dense_like(args.of_beta, in.beta)};
  return completed(plan, why_not_chunked(in, grad, facts), facts, variant);
}

}  // namespace warpsmith::linear_attention

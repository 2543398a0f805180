#include "kernels/attention/launchers.h"
#include "kernels/runtime/tensor_map.h"

namespace warpsmith::attention {
namespace {

void place(Problem& problem, void* workspace) {
  Cells& cells = problem.mask.cells;
  WorkspaceLayout::place(workspace, cells.flags, cells.bits[0], cells.bits[1]);
}

void place(Schedule& schedule, void* workspace) {
  WorkspaceLayout::place(workspace, schedule.packed, schedule.taken);
}

#if WS_HOPPER_KERNELS
// TMA knows only a tensor's edges, and a packed sequence must end at one. So a sequence is the last
// rows of a window of kWrap tokens, which the fourth axis moves. The fifth goes back by that
// window, through an overflow of 64 bits: the map cannot begin there, since TMA needs its start to
// exist. corner_of() in wgmma_tiles.cuh gives the coordinates.
Status encode(const Problem& problem, const Heads& heads, bool of_keys, int lines, TensorMap& map) {
  const int tokens = of_keys ? problem.keys : problem.queries;
  BoxedTensor tensor{
      heads.data,
      {heads.width, tokens, problem.heads / (of_keys ? problem.group : 1), problem.samples},
      {heads.token, heads.head, heads.sample},
      kPanelWidth,
      lines,
      kWrap + 1};
  if (problem.is_packed()) {
    tensor.sizes[1] = kWrap;
    tensor.outer_stride = (int64_t{1} << 33) - heads.token;
    tensor.sizes[3] = tokens + 1;
    tensor.strides[2] = heads.token;
  }
  return encode_tensor_map(tensor, map);
}

Status launch_on_hopper(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const WgmmaShape& shape = kWgmmaShapes[plan.shape];
  ForwardMaps maps{};
  WS_RETURN_IF_FAILED(encode(problem, problem.query, false, shape.rows(), maps.query));
  WS_RETURN_IF_FAILED(encode(problem, problem.key, true, shape.columns, maps.key));
  WS_RETURN_IF_FAILED(encode(problem, problem.value, true, shape.columns, maps.value));
  WS_RETURN_IF_FAILED(encode(problem, problem.output, false, kWarpRows, maps.output));
  if (const Mask& mask = problem.mask; mask.in_tiles) {
    WS_RETURN_IF_FAILED(
        encode_tensor_map({mask.data,
                           {problem.keys, problem.queries, problem.heads, problem.samples},
                           {mask.query, mask.head, mask.sample},
                           kPanelWidth,
                           shape.rows(),
                           kWrap + 1},
                          maps.bias));
  }
  WS_RETURN_IF_FAILED(shape.width <= kPanelWidth ? launch_wgmma_narrow(plan, maps, stream)
                                                 : launch_wgmma_wide(plan, maps, stream));
  return launch_merge(plan, stream);
}

Status launch_on_hopper(const GradientPlan& plan, Stream stream) {
  const GradientProblem& problem = plan.problem;
  const bool is_wide = plan.width > kWidestKeyGradients;
  const int rows = problem.by_queries.rows;
  const int queries = is_wide ? kGroupRows : rows;
  BackwardMaps maps{};
  WS_RETURN_IF_FAILED(encode(problem, problem.query, false, queries, maps.query));
  WS_RETURN_IF_FAILED(encode(problem, problem.of_output, false, queries, maps.of_output));
  WS_RETURN_IF_FAILED(encode(problem, problem.key, true, problem.by_keys.rows, maps.key));
  WS_RETURN_IF_FAILED(encode(problem, problem.value, true, problem.by_keys.rows, maps.value));
  WS_RETURN_IF_FAILED(encode(problem, problem.of_key, true, kWarpRows, maps.of_key));
  WS_RETURN_IF_FAILED(encode(problem, problem.of_value, true, kWarpRows, maps.of_value));
  if (!is_wide) return launch_wgmma(plan, maps, stream);
  WS_RETURN_IF_FAILED(encode(problem, problem.query, false, rows, maps.all_queries));
  WS_RETURN_IF_FAILED(encode(problem, problem.of_output, false, rows, maps.all_of_outputs));
  WS_RETURN_IF_FAILED(encode(problem, problem.of_query, false, kWarpRows, maps.of_query));
  return launch_wgmma_wide(plan, maps, stream);
}
#else
template <class AnyPlan>
Status launch_on_hopper(const AnyPlan& /*plan*/, Stream /*stream*/) {
  return Status::failure("attention: the library was built without 9.0a");
}
#endif

template <class AnyPlan>
Status launch_tiles(const AnyPlan& plan, Stream stream) {
  if (plan.variant == Variant::kWgmma) return launch_on_hopper(plan, stream);
  return plan.variant == Variant::kMma ? launch_mma(plan, stream) : launch_tiled(plan, stream);
}

}  // namespace

Status launch(const Plan& planned, void* workspace, Stream stream) {
  if (planned.variant == Variant::kNaive)
    return launch_naive(planned.problem, static_cast<float*>(workspace), stream);
  if (planned.blocks == 0) return {};
  if (planned.variant == Variant::kBlockDecoding) return launch_block_decoding(planned, stream);
  Plan plan = planned;
  WorkspaceLayout::place(workspace, plan.split.parts, plan.split.partials);
  if (plan.variant == Variant::kDecoding) return launch_decoding(plan, stream);
  place(plan.problem, workspace);
  place(plan.schedule, workspace);
  WS_RETURN_IF_FAILED(launch_mask_summary(plan.problem, stream));
  WS_RETURN_IF_FAILED(launch_scheduling(plan.problem, plan.schedule, plan.paging, stream));
  return launch_tiles(plan, stream);
}

Status launch(const PagedPlan& plan, void* workspace, Stream stream) {
  WS_RETURN_IF_FAILED(launch_blanks(plan, stream));
  WS_RETURN_IF_FAILED(launch(plan.few, workspace, stream));
  if (!plan.many) return {};
  return launch(*plan.many, static_cast<char*>(workspace) + plan.few.workspace_bytes, stream);
}

Status launch(const GradientPlan& planned, void* workspace, Stream stream) {
  GradientPlan plan = planned;
  GradientProblem& problem = plan.problem;
  place(problem, workspace);
  WorkspaceLayout::place(workspace, problem.terms, problem.query_sums);
  WS_RETURN_IF_FAILED(launch_mask_summary(problem, stream));
  for (Schedule* schedule : {&problem.by_queries, &problem.by_keys}) {
    place(*schedule, workspace);
    WS_RETURN_IF_FAILED(launch_scheduling(problem, *schedule, {}, stream));
  }
  WS_RETURN_IF_FAILED(launch_terms(problem, stream));
  WS_RETURN_IF_FAILED(problem.query_sums_by_element ? launch_atomic_mma(plan, stream)
                                                    : launch_tiles(plan, stream));
  return problem.query_sums_a_tile > 0 ? launch_query_gradients(problem, stream) : Status();
}

}  // namespace warpsmith::attention

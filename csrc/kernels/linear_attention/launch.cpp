#include "kernels/linear_attention/launchers.h"

namespace warpsmith::linear_attention {
namespace {

Plan with_workspace(Plan plan, void* workspace) {
  const auto at = [&](size_t offset) -> void* { return static_cast<char*>(workspace) + offset; };
  const WorkspaceLayout& layout = plan.layout;
  Problem& problem = plan.problem;
  if (problem.records == nullptr) problem.records = static_cast<Record*>(at(layout.records));
  problem.states = static_cast<StateSlab*>(at(layout.states));
  problem.of_states = at(layout.of_states);
  problem.residuals.data = at(layout.residuals);
  const auto bind = [&](Heads& heads, size_t offset) {
    if (heads.data == nullptr) heads.data = at(offset);
  };
  bind(problem.unit_query, layout.unit_query);
  bind(problem.unit_key, layout.unit_key);
  bind(problem.parts.query, layout.parts[0]);
  bind(problem.parts.key, layout.parts[1]);
  bind(problem.parts.log_decay, layout.parts[2]);
  bind(problem.parts.beta, layout.parts[3]);
  return plan;
}

Status launch_variant(const Plan& plan, Stream stream) {
#if WS_HOPPER_KERNELS
  if (plan.variant == Variant::kWgmma) return launch_wgmma(plan, stream);
#endif
  if (plan.variant != Variant::kRecurrent) return launch_chunked(plan, stream);
  return (plan.is_gradient ? launch_recurrent_gradients : launch_recurrent)(plan, stream);
}

}  // namespace

Status launch(const Plan& plan, void* workspace, Stream stream) {
  const Plan bound = with_workspace(plan, workspace);
  const Problem& problem = bound.problem;
  WS_RETURN_IF_FAILED(launch_variant(bound, stream));
  if (!plan.is_gradient) return launch_blanks(problem.sequences, {{problem.output}}, stream);
  const Summed& totals = problem.totals;
  if (problem.parts.query.data != totals.query.data)
    WS_RETURN_IF_FAILED(launch_totals(bound, stream));
  const Results results{
      {totals.query, totals.key, totals.log_decay, totals.beta, problem.of_value}};
  return launch_blanks(problem.sequences, results, stream);
}

}  // namespace warpsmith::linear_attention

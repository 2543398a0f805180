// The forward pass of recurrent.cuh. With one token a sequence it is the decoding step, which reads
// and writes each state once, so memory bandwidth bounds it.
#include "kernels/linear_attention/recurrent.cuh"

namespace warpsmith::linear_attention {

template <int Rows>
__global__ void __launch_bounds__(kRecurrentThreads, Rows == 16 ? 3 : 1)
    recurrent(const __grid_constant__ Problem problem) {
  __shared__ typename Recurrence<Rows>::Shared shared;
  ptx::await_previous_grid();
  Recurrence<Rows> own(problem, shared);
  const int64_t slot = problem.sequences.state_of(own.sequence);
  if (slot < 0)
    return write_blanks(problem, own.span, own.head, own.column - lane(), kWarpSize, slot);
  float state[Rows];
  own.load(state, problem.initial_state, slot);
  own.template each_token<false, false>([&](const Token<Rows>& token, int position) {
    own.decay(state, token);
    const float output = own.update(state, token).output;
    if (own.warp() == 0 && own.has_column())
      store_to(problem.output, own.span, position, own.head, own.column, output);
  });
  own.store(state, problem.final_state, slot);
}

Status launch_recurrent(const Plan& plan, Stream stream) {
  const bool is_narrow = recurrent_rows(plan.problem.key_width) == 16;
  return launch_kernel("linear_attention::recurrent", is_narrow ? recurrent<16> : recurrent<32>,
                       recurrent_shape(plan.problem), stream, plan.problem);
}

}  // namespace warpsmith::linear_attention

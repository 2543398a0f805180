// For short rows: those of a few elements, or of a width that vectors do not divide.
//
// The block copies many whole rows to shared memory as vectors, without regard to where each
// begins. A thread, or a few lanes, works on each row, the shortest in registers, and the results
// leave as vectors too. With 16-bit elements, the instructions for each one come close to being the
// limit.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/stage.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/own_row.cuh"

namespace warpsmith::softmax {

constexpr int kLongestOwnRow = 16;

template <class Program, bool Short>
__global__ void __launch_bounds__(kMaxThreads)
    staged(const __grid_constant__ Problem problem, Slabs slabs, RowTeam team) {
  using In = typename Program::In;
  using Out = typename Program::Out;
  using Reducer = typename Program::Reducer;
  constexpr int kInputs = Program::kInputs;
  constexpr int kBatch = 4;
  const int64_t start = int64_t{blockIdx.x} * slabs.per_block * slabs.elements();
  const int count = slabs.in_block(blockIdx.x);
  ptx::await_previous_grid();

  char* buffer = dynamic_shared<char>();
  const In* inputs[kInputs];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const In* input = static_cast<const In*>(problem.inputs[i].data) + start;
    inputs[i] = stage_in(buffer, input, count * slabs.elements());
    buffer += slabs.staging_bytes(sizeof(In));
  }
  Out* output = static_cast<Out*>(problem.output) + start;
  Out* results = staged_like(buffer, output);
  finish_staging();

  const int rows = count * slabs.inner;
  const int spacing = team.size * slabs.inner;
  for (int row = threadIdx.x; Short && row < rows; row += blockDim.x) {
    const int begin = row * slabs.length;
    OwnRow<Program, kLongestOwnRow> own;
    own.load(slabs.length, [&](int input, int i) { return inputs[input][begin + i]; });
    own.store([&](int i, Out result) { results[begin + i] = result; });
  }
  for (int round = 0; !Short && round < rows; round += team.per_block()) {
    const int row = round + team.in_block();
    const int begin = slabs.row_start(row) + team.member() * slabs.inner;
    const int end = row < rows ? slabs.row_start(row) + slabs.elements() : 0;

    auto state = Reducer::identity();
#pragma unroll 1
    for (int first = begin; first < end; first += kBatch * spacing) {
      float values[kInputs][kBatch];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int at = first + i * spacing;
          values[input][i] = at < end ? to_float(inputs[input][at]) : Program::padding();
        }
      }
      state = Program::push(state, values);
    }
    const typename Program::Map map(warp_reduce<Reducer>(state, team.size));

#pragma unroll 1
    for (int first = begin; first < end; first += kBatch * spacing) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * spacing;
        if (at < end) {
          results[at] =
              from_float<Out>(map(to_float(inputs[0][at]), to_float(inputs[kInputs - 1][at])));
        }
      }
    }
  }
  __syncthreads();
  stage_out(output, results, count * slabs.elements());
}

Status launch_staged(const Plan& plan, Stream stream) {
  const LaunchShape shape{plan.slabs.blocks(), plan.threads, plan.shared_bytes};
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    const bool is_short = plan.slabs.inner == 1 && plan.slabs.length <= kLongestOwnRow;
    return launch_kernel(
        "softmax::staged", is_short ? staged<Program, true> : staged<Program, false>,
        shape.starting_early(), stream, plan.problem, plan.slabs, RowTeam{plan.team});
  });
}

}  // namespace warpsmith::softmax

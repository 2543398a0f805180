// For classes that are not adjacent, as in a segmentation's [N, C, H, W], or are very few.
//
// Neighbouring threads take neighbouring rows, so a warp's loads of one class coalesce. Where rows
// are few, several lines of threads share the classes. Loads of single elements bound it.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/cross_entropy/programs.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::cross_entropy {

template <class Program>
__global__ void __launch_bounds__(kColumnThreads) columns(const __grid_constant__ Problem problem) {
  using T = typename Program::In;
  using Reducer = typename Program::Reducer;
  const ColumnBlock& block = problem.block;
  const int64_t index = int64_t{blockIdx.x} * block.columns() + block.column_of(threadIdx.x);
  const int64_t row = smaller(index, problem.rows - 1);
  const int line = block.line_of(threadIdx.x);
  const int classes = index < problem.rows ? static_cast<int>(problem.width) : 0;
  const rows::Source& source = problem.inputs[0];
  const T* logits = static_cast<const T*>(source.data) + source.row_start(row);
  ptx::await_previous_grid();
  const Program program(problem, row);

  // Calls visit(held, places) for this thread's classes, several at a time.
  const auto walk = [&](auto visit) {
    for (int first = line; first < classes; first += kClassesInFlight * block.down) {
      const rows::Places<1> places{0, first, block.down, classes};
      rows::Held<Program, kClassesInFlight, 1> held;
#pragma unroll
      for (int i = 0; i < kClassesInFlight; ++i) {
        held.packs[0][i] = held.padding();
        if (places.exists(i)) held.packs[0][i] = {logits[places.pack(i) * source.step]};
      }
      visit(held, places);
    }
  };

  if constexpr (Program::kReduces) {
    __shared__ typename Reducer::State scratch[kColumnThreads];
    typename Reducer::State state[1] = {Reducer::identity()};
    walk([&](const auto& held, const auto& places) {
      state[0] = program.push(state[0], held, places);
    });
    column_reduce<Reducer>(state, block, scratch);
    if (line == 0 && index < problem.rows) program.record(state[0]);
  } else {
    T* gradient = static_cast<T*>(problem.output) + problem.output_row_start(row);
    const auto map = program.map(Reducer::identity());
    walk([&](const auto& held, const auto& places) {
      held.each(places, [&](auto& x, int position) {
        map(x, position);
        gradient[position * problem.output_step] = from_float<T>(x[0][0]);
      });
    });
  }
}

Status launch_columns(const Plan& plan, Stream stream) {
  const Problem& problem = plan.problem;
  const LaunchShape shape{ceil_div(problem.rows, problem.block.columns()), problem.block.threads()};
  const auto run = [&](auto tag) {
    return launch_kernel("cross_entropy::columns", columns<typename decltype(tag)::Type>,
                         shape.starting_early(), stream, problem);
  };
  return plan.function == Function::kLoss ? dispatch_loss(plan, run)
                                          : dispatch<Gradient>(plan, run);
}

}  // namespace warpsmith::cross_entropy

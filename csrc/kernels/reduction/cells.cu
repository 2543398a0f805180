// Before and after the steps that use atomics: a thread a row clears its cell, and reads it out.
#include "device/grid.cuh"
#include "kernels/reduction/cells.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::reduction {

__global__ void clear_cells(Cell* cells, int64_t rows) {
  if (thread_in_grid() < rows) cells[thread_in_grid()] = 0;
}

template <class Reducer>
__global__ void read_cells(const __grid_constant__ Problem problem, Cell* cells) {
  const int64_t row = thread_in_grid();
  if (row < problem.rows) write_result(problem, row, read(Reducer{}, cells[row]));
}

static LaunchShape thread_per_row(const Pass& pass) {
  return {ceil_div(pass.problem.rows, pass.threads), pass.threads};
}

Status launch_clear_cells(const Pass& pass, void* cells, Stream stream) {
  return launch_kernel("reduction::clear_cells", clear_cells, thread_per_row(pass), stream,
                       static_cast<Cell*>(cells), pass.problem.rows);
}

Status launch_read_cells(const Pass& pass, void* cells, Stream stream) {
  return dispatch_ladder_reducer(pass.function, [&](auto reducer) {
    return launch_kernel("reduction::read_cells", read_cells<decltype(reducer)>,
                         thread_per_row(pass), stream, pass.problem, static_cast<Cell*>(cells));
  });
}

}  // namespace warpsmith::reduction

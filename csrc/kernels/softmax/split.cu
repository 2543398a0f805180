// For a row of any width, on any GPU: two kernels, with a block for each piece of a row.
//
// The first writes every piece's statistics; the second merges a row's and maps its piece. The
// input is read twice, so the second kernel goes backwards and meets first what the L2 cache still
// holds.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/runtime/launch.h"
#include "kernels/softmax/packed_row.cuh"

namespace warpsmith::softmax {

template <class Program>
inline constexpr int kInFlight = 4 / Program::kInputs;

template <class Program>
__global__ void __launch_bounds__(kMaxThreads)
    split_reduce(const __grid_constant__ Problem problem, typename Program::State* partials) {
  const auto [index, piece] = problem.pieces.divide(blockIdx.x);
  const PackedRow<Program, kPacksPerLine> row(problem, index, piece, threadIdx.x);
  ptx::await_previous_grid();

  auto state = Program::Reducer::identity();
  for (int first = threadIdx.x; first < row.packs(); first += kInFlight<Program> * blockDim.x) {
    state = row.template load<kInFlight<Program>>(first, blockDim.x).push(state);
  }
  if (row.has_edge()) state = row.load_edge().push(state);
  state = block_reduce<typename Program::Reducer>(state);
  if (threadIdx.x == 0) partials[blockIdx.x] = state;
}

template <class Program>
__global__ void __launch_bounds__(kMaxThreads)
    split_map(const __grid_constant__ Problem problem, typename Program::State* partials) {
  using Reducer = typename Program::Reducer;
  const auto [index, piece] = problem.pieces.divide(gridDim.x - 1 - blockIdx.x);
  const PackedRow<Program, kPacksPerLine> row(problem, index, piece, threadIdx.x);
  const int pieces = problem.pieces.value();
  ptx::await_previous_grid();

  auto state = Reducer::identity();
#pragma unroll 4
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) {
    state = Reducer::merge(state, partials[index * pieces + i]);
  }
  const typename Program::Map map(block_reduce<Reducer>(state));

  for (int first = threadIdx.x; first < row.packs(); first += kInFlight<Program> * blockDim.x) {
    row.store(row.template load<kInFlight<Program>>(first, blockDim.x), first, blockDim.x, map);
  }
  row.store_edge(row.load_edge(), map);
}

Status launch_split(const Plan& plan, void* workspace, Stream stream) {
  const LaunchShape shape =
      LaunchShape{plan.problem.rows * plan.problem.pieces.value(), plan.threads}.starting_early();
  return dispatch(plan, [&](auto program) {
    using Program = decltype(program);
    auto* partials = static_cast<typename Program::State*>(workspace);
    WS_RETURN_IF_FAILED(launch_kernel("softmax::split_reduce", split_reduce<Program>, shape, stream,
                                      plan.problem, partials));
    return launch_kernel("softmax::split_map", split_map<Program>, shape, stream, plan.problem,
                         partials);
  });
}

}  // namespace warpsmith::softmax

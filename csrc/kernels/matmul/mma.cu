// Step 6: tensor cores, through ldmatrix and mma.sync. It is the kernel for every GPU but Hopper,
// and for TF32.
//
// The ring of stages is step 5's. Each warp has 64 x 64 accumulators, as 4 x 8 tensor-core tiles.
// For every 32 bytes of K, its 8 ldmatrix feed 32 mma. It loads the next fragments before it
// multiplies the present ones, across a stage's barrier too, so the tensor cores never wait for
// shared memory.
#include "device/fragment_tile.cuh"
#include "kernels/matmul/layouts.cuh"
#include "kernels/matmul/stages.cuh"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::matmul {

constexpr MmaShape kMma = mma_shape(kCodeCapability);
constexpr int kRingBytes = kMma.shared_bytes();
constexpr int kWarpSide = 64;

template <class T>
struct Fragments {
  uint32_t left[4][4];
  uint32_t right[4][4];

  template <class AnyStage>
  WS_DEVICE void load(const AnyStage& stage, int row, int column, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) stage.a.load(left[i], row, 16 * i, k);
#pragma unroll
    for (int i = 0; i < 4; ++i) stage.b.template load</*Right=*/true>(right[i], column, 16 * i, k);
  }

  // Back and forth, so that each mma shares an operand with the one before.
  WS_DEVICE void multiply(float (&sums)[4][8][4]) const {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int turn = 0; turn < 4; ++turn) {
        const int i = j % 2 == 0 ? turn : 3 - turn;
        ptx::mma<T>(sums[i][j], left[i], right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
      }
    }
  }
};

// The accumulators go through shared memory to the epilogue, in as few turns as fit.
template <class T>
WS_DEVICE void finish(const Problem& problem, const Job& job, const float (&sums)[4][8][4], int row,
                      int column) {
  constexpr bool kFits = AccumulatorTile<kMma.rows, kMma.columns>::kBytes <= kRingBytes;
  constexpr int kRows = kFits ? kMma.rows : kWarpSide;
  using Accumulators = AccumulatorTile<kRows, kMma.columns>;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int first_row = 0; first_row < kMma.rows; first_row += kRows) {
    __syncthreads();
    if (row / kRows * kRows == first_row) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const float* pair = sums[i / 2][j] + i % 2 * 2;
          float& target =
              Accumulators::at(row % kRows + 8 * i + lane / 4, column + 8 * j + lane % 4 * 2);
          reinterpret_cast<float2&>(target) = {pair[0], pair[1]};
        }
      }
    }
    Accumulators::template finish<T, kVectorWidth<T>>(problem, job, first_row);
  }
}

template <class T, bool TransposedA, bool TransposedB>
__global__ void __launch_bounds__(kMma.threads(), kMma.blocks_an_sm)
    mma(const __grid_constant__ Problem problem) {
  if constexpr (ptx::kHasMma<T>) {
    constexpr int kDepth = kMma.depth_bytes / sizeof(T);
    constexpr int kStride = 2 * kVectorWidth<T>;
    constexpr int kParts = kDepth / kStride;
    // The last part's copies would have too little time to land.
    constexpr int kCopyParts = kParts - 1;
    using A = FragmentTile<T, kMma.rows, kDepth, TransposedA>;
    using B = FragmentTile<T, kMma.columns, kDepth, TransposedB>;
    const Job job = problem.tiling.job(blockIdx.x);
    const int row = threadIdx.x / kWarpSize / (kMma.columns / kWarpSide) * kWarpSide;
    const int column = threadIdx.x / kWarpSize % (kMma.columns / kWarpSide) * kWarpSide;
    StageLoader<A, TransposedA, B, TransposedB, kMma.threads()> loader(problem, job);
    auto* const ring = dynamic_shared<Stage<A, B>>();
    ptx::await_previous_grid();

#pragma unroll 1
    for (int step = 0; step < kMma.stages - 1; ++step) loader.fetch(ring[step]);
    prefetch_residual<T>(problem, job);
    float sums[4][8][4] = {};
    Fragments<T> fragments[2];
    int current = 0;
    int last = kMma.stages - 1;
    // One barrier says both that the current stage has landed and that all warps have left the
    // last.
    const auto enter_stage = [&] {
      ptx::wait_for_copy_groups<kMma.stages - 2>();
      __syncthreads();
      fragments[0].load(ring[current], row, column, 0);
      loader.fetch(ring[last], 0, kCopyParts);
    };
    enter_stage();
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        fragments[part % 2].load(ring[current], row, column, part * kStride);
        if (part < kCopyParts) loader.fetch(ring[last], part, kCopyParts);
        fragments[1 - part % 2].multiply(sums);
      }
      last = current;
      current = current + 1 == kMma.stages ? 0 : current + 1;
      enter_stage();
      fragments[1].multiply(sums);
    }
    // The last steps fetched past the job's end, which spares the loop a branch.
    ptx::wait_for_copies();
    finish<T>(problem, job, sums, row, column);
  }
}

Status launch_mma(const Plan& plan, Stream stream) {
  const MmaShape built = mma_shape(plan.shape);
  const LaunchShape shape{plan.blocks, built.threads(), built.shared_bytes()};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    return with_layouts(plan.problem, [&](auto a, auto b) {
      using T = typename decltype(tag)::Type;
      return launch_kernel("matmul::mma", mma<T, decltype(a)::value, decltype(b)::value>,
                           shape.starting_early(), stream, plan.problem);
    });
  });
}

}  // namespace warpsmith::matmul

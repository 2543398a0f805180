// The main loop of mma.cuh for operands that go to shared memory as they are.
//
// Each warp has 64 x 64 accumulators, as 4 x 8 tensor-core tiles. For every 32 bytes of K, its 8
// ldmatrix feed 32 mma. It loads the next fragments before it multiplies the present ones, across a
// stage's barrier too, so the tensor cores never wait for shared memory.
#pragma once

#include "device/fragment_tile.cuh"
#include "kernels/matmul/mma.cuh"
#include "kernels/matmul/stages.cuh"

namespace warpsmith::matmul {

constexpr MmaShape kMma = mma_shape(kCodeCapability);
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

template <class T, bool TransposedA, bool TransposedB,
          template <class, bool, class, bool, int> class Loader = StageLoader>
class MmaMainloop {
 public:
  using Operands = NoOperands;
  using Accumulators = float[4][8][4];
  static constexpr bool kIsSupported = ptx::kHasMma<T>;
  static constexpr int kRows = kMma.rows;
  static constexpr int kThreads = kMma.threads();
  static constexpr int kBlocksAnSm = kMma.blocks_an_sm;
  static constexpr int kRingBytes = kMma.shared_bytes();

  template <class Problem, class Job>
  WS_DEVICE MmaMainloop(const Problem& problem, NoOperands /*operands*/, const Job& job)
      : row_(threadIdx.x / kWarpSize / (kMma.columns / kWarpSide) * kWarpSide),
        column_(threadIdx.x / kWarpSize % (kMma.columns / kWarpSide) * kWarpSide),
        loader_(problem, job) {}

  template <class Problem, class Loading>
  WS_DEVICE void multiply(const Problem& /*problem*/, const Job& job, Accumulators& sums,
                          Loading while_loading) {
    constexpr int kStride = 2 * kVectorWidth<T>;
    constexpr int kParts = kDepth / kStride;
    // The last part's copies would have too little time to land.
    constexpr int kCopyParts = kParts - 1;
    auto* const ring = dynamic_shared<Stage<A, B>>();
#pragma unroll 1
    for (int step = 0; step < kMma.stages - 1; ++step) loader_.fetch(ring[step]);
    while_loading();
    Fragments<T> fragments[2];
    int current = 0;
    int last = kMma.stages - 1;
    // One barrier says both that the current stage has landed and that all warps have left the
    // last.
    const auto enter_stage = [&] {
      ptx::wait_for_copy_groups<kMma.stages - 2>();
      __syncthreads();
      fragments[0].load(ring[current], row_, column_, 0);
      loader_.fetch(ring[last], 0, kCopyParts);
    };
    enter_stage();
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        fragments[part % 2].load(ring[current], row_, column_, part * kStride);
        if (part < kCopyParts) loader_.fetch(ring[last], part, kCopyParts);
        fragments[1 - part % 2].multiply(sums);
      }
      last = current;
      current = current + 1 == kMma.stages ? 0 : current + 1;
      enter_stage();
      fragments[1].multiply(sums);
    }
    // The last steps fetched past the job's end, which spares the loop a branch.
    ptx::wait_for_copies();
  }

  template <class Tile>
  WS_DEVICE void write(const Accumulators& sums, int first_row) const {
    write_warp_tile<Tile>(sums, row_, column_, first_row);
  }

 private:
  static constexpr int kDepth = kMma.depth_bytes / sizeof(T);
  using A = FragmentTile<T, kMma.rows, kDepth, TransposedA>;
  using B = FragmentTile<T, kMma.columns, kDepth, TransposedB>;

  int row_;
  int column_;
  Loader<A, TransposedA, B, TransposedB, kThreads> loader_;
};

// All of the tile at once, where the ring has room for it. That depends on the architecture, so it
// must stay out of a kernel's template arguments, which the host and the device must agree on.
constexpr int kMmaEpilogueRows =
    kMma.shared_bytes() >= 4 * kMma.rows * kMma.columns ? kMma.rows : kWarpSide;

}  // namespace warpsmith::matmul

// The Hopper kernel's epilogue for groups. A warpgroup writes a box of results to shared memory,
// and TMA takes it from there, without the rows that belong to the next group.
#pragma once

#include "device/ptx/matrix_move.cuh"
#include "kernels/experts/gate.cuh"
#include "kernels/experts/wgmma_mainloop.cuh"

namespace warpsmith::experts {

template <class T, class S, bool IsGradient>
class GroupedEpilogue {
 public:
  static WS_DEVICE void prepare(const WgmmaParams& params) {
    if (threadIdx.x == 0) ptx::tma_prefetch_map(params.output);
  }
  static WS_DEVICE void drain() { ptx::tma_wait_for_sources(); }

  WS_DEVICE GroupedEpilogue(const WgmmaParams& params, const GroupJob& job, char* stagings,
                            char* /*staging*/, int warp)
      : params_(params),
        problem_(params.problem),
        job_(job),
        staging_(stagings + warp / 4 * kStagingBytes),
        warp_(warp) {}

  WS_DEVICE bool is_outside() const {
    const int rows = IsGradient ? problem_.m - job_.row : job_.count;
    return S::group_row(warp_) >= rows || job_.column >= problem_.columns();
  }

  WS_DEVICE void finish(typename S::Accumulators& sums) {
    if constexpr (!IsGradient) {
      if (problem_.gated || problem_.bias != nullptr || problem_.is_spoiled(job_))
        return finish_in_turns(sums);
    }
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const bool is_transposed = IsGradient && problem_.is_transposed;
      open_box();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Part values;
        ptx::read_part(sums, 2 * box + half, values);
        is_transposed ? stage<true>(values, half) : stage(values, half);
      }
      const int row = job_.row + S::group_row(warp_);
      send_box(params_.output, !IsGradient     ? corner_of(column_of(box))
                               : is_transposed ? ptx::Corner{row, column_of(box), job_.batch, 0}
                                               : ptx::Corner{column_of(box), row, job_.batch, 0});
    }
  }

 private:
  // A thread's sums in half of a box's columns.
  static constexpr int kPartColumns = kBoxSide / 2;
  using Part = float[kPartColumns / 2];
  static constexpr int kBoxes = S::kColumns / kBoxSide;

  static WS_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  WS_DEVICE int column_of(int box) const { return job_.column + box * kBoxSide; }
  // In a ragged map (shapes.h).
  WS_DEVICE ptx::Corner corner_of(int column, int half = 0) const {
    const int row = S::group_row(warp_);
    const int kept = smaller(larger(job_.count - row, 0), kBoxSide);
    return {column, kBoxSide - kept, job_.first + row + kept, half};
  }

  // With the bias.
  WS_DEVICE void read(typename S::Accumulators& sums, int part, Part& values) const {
    ptx::read_part(sums, part, values);
    if (__builtin_expect(problem_.bias == nullptr && !problem_.is_spoiled(job_), 1)) return;
    const int first = problem_.column_of(job_, part * kPartColumns) + lane() % 4 * 2;
    const T* bias = static_cast<const T*>(problem_.bias) + int64_t{job_.batch} * problem_.n + first;
    const int count = job_.batch < problem_.groups ? problem_.n - first : 0;
    const auto absent =
        Pack<T, 2>::filled(from_float<T>(problem_.is_spoiled(job_) ? not_a_number() : 0));
#pragma unroll
    for (int i = 0; i < kPartColumns / 8; ++i) {
      float pair[2];
      widen(8 * i < count ? load_pack<2>(bias + 8 * i) : absent, pair);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[4 * i + j] += pair[j % 2];
    }
  }

  // Rolled loops, which keep the code short. Two boxes of sums make one of gated results.
  WS_DEVICE void finish_in_turns(typename S::Accumulators& sums) {
    const bool is_plain = !problem_.gated;
#pragma unroll 1
    for (int box = is_plain || problem_.kept != nullptr ? 0 : kBoxes; box < kBoxes; ++box) {
      open_box();
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        Part values;
        read(sums, 2 * box + half, values);
        stage(values, half);
      }
      const bool is_up = problem_.is_split() && box >= kBoxes / 2;
      send_box(is_plain ? params_.output : params_.kept,
               corner_of(column_of(is_up ? box - kBoxes / 2 : box), is_up));
    }
    if (is_plain) return;
    const bool interleaved = problem_.gate.interleaved;
#pragma unroll 1
    for (int result = 0; result < kBoxes / 2; ++result) {
      const int box = result << int{interleaved};
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const int part = 2 * box + (half << int{interleaved});
        Part gates;
        Part ups;
        read(sums, part, gates);
        read(sums, part + (interleaved ? 1 : kBoxes), ups);
        if (interleaved) separate(gates, ups);
        apply_gate<T>(problem_.gate, gates, ups);
        if (interleaved) restore_order(gates);
        if (half == 0) open_box();
        stage(gates, half);
      }
      send_box(params_.output, corner_of(column_of(box) >> int{interleaved}));
    }
  }

  // Separated sums leave lane t of a quad with columns t and t + 4 of each eight, and stmatrix
  // wants 2 t and the next.
  static WS_DEVICE void restore_order(Part& values) {
#pragma unroll
    for (int first = 0; first < kPartColumns / 2; first += 4) {
      const float* own = values + first;
      const auto apart = narrow<T>({own[0], own[2], own[1], own[3]});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pack<T, 2> pair{
            __shfl_sync(0xffffffffU, apart.words[i / 2], lane() % 2 * 2 + i % 2, 4)};
        values[first + i] = to_float(lane() % 4 < 2 ? pair[0] : pair[1]);
      }
    }
  }

  // The GEMM keeps barriers 1 and 2 for itself.
  WS_DEVICE void meet() const { ptx::barrier_wait(3 + warp_ / 4, kWarpgroupSize); }

  WS_DEVICE void open_box() const {
    if (warp_ % 4 == 0) ptx::tma_wait_for_sources<1>();
    meet();
  }

  template <bool Transposed = false>
  WS_DEVICE void stage(const Part& values, int half) const {
#pragma unroll
    for (int i = 0; i < kPartColumns / 16; ++i) {
      const int sixteen = half * (kPartColumns / 16) + i;
      const int line =
          Transposed ? 16 * sixteen + lane() / 16 * 8 + lane() % 8 : warp_ % 4 * 16 + lane() % 16;
      const int vector = Transposed ? warp_ % 4 * 2 + lane() / 8 % 2 : 2 * sixteen + lane() / 16;
      const float* s = values + 8 * i;
      ptx::store_matrices<Transposed>(
          staging_ + slot_ + line * kSwizzledLineBytes + swizzle(vector, line) * kVectorBytes,
          narrow<T>({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]}).words);
    }
  }

  // A job has an even number of boxes, so each begins with the first slot.
  WS_DEVICE void send_box(const TensorMap& map, ptx::Corner corner) {
    ptx::tma_fence_shared_writes();
    meet();
    if (warp_ % 4 == 0 && ptx::is_elected()) ptx::tma_store(map, corner, staging_ + slot_);
    slot_ ^= kBoxBytes;
  }

  const WgmmaParams& params_;
  const Problem& problem_;
  const GroupJob& job_;
  char* staging_;
  int warp_;
  int slot_ = 0;
};

}  // namespace warpsmith::experts

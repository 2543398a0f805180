// The ways in which a thread of the columns kernel moves its N columns at one position.
//
//   Access(problem, layout, thread)    `thread` counts across the whole tensor
//   row, shift                         its first column is `shift` elements past that row's
//   read(input, address)               starts the loads
//   copy(input, address, slot)         the same, to shared memory, if kCopies
//   settle(address, pack)              turns what either of them gave into the columns
//   write(address, pack)
#pragma once

#include "device/ptx/async_copy.cuh"
#include "device/unaligned.cuh"
#include "kernels/softmax/programs.cuh"

namespace warpsmith::softmax {

// Adjacent and aligned: one vector.
template <class Program>
struct PackedColumns {
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int N = Program::kPackWidth;
  static constexpr bool kIsBuilt = true;
  static constexpr bool kCopies = true;

  int64_t row;
  static constexpr int shift = 0;

  WS_DEVICE PackedColumns(const Problem&, const ColumnLayout&, int64_t thread) : row(thread * N) {}

  WS_DEVICE Pack<In, N> read(int, const In* from) const { return load_pack<N>(from); }
  WS_DEVICE void copy(int, const In* from, Pack<In, N>* slot) const {
    ptx::copy_async(slot, reinterpret_cast<const Pack<In, N>*>(from));
  }
  WS_DEVICE void settle(const In*, Pack<In, N>&) const {}
  WS_DEVICE void write(Out* to, const Pack<Out, N>& pack) const { store_pack(to, pack); }
};

// Adjacent, with a different alignment at each position. Writing part of a 32-byte sector costs far
// more than writing all of it, so neighbouring warps overlap by a sector's worth of columns, and at
// each position a warp writes only whole sectors. Lanes load and store aligned vectors, and shift
// them through their neighbours; the last lane is there only to be a neighbour.
template <class Program>
class StaggeredColumns {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int N = Program::kPackWidth;
  // Quarters of float32 are mostly whole sectors already, and measured 10% faster on an H200.
  static constexpr bool kIsBuilt = sizeof(Out) == 2;
  static constexpr bool kCopies = true;

  int64_t row;
  int64_t shift;

  WS_DEVICE StaggeredColumns(const Problem& problem, const ColumnLayout& layout, int64_t thread)
      : problem_(problem) {
    const auto [run_start, place] = layout.cut[thread / kWarpSize];
    row = run_start;
    shift = place + from_place();
    before_ = smaller<int64_t>(shift, 0);
    left_ = smaller<int64_t>(layout.cut.run - shift, 2 * N);
  }

  WS_DEVICE Pack<In, N> read(int input, const In* from) const {
    from -= past_boundary<N>(from);
    const Extent<In> memory = extent(input);
    return memory.holds(from, N) ? load_pack<N>(from) : memory.template clipped<N>(from);
  }
  WS_DEVICE void copy(int input, const In* from, Pack<In, N>* slot) const {
    from -= past_boundary<N>(from);
    if (extent(input).holds(from, N)) {
      ptx::copy_async(slot, reinterpret_cast<const Pack<In, N>*>(from));
    } else {
      *slot = extent(input).template clipped<N>(from);
    }
  }
  WS_DEVICE void settle(const In* from, Pack<In, N>& pack) const {
    pack = shift_across_lanes(pack, past_boundary<N>(from));
  }

  WS_DEVICE void write(Out* to, const Pack<Out, N>& pack) const {
    const int skip = -past_boundary<N>(to) & (N - 1);
    const Pack<Out, N> aligned = shift_across_lanes(pack, skip);
    to += skip;

    const int sector_start = from_place() + skip - past_boundary<kSector>(to);
    if (sector_start <= -kSector || sector_start > staggered_columns(N, kSector) - kSector) return;
    if (before_ + skip >= 0 && skip + N <= left_) return store_pack(to, aligned);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (before_ + skip + i >= 0 && skip + i < left_) to[i] = aligned[i];
    }
  }

 private:
  static constexpr int kSector = kSectorBytes / sizeof(Out);

  // Columns from the start of this warp's tile to this lane's first.
  static WS_DEVICE int from_place() {
    return static_cast<int>(threadIdx.x % kWarpSize) * N - kSector;
  }

  WS_DEVICE Extent<In> extent(int input) const {
    return {problem_.inputs[input].data, problem_.inputs[input].span};
  }

  const Problem& problem_;
  int before_;  // negative if this lane's columns begin before the run does
  int left_;    // columns from this lane's first to the end of the run
};

// Any strides: an element at a time, from the four Quarters.
template <class Program>
class QuarterColumns {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  static constexpr int N = Quarters::kColumns;
  static constexpr bool kIsBuilt = true;
  static constexpr bool kCopies = false;

  int64_t row;
  static constexpr int shift = 0;

  WS_DEVICE QuarterColumns(const Problem& problem, const ColumnLayout& layout, int64_t thread) {
    const ColumnSet own = layout.quarters.of_thread(thread);
    row = own.first;
    output_gap_ = own.gap * problem.output_row_gap;
#pragma unroll
    for (int i = 0; i < Program::kInputs; ++i) gaps_[i] = own.gap * problem.inputs[i].row_gap;
  }

  WS_DEVICE Pack<In, N> read(int input, const In* from) const {
    return gather_pack<N>(from, gaps_[input]);
  }
  WS_DEVICE void settle(const In*, Pack<In, N>&) const {}
  WS_DEVICE void write(Out* to, const Pack<Out, N>& pack) const {
#pragma unroll
    for (int i = 0; i < N; ++i, to += output_gap_) *to = pack[i];
  }

 private:
  int64_t gaps_[Program::kInputs];
  int64_t output_gap_;
};

}  // namespace warpsmith::softmax

// One thread's share of several columns: some of their positions, evenly spaced.
#pragma once

#include "kernels/softmax/column_access.cuh"
#include "kernels/softmax/held.cuh"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

template <class Program, class Access>
class ColumnShare {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  using State = typename Program::State;
  static constexpr int N = Access::N;
  static constexpr int kInputs = Program::kInputs;
  static constexpr int kBatch = 4 / kInputs;
  static constexpr int kKeepBatch = kBatch * 3 / 2;
  using Stored = Pack<In, N>;

  WS_DEVICE ColumnShare(const Problem& problem, const Access& access, int64_t first, int spacing,
                        int count)
      : access_(access), column_(problem, access.row), count_(count) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      column_.inputs[i] += first * column_.steps[i] + access.shift;
      column_.steps[i] *= spacing;
    }
    column_.output += first * column_.output_step + access.shift;
    column_.output_step *= spacing;
  }

  // Copies the share to this thread's own slots in `tile`, for the `Kept` passes to read.
  WS_DEVICE void keep_in(Stored* tile) {
    kept_ = tile + threadIdx.x;
    if constexpr (Access::kCopies) {
      for_each_slot([&](int input, const In* from, Stored* to) { access_.copy(input, from, to); });
      ptx::wait_for_copies();
      for_each_slot([&](int, const In* from, Stored* pack) { access_.settle(from, *pack); });
    } else {
#pragma unroll 1
      for (int first = 0; first < count_; first += kKeepBatch) {
        const auto held = load<false, kKeepBatch>(first);
#pragma unroll
        for (int i = 0; i < kKeepBatch * kInputs; ++i) {
          const int position = first + i / kInputs;
          if (position < count_)
            *slot(i % kInputs, position) = held.packs[i % kInputs][i / kInputs];
        }
      }
    }
  }

  template <bool Kept>
  WS_DEVICE void push(State (&states)[N]) const {
#pragma unroll 1
    for (int first = 0; first < count_; first += kBatch) {
      load<Kept, kBatch>(first).push_each(states);
    }
  }

  // Backwards, since what was read last is the most likely to be in a cache.
  template <bool Kept>
  WS_DEVICE void write(const State (&states)[N]) const {
    constexpr int kCount = Kept ? 1 : kBatch;
    typename Program::Map maps[N];
#pragma unroll
    for (int column = 0; column < N; ++column) maps[column] = typename Program::Map(states[column]);
#pragma unroll(Kept ? 2 : 1)
    for (int first = (count_ + kCount - 1) / kCount * kCount - kCount; first >= 0;
         first -= kCount) {
      const auto held = load<Kept, kCount>(first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto results = held.mapped_each(i, maps);
        if (first + i < count_) {
          access_.write(column_.output + (first + i) * column_.output_step, results);
        }
      }
    }
  }

 private:
  WS_DEVICE Stored* slot(int input, int position) const {
    return kept_ + (position * kInputs + input) * blockDim.x;
  }

  template <class Visit>
  WS_DEVICE void for_each_slot(Visit visit) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const In* from = column_.inputs[input];
      for (int i = 0; i < count_; ++i, from += column_.steps[input])
        visit(input, from, slot(input, i));
    }
  }

  // Past the end it visits the last position again, so that no branch parts the loads.
  template <int Count, class Visit>
  WS_DEVICE void for_each_in_batch(int first, Visit visit) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const In* from = column_.inputs[input] + first * column_.steps[input];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        visit(input, i, from);
        if (first + i + 1 < count_) from += column_.steps[input];
      }
    }
  }

  template <bool Kept, int Count>
  WS_DEVICE auto load(int first) const {
    Held<Program, Count, N> held;
    if constexpr (!Kept) {
      for_each_in_batch<Count>(first, [&](int input, int i, const In* from) {
        held.packs[input][i] = access_.read(input, from);
      });
    }
    for_each_in_batch<Count>(first, [&](int input, int i, const In* from) {
      Stored& pack = held.packs[input][i];
      const bool exists = i == 0 || first + i < count_;
      if constexpr (Kept) {
        pack = held.padding();
        if (exists) pack = *slot(input, first + i);
      } else {
        access_.settle(from, pack);
        if (!exists) pack = held.padding();
      }
    });
    return held;
  }

  Access access_;
  ScalarRow<Program> column_;
  int count_;
  Stored* kept_ = nullptr;
};

}  // namespace warpsmith::softmax

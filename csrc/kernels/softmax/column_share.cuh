// One thread's share of several columns: some of their positions, evenly spaced.
#pragma once

#include "device/ptx/async_copy.cuh"
#include "kernels/softmax/packed_row.cuh"
#include "kernels/softmax/scalar_row.cuh"

namespace warpsmith::softmax {

// The columns are adjacent and move as one vector if `Packed`, and are otherwise Quarters.
template <class Program, bool Packed>
class ColumnShare {
 public:
  using In = typename Program::In;
  using Out = typename Program::Out;
  using State = typename Program::State;
  static constexpr int N = Packed ? Program::kPackWidth : Quarters::kColumns;
  static constexpr int kInputs = Program::kInputs;
  static constexpr int kBatch = 4 / kInputs;
  using Stored = Pack<In, N>;

  WS_DEVICE ColumnShare(const Problem& problem, ColumnSet columns, int64_t first, int spacing,
                        int count)
      : column_(problem, columns.first),
        output_gap_(columns.gap * problem.output_row_gap),
        count_(count) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      column_.inputs[i] += first * column_.steps[i];
      column_.steps[i] *= spacing;
      gaps_[i] = columns.gap * problem.inputs[i].row_gap;
    }
    column_.output += first * column_.output_step;
    column_.output_step *= spacing;
  }

  // Copies the share to this thread's own slots in `tile`, for the `Kept` passes to read.
  WS_DEVICE void keep_in(Stored* tile) {
    kept_ = tile + threadIdx.x;
    if constexpr (Packed) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const In* from = column_.inputs[input];
        for (int i = 0; i < count_; ++i, from += column_.steps[input]) {
          ptx::copy_async(slot(input, i), reinterpret_cast<const Stored*>(from));
        }
      }
      ptx::wait_for_copies();
    } else {
#pragma unroll 1
      for (int first = 0; first < count_; first += 2 * kBatch) {
        const auto held = load<false, 2 * kBatch>(first);
#pragma unroll
        for (int i = 0; i < 2 * kBatch * kInputs; ++i) {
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
      const auto held = load<Kept, kBatch>(first);
      float values[N][kInputs][kBatch];
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float across[N];
          widen(held.packs[input][i], across);
#pragma unroll
          for (int column = 0; column < N; ++column) values[column][input][i] = across[column];
        }
      }
#pragma unroll
      for (int column = 0; column < N; ++column) {
        states[column] = Program::push(states[column], values[column]);
      }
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
        float x[N];
        float y[N];
        widen(held.packs[0][i], x);
        widen(held.packs[kInputs - 1][i], y);
#pragma unroll
        for (int column = 0; column < N; ++column) x[column] = maps[column](x[column], y[column]);
        if (first + i < count_) store(first + i, narrow<Out>(x));
      }
    }
  }

 private:
  WS_DEVICE Stored* slot(int input, int position) const {
    return kept_ + (position * kInputs + input) * blockDim.x;
  }

  template <bool Kept, int Count>
  WS_DEVICE auto load(int first) const {
    Held<Program, Count, N> held;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const In* from = column_.inputs[input] + first * column_.steps[input];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        Stored& pack = held.packs[input][i];
        if constexpr (!Kept && !Packed) {
          // Past the end it reads the last position again, so that no branch parts the loads.
          pack = gather_pack<N>(from, gaps_[input]);
          if (first + i >= count_) pack = held.padding();
          if (first + i + 1 < count_) from += column_.steps[input];
        } else {
          pack = held.padding();
          if (i == 0 || first + i < count_)
            pack = Kept ? *slot(input, first + i) : load_pack<N>(from);
          from += column_.steps[input];
        }
      }
    }
    return held;
  }

  WS_DEVICE void store(int position, const Pack<Out, N>& pack) const {
    Out* to = column_.output + position * column_.output_step;
    if constexpr (Packed) {
      store_pack(to, pack);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i, to += output_gap_) *to = pack[i];
    }
  }

  ScalarRow<Program> column_;
  int64_t gaps_[kInputs];
  int64_t output_gap_;
  int count_;
  Stored* kept_ = nullptr;
};

}  // namespace warpsmith::softmax

// Thread scope: a whole vector of neighbouring positions from a strided tensor. A read's
// constructor issues its loads and get() waits for them, so a thread that constructs several has
// them all in flight together.
#pragma once

#include "core/indexer.h"
#include "device/unaligned.cuh"

namespace warpsmith {

// For a source that vectors fit, and a walk that is a whole number of them.
template <class T>
class FittedRead {
 public:
  FittedRead() = default;

  template <class Position>
  WS_DEVICE FittedRead(const StridedSource& source, Position first, Position /*count*/) {
    const T* data = static_cast<const T*>(source.data);
    data += source.fit == VectorFit::kDense ? first : source.index.at(first);
    if (source.fit == VectorFit::kRepeated) {
      pack_ = Pack<T>::filled(*data);
    } else {
      pack_ = load_pack<kVectorWidth<T>>(data);
    }
  }

  WS_DEVICE Pack<T> get() const { return pack_; }

 private:
  Pack<T> pack_;
};

// For any source. From the best case to the worst:
//   adjacent and aligned      one vector load
//   adjacent, not aligned     the two aligned vectors that it straddles, shifted into place
//   one repeated element      one load, or two at the end of a run
//   within a plane            a load an element, stepping from each to the next
//   anything else             a load and a full index calculation an element
template <class T>
class StridedRead {
 public:
  static constexpr int N = kVectorWidth<T>;

  StridedRead() = default;

  // The walk starts at offset `origin` and has `count` positions. Those past its end are not read,
  // and their values mean nothing.
  template <class Position>
  WS_DEVICE StridedRead(const StridedSource& source, Position first, Position count,
                        int64_t origin = 0) {
    const RunIndexer& index = source.index;
    const T* data = static_cast<const T*>(source.data);
    if (source.fit == VectorFit::kDense && origin == 0 && first + N <= count) {
      read_.low = load_pack<N>(data + first);
      return;
    }
    const auto [run, column] = index.run.divide_as(first);
    const T* start = data + (origin + index.runs.at(run) + column * index.step);
    const Position left_in_run = static_cast<Position>(index.run.value()) - column;

    if (!source.short_runs && left_in_run >= N && index.step == 1 &&
        Straddle<T>::fits(start, {data, source.span})) {
      read_.load(start);
    } else if (index.step == 0 && index.run.value() >= N) {
      const T own = *start;
      const Position next = first + left_in_run;
      const T other =
          left_in_run < N && next < count ? data[origin + index.runs.at(Position{run + 1})] : own;
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = i < left_in_run ? own : other;
      read_.low = Pack<T>::of(elements);
    } else if (index.plane.divide_as(first).remainder + N <=
               static_cast<Position>(index.plane.value())) {
      read_.low = step_through(start, index, smaller<Position>(left_in_run, N));
    } else {
      read_.low = index_each(data + origin, index, first, count);
    }
  }

  WS_DEVICE Pack<T> get() const { return read_.template get<true>(); }

 private:
  static WS_DEVICE Pack<T> step_through(const T* pointer, const RunIndexer& index, int left) {
    const int run = smaller<int64_t>(index.run.value(), N);
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      elements[i] = *pointer;
      const bool run_ends = --left == 0;
      pointer += run_ends ? index.jump : index.step;
      left = run_ends ? run : left;
    }
    return Pack<T>::of(elements);
  }

  // Rolled, to keep this rare path short: each element is shifted in from the top.
  template <class Position>
  static WS_DEVICE Pack<T> index_each(const T* data, const RunIndexer& index, Position first,
                                      Position count) {
    T elements[N] = {};
#pragma unroll 1
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 0; j + 1 < N; ++j) elements[j] = elements[j + 1];
      elements[N - 1] = data[index.at(smaller<Position>(first + i, count - 1))];
    }
    return Pack<T>::of(elements);
  }

  Straddle<T> read_;
};

// Stores the part of `pack` that lies before `count`. `data + first` is aligned.
template <class T, int N, class Position>
WS_DEVICE void store_clipped(T* data, Position first, Position count, const Pack<T, N>& pack) {
  if (first + N <= count) {
    store_pack(data + first, pack);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first + i < count) data[first + i] = pack[i];
  }
}

}  // namespace warpsmith

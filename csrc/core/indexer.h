// From a position in a walk over a tensor to an offset in memory, without a division instruction.
#pragma once

#include "core/portable.h"

namespace warpsmith {

// A position is an int64_t or, in about half the instructions, a uint32_t below this.
inline constexpr int64_t kShortPositions = int64_t{1} << 31;

template <class Position>
struct Division {
  Position quotient;
  Position remainder;
};
using QuotientRemainder = Division<int64_t>;

// Divides by a number known at launch with a multiply and a shift (Granlund and Montgomery's
// method). A GPU has no integer divider, and the compiler's routine is about five times as long.
// Exact for numerators from 0 to 2^63 - 1.
class Divisor {
 public:
  Divisor() = default;
#ifndef __CUDACC_RTC__
  // 0, the size of an empty axis, is taken as 1.
  explicit Divisor(int64_t value) : value_(larger<int64_t>(value, 1)) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(value_)) ++shift_;
    const __uint128_t excess = (uint64_t{1} << shift_) - value_;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value_) + 1;
  }
#endif

  WS_HOST_DEVICE int64_t value() const { return value_; }

  WS_HOST_DEVICE QuotientRemainder divide(int64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, multiplier_);
#else
    const auto high = static_cast<uint64_t>((static_cast<__uint128_t>(n) * multiplier_) >> 64);
#endif
    const auto quotient = static_cast<int64_t>((high + n) >> shift_);
    return {quotient, n - quotient * value_};
  }

  template <class Position>
  WS_HOST_DEVICE Division<Position> divide_as(Position n) const {
    if constexpr (sizeof(Position) == 8) {
      return divide(n);
    } else {
      const uint64_t low = uint64_t{n} * static_cast<uint32_t>(multiplier_);
      const auto high = static_cast<uint32_t>(
          (uint64_t{n} * static_cast<uint32_t>(multiplier_ >> 32) + (low >> 32)) >> 32);
      const auto quotient = static_cast<uint32_t>(uint64_t{high + n} >> shift_);
      return {quotient, n - quotient * static_cast<uint32_t>(value_)};
    }
  }

 private:
  int64_t value_ = 1;
  uint64_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

inline constexpr int kMaxAxes = 8;

// The outermost axis needs no division, so a walk along one axis costs one multiply.
struct Indexer {
  int inner_axes = 0;
  int64_t outer_stride = 0;
  Divisor sizes[kMaxAxes - 1];  // fastest first
  int64_t strides[kMaxAxes - 1] = {};

  WS_HOST_DEVICE int64_t operator()(int64_t position) const { return at(position); }

  template <class Position>
  WS_HOST_DEVICE int64_t at(Position position) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < inner_axes; ++axis) {
      const auto split = sizes[axis].divide_as(position);
      offset += split.remainder * strides[axis];
      position = split.quotient;
    }
    return offset + position * outer_stride;
  }
};

// An Indexer with its fastest axis, the run, kept apart, so that a thread that wants neighbouring
// positions finds the first and steps to the rest.
struct RunIndexer {
  Divisor run;
  int64_t step = 0;  // between neighbours in a run
  Indexer runs;      // the offset of each run's first element
  Divisor plane;     // positions in the two fastest axes together
  int64_t jump = 0;  // from a run's last element to the first of the next run in its plane

  WS_HOST_DEVICE int64_t operator()(int64_t position) const { return at(position); }

  template <class Position>
  WS_HOST_DEVICE int64_t at(Position position) const {
    const auto split = run.divide_as(position);
    return runs.at(split.quotient) + split.remainder * step;
  }
};

// How the 16-byte vectors of a walk lie in memory, from the worst case to the best.
enum class VectorFit : uint8_t {
  kNone,
  kRepeated,  // each is one element, broadcast
  kAligned,   // each is adjacent elements on a 16-byte boundary
  kDense,     // and they follow each other, so that position is offset
};

// An input that is read where it lies, whatever its strides.
struct StridedSource {
  const void* data = nullptr;
  VectorFit fit = VectorFit::kNone;
  // Nearly every warp meets the end of a run, so all its lanes may as well take that path.
  bool short_runs = false;
  int64_t span = 0;  // elements that may be read from `data` on
  RunIndexer index;
};

}  // namespace warpsmith

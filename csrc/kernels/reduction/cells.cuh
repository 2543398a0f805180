// The first three steps combine results with atomics, in one 64-bit cell a row that starts as 0.
#pragma once

#include "kernels/reduction/results.cuh"

namespace warpsmith::reduction {

using Cell = unsigned long long;  // the type that atomicMax takes

// There is no atomic maximum of floats, but their bits can be made to sort as unsigned integers.
WS_DEVICE uint32_t sortable_bits(float x) {
  if (isnan(x)) return 0xffffffffU;
  const uint32_t bits = __float_as_uint(x + 0.0F);  // -0 equals +0
  return (bits & 0x80000000U) ? ~bits : bits | 0x80000000U;
}

WS_DEVICE float from_sortable_bits(uint32_t bits) {
  return __uint_as_float((bits & 0x80000000U) ? bits & 0x7fffffffU : ~bits);
}

WS_DEVICE void combine(Sum, Cell* cell, float sum) {
  atomicAdd(reinterpret_cast<float*>(cell), sum);
}
WS_DEVICE float read(Sum, Cell cell) {
  return __uint_as_float(static_cast<uint32_t>(cell));
}

WS_DEVICE void combine(Max, Cell* cell, float max) {
  atomicMax(cell, Cell{sortable_bits(max)});
}
WS_DEVICE float read(Max, Cell cell) {
  return from_sortable_bits(static_cast<uint32_t>(cell));
}

// The value above the inverted position: of equal values, the first is then the largest.
WS_DEVICE void combine(ArgMax, Cell* cell, ArgMax::State best) {
  atomicMax(cell, Cell{sortable_bits(best.value)} << 32 | ~static_cast<uint32_t>(best.position));
}
WS_DEVICE ArgMax::State read(ArgMax, Cell cell) {
  return {~static_cast<uint32_t>(cell), from_sortable_bits(cell >> 32)};
}

// A block of these steps takes one piece of one row.
struct BlockPiece {
  int64_t row;
  int64_t start;

  WS_DEVICE explicit BlockPiece(const Problem& problem) {
    const QuotientRemainder split = problem.pieces.divide(blockIdx.x);
    row = split.quotient;
    start = split.remainder * problem.piece_length;
  }
};

inline int64_t ladder_blocks(const Problem& problem) {
  return problem.rows * problem.pieces.value();
}

}  // namespace warpsmith::reduction

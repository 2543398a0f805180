// The two products of attention, for one warp, from tiles in shared memory. The portable
// kernels are written once, for either engine.
//
//   multiply(scores, rows, columns)       scores = rows columnsᵀ, for each block of 16 rows
//   accumulate(sums, weights, values)     sums += weights values
#pragma once

#include "device/fragment.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/ptx/fp8.cuh"
#include "device/ptx/matrix_move.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/attention/problem.h"
#include "kernels/attention/shapes.h"
#include "kernels/runtime/dispatch.cuh"

namespace warpsmith::attention {

// Plain multiply-adds on floats, from tensors of any dtype and alignment.
template <int Width>
struct ScalarEngine {
  using Element = float;
  static constexpr bool kTensorCores = false;
  static constexpr int kWidth = Width;
  static constexpr int kPitch = line_bytes(kTensorCores, Width) / sizeof(Element);

  static WS_DEVICE int place(int line, int column) { return line * kPitch + column; }

  // One vector of a tile, from `column` of the row at `offset`. What does not exist becomes zeros.
  template <bool Once = false>
  static WS_DEVICE void copy(float* target, const Heads& heads, DType dtype, int64_t offset,
                             int column, bool exists) {
    if (dtype == DType::kFloat32 && heads.in_vectors) {
      return ptx::copy_async_zero_filled(target, static_cast<float*>(heads.data) + offset + column,
                                         exists && column < heads.width ? kVectorBytes : 0);
    }
#pragma unroll 1
    for (int i = column; i < column + 4; ++i)
      *target++ = exists && i < heads.width ? element<Once>(heads, dtype, offset + i) : 0.0F;
  }

  // Only a cache, which is read once, can be of fp8.
  template <bool MayBeFp8>
  static WS_DEVICE float element(const Heads& heads, DType dtype, int64_t offset) {
    if (!MayBeFp8 || dtype != DType::kBits8) return load_as(dtype, heads.data, offset);
    const uint32_t code = static_cast<const uint8_t*>(heads.data)[offset];
    return (code & 0x7fU) == 0x7fU ? not_a_number() : ptx::widen_e4m3(code);
  }

  static WS_DEVICE void store(const Heads& heads, DType dtype, int64_t offset, int column,
                              const float (&pair)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (column + i < heads.width) store_as(dtype, heads.data, offset + column + i, pair[i]);
    }
  }

  template <int /*Unrolled*/ = 0, int Count>
  static WS_DEVICE void multiply(float (&scores)[1][Count], const float* rows,
                                 const float* columns) {
#pragma unroll
    for (float& score : scores[0]) score = 0;
#pragma unroll 2
    for (int k = 0; k < Width; k += 4) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const auto a = load_pack<4>(rows + lane_row(half_of(i)) * kPitch + k);
        const auto b = load_pack<4>(columns + (lane_column() + column_of(i)) * kPitch + k);
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[0][i] = fmaf(a[j], b[j], scores[0][i]);
      }
    }
  }

  // A row's weights are spread over four lanes, which take turns to share theirs.
  template <int Sums, int Count>
  static WS_DEVICE void accumulate(float (&sums)[1][Sums], const float (&weights)[1][Count],
                                   const float* values) {
#pragma unroll 1
    for (int owner = 0; owner < kLanesInRow; ++owner) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (half_of(i) == 1) continue;
        const float shared[2] = {__shfl_sync(kEveryLane, weights[0][i], owner, kLanesInRow),
                                 __shfl_sync(kEveryLane, weights[0][i + 2], owner, kLanesInRow)};
        const float* line = values + (2 * owner + column_of(i)) * kPitch + lane_column();
#pragma unroll
        for (int j = 0; j < Sums; ++j) {
          const auto pair = load_pack<2>(line + column_of(j) / 2 * 2);
          sums[0][j] = fmaf(shared[half_of(j)], pair[j % 2], sums[0][j]);
        }
      }
    }
  }
};

// ldmatrix and mma.sync.
template <class T, int Width>
struct MmaEngine {
  using Element = T;
  static constexpr bool kTensorCores = true;
  static constexpr int kWidth = Width;
  static constexpr int kPitch = line_bytes(kTensorCores, Width) / sizeof(Element);

  // Padding would do for the banks, but cp.async is slower to lines that begin between two of
  // shared memory's: by 4% in decoding, on an H100.
  static WS_DEVICE int place(int line, int column) {
    return line * kPitch + swizzle(column / 8, line) * 8;
  }

  template <bool Once = false>
  static WS_DEVICE void copy(T* target, const Heads& heads, DType, int64_t offset, int column,
                             bool exists) {
    const T* source = static_cast<T*>(heads.data) + offset + column;
    if (Once) return ptx::copy_async_once(target, source, exists && column < heads.width);
    ptx::copy_async_zero_filled(target, source, exists && column < heads.width ? kVectorBytes : 0);
  }

  static WS_DEVICE void store(const Heads& heads, DType, int64_t offset, int column,
                              const float (&pair)[2]) {
    if (column < heads.width)
      store_pack(static_cast<T*>(heads.data) + offset + column, narrow<T>(pair));
  }

  template <int Unrolled = 4, int Blocks, int Count>
  static WS_DEVICE void multiply(float (&scores)[Blocks][Count], const T* rows, const T* columns) {
#pragma unroll
    for (auto& block : scores) {
#pragma unroll
      for (float& score : block) score = 0;
    }
#pragma unroll Unrolled
    for (int k = 0; k < Width; k += 16) {
      uint32_t left[Blocks][4];
#pragma unroll
      for (int i = 0; i < Blocks; ++i) load<false>(left[i], rows, 16 * i, k);
#pragma unroll
      for (int j = 0; j < Count; j += 8) {
        uint32_t right[4];
        load<false, true>(right, columns, 2 * j, k);
#pragma unroll
        for (int i = 0; i < Blocks; ++i) {
          ptx::mma<T>(four(scores[i][j]), left[i], right[0], right[1]);
          ptx::mma<T>(four(scores[i][j + 4]), left[i], right[2], right[3]);
        }
      }
    }
  }

  // A warp's rows in its registers, where they are used for many tiles.
  template <int Blocks>
  struct HeldRows {
    uint32_t words[Blocks][Width / 16][4];

    WS_DEVICE explicit HeldRows(const T* rows) {
#pragma unroll
      for (int i = 0; i < Blocks * Width; i += 16)
        load<false>(words[i / Width][i % Width / 16], rows, i / Width * 16, i % Width);
    }
  };

  template <int /*Unrolled*/ = 0, int Blocks, int Count>
  static WS_DEVICE void multiply(float (&scores)[Blocks][Count], const HeldRows<Blocks>& rows,
                                 const T* columns) {
#pragma unroll
    for (int i = 0; i < Blocks * Count; ++i) scores[i / Count][i % Count] = 0;
#pragma unroll
    for (int k = 0; k < Width / 16; ++k) {
#pragma unroll
      for (int j = 0; j < Count; j += 8) {
        uint32_t right[4];
        load<false, true>(right, columns, 2 * j, 16 * k);
#pragma unroll
        for (int i = 0; i < Blocks; ++i) {
          ptx::mma<T>(four(scores[i][j]), rows.words[i][k], right[0], right[1]);
          ptx::mma<T>(four(scores[i][j + 4]), rows.words[i][k], right[2], right[3]);
        }
      }
    }
  }

  template <int Blocks, int Sums, int Count>
  static WS_DEVICE void accumulate(float (&sums)[Blocks][Sums],
                                   const float (&weights)[Blocks][Count], const T* values) {
    uint32_t left[Blocks][Count / 8][4];
#pragma unroll
    for (int i = 0; i < Blocks; ++i) round_to_operands<T>(weights[i], left[i]);
#pragma unroll
    for (int k = 0; k < Count / 8; ++k) {
#pragma unroll
      for (int j = 0; j < Sums; j += 8) {
        uint32_t right[4];
        load<true>(right, values, 16 * k, 2 * j);
#pragma unroll
        for (int i = 0; i < Blocks; ++i) {
          ptx::mma<T>(four(sums[i][j]), left[i][k], right[0], right[1]);
          ptx::mma<T>(four(sums[i][j + 4]), left[i][k], right[2], right[3]);
        }
      }
    }
  }

  static WS_DEVICE auto& four(float& first) { return reinterpret_cast<float (&)[4]>(first); }

  // 16 x 16 elements: the upper and the lower 8 lines of the first 8 columns, then of the second.
  // `Across` gives both halves of the upper lines first. The right operand of mma needs that, since
  // its two words must be in adjacent registers, and would otherwise be moved there.
  template <bool Transpose, bool Across = false>
  static WS_DEVICE void load(uint32_t (&words)[4], const T* tile, int line, int column) {
    // Lines begin on multiples of 128 bytes, so the swizzle can be applied to the address itself.
    const int offset = Across ? place(lane() / 16 * 8 + lane() % 8, lane() & 8)
                              : place(lane() % 16, lane() / 16 * 8);
    const uint32_t own = ptx::shared_address(tile + offset) ^ column % 64 * 2;
    const auto* start = static_cast<const T*>(__cvta_shared_to_generic(own));
    ptx::load_matrices<Transpose>(words, start + (line * kPitch + column / 64 * 64));
  }
};

// An engine's kernels are empty on a GPU that selection never gives them to.
template <class Engine>
inline constexpr bool kIsBuilt = !Engine::kTensorCores || ptx::kHasMma<typename Engine::Element>;

// A block starts copying `Rows` tokens from `row` on, of a sequence that begins at `start`.
template <class Engine, int Rows, int Threads>
WS_DEVICE void copy_tile(typename Engine::Element* tile, const Heads& heads, DType dtype,
                         int64_t start, int length, int row) {
  constexpr int N = kVectorWidth<typename Engine::Element>;
  constexpr int kVectors = Engine::kWidth / N;
  const int line = threadIdx.x / kVectors;
  const int column = threadIdx.x % kVectors * N;
  int64_t offset = start + static_cast<unsigned>(row + line) * heads.token;
#pragma unroll(Engine::kTensorCores ? Rows : 1)
  for (int i = 0; i < Rows; i += Threads / kVectors, offset += Threads / kVectors * heads.token) {
    Engine::copy(tile + Engine::place(line + i % 8, column) + i / 8 * 8 * Engine::kPitch, heads,
                 dtype, offset, column, i < length - row - line);
  }
}

template <class Engine, int Rows, int Threads>
WS_DEVICE void copy_tile(typename Engine::Element* tile, const Heads& heads, DType dtype,
                         int sample, int head, Span span, int row) {
  copy_tile<Engine, Rows, Threads>(tile, heads, dtype, heads.offset(sample, head, span.start),
                                   span.length, row);
}

// One of a lane's two rows, to the row at `offset`, from `first_column` on.
template <class Engine, int Count>
WS_DEVICE void store_row(const float (&fragment)[Count], int half, const Heads& heads, DType dtype,
                         int64_t offset, int first_column = 0) {
#pragma unroll
  for (int i = 2 * half; i < Count; i += 4) {
    Engine::store(heads, dtype, offset, first_column + lane_column() + column_of(i),
                  {fragment[i], fragment[i + 1]});
  }
}

template <class Engine, int Count>
WS_DEVICE void store_rows(const float (&fragment)[Count], const Heads& heads, DType dtype,
                          const Job& job, Span span, int row, int first_column = 0) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row + lane_row(half) >= span.length) continue;
    const int64_t offset = heads.offset(job.sample, job.head, span.start + row + lane_row(half));
    store_row<Engine>(fragment, half, heads, dtype, offset, first_column);
  }
}

// Calls body(Tag<Engine>{}).
template <bool TensorCores, class Body>
Status dispatch_engine(DType dtype, int width, Body&& body) {
  const auto of_width = [&](auto constant) {
    constexpr int kWidth = decltype(constant)::value;
    if constexpr (TensorCores) {
      return dtype == DType::kFloat16 ? body(Tag<MmaEngine<Half, kWidth>>{})
                                      : body(Tag<MmaEngine<BFloat16, kWidth>>{});
    } else {
      return body(Tag<ScalarEngine<kWidth>>{});
    }
  };
  return width == 64    ? of_width(std::integral_constant<int, 64>{})
         : width == 128 ? of_width(std::integral_constant<int, 128>{})
                        : of_width(std::integral_constant<int, 256>{});
}

}  // namespace warpsmith::attention

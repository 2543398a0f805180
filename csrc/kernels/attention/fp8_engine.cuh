// The decoding kernel's two products from a cache of fp8 (e4m3), which is widened in registers.
//
// ldmatrix moves pairs of codes, so a lane's word has four. Its even bytes make one operand and its
// odd bytes another. That shuffles the head's elements, which a dot product does not mind as long
// as the queries follow. A lane ends with four adjacent columns of the output in each 16.
#pragma once

#include "device/ptx/fp8.cuh"
#include "kernels/attention/engines.cuh"

namespace warpsmith::attention {

// The cache's tiles, as MmaEngine's are for 16 bits.
template <int Width>
struct ByteTiles {
  using Element = uint8_t;
  static constexpr bool kTensorCores = true;
  static constexpr int kWidth = Width;
  static constexpr int kPitch = larger(Width, kSwizzledLineBytes);

  static WS_DEVICE int place(int line, int column) {
    return line * kPitch + swizzle(column / kVectorBytes, line) * kVectorBytes;
  }

  template <bool /*Once*/>
  static WS_DEVICE void copy(uint8_t* target, const Heads& heads, DType, int64_t offset, int column,
                             bool exists) {
    ptx::copy_async_once(target, static_cast<uint8_t*>(heads.data) + offset + column,
                         exists && column < heads.width);
  }
};

template <class T, int Width>
class Fp8Engine : public MmaEngine<T, Width> {
 public:
  WS_DEVICE void multiply(float (&scores)[1][8], const T* queries, const uint8_t* keys) {
#pragma unroll
    for (float& score : scores[0]) score = 0;
#pragma unroll 2
    for (int k = 0; k < Width; k += 32) {
      uint32_t words[4];
      load<false>(words, keys, k);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t left[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int column = k + 16 * i + lane() % 4 * 4;
          const auto own = load_pack<4>(queries + Base::place(lane_row(half), column) + column % 8);
          left[half] = __byte_perm(own.words[0], own.words[1], 0x5410);
          left[half + 2] = __byte_perm(own.words[0], own.words[1], 0x7632);
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint2 right = widened(words[2 * i + j]);
          ptx::mma<T>(Base::four(scores[0][4 * j]), left, right.x, right.y);
        }
      }
    }
  }

  // Of each 16 columns, the first four sums are of even ones and the next four of odd ones.
  WS_DEVICE void accumulate(float (&sums)[1][Width / 2], const float (&weights)[1][8],
                            const uint8_t* values) {
    uint32_t left[1][4];
    round_to_operands<T>(weights[0], left);
#pragma unroll
    for (int column = 0; column < Width; column += 32) {
      uint32_t words[4];
      load<true>(words, values, column);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 upper = widened(words[2 * i]);
        const uint2 lower = widened(words[2 * i + 1]);
        ptx::mma<T>(Base::four(sums[0][column / 2 + 8 * i]), left[0], upper.x, lower.x);
        ptx::mma<T>(Base::four(sums[0][column / 2 + 8 * i + 4]), left[0], upper.y, lower.y);
      }
    }
  }

  // Calls put(column, values) with each four adjacent results in one of the lane's rows.
  template <class Put>
  static WS_DEVICE void each_four(const float (&sums)[Width / 2], int half, Put put) {
#pragma unroll
    for (int first = 0; first < Width / 2; first += 8) {
      const float* own = sums + first + 2 * half;
      const float values[] = {own[0], own[4], own[1], own[5]};
      put(2 * first + lane() % 4 * 4, values);
    }
  }

  // Widening makes a number of NaN, so it is counted apart.
  WS_DEVICE bool met_nan() const { return __any_sync(kEveryLane, (carries_ & 0x80808080U) != 0); }

 private:
  using Cache = ByteTiles<Width>;
  using Base = MmaEngine<T, Width>;

  // 16 lines of 32 codes. As in MmaEngine, the swizzle is applied to the address itself.
  template <bool Transpose>
  static WS_DEVICE void load(uint32_t (&words)[4], const uint8_t* tile, int column) {
    const uint32_t own = ptx::shared_address(tile + Cache::place(lane() % 16, lane() / 16 * 16));
    const auto* start = static_cast<const uint8_t*>(__cvta_shared_to_generic(own ^ column % 128));
    ptx::load_matrices<Transpose>(words, start + column / 128 * 128);
  }

  // The even bytes and the odd ones.
  WS_DEVICE uint2 widened(uint32_t word) {
    carries_ |= (word & 0x7f7f7f7fU) + 0x01010101U;
    return {ptx::widen_e4m3<T>(word << 8), ptx::widen_e4m3<T>(word)};
  }

  uint32_t carries_ = 0;
};

template <class T, int Width>
inline constexpr bool kIsBuilt<Fp8Engine<T, Width>> = ptx::kHasMma<T>;

// How an engine's keys and values lie in shared memory.
template <class Engine>
struct CacheOf {
  using Type = Engine;
};
template <class T, int Width>
struct CacheOf<Fp8Engine<T, Width>> {
  using Type = ByteTiles<Width>;
};

}  // namespace warpsmith::attention

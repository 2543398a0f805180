// A warp's product on the tensor cores: 16 x 8 sums, over 32 bytes of K.
#pragma once

#include "core/device_facts.h"
#include "device/numeric.cuh"

namespace warpsmith::ptx {

template <class T>
inline constexpr bool kHasMma = has_mma(kCodeCapability, kDTypeOf<T>);

// mma() for bfloat16 on Turing, by shuffles and multiply-adds. It is fast enough only for kernels
// that memory bounds.
WS_DEVICE void emulate_mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t rows[2];
      uint32_t columns[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows[i] = __shfl_sync(0xffffffffU, a[2 * half + i], t, 4);
        columns[i] = __shfl_sync(0xffffffffU, b[half], (lane % 4 * 2 + i) * 4 + t);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t x = rows[i / 2];
        const uint32_t y = columns[i % 2];
        sums[i] = fmaf(__uint_as_float(x << 16), __uint_as_float(y << 16), sums[i]);
        sums[i] = fmaf(__uint_as_float(x & 0xffff0000U), __uint_as_float(y & 0xffff0000U), sums[i]);
      }
    }
  }
}

// Rounds to nearest. The tensor cores would otherwise cut the low bits off.
WS_DEVICE uint32_t round_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// sums += a b, where T = float means TF32. With g = lane / 4 and t = lane % 4, and K counted in
// words:
//   a      rows g, g + 8, g, g + 8    at K = t, t, t + 4, t + 4
//   b0 b1  column g                   at K = t, t + 4
//   sums   rows g, g, g + 8, g + 8    of columns 2 t, 2 t + 1, 2 t, 2 t + 1
template <class T>
WS_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define WS_MMA(SHAPE, TYPES)                                                 \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPES                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kDTypeOf<T> == DType::kFloat32) WS_MMA("m16n8k8", "tf32.tf32");
  if constexpr (kDTypeOf<T> == DType::kFloat16) WS_MMA("m16n8k16", "f16.f16");
  if constexpr (kDTypeOf<T> == DType::kBFloat16) WS_MMA("m16n8k16", "bf16.bf16");
#undef WS_MMA
#else
  if constexpr (kDTypeOf<T> == DType::kFloat16) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else if constexpr (kDTypeOf<T> == DType::kBFloat16) {
    emulate_mma(sums, a, {b0, b1});
  } else {
    __trap();
  }
#endif
}

// The same for 32 of K in e4m3, on Ada and later.
WS_DEVICE void mma_fp8(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// 8 x 8 sums over 16 bytes of K, which are signed in a and unsigned in b. It runs on Turing too.
//   a      row g                      at K = t
//   b      column g                   at K = t
WS_DEVICE void mma_bytes(int (&sums)[2], uint32_t a, uint32_t b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a), "r"(b));
}

// Two of those with the same b.
WS_DEVICE void mma_bytes(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.u8.s32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.u8.s32 {%0, %1}, {%4}, {%6}, {%0, %1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.u8.s32 {%2, %3}, {%5}, {%6}, {%2, %3};"
#endif
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// 16 x 8 sums over 32 unsigned bytes of K, with operands as in mma(). It runs on Turing too.
WS_DEVICE void mma_unsigned(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%4}, {%8}, {%0, %1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%2, %3}, {%5}, {%8}, {%2, %3};"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%6}, {%9}, {%0, %1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%2, %3}, {%7}, {%9}, {%2, %3};"
#endif
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace warpsmith::ptx

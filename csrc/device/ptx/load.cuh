#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// 16 bytes of global memory that are read once, beside their neighbours: L1 does not keep them, and
// L2 fetches 256 bytes at a time. On an H100 that takes 1 to 3% off a reduction.
WS_DEVICE void load_streaming(uint32_t (&words)[4], const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
#else
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
#endif
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
}

}  // namespace warpsmith::ptx

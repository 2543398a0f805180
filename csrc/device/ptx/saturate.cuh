#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// Two integers clamped to 0..255, as the low bytes of a word. The low half of `above` is the rest.
WS_DEVICE uint32_t pack_saturated(int first, int second, uint32_t above = 0) {
  uint32_t word;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(second), "r"(first), "r"(above));
  return word;
}

}  // namespace warpsmith::ptx

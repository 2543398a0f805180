#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// (bits & mask) | base. Given two constants, the compiler makes two instructions of it.
WS_DEVICE uint32_t masked_onto(uint32_t bits, uint32_t mask, uint32_t base) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(base));
  return result;
}

// __byte_perm without its masking of the selector. A digit of 8 + i fills its byte with the sign
// of byte i.
WS_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

}  // namespace warpsmith::ptx

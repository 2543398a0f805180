// Vector stores to global memory. Given a plain assignment, the compiler at times stores the words
// one by one.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

WS_DEVICE void store_words(void* global, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

WS_DEVICE void store_words(void* global, const uint32_t (&words)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(words[0]), "r"(words[1])
               : "memory");
}

}  // namespace warpsmith::ptx

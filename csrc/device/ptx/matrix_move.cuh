// A warp moves four 8 x 8 matrices of 16-bit elements between shared memory and the registers in
// which the tensor cores want them. Lanes 8 i to 8 i + 7 point at the 16-byte rows of matrix i.
// Lane l's word i is elements 2 (l % 4) and the next of that matrix's row l / 4.
#pragma once

#include "device/ptx/address.cuh"

namespace warpsmith::ptx {

template <bool Transpose>
WS_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// One matrix, from registers to registers.
WS_DEVICE uint32_t transposed_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Hopper and later.
template <bool Transpose = false>
WS_DEVICE void store_matrices(void* row, const uint32_t (&words)[4]) {
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                   "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                   "r"(words[3])
                 : "memory");
  }
}

}  // namespace warpsmith::ptx

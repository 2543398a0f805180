// Philox 4x32 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter, so
// that any thread can draw any part of the stream. Seven rounds pass the BigCrush tests.
#pragma once

#include "core/portable.h"

namespace warpsmith {

// Turns a counter into 128 random bits. The key is 0, and so costs no registers: a seed belongs in
// the counter.
WS_DEVICE void philox(uint32_t (&words)[4]) {
#pragma unroll
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{words[0]} * 0xD2511F53U;
    const uint64_t second = uint64_t{words[2]} * 0xCD9E8D57U;
    words[0] = static_cast<uint32_t>(second >> 32) ^ words[1] ^ round * 0x9E3779B9U;
    words[1] = static_cast<uint32_t>(second);
    words[2] = static_cast<uint32_t>(first >> 32) ^ words[3] ^ round * 0xBB67AE85U;
    words[3] = static_cast<uint32_t>(first);
  }
}

}  // namespace warpsmith

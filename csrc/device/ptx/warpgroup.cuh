// What lets the warps of a block take different roles.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// Moves registers between warpgroups (sm_90a). Every thread of the group calls it, with its new
// number of registers, a multiple of 8.
template <int Registers>
WS_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
WS_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// A barrier for `threads` of the block's threads, of which some may only arrive. __syncthreads()
// is number 0.
WS_DEVICE void barrier_wait(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

WS_DEVICE void barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// True in one lane of a converged warp, always the same. The compiler knows that it is only one,
// and so keeps the operands of a TMA copy in uniform registers (sm_90).
WS_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace warpsmith::ptx

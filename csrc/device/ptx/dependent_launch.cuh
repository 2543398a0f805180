// Programmatic dependent launch (Hopper and later): a grid takes its place on the SMs while the one
// before it in the stream is still finishing, which hides the gap between two kernels.
#pragma once

#include "core/portable.h"

namespace warpsmith::ptx {

// A kernel launched with LaunchShape::early must call this before it touches global memory that
// an earlier kernel may still use. It returns once the previous grid has finished and its writes
// are visible.
//
// Such a kernel must not read through `const __restrict__` or __ldg: both promise that the memory
// is constant while the kernel runs, and the compiler may then move the load above this wait.
WS_DEVICE void await_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Lets the next grid take its place even before that wait is over. Its own wait still lasts until
// this grid has finished.
WS_DEVICE void admit_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// That wait alone. Unless it is admitted, the next grid starts when this one has finished.
WS_DEVICE void await_without_admitting() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace warpsmith::ptx

#pragma once

#include "kernels/transpose/transpose.h"

namespace warpsmith::transpose {

inline constexpr int kThreads = 256;
// The side of a tile in the first two steps, and in the third.
inline constexpr int kLadderTile = 32;
inline constexpr int kPaddedTile = 64;
// The elements of one plane that a warp of the narrow kernels moves at a time.
inline constexpr int kNarrowStretch = 256;
// With many planes, it takes a shorter stretch of this many.
inline constexpr int kPlanesTogether = 4;
// Of a narrow tile. 8 KiB measured up to 8% slower on an H200, and 32 KiB up to 4%.
inline constexpr int kNarrowBytes = 16 * 1024;

Status launch_naive(const Plan& plan, Stream stream);
Status launch_shared(const Plan& plan, Stream stream);
Status launch_padded(const Plan& plan, Stream stream);
Status launch_swizzled(const Plan& plan, Stream stream);
Status launch_staggered(const Plan& plan, Stream stream);
Status launch_narrow(const Plan& plan, Stream stream);
Status launch_batched(const Plan& plan, Stream stream);
Status launch_gather(const Plan& plan, Stream stream);

}  // namespace warpsmith::transpose

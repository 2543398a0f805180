// Step 3 in place, for tensors whose positions need more than 31 bits.
#include "kernels/elementwise/in_place.cuh"

namespace warpsmith::elementwise {

Status launch_vectorized_huge(const Plan& plan, Stream stream) {
  return launch_in_place<StridedRead, int64_t, /*Packs=*/1>(
      "elementwise::vectorized_in_place (huge)", plan, stream);
}

}  // namespace warpsmith::elementwise

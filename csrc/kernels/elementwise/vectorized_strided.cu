// Step 3 in place, for any strides and any alignment.
#include "kernels/elementwise/in_place.cuh"

namespace warpsmith::elementwise {

Status launch_vectorized_strided(const Plan& plan, Stream stream) {
  return launch_in_place<StridedRead, uint32_t, /*Packs=*/1>(
      "elementwise::vectorized_in_place (strided)", plan, stream);
}

}  // namespace warpsmith::elementwise

// Step 3 in place, where every input is whole aligned vectors or a broadcast element: a bias, a
// scale for each row, the two halves of one tensor.
#include "kernels/elementwise/in_place.cuh"

namespace warpsmith::elementwise {

Status launch_vectorized_fitted(const Plan& plan, Stream stream) {
  // A broadcast input adds a wait but no traffic, so a thread takes two vectors: up to 8% faster.
  return launch_in_place<FittedRead, uint32_t, /*Packs=*/2>(
      "elementwise::vectorized_in_place (fitted)", plan, stream);
}

}  // namespace warpsmith::elementwise
